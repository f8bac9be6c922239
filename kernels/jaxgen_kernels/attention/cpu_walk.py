"""What the CPU's `attention` kernel and its derivative share: a walk of queries over pages."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from operator import add

from jaxgen_kernels.native.call import Argument
from jaxgen_kernels.native.control import when
from jaxgen_kernels.native.functions import LOG2_E, exp2, fold, tanh, total
from jaxgen_kernels.native.memory import Buffer, stack
from jaxgen_kernels.native.primitives import fma
from jaxgen_kernels.native.targets import Target
from jaxgen_kernels.native.threads import parallel
from jaxgen_kernels.native.values import (
    F32,
    I32,
    Value,
    as_value,
    clip,
    constant,
    iota,
    maximum,
    minimum,
    select,
)
from jaxgen_kernels.pages import PAGE_SIZE

QUERIES_PER_TASK = 24
ROWS_PER_TILE = 6


@dataclass(frozen=True)
class Scoring:
    """Scores are in powers of two, so queries carry `query_factor`."""

    target: Target
    scale: float
    window: int | None
    softcap: float | None

    @property
    def query_factor(self) -> float:
        return self.scale * LOG2_E

    def first_seen(self, position: Value) -> Value:
        return maximum(0, position + 1 - self.window) if self.window else as_value(0)

    def visible(self, scores: Value, newest: Value) -> Value:
        """A page's scores, capped, and -inf where the query at slot `newest` cannot see."""
        if self.softcap is not None:
            cap = self.softcap * LOG2_E
            scores = cap * tanh(self.target, scores * (1 / cap))
        slots, newest = iota(PAGE_SIZE), newest.to(I32)
        seen = slots <= newest
        if self.window:
            seen &= slots > newest - self.window
        return select(seen, scores, -math.inf)


@dataclass
class Tokens:
    """A `Batch` in a kernel. No index in it can lead outside an array."""

    starts: Argument
    rows: Argument
    positions: Buffer
    page_table: Argument

    def start_of(self, row: Value) -> Value:
        return clip(self.starts[row].load_index(), 0, self.rows.rows)

    def live(self) -> Value:
        return self.start_of(self.starts.rows - 1)

    def row_of(self, token: Value) -> Value:
        return clip(self.rows[token].load_index(), 0, self.page_table.rows - 1)

    def position_of(self, token: Value) -> Value:
        capacity = self.page_table.row_shape[0] * PAGE_SIZE
        return clip(self.positions[token].load_index(), 0, capacity - 1)

    def page_of(self, row: Value, number: Value, pool: Argument) -> Value:
        number = minimum(self.page_table.row_shape[0] - 1, number)
        return clip(self.page_table[row, number].load_index(), 0, pool.rows - 1)

    @contextmanager
    def spans(self, most: int, kv_heads: int) -> Iterator[tuple[Value, Value, Value]]:
        """In parallel, the first token, the length and the key head of each span of a row."""
        live = self.live()
        with parallel(kv_heads * live) as task:  # the first token of a span does its work
            token, kv_head = task % live, task // live
            start, end = (self.start_of(self.row_of(token) + i) for i in (0, 1))
            with when(((token - start) % most).equals(0)):
                yield token, clip(minimum(end, live) - token, 1, most), kv_head


class RunningSoftmax:
    """For each of a task's queries, in base two, one page of scores at a time."""

    def __init__(self, target: Target, queries: int) -> None:
        self._target = target
        self.peaks, self._masses = stack(F32, queries), stack(F32, queries, target.lanes)
        self.weights = stack(F32, queries, PAGE_SIZE)
        """Of the latest page, relative to the peak so far."""
        self._decays = stack(F32, queries)

    def start(self, query: Value) -> None:
        self._masses[query].store(constant(0, F32 * self._target.lanes))
        self.peaks[query].store(-1e38)  # finite, so that a page with nothing to see does no harm

    def add(self, query: Value, scores: Value) -> None:
        target, masses = self._target, self._masses[query]
        old_peak = self.peaks[query].load()
        peak = maximum(old_peak, fold(maximum, scores))
        weights, decay = exp2(target, scores - peak), exp2(target, old_peak - peak)
        masses.store(
            fma(target, masses.load(target.lanes), decay, fold(add, weights, target.lanes))
        )
        self.weights[query].store(weights)
        self._decays[query].store(decay)
        self.peaks[query].store(peak)

    def decay(self, query: Value) -> Value:
        """What the latest page's change of the peak does to earlier weights."""
        return self._decays[query].load()

    def mass(self, query: Value) -> Value:
        return total(self._masses[query].load(self._target.lanes))
