"""The CPU's ranking kernels: one task per row, a few sweeps over it, and no sort."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from operator import add

import numpy as np

from jaxgen_kernels.native.call import Argument
from jaxgen_kernels.native.control import loop, repeat, when
from jaxgen_kernels.native.functions import (
    LOG2_E,
    count_lanes,
    each_lane,
    exp2,
    fold,
    log,
    total,
)
from jaxgen_kernels.native.memory import Buffer, Variable, stack
from jaxgen_kernels.native.targets import Target
from jaxgen_kernels.native.threads import parallel
from jaxgen_kernels.native.values import (
    F32,
    F64,
    I32,
    I64,
    Operand,
    Type,
    Value,
    clip,
    constant,
    iota,
    maximum,
    minimum,
    select,
)

CHUNK = 64
"""A row's length is a multiple of this."""
_SHORTLIST = 2048
"""Once no more tokens than this are in doubt, the search for a boundary sweeps only those."""
_TRIALS = 7
"""Boundaries that one sweep tries, which share its exponentials."""
_FLOAT32_RUN = 64
"""Terms that are added in float32 before their sum moves to float64."""
_LOWEST = float(np.finfo(np.float32).min)


@dataclass(frozen=True)
class _Row:
    target: Target
    logits: Buffer
    length: Operand

    @property
    def lanes(self) -> int:
        return 2 * self.target.lanes

    def running(self, initial: float, element: Type = F32) -> Variable:
        """A result in each lane of a sweep."""
        return Variable(constant(initial, element * self.lanes))

    @contextmanager
    def sweep(self) -> Iterator[tuple[Value, Value]]:
        with loop(self.length, step=self.lanes) as start:
            yield start, self.logits[start].load(self.lanes)

    def peak(self) -> Value:
        """Ignores NaN."""
        peaks = self.running(-math.inf)
        with self.sweep() as (_, x):
            peaks.set(maximum(x, peaks))
        return fold(maximum, peaks)

    def extent(self, floor: Value, ceiling: Value) -> tuple[Value, Value, Value]:
        """The least and greatest logit from `floor` to just under `ceiling`, and their count."""
        lows, highs, counts = self.running(math.inf), self.running(-math.inf), self.running(0, I32)
        with self.sweep() as (_, x):
            is_inside = (x >= floor) & (x < ceiling)
            lows.set(minimum(select(is_inside, x, math.inf), lows))
            highs.set(maximum(select(is_inside, x, -math.inf), highs))
            counts.set(select(is_inside, counts + 1, counts))
        return fold(minimum, lows), fold(maximum, highs), total(counts)

    def copy_between(self, low: Value, high: Value, copy: Buffer) -> Value:
        """Copies the logits from `low` to `high`, pads them to a whole chunk, and counts them."""
        count = Variable(0)
        with self.sweep() as (start, x), each_lane((x >= low) & (x <= high)) as lane:
            copy[count].store(self.logits[start + lane].load())
            count.set(count + 1)
        copy[count].store(constant(-math.inf, F32 * CHUNK))
        return count.get()

    def weights(self, x: Value, peak: Value) -> Value:
        return exp2(self.target, (x - peak) * LOG2_E)

    def mass(self, peak: Value, chunk_masses: Buffer | None = None) -> Value:
        """In float64, so that a long tail of small weights is not rounded away."""
        mass = Variable(constant(0, F64))
        with loop(self.length, step=CHUNK) as start:
            part = total(self.weights(self.logits[start].load(CHUNK), peak))
            if chunk_masses is not None:
                chunk_masses[start // CHUNK].store(part)
            mass.set(mass + part.to(F64))
        return mass.get()

    def find(self, logit: Value, skip: Operand = 0) -> Value:
        """The first token with this logit after `skip` others, or else the length."""
        start, left, found = Variable(0), Variable(skip), Variable(self.length)
        with repeat() as leave_if:
            leave_if((start >= self.length) | (left < 0))
            matches = self.logits[start].load(self.lanes).equals(logit)
            count = count_lanes(matches)
            with when(count > left):
                rank = Variable(0)
                with each_lane(matches) as lane:
                    found.set(select(rank.equals(left), start + lane, found))
                    rank.set(rank + 1)
            left.set(left - count)
            start.set(start + self.lanes)
        return found.get()

    def best(self, peak: Value) -> Value:
        return select(peak > -math.inf, self.find(peak), 0)  # never the padding of a broken row


@contextmanager
def _each_row(target: Target, logits: Argument) -> Iterator[tuple[Value, _Row]]:
    with parallel(logits.rows) as index:
        yield index, _Row(target, logits[index], logits.row_shape[0])


@dataclass(frozen=True)
class Summarize:
    target: Target

    def emit(self, logits: Argument, best: Buffer, peak: Buffer, log_total: Buffer) -> None:
        with _each_row(self.target, logits) as (index, row):
            top = row.peak()
            best[index].store(row.best(top).to(I32))
            peak[index].store(top)
            log_total[index].store(log(row.mass(top).to(F32)))


@dataclass(frozen=True)
class Draw:
    target: Target

    def emit(self, logits: Argument, uniform: Buffer, token: Buffer, logprob: Buffer) -> None:
        chunks = logits.row_shape[0] // CHUNK
        with _each_row(self.target, logits) as (index, row):
            peak, share = row.peak(), uniform[index].load()
            with when(share < 0):
                token[index].store(row.best(peak).to(I32))
                logprob[index].store(0.0)
            with when(~(share < 0)):
                chunk_masses, weights = stack(F32, chunks), stack(F32, CHUNK)
                mass = row.mass(peak, chunk_masses)
                chunk, rest = _pass(chunk_masses, chunks, share.to(F64) * mass)
                weights.store(row.weights(row.logits[chunk * CHUNK].load(CHUNK), peak))
                drawn = chunk * CHUNK + _pass(weights, CHUNK, rest)[0]
                token[index].store(drawn.to(I32))
                logprob[index].store(row.logits[drawn].load() - peak - log(mass.to(F32)))


def _pass(masses: Buffer, count: int, goal: Value) -> tuple[Value, Value]:
    """The entry at which the running sum passes `goal`, and how much of the goal it is left.

    If rounding keeps the sum short, that is the last entry with any mass.
    """
    chosen, rest, left = Variable(0), Variable(goal), Variable(goal)
    with loop(count) as index:
        mass = masses[index].load().to(F64)
        is_candidate = (left >= 0) & (mass > 0)
        chosen.set(select(is_candidate, index, chosen))
        rest.set(select(is_candidate, left, rest))
        left.set(left - mass)
    return chosen.get(), rest.get()


@dataclass(frozen=True)
class Keep:
    """Keeps the fewest leading tokens whose weights reach a goal: their masses, or 1 each."""

    target: Target
    by_mass: bool

    def emit(self, logits: Argument, limit: Buffer) -> None:
        with _each_row(self.target, logits) as (index, row):
            goal = limit[index].load().to(F64)
            with when(goal < 1 if self.by_mass else (goal >= 1) & (goal < row.length)):
                peak = row.peak()
                with when((peak - peak).equals(0)):  # finite
                    self._cut(row, peak, goal * row.mass(peak) if self.by_mass else goal)

    def _weights(self, row: _Row, x: Value, peak: Value) -> Value:
        return row.weights(x, peak) if self.by_mass else constant(1, x.type)

    def _cut(self, row: _Row, peak: Value, goal: Value) -> None:
        boundary, above = self._boundary(row, peak, goal)
        ties = (goal - above) / self._weights(row, boundary, peak).to(F64)
        ties = minimum(ties, row.length)  # a NaN becomes the length too
        whole = maximum(0.0, ties).to(I64)
        last = row.find(boundary, maximum(0, whole - (whole.to(F64) >= ties).to(I64)))
        with row.sweep() as (start, x):
            is_late = iota(row.lanes) > (last - start).to(I32)
            dropped = (x < boundary) | x.equals(boundary) & is_late
            row.logits[start].store(select(dropped, -math.inf, x))

    def _boundary(self, row: _Row, peak: Value, goal: Value) -> tuple[Value, Value]:
        """The logit of the last token to keep, and the weight of all larger logits.

        Each round narrows the range from `floor` to just under `ceiling`, which holds that logit.
        """
        floor, ceiling, above = Variable(_LOWEST), Variable(math.inf), Variable(constant(0, F64))
        source, length = Variable(row.logits.address), Variable(row.length)
        searched = _Row(self.target, Buffer(source, F32), length)
        shortlist = stack(F32, _SHORTLIST + CHUNK)
        with repeat() as leave_if:
            low, high, count = searched.extent(floor, ceiling)
            leave_if(low >= high)
            with when((count <= _SHORTLIST) & (length > _SHORTLIST)):
                length.set(row.copy_between(low, high, shortlist))
                source.set(shortlist.address)
            shares = (i / _TRIALS for i in range(1, _TRIALS + 1))
            trials = [clip(low * (1 - share) + high * share, low, high) for share in shares]
            reaches = [above + weight for weight in self._weigh(searched, peak, trials, high)]
            for trial, reach in zip(trials, reaches, strict=True):
                floor.set(select(reach >= goal, maximum(floor, trial), floor))
                is_lower = ~(reach >= goal) & (trial > low) & (trial < ceiling)
                ceiling.set(select(is_lower, trial, ceiling))
                above.set(select(is_lower, reach, above))
        return low, above.get()

    def _weigh(self, row: _Row, peak: Value, trials: list[Value], high: Value) -> list[Value]:
        """The weight of the logits from each trial up to `high`."""
        lanes = self.target.lanes
        sums = [Variable(constant(0, F64)) for _ in trials]
        with loop(row.length, step=_FLOAT32_RUN * lanes) as first:
            parts = [Variable(constant(0, F32 * lanes)) for _ in trials]
            end = minimum(row.length, first + _FLOAT32_RUN * lanes)
            with loop(end, start=first, step=4 * lanes) as start:  # to overlap four exponentials
                x = row.logits[start].load(4 * lanes)
                weight = select(x <= high, self._weights(row, x, peak), 0.0)
                for part, trial in zip(parts, trials, strict=True):
                    part.set(part + fold(add, select(x >= trial, weight, 0.0), lanes))
            for sum, part in zip(sums, parts, strict=True):
                sum.set(sum + total(part).to(F64))
        return [sum.get() for sum in sums]
