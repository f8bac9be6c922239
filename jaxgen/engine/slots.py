"""Creates the engine's `DecodeState` on the device, and writes the slots that changed.

Updates have a few fixed sizes, padded with the slot -1, so they compile to a few small programs.
"""

import enum
import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int, Shaped

from jaxgen.engine.sequence import SequenceState, SlotUpdates
from jaxgen.finish import Finish
from jaxgen.pure.buckets import select_bucket
from jaxgen.pure.rows import NOTHING, History, Settings
from jaxgen.pure.step import DecodeState, TokenMasks
from jaxgen_kernels.pages import PAGE_SIZE
from jaxgen_models.sharding.shares import DATA
from jaxgen_models.sharding.spmd import ROWS, SAME, on_shards
from jaxgen_models.weights import AnyMesh

_ENTRY_COUNTS = (256, 8192)
_ROW_COUNT = 32
_VACANT = Finish.LENGTH
_ALL_ALLOWED = 0xFF


class _Field(enum.IntEnum):
    """The int32 arrays of a `DecodeState`."""

    TOKENS = 0
    LENGTHS = 1
    PROMPT_LENGTHS = 2
    FINISH = 3
    CACHED_LENGTHS = 4
    PAGE_TABLE = 5


@partial(jax.jit, static_argnums=(0, 1, 2))
def create_slots(
    mesh: AnyMesh | None,
    num_slots: int,
    capacity: int,
    settings: Settings,
    previous: DecodeState | None = None,
) -> DecodeState:
    """Returns a state without a cache: `num_slots` vacant slots per replica, like `settings`' row.

    The contents of a `previous` state, which must be no wider, are copied into it.
    """

    def copy_array(new: Array, old: Array) -> Array:
        return lax.dynamic_update_slice(new, old, (0,) * old.ndim)

    def create(settings: Settings, previous: DecodeState | None) -> DecodeState:
        zeros = jnp.zeros(num_slots, jnp.int32)
        state = DecodeState(
            history=History(jnp.zeros((num_slots, capacity), jnp.int32), zeros, zeros),
            settings=settings.map(lambda row: jnp.broadcast_to(row, (num_slots, *row.shape[1:]))),
            keys=None,  # type: ignore[arg-type]
            finish=zeros + int(_VACANT),
            cached_lengths=zeros,
            page_table=jnp.zeros((num_slots, -(-capacity // PAGE_SIZE)), jnp.int32),
            cache=(),
        )
        return state if previous is None else jax.tree.map(copy_array, state, previous)

    return on_shards(mesh, create, (SAME, ROWS), ROWS)(settings, previous)


@partial(jax.jit, static_argnums=(0, 1, 2))
def create_masks(mesh: AnyMesh | None, num_slots: int, vocab_size: int) -> TokenMasks:
    def create() -> TokenMasks:
        bits = jnp.full((num_slots, -(-vocab_size // 8)), _ALL_ALLOWED, jnp.uint8)
        return TokenMasks(jnp.zeros(num_slots, bool), bits)

    return on_shards(mesh, create, (), ROWS)()


def write_progress(mesh: AnyMesh | None, state: DecodeState, updates: SlotUpdates) -> DecodeState:
    """Writes the tokens, lengths, finish codes and pages in `updates`. `state` is donated."""
    if not (segments := list(_list_segments(updates))):
        return state
    lengths = np.array([len(values) for *_, values in segments])
    headers = np.array([segment[:3] for segment in segments]).repeat(lengths, axis=0)
    headers[:, 2] += np.arange(len(headers)) - (lengths.cumsum() - lengths).repeat(lengths)
    values = itertools.chain.from_iterable(values for *_, values in segments)
    entries = np.column_stack([headers, np.fromiter(values, np.int32, len(headers))])
    for start in range(0, len(entries), _ENTRY_COUNTS[-1]):
        chunk = entries[start : start + _ENTRY_COUNTS[-1]].astype(np.int32)
        size = select_bucket(_ENTRY_COUNTS, len(chunk))
        state = _write_entries(mesh, state, pad_array(chunk, (size, 4)))
    return state


def write_masks(
    mesh: AnyMesh | None, masks: TokenMasks, sequences: dict[int, SequenceState | None]
) -> TokenMasks:
    """Sets each slot's mask from its sequence's constraint, or clears it. `masks` is donated."""
    width = masks.bits.shape[1]
    is_enabled = np.zeros(len(sequences), bool)
    bits = np.full((len(sequences), width), _ALL_ALLOWED, np.uint8)
    for row, sequence in enumerate(sequences.values()):
        if sequence and (constraint := sequence.request.constraint):
            packed = np.packbits(constraint.mask, bitorder="little")[:width]
            is_enabled[row], bits[row, : len(packed)] = True, packed
    return write_rows(mesh, masks, list(sequences), TokenMasks(is_enabled, bits))  # type: ignore[arg-type]


def write_rows[Arrays](
    mesh: AnyMesh | None, arrays: Arrays, slots: Sequence[int], rows: Arrays
) -> Arrays:
    """Scatters the NumPy `rows` to `slots` of the donated `arrays`, padding narrower rows."""

    def take_chunk(start: int, source: np.ndarray, target: Array) -> np.ndarray:
        return pad_array(source[start : start + _ROW_COUNT], (_ROW_COUNT, *target.shape[1:]))

    for start in range(0, len(slots), _ROW_COUNT):
        indices = pad_array(np.array(slots[start : start + _ROW_COUNT], np.int32), (_ROW_COUNT,))
        chunk = jax.tree.map(partial(take_chunk, start), rows, arrays)
        arrays = _scatter_rows(mesh, arrays, indices, chunk)
    return arrays


def warm_up_updates(mesh: AnyMesh | None, state: DecodeState) -> DecodeState:
    """Compiles the update programs by writing nothing. `state` is donated."""
    for size in _ENTRY_COUNTS:
        state = _write_entries(mesh, state, np.full((size, 4), NOTHING, np.int32))
    rows = state.settings.map(lambda array: np.zeros((1, *array.shape[1:]), array.dtype))
    return state.replace(settings=write_rows(mesh, state.settings, [NOTHING], rows))


def pad_array(array: Shaped[Any, "..."], shape: tuple[int, ...]) -> np.ndarray:
    """Pads with -1, which marks an unused slot as well as an unused entry of a setting's list."""
    padded = np.full(shape, np.array(NOTHING).astype(array.dtype))
    padded[tuple(map(slice, array.shape))] = array
    return padded


def _list_segments(updates: SlotUpdates) -> Iterator[tuple[_Field, int, int, Sequence[int]]]:
    """Yields the field, slot, first column and values of each run of elements to write."""
    for slot in set(updates.vacated_slots) - {sequence.slot for sequence in updates.admitted}:
        yield _Field.FINISH, slot, 0, [_VACANT]
    for sequence in updates.admitted:
        yield _Field.TOKENS, sequence.slot, 0, sequence.request.tokens
        yield _Field.PROMPT_LENGTHS, sequence.slot, 0, [sequence.request.prompt_length]
        yield _Field.CACHED_LENGTHS, sequence.slot, 0, [sequence.allocation.num_cached_tokens]
    for sequence in updates.resumed:
        start = sequence.allocation.num_cached_tokens
        yield _Field.TOKENS, sequence.slot, start, sequence.request.tokens[start:]
    for sequence in updates.admitted + updates.resumed:
        yield _Field.LENGTHS, sequence.slot, 0, [len(sequence.request.tokens)]
        yield _Field.FINISH, sequence.slot, 0, [Finish.RUNNING]
    for sequence in updates.admitted + updates.extended:
        yield _Field.PAGE_TABLE, sequence.slot, 0, sequence.allocation.pages


def _write_entries(mesh: AnyMesh | None, state: DecodeState, entries: np.ndarray) -> DecodeState:
    """Leaves the settings and the cache out of the call, whose cost grows with its arrays."""
    written: DecodeState = _scatter_entries(mesh, state.replace(settings=None, cache=()), entries)
    return written.replace(settings=state.settings, cache=state.cache)


@partial(jax.jit, static_argnums=0, donate_argnums=1)
def _scatter_entries(
    mesh: AnyMesh | None, slots: DecodeState, entries: Int[Any, "entries 4"]
) -> DecodeState:
    """Each entry is a `_Field`, a slot, a column and a value."""

    def write(state: DecodeState, entries: Array) -> DecodeState:
        fields, indices, columns, values = entries.T

        def write_field(field: _Field, array: Array) -> Array:
            rows = _localize_slots(mesh, jnp.where(fields == field, indices, -1), len(array))
            return array.at[(rows, columns)[: array.ndim]].set(values, mode="drop")

        history = History(
            write_field(_Field.TOKENS, state.history.tokens),
            write_field(_Field.LENGTHS, state.history.lengths),
            write_field(_Field.PROMPT_LENGTHS, state.history.prompt_lengths),
        )
        written: DecodeState = state.replace(
            history=history,
            finish=write_field(_Field.FINISH, state.finish),
            cached_lengths=write_field(_Field.CACHED_LENGTHS, state.cached_lengths),
            page_table=write_field(_Field.PAGE_TABLE, state.page_table),
        )
        return written

    return on_shards(mesh, write, (ROWS, SAME), ROWS)(slots, entries)


@partial(jax.jit, static_argnums=0, donate_argnums=1)
def _scatter_rows(mesh: AnyMesh | None, arrays: Any, slots: Int[Any, " rows"], rows: Any) -> Any:
    def scatter(arrays: Any, slots: Array, rows: Any) -> Any:
        def scatter_array(array: Array, values: Array) -> Array:
            return array.at[_localize_slots(mesh, slots, len(array))].set(values, mode="drop")

        return jax.tree.map(scatter_array, arrays, rows)

    return on_shards(mesh, scatter, (ROWS, SAME, SAME), ROWS)(arrays, slots, rows)


def _localize_slots(mesh: AnyMesh | None, slots: Array, num_slots: int) -> Array:
    """Indices within this replica. Padding and the other replicas' slots are out of bounds."""
    local = slots if mesh is None else slots - lax.axis_index(DATA) * num_slots
    return jnp.where(local < 0, num_slots, local)
