"""Perplexity, and the distance from a reference model, over the tokens that llama.cpp scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxgen.evaluation.reader import Passage, read
from jaxgen.lm import LM
from jaxgen.prompts import as_list, check_vocabulary
from jaxgen.pure.score import likelihood
from jaxgen.schema import expect, whole_number
from jaxgen_kernels.ranking import Logits


@dataclass(frozen=True)
class Perplexity:
    """Each `error` is a standard error. The last four fields need a reference."""

    perplexity: float
    error: float
    tokens: int
    """How many were scored."""
    chunks: int
    reference_perplexity: float | None = None
    kl: float | None = None
    """The mean of KL(reference || model), in nats."""
    kl_error: float | None = None
    top1: float | None = None
    """The share of positions at which both models rank the same token first."""


def perplexity(
    lm: LM,
    text: str | Sequence[int],
    *,
    reference: LM | None = None,
    context: int = 512,
    chunks: int | None = None,
    add_bos: bool | None = None,
) -> Perplexity:
    """Cuts the text into chunks, and scores the second half of each, as `llama-perplexity` does.

    text: A string, in which nothing is taken for a control token, or token ids.
    reference: A model with the same vocabulary, such as this one before it was quantized.
    context: Tokens in a chunk. What is left after the last whole chunk is dropped.
    chunks: Scores only this many, from the start.
    add_bos: Whether each chunk begins with a BOS, in place of the tokenizer's rule.
    """
    expect("lm", lm, LM, "Pass what load returns.")
    if reference is not None:
        expect("reference", reference, LM, "Pass what load returns.")
    models = [one.model for one in (lm, reference) if one is not None]
    longest = min(model.config.context_length for model in models)
    context = whole_number("context", context, 4, longest)
    if chunks is not None:
        chunks = whole_number("chunks", chunks, 1)
    table = _chunked(lm, text, context, chunks, add_bos)
    for model in models:
        check_vocabulary(int(table.max()), model.config)
    if reference is not None:
        _check_same_tokens(lm, reference, np.unique(table).tolist())

    passages = [Passage(row, range(context // 2, context - 1)) for row in table.tolist()]
    logprobs, *compared = read(models, passages, _measure)
    loss, loss_error = _mean(-logprobs)
    own = float(np.exp(loss)), float(np.exp(loss) * loss_error), len(logprobs), len(table)
    if not compared:
        return Perplexity(*own)
    theirs, kl, agree = compared
    return Perplexity(*own, float(np.exp(_mean(-theirs)[0])), *_mean(kl), float(agree.mean()))


def _chunked(
    lm: LM, text: Any, context: int, most: int | None, add_bos: bool | None
) -> Int[np.ndarray, "chunks context"]:
    bos, text = lm.tokenizer.bos.overridden(add_bos), as_list(text)
    if isinstance(text, str):
        tokens = lm.tokenizer.encode(text, add_bos=add_bos, control=False)
    elif isinstance(text, list) and not any(isinstance(token, str) for token in text):
        tokens = list(map(lm.tokenizer.token_id, text))
    else:
        raise ValueError(f"The text must be one string or a list of token ids, not {text!r:.80}.")
    if len(tokens) < context:
        raise ValueError(
            f"The text has {len(tokens)} tokens, but a chunk takes {context}. "
            "Give a longer text, or a smaller context."
        )
    table = np.reshape(tokens[: len(tokens) - len(tokens) % context], (-1, context))[:most]
    if bos.added:
        table[:, 0] = bos.token
    return table


def _check_same_tokens(lm: LM, reference: LM, tokens: list[int]) -> None:
    for token in tokens:
        own = lm.tokenizer.piece(token)
        if token >= reference.tokenizer.size or reference.tokenizer.piece(token) != own:
            raise ValueError(
                f"The reference has another vocabulary: its token {token} is not {own!r}. "
                "Compare models that share a tokenizer."
            )


def _measure(logits: Sequence[Logits], targets: Int[Array, " block"]) -> tuple[Array, ...]:
    """The logprobs; with a reference, also its own, the KL, and whether the two agree."""
    vocab = min(one.shape[1] for one in logits)  # one head may have more padding than the other
    ours, *others = (one[:, :vocab] for one in logits)
    logprobs, own = likelihood(ours, targets)
    if not others:
        return (logprobs,)
    reference_logprobs, other = likelihood(others[0], targets)
    p = others[0] - other.peak[:, None] - other.log_total[:, None]
    q = ours - own.peak[:, None] - own.log_total[:, None]
    return logprobs, reference_logprobs, (jnp.exp(p) * (p - q)).sum(1), own.best == other.best


def _mean(values: Float[np.ndarray, " tokens"]) -> tuple[float, float]:
    """With its standard error."""
    wide = values.astype(np.float64)
    return float(wide.mean()), float(wide.std() / np.sqrt(max(len(wide) - 1, 1)))
