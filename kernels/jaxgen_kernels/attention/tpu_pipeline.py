"""Streams the KV blocks of a query block's segments from HBM through two VMEM buffers.

The page table stays in HBM. SMEM holds one chunk of it, which is replaced when a KV block needs
another, so SMEM use does not depend on the context length.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Int

from jaxgen_kernels.attention.tpu_layout import Pool
from jaxgen_kernels.attention.tpu_schedule import Segments
from jaxgen_kernels.padding import widened
from jaxgen_kernels.pages import PAGE_SIZE
from jaxgen_kernels.tpu_chips import LANES, SUBLANES, round_up

TABLE_CHUNK_SIZE = SUBLANES * LANES
"""The tile of a one-dimensional int32 array, to which a DMA must be aligned."""


def flatten_page_table(
    page_table: Int[Array, "seqs seq_pages"], block_pages: int
) -> tuple[Int[Array, " entries"], int]:
    """The table and its row stride, padded so that no KV block straddles two chunks."""
    row_stride = round_up(page_table.shape[1], block_pages)
    entries = widened(page_table, row_stride).ravel()
    return widened(entries, round_up(len(entries), TABLE_CHUNK_SIZE)), row_stride


class PipelineScratch(NamedTuple):
    buffers: Any
    """A `Pool` of VMEM references. The first axis selects one of two buffers of `block_pages`."""
    buffer_semaphores: Any
    table_chunk: Any
    table_chunk_index: Any
    table_semaphore: Any


def allocate_pipeline_scratch(pool: Pool, block_pages: int) -> PipelineScratch:
    vectors, scales = pool
    allocate: Any = pltpu.VMEM
    return PipelineScratch(
        Pool(
            allocate((2, block_pages * vectors.shape[1], LANES), vectors.dtype),
            None if scales is None else allocate((2, block_pages, *scales.shape[1:]), jnp.int32),
        ),
        pltpu.SemaphoreType.DMA((2,)),
        pltpu.SMEM((TABLE_CHUNK_SIZE,), jnp.int32),
        pltpu.SMEM((1,), jnp.int32),
        pltpu.SemaphoreType.DMA(()),
    )


class Segment(NamedTuple):
    """One entry of `Segments`, with the range of positions that its queries attend to."""

    token_start: Array
    token_end: Array
    position: Array
    kv_start: Array
    kv_end: Array
    table_offset: Array


@dataclass(frozen=True)
class KVPipeline:
    segments: Segments
    page_table: Any
    pool: Any
    scratch: PipelineScratch
    row_stride: int
    block_pages: int
    window: int | None

    def run(
        self, query_block: Array, process_block: Callable[[Segment, Array, Array], None]
    ) -> None:
        """Calls `process_block(segment, kv_position, buffer_index)` for each KV block in order.

        The next block is fetched meanwhile. No DMA is pending on return, so query blocks are
        independent and two cores can share them.
        """
        first_index = self.segments.block_starts[query_block]
        end_index = self.segments.block_starts[query_block + 1]
        block_size = self.block_pages * PAGE_SIZE
        self.scratch.table_chunk_index[0] = -1

        def get_first_position(segment: Segment) -> Array:
            return lax.div(segment.kv_start, block_size) * block_size

        @pl.when(first_index < end_index)
        def fetch_first_block() -> None:
            segment = self._load_segment(first_index)
            self._start_fetch(segment, get_first_position(segment), jnp.int32(0))

        def run_block(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            index, position, buffer_index = state
            segment = self._load_segment(index)
            is_last = position + block_size >= segment.kv_end
            next_index = jnp.where(is_last, index + 1, index)
            following = self._load_segment(jnp.minimum(next_index, end_index - 1))
            next_position = jnp.where(is_last, get_first_position(following), position + block_size)

            @pl.when(next_index < end_index)
            def prefetch() -> None:
                self._start_fetch(following, next_position, 1 - buffer_index)

            self._wait_for_fetch(segment, position, buffer_index)
            process_block(segment, position, buffer_index)
            return next_index, next_position, 1 - buffer_index

        first_segment = self._load_segment(jnp.maximum(jnp.minimum(first_index, end_index - 1), 0))
        initial_state = first_index, get_first_position(first_segment), jnp.int32(0)
        lax.while_loop(lambda state: state[0] < end_index, run_block, initial_state)

    def _load_segment(self, index: Array) -> Segment:
        _, token_starts, positions, sequences = self.segments
        start, end, position = token_starts[index], token_starts[index + 1], positions[index]
        kv_start = jnp.maximum(position + 1 - self.window, 0) if self.window else jnp.int32(0)
        kv_end, table_offset = position + end - start, sequences[index] * self.row_stride
        return Segment(start, end, position, kv_start, kv_end, table_offset)

    def _start_fetch(self, segment: Segment, position: Array, buffer_index: Array) -> None:
        scratch, entry = self.scratch, segment.table_offset + lax.div(position, PAGE_SIZE)
        chunk_index = lax.div(entry, TABLE_CHUNK_SIZE)
        chunk_start = pl.multiple_of(chunk_index * TABLE_CHUNK_SIZE, TABLE_CHUNK_SIZE)

        @pl.when(chunk_index != scratch.table_chunk_index[0])
        def load_table_chunk() -> None:
            source = self.page_table.at[pl.ds(chunk_start, TABLE_CHUNK_SIZE)]
            pltpu.async_copy(source, scratch.table_chunk, scratch.table_semaphore).wait()
            scratch.table_chunk_index[0] = chunk_index

        @pl.loop(*self._get_page_range(segment, position))
        def start_page(page_index: Array) -> None:
            page_id = scratch.table_chunk[entry - chunk_start + page_index]
            for copy in self._describe_copies(page_id, page_index, buffer_index):
                copy.start()

    def _wait_for_fetch(self, segment: Segment, position: Array, buffer_index: Array) -> None:
        @pl.loop(*self._get_page_range(segment, position))
        def wait_for_page(page_index: Array) -> None:
            # A wait depends only on the size of the copy, so any page id serves.
            for copy in self._describe_copies(jnp.int32(0), page_index, buffer_index):
                copy.wait()

    def _get_page_range(self, segment: Segment, position: Array) -> tuple[Array, Array]:
        """The pages of the KV block at `position` that `segment` attends to."""
        first = lax.div(jnp.maximum(segment.kv_start - position, 0), PAGE_SIZE)
        end = lax.div(segment.kv_end - position + PAGE_SIZE - 1, PAGE_SIZE)
        return first, jnp.minimum(end, self.block_pages)

    def _describe_copies(self, page_id: Array, page_index: Array, buffer_index: Array) -> list[Any]:
        vectors, scales = self.scratch.buffers
        page_rows = self.pool.vectors.shape[1]
        rows = pl.ds(pl.multiple_of(page_index * page_rows, page_rows), page_rows)
        pairs = [(self.pool.vectors, vectors.at[buffer_index, rows])]
        if scales is not None:
            pairs.append((self.pool.scales, scales.at[buffer_index, page_index]))
        semaphore = self.scratch.buffer_semaphores.at[buffer_index]
        return [pltpu.make_async_copy(hbm.at[page_id], vmem, semaphore) for hbm, vmem in pairs]
