"""One row of logits as a GPU thread block reads it: in chunks, through a copy-on-write overlay.

A warp processes one chunk at a time, 16 logits per thread. The maximum and the mass of each chunk
are kept in shared memory, so later passes skip the chunks that cannot matter.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array

from jaxgen_kernels.mosaic import plgpu
from jaxgen_kernels.mosaic.ptx import Ref
from jaxgen_kernels.mosaic.simt import BLOCK_SIZE, WARP_COUNT, WARP_SIZE, Operator, ThreadBlock

VECTOR_SIZE = 4
"""Logits per load instruction, and the granularity of the overlay."""
SEGMENT_SIZE = WARP_SIZE * VECTOR_SIZE
"""Logits that one warp loads at once. One word of `Overlay.flags` covers them."""
_SEGMENTS_PER_CHUNK = 4
CHUNK_SIZE = _SEGMENTS_PER_CHUNK * SEGMENT_SIZE
MAX_VOCAB_SIZE = BLOCK_SIZE * CHUNK_SIZE
"""Block-wide operations assign one thread to each chunk."""

LOG2_E = math.log2(math.e)
FLOAT_MAX = float(np.finfo(np.float32).max)


class Overlay(NamedTuple):
    """The edited vectors of a row. The input logits are never written."""

    values: Ref
    """In global memory, indexed by token. Only the flagged vectors are initialized."""
    flags: Ref
    """In shared memory, one bit per vector."""


class ChunkSummaries(NamedTuple):
    maxima: Ref
    masses: Ref
    """Relative to the chunk's maximum."""

    @classmethod
    def get_scratch_type(cls) -> "ChunkSummaries":
        return cls(*[plgpu.SMEM((BLOCK_SIZE,), jnp.float32)] * 2)


class Cutoff(NamedTuple):
    """The last token that is kept, in the order of descending logit and then ascending id."""

    logit: Array
    token: Array

    @classmethod
    def at_logit(cls, logit: ArrayLike) -> "Cutoff":
        return cls(jnp.float32(logit), jnp.int32(MAX_VOCAB_SIZE))

    def keeps(self, logit: Array, token: Array) -> Array:
        return (logit > self.logit) | ((logit == self.logit) & (token <= self.token))

    def intersect(self, other: "Cutoff") -> "Cutoff":
        is_stricter = self.keeps(*other)
        return Cutoff(*(jnp.where(is_stricter, x, y) for x, y in zip(other, self, strict=True)))


