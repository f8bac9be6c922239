"""Turns what a caller passes, in all its forms, into checked token ids and settings."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, SupportsIndex

from jaxgen.settings import Sampling
from jaxgen.text import Tokenizer
from jaxgen_models.config import Config

Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]
Samplings = Sampling | Sequence[Sampling] | None

_CHARACTERS_PER_TOKEN = 256
"""No text averages this many, so a longer one is refused without the wait to tokenize it."""


def as_list(items: Any) -> Any:
    """Arrays and iterators as lists; anything else as it is."""
    if hasattr(items, "tolist"):
        return items.tolist()
    is_collection = isinstance(items, Iterable) and not isinstance(items, str | bytes | Mapping)
    return list(items) if is_collection else items


def is_one_prompt(prompts: Any) -> bool:
    if not isinstance(prompts, list):
        return True
    return bool(prompts) and isinstance(as_list(prompts[0]), SupportsIndex | float)


def is_one_chat(messages: Any) -> bool:
    return not (
        isinstance(messages, list) and all(isinstance(m, list | tuple) for m in messages[:1])
    )


def is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], Mapping)


def encode_prompt(prompt: Any, tokenizer: Tokenizer, config: Config) -> list[int]:
    prompt = as_list(prompt)
    if isinstance(prompt, Mapping) or is_chat(prompt):
        raise ValueError("A prompt is a string or a list of token ids. For messages, use chat.")
    if not isinstance(prompt, str | list):
        raise ValueError(f"A prompt is a string or a list of token ids, not {prompt!r:.80}.")
    if not prompt:
        raise ValueError("The prompt is empty. Give some text, or a list with at least one id.")
    if isinstance(prompt, str):
        _check_characters(len(prompt), config)
        return check_tokens(tokenizer.encode(prompt), config)
    if any(isinstance(token, str) for token in prompt):
        raise ValueError("A prompt is one string or a list of token ids, not a list of strings.")
    return check_tokens(list(map(tokenizer.token_id, prompt)), config)


def encode_chat(messages: Any, tokenizer: Tokenizer, config: Config, **options: Any) -> list[int]:
    _check_characters(len(repr(messages)), config)
    return check_tokens(tokenizer.encode_chat(messages, **options), config)


def encode_either(prompt: Any, tokenizer: Tokenizer, config: Config) -> list[int]:
    """A raw prompt or a conversation."""
    prompt = as_list(prompt)
    return (encode_chat if is_chat(prompt) else encode_prompt)(prompt, tokenizer, config)


def refuse_chat_options(tools: Any, template_args: Any) -> None:
    if tools or template_args:
        raise ValueError("tools and template_args apply to messages, not to a raw prompt.")


def merged_samplings(
    sampling: Samplings, fields: dict[str, Any], rows: int | None = None
) -> list[Sampling]:
    """One per row, with `fields` laid over it. A seed that serves several rows is varied."""
    overrides, given = Sampling(**fields), as_list(Sampling() if sampling is None else sampling)
    is_shared = not isinstance(given, list)
    for one in [given] if is_shared else given:
        if not isinstance(one, Sampling):
            raise ValueError(f"sampling must be a Sampling, or one per prompt, not {one!r:.80}.")
    if is_shared:
        given = [given] * (1 if rows is None else rows)
    elif rows not in (None, len(given)):
        raise ValueError(f"There are {len(given)} Samplings for {rows} prompts.")
    merged = [one.under(overrides) for one in given]
    if is_shared or overrides.seed is not None:
        return [one.for_row(row) for row, one in enumerate(merged)]
    return merged


def _check_characters(characters: int, config: Config) -> None:
    if characters > _CHARACTERS_PER_TOKEN * config.context_length:
        raise ValueError(
            f"The prompt has {characters} characters, but the model's context holds "
            f"{config.context_length} tokens. Shorten it."
        )


def check_tokens(tokens: list[int], config: Config) -> list[int]:
    if not tokens:
        raise ValueError("The prompt is empty once tokenized. Give some text.")
    if len(tokens) > config.context_length:
        raise ValueError(
            f"The prompt has {len(tokens)} tokens, but the model's context holds "
            f"{config.context_length}. Shorten it."
        )
    check_vocabulary(max(tokens), config)
    return tokens


def check_vocabulary(highest: int, config: Config) -> None:
    if highest >= config.vocab_size:
        raise ValueError(
            f"The text holds token {highest}, but the model has only {config.vocab_size}. "
            "The tokenizer's files do not match the weights."
        )
