"""From conversations to the batches that a training step takes. This needs no JAX."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from jaxgen.schema import expect
from jaxgen.text import Tokenizer
from jaxgen.text.messages import Message, checked_messages


class Example(NamedTuple):
    tokens: Sequence[int]
    mask: Sequence[bool]
    """Whether each token is to be learnt, or is only context."""


def chat_examples(
    tokenizer: Tokenizer,
    messages: Sequence[Message],
    *,
    tools: Sequence[Mapping[str, Any]] | None = None,
    template_args: Mapping[str, Any] | None = None,
) -> list[Example]:
    """Each of the assistant's turns, to be learnt after the very prompt that `chat` would give it.

    That makes one example, unless the template rewrites earlier turns, as by dropping reasoning.
    """
    expect("tokenizer", tokenizer, Tokenizer, "Pass lm.tokenizer.")
    messages, examples = checked_messages(messages), list[Example]()
    for index, message in enumerate(messages):
        if index and message["role"] == "assistant":
            chat = messages[: index + 1]
            tokens, start = tokenizer.encode_reply(chat, tools=tools, template_args=template_args)
            mask = [place >= start for place in range(len(tokens))]
            if examples and examples[-1].tokens == tokens[: len(examples[-1].tokens)]:
                earlier = examples.pop().mask
                mask[: len(earlier)] = earlier
            examples.append(Example(tokens, mask))
    if not examples:
        raise ValueError("The conversation has no reply from the assistant, so nothing to learn.")
    return examples


class Packed(NamedTuple):
    """Examples end to end, then padding."""

    tokens: Int[np.ndarray, " size"]
    mask: Bool[np.ndarray, " size"]
    lengths: Int[np.ndarray, " rows"]


def batches(examples: Sequence[Example], size: int, seed: int, skip: int = 0) -> Iterator[Packed]:
    """Without end, the next examples that fit `size` tokens. Each epoch has an order of its own.

    All batches have one shape, so a step compiles once.
    """
    lengths = np.array([len(example.tokens) for example in examples])
    rows = np.searchsorted(np.cumsum(np.sort(lengths)), size, side="right")
    for chosen in itertools.islice(_choices(lengths, size, seed), skip, None):
        packed = Packed(np.zeros(size, np.int32), np.zeros(size, bool), np.zeros(rows, np.int32))
        packed.lengths[: len(chosen)] = lengths[chosen]
        for index, end in zip(chosen, np.cumsum(lengths[chosen]), strict=True):
            place = slice(end - lengths[index], end)
            packed.tokens[place], packed.mask[place] = examples[index]
            packed.mask[place.start] = False  # nothing predicts it
        yield packed


def _choices(lengths: np.ndarray, size: int, seed: int) -> Iterator[np.ndarray]:
    for epoch in itertools.count():
        order = np.random.default_rng([seed, epoch]).permutation(len(lengths))
        totals, first = np.cumsum([0, *lengths[order]]), 0
        while first < len(order):
            end = int(np.searchsorted(totals, totals[first] + size, side="right")) - 1
            yield order[first:end]
            first = end
