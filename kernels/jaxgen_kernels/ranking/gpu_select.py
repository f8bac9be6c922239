"""Exact top-k and top-p cutoffs on a GPU, by histogram selection.

Tokens have integer weights: 1 for top-k, and fixed-point probabilities for top-p. Integer atomics
are associative, so the result is deterministic. One pass builds a histogram of the weights over an
interval of logits, and another collects the bin that contains the cutoff. If that bin exceeds
`MAX_CANDIDATES`, its extent is the next interval; equal logits are binned by chunk instead.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxgen_kernels.mosaic import plgpu
from jaxgen_kernels.mosaic.ptx import Ref
from jaxgen_kernels.mosaic.simt import BLOCK_SIZE
from jaxgen_kernels.ranking.gpu_row import CHUNK_SIZE, FLOAT_MAX, Cutoff, Row, find_crossing

MAX_CANDIDATES = CHUNK_SIZE
_BINS_PER_THREAD = 4
_BIN_COUNT = _BINS_PER_THREAD * BLOCK_SIZE
_INITIAL_SPAN = 64.0
"""The first histogram resolves this range below the maximum; its last bin takes the rest."""
_MIN_SPAN = 1e-34
"""A narrower interval would overflow the bin scale, and is treated as equal logits."""
_MAX_ROUNDS = 32
"""Each round divides the span by `_BIN_COUNT`, so 24 rounds cover the range of float32."""
_BISECTION_STEPS = 9
_UNROLL = 4


class SelectionScratch(NamedTuple):
    histogram: Ref
    logits: Ref
    tokens: Ref
    weights: Ref
    candidate_count: Ref
    minima: Ref
    maxima: Ref
    """With `minima`, the extent of the logits that each thread has collected."""

    @classmethod
    def get_scratch_type(cls) -> "SelectionScratch":
        return cls(
            histogram=plgpu.SMEM((_BIN_COUNT,), jnp.int32),
            logits=plgpu.SMEM((MAX_CANDIDATES,), jnp.float32),
            tokens=plgpu.SMEM((MAX_CANDIDATES,), jnp.int32),
            weights=plgpu.SMEM((MAX_CANDIDATES,), jnp.int32),
            candidate_count=plgpu.SMEM((4,), jnp.int32),
            minima=plgpu.SMEM((BLOCK_SIZE,), jnp.float32),
            maxima=plgpu.SMEM((BLOCK_SIZE,), jnp.float32),
        )


class Candidate(NamedTuple):
    """In thread `i`, the collected token `i`."""

    exists: Array
    logit: Array
    token: Array
    rank: Array
    preceding_weight: Array


class _Interval(NamedTuple):
    low: Array
    high: Array
    span: Array

    def contains(self, logits: Array) -> Array:
        return (logits >= self.low) & (logits <= self.high)

    def get_bin(self, chunk: Array, logits: Array) -> Array:
        """Non-decreasing in rank."""
        scale = (_BIN_COUNT - 1) / self.span
        position = jnp.minimum((self.high - logits) * scale, _BIN_COUNT - 1)
        # Adding 2**23 rounds to an integer at the full rate, which a conversion does not have.
        index = lax.bitcast_convert_type(position + 2.0**23, jnp.int32) & (_BIN_COUNT - 1)
        return jnp.where(self.span > _MIN_SPAN, index, chunk)


@dataclass(frozen=True)
class Selector:
    row: Row
    scratch: SelectionScratch
    peak: Array

    def estimate_top_k_bound(self, count: Array, default: float) -> Array:
        """A logit that `count` tokens reach, from the chunk maxima, or else `default`."""
        maxima = self.row.load_maxima()

        def bisect(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            bound, trial, step = state
            is_reached = self.row.block.count_threads(maxima >= trial) >= count
            next_trial = jnp.where(is_reached, trial + step, trial - step)
            return jnp.where(is_reached, trial, bound), next_trial, step * 0.5

        initial = (
            jnp.float32(default),
            self.peak - _INITIAL_SPAN / 2,
            jnp.float32(_INITIAL_SPAN / 4),
        )
        bound: Array = lax.fori_loop(0, _BISECTION_STEPS, bisect, initial)[0]
        return bound

    def find_cutoff(self, low: Array, target: Array, weigh: Callable[[Array], Array]) -> Cutoff:
        """The token at which the running sum of `weigh(logits)`, in rank order, exceeds `target`.

        Only logits of at least `low` count. If their sum is too small, it is the last of them.
        """
        block, scratch = self.row.block, self.scratch
        State = tuple[Array, _Interval, Array, Array]

        def run_round(state: State) -> State:
            index, interval, target, _ = state
            selected, target = self._select_bin(interval, target, weigh)

            def is_relevant(chunk: Array, maximum: Array) -> Array:
                first_bin = interval.get_bin(chunk, jnp.minimum(maximum, interval.high))
                return (maximum >= interval.low) & (first_bin <= selected)

            def is_selected(chunk: Array, logits: Array) -> Array:
                return interval.contains(logits) & (interval.get_bin(chunk, logits) == selected)

            count = self.collect(is_relevant, is_selected)
            interval = lax.cond(count > MAX_CANDIDATES, self._measure_extent, lambda: interval)
            return index + 1, interval, target, count

        def should_continue(state: State) -> Array:
            return (state[0] < _MAX_ROUNDS) & (state[3] > MAX_CANDIDATES)

        interval = _Interval(low, self.peak, jnp.minimum(self.peak - low, _INITIAL_SPAN))
        initial = jnp.int32(0), interval, target, jnp.int32(MAX_CANDIDATES + 1)
        _, _, target, count = lax.while_loop(should_continue, run_round, initial)

        count = jnp.minimum(count, MAX_CANDIDATES)
        weight = weigh(block.load(scratch.logits, block.thread, block.thread < count))
        candidate = self.rank_candidates(count, weight)
        has_crossed = (candidate.preceding_weight + weight > target) | (candidate.rank == count - 1)
        is_cutoff = candidate.exists & (candidate.preceding_weight <= target) & has_crossed
        return Cutoff(*block.broadcast([candidate.logit, candidate.token], is_cutoff))

    def collect(
        self,
        is_relevant: Callable[[Array, Array], Array],
        is_selected: Callable[[Array, Array], Array],
    ) -> Array:
        """Counts the tokens that `is_selected(chunk, logits)`, and stores `MAX_CANDIDATES`."""
        row, block, scratch = self.row, self.row.block, self.scratch
        extents = (scratch.minima, lax.min, math.inf), (scratch.maxima, lax.max, -math.inf)
        for ref, _, identity in extents:
            block.store(ref, block.thread, identity)
        block.store(scratch.candidate_count, 0, 0, block.thread == 0)
        block.synchronize()

        def append(chunk: Array, logits: Array, where: Array) -> None:
            matches = is_selected(chunk, logits)
            has_match = where & row.reduce_thread(lax.bitwise_or, matches)

            @block.when(has_match)
            def _() -> None:
                increments = matches.astype(jnp.int32)
                count = row.reduce_thread(lax.add, increments)
                index = block.update_atomically("add", scratch.candidate_count, 0, count, has_match)
                entries = map(block.unstack, (increments, logits, row.get_tokens(chunk)))
                for increment, logit, token in zip(*entries, strict=True):
                    is_stored = has_match & (increment > 0) & (index < MAX_CANDIDATES)
                    block.store(scratch.logits, index, logit, is_stored)
                    block.store(scratch.tokens, index, token, is_stored)
                    index += increment
                for ref, operator, identity in extents:
                    extreme = row.reduce_thread(operator, jnp.where(matches, logits, identity))
                    extreme = operator(extreme, block.load(ref, block.thread))
                    block.store(ref, block.thread, extreme, has_match)

        row.scan_chunks(is_relevant, append)
        return block.to_scalar(block.load(scratch.candidate_count, 0))

    def rank_candidates(self, count: Array, weight: Array) -> Candidate:
        """Compares all pairs of the `count` collected tokens."""
        block, scratch = self.row.block, self.scratch
        exists = block.thread < count
        logit, token = (
            block.load(x, block.thread, exists) for x in (scratch.logits, scratch.tokens)
        )
        block.store(scratch.weights, block.thread, weight, exists)
        block.synchronize()

        def compare(step: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
            (rank, preceding_weight), first = sums, step * _UNROLL
            refs = scratch.logits, scratch.tokens, scratch.weights
            others = zip(*(block.load_vector(ref, first, _UNROLL) for ref in refs), strict=True)
            for offset, (other_logit, other_token, other_weight) in enumerate(others):
                precedes = Cutoff(logit, token - 1).keeps(other_logit, other_token)
                precedes &= first + offset < count
                rank += precedes.astype(jnp.int32)
                preceding_weight += jnp.where(precedes, other_weight, 0)
            return rank, preceding_weight

        step_count = block.to_scalar(jnp.where(exists, lax.div(count + _UNROLL - 1, _UNROLL), 0))
        zero = block.to_per_thread(jnp.int32(0))
        return Candidate(exists, logit, token, *lax.fori_loop(0, step_count, compare, (zero, zero)))

    def _select_bin(
        self, interval: _Interval, target: Array, weigh: Callable[[Array], Array]
    ) -> tuple[Array, Array]:
        """The bin at which the running weight exceeds `target`, and the remainder of `target`."""
        block, histogram = self.row.block, self.scratch.histogram
        block.store_vector(histogram, block.thread * _BINS_PER_THREAD, [0] * _BINS_PER_THREAD)
        block.synchronize()

        def accumulate(chunk: Array, logits: Array, where: Array) -> None:
            is_counted = interval.contains(logits) & where
            entries = map(
                block.unstack, (interval.get_bin(chunk, logits), weigh(logits), is_counted)
            )
            for entry in zip(*entries, strict=True):
                block.update_atomically("add", histogram, *entry)

        self.row.scan_chunks(lambda _, maximum: maximum >= interval.low, accumulate)

        def load_bins(thread: Array) -> list[Array]:
            return block.load_vector(histogram, thread * _BINS_PER_THREAD, _BINS_PER_THREAD)

        thread, target = find_crossing(block, sum(load_bins(block.thread), jnp.int32(0)), target)
        selected, remainder = jnp.int32(0), target
        for offset, weight in enumerate(map(block.to_scalar, load_bins(thread))):
            is_candidate = (weight > 0) & (target >= 0)
            selected = jnp.where(is_candidate, offset, selected)
            remainder = jnp.where(is_candidate, target, remainder)
            target -= weight
        return thread * _BINS_PER_THREAD + selected, remainder

    def _measure_extent(self) -> _Interval:
        block = self.row.block
        low = block.reduce(lax.min, block.load(self.scratch.minima, block.thread))
        high = block.reduce(lax.max, block.load(self.scratch.maxima, block.thread))
        return _Interval(low, high, jnp.minimum(high - low, FLOAT_MAX))
