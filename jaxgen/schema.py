"""The kinds of value that a sampling field can hold: how each is checked, typed and described."""

import json
import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np


class Kind(Protocol):
    @property
    def valid(self) -> str:
        """The valid values, in words."""

    def clean(self, value: Any) -> Any:
        """The value in its one canonical form. Raises ValueError or TypeError if it is invalid."""


@dataclass(frozen=True)
class Number:
    type: type[int] | type[float]
    low: float
    high: float | None = None
    above_low: bool = False

    @property
    def valid(self) -> str:
        noun = "a whole number" if self.type is int else "a number"
        if self.high is not None:
            return f"{noun} from {self.low} to {self.high}"
        noun = noun.replace("a number", "a finite number")
        return f"{noun} above {self.low}" if self.above_low else f"{noun} of at least {self.low}"

    def holds(self, value: Any) -> Any:
        """Whether a number, or each one in an array, is in range. NaN is not."""
        high = value < math.inf if self.high is None else value <= self.high
        return high & (value > self.low if self.above_low else value >= self.low)

    def clean(self, value: Any) -> int | float:
        value = _scalar(value)
        if not isinstance(value, numbers.Real) or isinstance(value, bool) or not self.holds(value):
            raise ValueError
        if self.type is int:
            return _whole(value)
        value = float(value)
        # The device computes in float32, and flushes subnormal numbers to zero.
        limits = np.finfo(np.float32)
        if abs(value) > float(limits.max) or (self.above_low and value < float(limits.tiny)):
            raise ValueError
        return float(value)


@dataclass(frozen=True)
class Flag:
    valid = "True or False"

    def clean(self, value: Any) -> bool:
        value = _scalar(value)
        if not isinstance(value, bool):
            raise TypeError
        return value


@dataclass(frozen=True)
class Several:
    """One item or a collection of them, kept as a tuple."""

    item: Callable[[Any], Any]
    valid: str
    most: float = math.inf
    fewest: int = 0

    def clean(self, value: Any) -> tuple[Any, ...]:
        value = _scalar(value)
        is_one = isinstance(value, str | Mapping) or not isinstance(value, Iterable)
        items = [value] if is_one else value
        cleaned = tuple(dict.fromkeys(map(self.item, items)))
        if not self.fewest <= len(cleaned) <= self.most:
            raise ValueError
        return cleaned


@dataclass(frozen=True)
class Bias:
    valid = "a mapping from token ids to finite numbers, or to -inf"

    def clean(self, value: Any) -> dict[int, float]:
        if not isinstance(value, Mapping):
            raise TypeError
        finite = Number(float, -math.inf)
        return {
            _ID.clean(token): float(bias) if bias == -math.inf else finite.clean(bias)  # type: ignore[misc]
            for token, bias in value.items()
        }


@dataclass(frozen=True)
class Text:
    """A string, or anything that `written` turns into one."""

    written: Callable[[Any], str]
    valid: str

    def clean(self, value: Any) -> str:
        return self.written(value)


@dataclass(frozen=True)
class Field:
    kind: Kind
    neutral: Any
    """The value that changes nothing."""
    meaning: str
    hint: str = ""
    """What someone who gave an invalid value probably needs to hear."""

    def clean(self, name: str, value: Any) -> Any:
        try:
            return self.kind.clean(value)
        except (ValueError, TypeError, OverflowError, RecursionError, NotImplementedError):
            message = f"{name} must be {self.kind.valid}, not {value!r:.80}. {self.hint}"
            raise ValueError(message.strip()) from None


def whole_number(name: str, value: Any, low: int, high: int | None = None) -> int:
    number: int = Field(Number(int, low, high), None, "").clean(name, value)
    return number


def expect(name: str, value: Any, kind: type, remedy: str) -> None:
    if not isinstance(value, kind):
        found = type(value).__name__
        raise ValueError(f"{name} must be of type {kind.__name__}, not {found}. {remedy}")


_ID = Number(int, 0)
MOST_STOP_STRINGS, LONGEST_STOP_STRING = 256, 1024


def token(value: Any) -> int | str:
    return value if isinstance(value, str) else int(_ID.clean(value))


def with_integer_keys(bias: Mapping[str, Any]) -> dict[int | str, Any]:
    """For a `logit_bias` from JSON, whose keys are strings. Other keys stay, to be refused."""
    return {int(k) if k.isdecimal() and len(k) < 20 else k: v for k, v in bias.items()}


def text(value: Any) -> str:
    if not isinstance(value, str) or not value.encode():  # which fails on a lone surrogate
        raise ValueError
    return value


def stop_string(value: Any) -> str:
    if len(text(value).encode()) > LONGEST_STOP_STRING:
        raise ValueError
    return text(value)


def json_object(value: Any) -> str:
    """As JSON text, which no later change to the caller's dict can reach."""
    value = json.loads(value) if isinstance(value, str) else value
    if not isinstance(value, Mapping):
        raise TypeError
    return text(json.dumps(dict(value), ensure_ascii=False, allow_nan=False))


def _scalar(value: Any) -> Any:
    """A NumPy or JAX scalar as a Python one."""
    return value.item() if getattr(value, "shape", None) == () else value


def _whole(value: Any) -> int:
    if value != int(value):
        raise ValueError
    return int(value)
