"""What the pure functions know of each row: its settings and its tokens."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import reduce
from itertools import chain
from operator import attrgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Int, Shaped, UInt8

from jaxgen.schema import Number
from jaxgen.settings import FIELDS, Sampling, seed_offsets

NO_LIMIT = np.iinfo(np.int32).max
NOTHING = -1
"""Pads lists of token ids, and strings of bytes."""

# A seed is too wide for one array element.
_NUMBERS = {n: f.kind for n, f in FIELDS.items() if isinstance(f.kind, Number) and n != "seed"}
_DEFAULTS = {"max_tokens": NO_LIMIT, "logprobs": 0}


class History(struct.PyTreeNode):
    """Each row's prompt and then its output, from the left. What follows is never read."""

    tokens: Int[Array, "buffer_rows capacity"]
    lengths: Int[Array, " rows"]
    prompt_lengths: Int[Array, " rows"]
    row_indices: Int[Array, " rows"] | None = None
    """If given, row `i` reads `tokens[row_indices[i]]`, so a step never copies the token buffer."""

    @classmethod
    def of(
        cls, prompts: Int[Array, "rows length"], lengths: Int[Array, " rows"], room: int = 0
    ) -> "History":
        """Right-padded prompts, with `room` for that many more tokens."""
        prompts, lengths = jnp.asarray(prompts, jnp.int32), jnp.asarray(lengths, jnp.int32)
        check_rows(prompts, lengths)
        return cls(jnp.pad(prompts, ((0, 0), (0, room))), lengths, lengths)

    @property
    def generated(self) -> Int[Array, " rows"]:
        return self.lengths - self.prompt_lengths

    def get_row_indices(self) -> Int[Array, " rows"]:
        """The row of `tokens` that each row reads."""
        return jnp.arange(len(self.lengths)) if self.row_indices is None else self.row_indices

    def gather_rows(self) -> "History":
        """The equivalent history without `row_indices`."""
        if self.row_indices is None:
            return self
        return History(self.tokens[self.row_indices], self.lengths, self.prompt_lengths)

    def append(self, token: Int[Array, " rows"], where: Bool[Array, " rows"] | bool = True) -> Any:
        positions = jnp.where(where, self.lengths, self.tokens.shape[1])
        tokens = self.tokens.at[self.get_row_indices(), positions].set(token, mode="drop")
        return self.replace(tokens=tokens, lengths=self.lengths + where)


class Pieces(struct.PyTreeNode):
    """The bytes of every token, end to end."""

    text: UInt8[Array, " bytes"]
    starts: Int[Array, " vocab+1"]
    longest: int = struct.field(pytree_node=False)

    @classmethod
    def of(cls, pieces: Sequence[bytes]) -> "Pieces":
        sizes = np.fromiter(map(len, pieces), np.int32)
        text, starts = np.frombuffer(b"".join(pieces), np.uint8), np.cumsum(np.pad(sizes, (1, 0)))
        return cls(jnp.asarray(text), jnp.asarray(starts, jnp.int32), int(sizes.max()))


