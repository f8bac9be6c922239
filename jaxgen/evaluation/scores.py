"""How likely a model finds given continuations."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Array, Float, Int

from jaxgen import prompts as inputs
from jaxgen.evaluation.reader import Passage, read
from jaxgen.hosts import Hosts
from jaxgen.prefixes import shared_length
from jaxgen.pure.score import likelihood
from jaxgen.results import Score
from jaxgen.text import Tokenizer
from jaxgen_kernels.ranking import Logits
from jaxgen_models.config import Config
from jaxgen_models.hooks import NO_HOOKS, Hooks
from jaxgen_models.weights import Model

Pair = tuple[list[int], list[int]]
"""The ids of a prompt, which is not empty, and of its continuation."""


def score(
    model: Model, tokenizer: Tokenizer, prompts: Any, continuations: Any, hooks: Hooks
) -> Any:
    """What `LM.score` does. Every pair is checked before any of them runs."""
    prompts, continuations = inputs.as_list(prompts), inputs.as_list(continuations)
    is_one_prompt = inputs.is_one_prompt(prompts) or inputs.is_chat(prompts)
    is_one_continuation = inputs.is_one_prompt(continuations)
    if is_one_prompt and is_one_continuation:
        pair = _pair(tokenizer, model.config, prompts, continuations)
        return score_pairs(model, [pair], hooks)[0]
    prompts = [prompts] * len(continuations) if is_one_prompt else prompts
    continuations = [continuations] * len(prompts) if is_one_continuation else continuations
    if len(prompts) != len(continuations):
        raise ValueError(
            f"There are {len(continuations)} continuations for {len(prompts)} prompts. "
            "Give one for each, one for all, or a single prompt."
        )
    pairs = []
    for index, given in enumerate(zip(prompts, continuations, strict=True)):
        try:
            pairs.append(_pair(tokenizer, model.config, *map(inputs.as_list, given)))
        except ValueError as error:
            raise ValueError(f"Pair {index}: {error}") from None
    return score_pairs(model, pairs, hooks)


def score_pairs(model: Model, pairs: Sequence[Pair], hooks: Hooks = NO_HOOKS) -> list[Score]:
    Hosts(model.mesh).agree("pairs", pairs)
    passages = [
        Passage(prompt + more, range(len(prompt) - 1, len(prompt) + len(more) - 1))
        for prompt, more in pairs
        if more
    ]
    logprobs, is_best = read([model], passages, _scored, hooks) if passages else np.zeros((2, 0))
    ends = np.cumsum([len(more) for _, more in pairs], dtype=int)
    parts = zip(pairs, np.split(logprobs, ends), np.split(is_best, ends), strict=False)
    return [Score(more, values.tolist(), bool(best.all())) for (_, more), values, best in parts]


def logits(
    model: Model, tokens: list[int], hooks: Hooks, first: int = 0
) -> Float[np.ndarray, "length vocab"]:
    """From position `first` on."""
    passage = Passage(tokens, range(first, len(tokens)))
    found: np.ndarray = read([model], [passage], _unchanged, hooks)[0]
    return found


def _pair(tokenizer: Tokenizer, config: Config, prompt: Any, continuation: Any) -> Pair:
    is_chat = inputs.is_chat(prompt)
    if prompt == "" and tokenizer.bos.added:
        prompt = [tokenizer.bos.token]
    before = inputs.encode_either(prompt, tokenizer, config)
    if not isinstance(continuation, str | list):
        raise ValueError(
            f"A continuation is a string or a list of token ids, not {continuation!r:.80}."
        )
    if not continuation:
        return before, []
    if isinstance(continuation, list):
        more = inputs.encode_prompt(continuation, tokenizer, config)
    elif isinstance(prompt, str):
        whole = inputs.encode_prompt(prompt + continuation, tokenizer, config)
        # A token that spans the join belongs to the continuation, unless nothing precedes it.
        if kept := shared_length(before, whole):
            return whole[:kept], whole[kept:]
        more = _encode_alone(tokenizer, continuation, continues_text=True, control=True)
    else:
        continues_text = (
            prompt[-1]["role"] == "assistant" if is_chat else any(map(tokenizer.piece, before))
        )
        more = _encode_alone(tokenizer, continuation, continues_text, control=not is_chat)
    inputs.check_tokens(before + more, config)
    return before, more


def _encode_alone(
    tokenizer: Tokenizer, text: str, continues_text: bool, control: bool
) -> list[int]:
    """Some tokenizers put a space before a text. Where it continues one, a newline takes that."""
    lead = "\n" if continues_text and tokenizer.drops_leading_space else ""
    tokens = tokenizer.encode(lead + text, add_bos=False, control=control)
    return tokens[shared_length(tokenizer.encode(lead, add_bos=False), tokens) :]


def _scored(logits: Sequence[Logits], targets: Int[Array, " block"]) -> tuple[Array, Array]:
    logprobs, summary = likelihood(logits[0], targets)
    return logprobs, summary.best == targets


def _unchanged(logits: Sequence[Logits], _: Int[Array, " block"]) -> tuple[Array, ...]:
    return tuple(logits)
