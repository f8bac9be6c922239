"""Decode attention: one query token per sequence, limited by the bandwidth of the KV cache.

A block takes one sequence and one KV head, and with few sequences only a split of the pages. Its
four warps run independent softmaxes over a quarter of each page and merge them at the end, so the
loop has no barrier and uses no shared memory.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxgen_kernels.attention.gpu_append import PAIRS, NewTokens, append_token
from jaxgen_kernels.attention.gpu_merge import (
    MAX_SPLITS,
    combine_partials,
    get_split_types,
    merge_splits,
)
from jaxgen_kernels.attention.gpu_pool import KEYS, VALUES, Pool, get_block_index
from jaxgen_kernels.attention.gpu_softmax import OnlineSoftmax, ScoreOptions
from jaxgen_kernels.attention.gpu_warp_mma import SCORES, WARP_TOKENS, WARPS, WarpMma
from jaxgen_kernels.backend import Backend
from jaxgen_kernels.batch import Batch
from jaxgen_kernels.mosaic import launch, plgpu
from jaxgen_kernels.mosaic.barriers import meet, meeting_point
from jaxgen_kernels.mosaic.copies import prefetch_span
from jaxgen_kernels.mosaic.elements import gather, scatter
from jaxgen_kernels.mosaic.layouts import ROWS, full, index, repeated
from jaxgen_kernels.mosaic.ptx import Ref
from jaxgen_kernels.pages import PAGE_SIZE

_BLOCKS_PER_PROCESSOR = 4
_PREFETCH_DISTANCE = 1
"""In pages, into the L2 cache."""


@dataclass(frozen=True)
class _Plan:
    backend: Backend
    kv_heads: int
    group: int
    splits: int
    options: ScoreOptions

    @property
    def padded_group(self) -> int:
        return -(-self.group // 8) * 8


def count_splits(batch: Batch, kv_heads: int) -> int:
    rows, row_pages = batch.page_table.shape
    capacity = _BLOCKS_PER_PROCESSOR * launch.processors()
    return max(1, min(capacity // (rows * kv_heads), MAX_SPLITS, row_pages))


def append_and_decode(
    backend: Backend,
    new: NewTokens,
    pool: Pool,
    batch: Batch,
    kv_heads: int,
    options: ScoreOptions,
    dtype: DTypeLike,
) -> Float[Array, "tokens*heads width"]:
    """For a batch with `decoding` set. `pool` holds references, and receives the new tokens."""
    (tokens, all_heads, _), splits = new.qkv.shape, count_splits(batch, kv_heads)
    plan = _Plan(backend, kv_heads, all_heads // kv_heads - 2, splits, options)

    def run_block(new: NewTokens, lengths: Ref, table: Ref, *rest: Ref) -> None:
        token, kv_head = lax.axis_index("row"), lax.axis_index("kv_head")

        def load_queries(queries: Ref, has_last_page: Array) -> None:
            append_token(backend, new, token, kv_heads, kv_head, queries, pool, has_last_page)

        _attend(plan, pool, token, lengths[token], table, load_queries, *rest)

    out_type = get_split_types(splits, tokens * kv_heads * plan.group, pool.width, dtype)
    call = _build_kernel(run_block, plan, pool, tokens, out_type)
    outputs, log_sums = call(new, batch.lengths, batch.page_table)
    return merge_splits(backend, outputs, log_sums, dtype)


def decode_into(
    backend: Backend,
    outputs: Ref,
    queries: Float[Array, "kv_heads tokens group width"],
    pool: Pool,
    batch: Batch,
    options: ScoreOptions,
) -> None:
    """Fill in `[1, tokens * heads, width]` for the sequences of a batch that have one token."""
    kv_heads, _, group, width = queries.shape
    plan = _Plan(backend, kv_heads, group, 1, options)

    def run_block(
        queries: Ref, pool: Pool, starts: Ref, lengths: Ref, table: Ref, *scratch: Ref
    ) -> None:
        row, kv_head = lax.axis_index("row"), lax.axis_index("kv_head")
        token, length = starts[row], lengths[row]

        def load_queries(target: Ref, _: Array) -> None:
            at = tuple(index((-(-group // 4) * 4, width), axis, PAIRS) for axis in range(2))
            scatter(
                backend, target, at, gather(backend, queries.at[kv_head, token], at, PAIRS), PAIRS
            )

        attend = partial(_attend, plan, pool, token, length, table, load_queries, outputs, None)
        pl.when(starts[row + 1] == token + 1)(partial(attend, *scratch))

    call = _build_kernel(run_block, plan, pool, len(batch.lengths), ())
    call(queries, pool, batch.starts, batch.lengths, batch.page_table)


def _build_kernel(
    run_block: Callable[..., None], plan: _Plan, pool: Pool, rows: int, out_type: Any
) -> Any:
    # The spare columns spread the rows over the banks. In `partials`, one holds the log-sum.
    queries = plgpu.SMEM((plan.padded_group, pool.width + 8), pool.compute_dtype)
    partials = plgpu.SMEM((WARPS, plan.group, pool.width + 1), jnp.float32)
    grid = {"split": plan.splits, "kv_head": plan.kv_heads, "row": rows}
    scratch = queries, partials, meeting_point(plan.backend, 1)
    return launch.kernel(run_block, plan.backend, "decode", grid, out_type, scratch)


def _attend(
    plan: _Plan,
    pool: Pool,
    token: Array,
    length: Array,
    table: Ref,
    load_queries: Callable[[Ref, Array], None],
    outputs: Ref,
    log_sums: Ref | None,
    query_buffer: Ref,
    partials: Ref,
    barrier: Ref | None,
) -> None:
    backend, options, width = plan.backend, plan.options, pool.width
    row, kv_head, split = map(lax.axis_index, ("row", "kv_head", "split"))
    mma, shape = WarpMma(backend, pool), (WARPS, WARP_TOKENS, plan.padded_group)
    oldest = jnp.int32(0) if options.window is None else jnp.maximum(length - options.window, 0)
    # Splits take the pages in rotation.
    first_page = lax.div(oldest, PAGE_SIZE) + split
    end_page = lax.div(length + PAGE_SIZE - 1, PAGE_SIZE)
    steps = lax.div(end_page - first_page + plan.splits - 1, plan.splits)

    def locate_page(step: Array | int) -> tuple[Array, Array]:
        """The block of its keys, and how many tokens the sequence has from its start on."""
        page_index = first_page + step * plan.splits
        page = table[row, jnp.minimum(page_index, table.shape[1] - 1)]
        return get_block_index(page, plan.kv_heads, kv_head, KEYS), length - page_index * PAGE_SIZE

    def prefetch_page(step: Array | int) -> None:
        block, live = locate_page(step)
        row_bytes = width * pool.blocks.dtype.itemsize
        for part in KEYS, VALUES:
            size = jnp.minimum(live, PAGE_SIZE) * row_bytes
            prefetch_span(backend, pool.blocks.at[block + part], size)

    def load_scales(block: Array, live: Array) -> Array:
        layout = SCORES.reduce(2)
        slot = WARP_TOKENS * index(shape[:2], 0, layout) + index(shape[:2], 1, layout)
        scales = gather(backend, pool.scales.at[block], (jnp.where(slot < live, slot, -1),), layout)
        return repeated(scales, shape[2], 2, SCORES)

    def attend_page(step: Array, carry: tuple[OnlineSoftmax, Array]) -> tuple[OnlineSoftmax, Array]:
        (softmax, sums), (block, live) = carry, locate_page(step)
        keys = mma.load_keys(block, live)
        scales = [
            load_scales(block + part, live) for part in (KEYS, VALUES) if pool.scales is not None
        ]
        values = mma.load_values(block + VALUES, live)
        prefetch_page(step + _PREFETCH_DISTANCE)

        scores = mma.multiply_keys(keys, queries)
        scores = options.apply_softcap(scores * scales[KEYS] if scales else scores)
        age = live - 1 - WARP_TOKENS * index(shape, 0, SCORES) - index(shape, 1, SCORES)
        is_visible = age >= 0 if options.window is None else (age >= 0) & (age < options.window)
        scores = jnp.where(is_visible, scores, -jnp.inf)
        softmax, weights, correction = softmax.update(scores, options.log2_scale, SCORES)
        sums *= repeated(correction, width, 1, mma.output_layout)
        weights = weights * scales[VALUES] if scales else weights
        return softmax, mma.accumulate_values(sums, values, weights)

    for step in range(_PREFETCH_DISTANCE):
        prefetch_page(step)
    load_queries(query_buffer, first_page + (steps - 1) * plan.splits == end_page - 1)
    meet(barrier)
    # Rows past the group may hold anything: their columns of the products are never stored.
    queries = plgpu.load(query_buffer.at[:, :width], layout=mma.query_layout, optimized=False)
    softmax = OnlineSoftmax.create((WARPS, plan.padded_group), SCORES)
    sums = full((WARPS, width, plan.padded_group), 0, mma.output_layout)
    softmax, sums = lax.fori_loop(0, steps, attend_page, (softmax, sums))

    factor, log_sum = softmax.finish(options.log2_scale)
    warp, column, query = (index(sums.shape, axis, mma.output_layout) for axis in range(3))
    sums *= repeated(factor, width, 1, mma.output_layout)
    scatter(backend, partials, (warp, query, column), sums, mma.output_layout)
    warp, column, query = (index((WARPS, 8, shape[2]), axis, SCORES) for axis in range(3))
    scatter(
        backend, partials, (warp, query, width + column), repeated(log_sum, 8, 1, SCORES), SCORES
    )
    meet(barrier)
    first_query = (token * plan.kv_heads + kv_head) * plan.group
    view = split, pl.ds(first_query, plan.group)
    _merge_warps(
        backend, partials, outputs.at[view], None if log_sums is None else log_sums.at[view]
    )


def _merge_warps(backend: Backend, partials: Ref, outputs: Ref, log_sums: Ref | None) -> None:
    (group, width), warps = outputs.shape, range(WARPS)
    shape = -(-group // 4) * 4, 32
    query, lane = index(shape, 0, ROWS), index(shape, 1, ROWS)
    logs = [gather(backend, partials.at[warp, :, width], (query,), ROWS) for warp in warps]
    for start in range(0, width, 32):
        at = query, start + lane
        parts = [gather(backend, partials.at[warp], at, ROWS) for warp in warps]
        merged, log_sum = combine_partials(parts, logs)
        scatter(backend, outputs, at, merged, ROWS)
    if log_sums is not None:
        scatter(backend, log_sums, (query, lane), log_sum, ROWS)