class Settings(struct.PyTreeNode):
    """`Sampling` as arrays with a row each. They are data, so changing them compiles nothing.

    `settings["top_p"]` reads an array, and `settings.set(top_p=...)` replaces it.
    """

    per_row: Mapping[str, Shaped[Array, "rows ..."]]
    pieces: Pieces | None = None
    """Present only if some row has stop strings."""
    vocab_size: int | None = struct.field(pytree_node=False, default=None)
    """Ids from here on are padding in the output head, and are never sampled."""
    gaps: tuple[range, ...] = struct.field(pytree_node=False, default=())
    """Nor are these, which lie between tokens."""

    @classmethod
    def of(
        cls,
        samplings: Sampling | Sequence[Sampling],
        *,
        pieces: Callable[[], Pieces] | None = None,
        vocab_size: int | None = None,
        gaps: tuple[range, ...] = (),
    ) -> "Settings":
        """Fields left out are neutral. `lm.settings` adds recommendations and the stop set.

        A single row serves a batch of any size.
        """
        listed = [samplings] if isinstance(samplings, Sampling) else samplings
        stop_tokens, biases, stops = (
            [getattr(sampling, name) or () for sampling in listed]
            for name in ("stop_tokens", "logit_bias", "stop")
        )
        if any(isinstance(token, str) for token in set(chain.from_iterable(stop_tokens))):
            raise ValueError("Stop tokens given as strings need a tokenizer: use lm.settings.")
        if field := next(filter(None, (sampling.constraint for sampling in listed)), None):
            raise ValueError(
                f"{field} is followed on the host, so it cannot be a setting of the pure "
                "functions. Use lm.generate, or give sample the mask of a jaxgen.Constraint."
            )
        per_row: dict[str, Any] = {name: _build_number_array(listed, name) for name in _NUMBERS}
        per_row["seeded"] = np.array([sampling.seed is not None for sampling in listed])
        seeds = np.array([sampling.seed or 0 for sampling in listed], ">u8")
        per_row["seed"] = seeds.view(">u4").reshape(-1, 2).astype(np.uint32)  # High word first.
        per_row["stop_tokens"] = _build_table(stop_tokens, 64, np.int32)
        per_row["bias_tokens"] = _build_table(biases, 512, np.int32)
        per_row["bias"] = _build_table([it and it.values() for it in biases], 512, np.float32)
        if not any(stops):
            return cls(per_row, None, vocab_size, gaps)
        if pieces is None:
            raise ValueError("Stop strings need a tokenizer: use lm.settings.")
        count = _select_bucket(max(map(len, stops)), 8)
        strings = [s.encode() for row in stops for s in (*row, *[""] * count)[:count]]
        per_row["stop"] = _align_right(strings, 32).reshape(len(listed), count, -1)
        return cls(per_row, pieces(), vocab_size, gaps)

    def __getitem__(self, name: str) -> Shaped[Array, "rows ..."]:
        return self.per_row[name]

    def set(self, **numbers: Any) -> "Settings":
        """A copy with these numbers, which may be traced: one for all rows, or one for each."""
        changed = dict(self.per_row)
        for name, value in numbers.items():
            if name not in _NUMBERS:
                raise ValueError(f"Cannot set {name}; the numbers are {', '.join(_NUMBERS)}.")
            given = jnp.atleast_1d(jnp.asarray(value))
            changed[name] = given.astype(self[name].dtype)
            if _NUMBERS[name].type is int:  # a fraction or a NaN must not round to a valid value
                changed[name] = jnp.where(changed[name] == given, changed[name], -NO_LIMIT)
        return self.replace(per_row=changed)

    def for_rows(self, rows: int) -> "Settings":
        """A single row repeated, each copy with a seed of its own."""
        if sizes := {len(array) for array in self.per_row.values()} - {1, rows}:
            raise ValueError(f"There are settings for {sizes.pop()} rows, but {rows} rows.")
        spread = self.map(lambda array: jnp.broadcast_to(array, (rows, *array.shape[1:])))
        if len(self["seed"]) == rows:
            return spread
        seeds = spread["seed"] ^ seed_offsets(np.arange(rows))
        return spread.replace(per_row={**spread.per_row, "seed": seeds})

    def map(self, function: Callable[[Any], Any]) -> "Settings":
        return self.replace(per_row=jax.tree.map(function, self.per_row))

    def are_valid(self) -> Bool[Array, " rows"]:
        in_range = [kind.holds(self[name]) for name, kind in _NUMBERS.items()]
        return reduce(jnp.logical_and, in_range, self["min_tokens"] <= self["max_tokens"])


def check_rows(tokens: Int[Array, "rows length"], lengths: Int[Array, " rows"] | None) -> None:
    for name, given in ("tokens", tokens), ("lengths", lengths):
        if isinstance(given, list | tuple):
            raise ValueError(f"{name} must be an array. Pass jnp.array({name}).")
    if np.ndim(tokens) != 2:
        raise ValueError(f"tokens must have the shape [rows, length], not {np.shape(tokens)}.")
    if lengths is not None and np.shape(lengths) != (len(tokens),):
        raise ValueError(f"lengths must have the shape ({len(tokens)},), not {np.shape(lengths)}.")


def _build_number_array(samplings: Sequence[Sampling], name: str) -> np.ndarray:
    default = _DEFAULTS.get(name, FIELDS[name].neutral)
    values = [default if value is None else value for value in map(attrgetter(name), samplings)]
    if _NUMBERS[name].type is float:
        return np.array(values, np.float32)
    if max(values) > NO_LIMIT:
        values = [min(value, NO_LIMIT) for value in values]
    return np.array(values, np.int32)


def _select_bucket(size: int, min_size: int) -> int:
    """Lists are padded to one of a few sizes, so that a new length rarely means a new shape."""
    bucket = min_size
    while bucket < size:
        bucket *= 4
    return bucket


def _build_table(lists: Sequence[Collection[Any]], min_width: int, dtype: type) -> np.ndarray:
    """A row for each list, padded on the right with `NOTHING`."""
    lengths = np.fromiter(map(len, lists), np.int32)
    max_length = int(lengths.max())
    table: np.ndarray = np.full((len(lists), _select_bucket(max_length, min_width)), NOTHING, dtype)
    is_filled = np.arange(max_length) < lengths[:, None]
    table[:, :max_length][is_filled] = np.fromiter(chain.from_iterable(lists), dtype)
    return table


def _align_right(strings: Sequence[bytes], min_width: int) -> np.ndarray:
    lengths = np.fromiter(map(len, strings), np.int32)
    width = _select_bucket(int(lengths.max()), min_width)
    table = np.full((len(strings), width), NOTHING, np.int16)
    filled = np.arange(table.shape[1], 0, -1) <= lengths[:, None]
    table[filled] = np.frombuffer(b"".join(strings), np.uint8)
    return table
