"""What each kind of thing shows."""

import codecs
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import singledispatch
from typing import Any

import jax

from jaxgen.display.card import Card, Span, counted
from jaxgen.lm import LM
from jaxgen.prefixes import shared_length
from jaxgen.results import Completion, Explanation, TokenLogprob
from jaxgen.settings import FIELDS, Sampling

_LEGEND = "The deeper the shade, the less likely the model found the token."
_LONGEST_VALUE = 60


@singledispatch
def view(thing: Any) -> Card:
    raise ValueError(
        f"show takes an LM, a Sampling, a Completion or an Explanation, not {thing!r:.80}."
    )


@view.register
def _lm(lm: LM) -> Card:
    config, kernels, tokenizer = lm.model.config, lm.model.kernels, lm.tokenizer
    megabytes = (
        sum(it.size * jax.dtypes.itemsize_bits(it.dtype) for it in jax.tree.leaves(lm.model)) / 8e6
    )
    stops = ", ".join(f"{it} {tokenizer.spelling(it)!r}" for it in tokenizer.stop_sources)
    bos = f"{'added' if tokenizer.bos.added else 'none'}: {tokenizer.bos.reason}"
    table = {
        "layers": f"{config.layers} of width {config.width}",
        "heads": f"{config.heads} of size {config.head_dim}, {config.kv_heads} for the cache",
        "weights": f"{_precision(lm)}, {megabytes:,.0f} MB",
        "vocabulary": f"{config.vocab_size:,} tokens",
        "context": f"{config.context_length:,} tokens",
        "kernels": f"matmul {kernels.linear}, attention {kernels.attention}",
        "stop tokens": stops or "none",
        "BOS": bos,
        "chat template": "yes" if tokenizer.has_chat_template else "none",
        "recommended": ", ".join(f"{k}={v}" for k, v in lm.recommended.given().items())
        or "nothing",
    }
    return Card(f"{config.family}, {config.parameters / 1e6:,.0f}M weights", table=[*table.items()])


def _precision(lm: LM) -> str:
    matrices = jax.tree.leaves(lm.model, is_leaf=lambda node: hasattr(node, "bits"))
    names = (
        f"int{it.bits}" if it.bits else "fp8" if it.is_fp8 else it.values.dtype.name
        for it in matrices
        if hasattr(it, "bits")
    )
    return " and ".join(sorted(set(names)))


@view.register
def _sampling(sampling: Sampling) -> Card:
    given, neutral = sampling.given(), Sampling.neutral()
    changed = [name for name in FIELDS if given.get(name) not in (None, getattr(neutral, name))]
    table = [(name, _shortened(repr(given[name])), FIELDS[name].meaning) for name in changed]
    notes = []
    if same := [name for name in FIELDS if name in given and name not in changed]:
        notes.append(f"Neutral: {', '.join(same)}.")
    if neutral.given().keys() - given.keys():
        notes.append("Other fields take the checkpoint's recommendation, or are neutral.")
    return Card("Sampling", table=table, note=" ".join(notes))


@view.register
def _completion(completion: Completion) -> Card:
    reason = completion.stop_reason
    if isinstance(reason, int):
        ending = f"stopped at token {reason}, {quoted(completion.pieces, reason)}"
    elif reason is not None:
        ending = f"stopped at the string {reason!r}"
    elif completion.finish_reason == "stop":
        ending = "its constraint is complete"
    elif len(completion.tokens) == completion.sampling.max_tokens:
        ending = "cut off by max_tokens"
    else:
        ending = "cut off with no room left in the context"
    seed = "" if completion.seed is None else f", seed {completion.seed}"
    return Card(
        f"{counted(len(completion.tokens), 'token')}, {ending}{seed}",
        list(_shaded(completion.text, completion.logprobs or (), completion.pieces)),
        note=_LEGEND if completion.logprobs else "",
    )


@view.register
def _explanation(explanation: Explanation) -> Card:
    def cell(share: float) -> Span:
        return Span(_percent(share), math.sqrt(share)) if share else Span("-")

    columns = explanation.probabilities.values()
    table: list[Sequence[Span | str]] = [
        [
            quoted(explanation.pieces, token) + " <" * (token == explanation.drawn),
            *(cell(column[token]) for column in columns),
        ]
        for token in explanation.probabilities["model"]
    ]
    table.append(["tokens left", *(f"{count:,}" for count in explanation.remaining.values())])
    marked = "" if explanation.drawn is None else " < marks the token that was drawn."
    return Card(
        f"Step {explanation.step}, after {explanation.context!r}",
        header=["token", *explanation.probabilities],
        table=table,
        note=f"Each column is the probability once that rule has run.{marked}",
    )


def _shaded(
    text: str, entries: Sequence[TokenLogprob], pieces: Mapping[int, str]
) -> Iterator[Span]:
    """`text` itself, cut where its tokens end. Those that share a character share a span."""
    decoder, start = codecs.getincrementaldecoder("utf-8")(errors="replace"), 0
    waiting: list[TokenLogprob] = []
    for entry in entries:
        waiting.append(entry)
        spelt = decoder.decode(_bytes(pieces, entry.token))
        # The text may lack a first space, a control token, or the start of a stop string.
        ahead = text[start : start + len(spelt)]
        found = ahead[: max(shared_length(ahead, it) for it in (spelt, spelt.removeprefix(" ")))]
        if found:
            likelihood = math.exp(sum(one.logprob for one in waiting))
            hint = "\n\n".join(_alternatives(one, pieces) for one in waiting)
            yield Span(found, _surprise(likelihood), hint)
        start, waiting = start + len(found), [] if spelt else waiting
    yield Span(text[start:])


def _surprise(probability: float) -> float:
    """0 for a certain token, and 1 from one chance in a thousand down."""
    return min(1, -math.log10(max(1e-3, probability)) / 3)


def _alternatives(entry: TokenLogprob, pieces: Mapping[int, str]) -> str:
    return "\n".join(
        f"{_percent(math.exp(logprob))}  {quoted(pieces, token)}{' <' * (token == entry.token)}"
        for token, logprob in {**entry.top, entry.token: entry.logprob}.items()
    )


def _bytes(pieces: Mapping[int, str], token: int) -> bytes:
    return pieces.get(token, "").encode(errors="surrogateescape")


def quoted(pieces: Mapping[int, str], token: int) -> str:
    try:
        return repr(_bytes(pieces, token).decode() or token)
    except UnicodeDecodeError:  # a part of a character
        return repr(_bytes(pieces, token))


def _percent(share: float) -> str:
    return "<0.1%" if share < 0.001 else f"{share:.1%}"


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_VALUE else f"{text[: _LONGEST_VALUE - 3]}..."
