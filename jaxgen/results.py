"""What generation and scoring give back."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from jaxgen.display import Shown, plain
from jaxgen.settings import Sampling
from jaxgen.text import Tokenizer

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class TokenLogprob:
    """Under the model itself, before penalties, temperature and filters."""

    token: int
    logprob: float
    top: Mapping[int, float]
    """The likeliest tokens at this position, most likely first."""


@dataclass(frozen=True)
class Completion(Shown):
    text: str
    tokens: list[int] = field(repr=False)
    """Without the token that stopped it."""
    finish_reason: FinishReason
    stop_reason: int | str | None
    """The id or the string that matched."""
    prompt_tokens: list[int] = field(repr=False)
    logprobs: list[TokenLogprob] | None = field(repr=False)
    """One for each of `tokens`, if the `logprobs` field asked for them."""
    sampling: Sampling = field(repr=False)
    """The values used. Passing them back replays this row alone."""
    seed: int | None
    """Replays this row alone. A greedy row needs none, and gets none unless one was given."""
    continues_text: bool = field(default=True, repr=False)
    """False for a fresh chat reply."""
    pieces: Mapping[int, str] = field(default_factory=dict, repr=False)
    """The text of the token that stopped it, and of those in `logprobs`."""


@dataclass(frozen=True)
class Piece:
    """A part of a streamed reply. The last one carries the whole."""

    text: str
    completion: Completion | None = field(default=None, repr=False)

    @property
    def finish_reason(self) -> FinishReason | None:
        return self.completion.finish_reason if self.completion else None


@dataclass(frozen=True)
class Score:
    """How likely a continuation is, under the model itself."""

    tokens: list[int]
    """Those that were scored. The first may begin within the prompt's text."""
    token_logprobs: list[float]
    is_greedy: bool
    """Each of them is the model's first choice."""

    @property
    def logprob(self) -> float:
        return math.fsum(self.token_logprobs)


@dataclass(frozen=True, repr=False)
class Explanation(Shown):
    """One step of the sampler, rule by rule. "model" comes first; neutral rules are left out."""

    step: int
    context: str
    """The end of the text before it."""
    probabilities: Mapping[str, Mapping[int, float]]
    """Of the leading candidates, after each rule."""
    remaining: Mapping[str, int]
    """How many tokens could still be drawn, after each rule."""
    drawn: int | None
    pieces: Mapping[int, str]

    def __repr__(self) -> str:
        return plain(self)


def pieces_of(tokenizer: Tokenizer, tokens: Iterable[int]) -> dict[int, str]:
    """Their text. The bytes of a part of a character are escaped, as surrogates."""
    known = (token for token in set(tokens) if token < tokenizer.size)  # not the head's padding
    return {it: tokenizer.piece(it, control=True).decode(errors="surrogateescape") for it in known}


class GenerationError(ValueError):
    """A row could not go on. `results` holds every row's completion, or None where it has none."""

    results: list[Completion | None]