@dataclass(frozen=True)
class Row:
    block: ThreadBlock
    logits: Ref
    summaries: ChunkSummaries
    overlay: Overlay | None = None
    cutoff: Cutoff | None = None
    """`scan_chunks` reads the tokens after it as -inf."""

    @property
    def vocab_size(self) -> int:
        return int(self.logits.shape[0])

    @property
    def chunk_count(self) -> int:
        return -(-self.vocab_size // CHUNK_SIZE)

    def load_logit(self, token: Array, where: ArrayLike) -> Array:
        return self._load(token, 1, where, self._is_edited(token, where))[0]

    def load_vector(self, first_token: Array, where: ArrayLike) -> list[Array]:
        return self._load(first_token, VECTOR_SIZE, where, self._is_edited(first_token, where))

    def load_chunk(self, chunk: Array, where: Array) -> Array:
        """This thread's logits of `chunk`, or -inf."""
        first_token, logits = self._get_first_token(chunk), []
        for segment, flags in enumerate(self._load_flags(chunk, where)):
            is_edited = None if flags is None else (flags & (1 << self.block.lane)) != 0
            logits += self._load(
                first_token + segment * SEGMENT_SIZE, VECTOR_SIZE, where, is_edited
            )
        return self.block.stack(logits)

    def get_tokens(self, chunk: Array) -> Array:
        """The ids that correspond to `load_chunk(chunk)`."""
        segments = range(0, CHUNK_SIZE, SEGMENT_SIZE)
        offsets = [jnp.int32(start + n) for start in segments for n in range(VECTOR_SIZE)]
        return self.block.stack(offsets) + self._get_first_token(chunk)

    def has_edits(self, chunk: Array, where: Array) -> Array:
        if self.overlay is None:
            return jnp.bool(False)
        flags: Array = reduce(jnp.bitwise_or, self._load_flags(chunk, where))
        return flags != 0

    def reduce_thread(self, operator: Operator, values: Array) -> Array:
        """Reduces a per-thread vector as a tree, which shortens the dependency chain."""
        terms = self.block.unstack(values)
        while len(terms) > 1:
            terms = list(map(operator, terms[::2], terms[1::2]))
        return terms[0]

    def for_each_chunk(self, body: Callable[[Array, Array], None]) -> None:
        """Calls `body(chunk, is_in_range)` in the warp that owns each chunk, then synchronizes."""

        def run_step(step: Array, _: None) -> None:
            chunk = step * WARP_COUNT + self.block.warp
            body(chunk, chunk < self.chunk_count)

        lax.fori_loop(0, -(-self.chunk_count // WARP_COUNT), run_step, None)
        self.block.synchronize()

    def scan_chunks(
        self,
        is_relevant: Callable[[Array, Array], Array],
        body: Callable[[Array, Array, Array], None],
    ) -> None:
        """Calls `body(chunk, logits, where)` for each chunk that `is_relevant(chunk, maximum)`."""

        def visit(chunk: Array, is_in_range: Array) -> None:
            maximum = self.block.load(self.summaries.maxima, chunk)
            where = is_in_range & is_relevant(chunk, maximum)

            @self.block.when(where)
            def _() -> None:
                body(chunk, self._apply_cutoff(chunk, self.load_chunk(chunk, where)), where)

        self.for_each_chunk(visit)

    def summarize_chunk(self, logits: Array, exponent_scale: ArrayLike) -> tuple[Array, Array]:
        """The maximum, and the sum of `exp2((logits - maximum) * exponent_scale)`."""
        maximum = self.block.reduce_warp(lax.max, self.reduce_thread(lax.max, logits))
        weights = jnp.exp2((logits - jnp.maximum(maximum, -FLOAT_MAX)) * exponent_scale)
        return maximum, self.block.reduce_warp(lax.add, self.reduce_thread(lax.add, weights))

    def store_summary(self, chunk: Array, summary: tuple[Array, Array], where: Array) -> None:
        for ref, value in zip(self.summaries, summary, strict=True):
            self.block.store(ref, chunk, value, where & (self.block.lane == 0))

    def load_maxima(self) -> Array:
        """In thread `i`, the maximum of chunk `i`."""
        thread = self.block.thread
        return self.block.load(self.summaries.maxima, thread, thread < self.chunk_count, -math.inf)

    def load_masses(self, peak: Array, exponent_scale: ArrayLike) -> Array:
        """In thread `i`, the mass of chunk `i` relative to the logit `peak`."""
        thread = self.block.thread
        masses = self.block.load(self.summaries.masses, thread, thread < self.chunk_count)
        return masses * jnp.exp2((self.load_maxima() - peak) * exponent_scale)

    def compute_normalizer(self) -> tuple[Array, Array]:
        """The maximum and the log of the total mass, from summaries at a temperature of 1."""
        peak = self.block.reduce(lax.max, self.load_maxima())
        return peak, jnp.log(self.block.reduce(lax.add, self.load_masses(peak, LOG2_E)))

    def _apply_cutoff(self, chunk: Array, logits: Array) -> Array:
        if (cutoff := self.cutoff) is None:
            return logits

        def mask() -> Array:
            return jnp.where(cutoff.keeps(logits, self.get_tokens(chunk)), logits, -math.inf)

        masked: Array = lax.cond(cutoff.logit > -math.inf, mask, lambda: logits)
        return masked

    def _get_first_token(self, chunk: Array) -> Array:
        return chunk * CHUNK_SIZE + self.block.lane * VECTOR_SIZE

    def _load_flags(self, chunk: Array, where: Array) -> list[Any]:
        if self.overlay is None:
            return [None] * _SEGMENTS_PER_CHUNK
        index = chunk * _SEGMENTS_PER_CHUNK
        return self.block.load_vector(self.overlay.flags, index, _SEGMENTS_PER_CHUNK, where)

    def _is_edited(self, token: Array, where: ArrayLike) -> Array | None:
        if self.overlay is None:
            return None
        index, bit = locate_flag(token)
        return (self.block.load(self.overlay.flags, index, where) & bit) != 0

    def _load(
        self, first_token: Array, count: int, where: ArrayLike, is_edited: Array | None
    ) -> list[Array]:
        width = math.gcd(self.vocab_size, count)  # The alignment of a row.
        redirect = (
            None if is_edited is None or not self.overlay else (is_edited, self.overlay.values)
        )
        logits = []
        for offset in range(0, count, width):
            token = first_token + offset if offset else first_token
            exists = where & (token < self.vocab_size)
            logits += self.block.load_vector(self.logits, token, width, exists, -math.inf, redirect)
        return logits


def locate_flag(token: Array) -> tuple[Array, Array]:
    """The index in `Overlay.flags`, and the bit mask, of the vector that contains `token`."""
    return token >> 7, 1 << ((token >> 2) & (WARP_SIZE - 1))


def is_finite(value: Array) -> Array:
    return jnp.abs(value) <= FLOAT_MAX


def find_crossing(block: ThreadBlock, weight: Array, target: Array) -> tuple[Array, Array]:
    """The first thread at which the running sum of `weight` exceeds `target`, and the remainder.

    If the sum never exceeds `target`, it is the last thread with a positive weight.
    """
    preceding, thread = block.compute_prefix_sum(weight), block.thread
    # Rounded prefix sums are not monotonic, so only threads with a positive weight are candidates.
    has_crossed = preceding + weight > target
    priority = jnp.where(has_crossed, thread, 2 * BLOCK_SIZE - 1 - thread)
    priority = jnp.where(weight > 0, priority, 2 * BLOCK_SIZE + thread)
    is_selected = priority == block.reduce(lax.min, priority)
    index, remainder = block.broadcast([thread, target - preceding], is_selected)
    return index, remainder
