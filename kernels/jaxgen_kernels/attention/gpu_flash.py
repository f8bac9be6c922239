"""Flash attention over pages, for prefill and for the verification of draft tokens.

A job is one KV head and one tile of queries, 64 per consumer warpgroup; when tiles are few, it is
only a split of their pages. The blocks are persistent, so that unused rows of a batch cost nothing,
and a job's copies overlap the end of the one before it.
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

from jaxgen_kernels.attention.gpu_dequantize import DequantizingCopy
from jaxgen_kernels.attention.gpu_merge import MAX_SPLITS, get_split_types
from jaxgen_kernels.attention.gpu_pool import Pool, get_block_index
from jaxgen_kernels.attention.gpu_softmax import OnlineSoftmax, ScoreOptions
from jaxgen_kernels.attention.gpu_tiles import Tile, build_tiles
from jaxgen_kernels.backend import Backend
from jaxgen_kernels.batch import Batch
from jaxgen_kernels.mosaic import launch, plgpu
from jaxgen_kernels.mosaic.barriers import meeting_point, take_turns
from jaxgen_kernels.mosaic.copies import Window, slabs
from jaxgen_kernels.mosaic.elements import scatter
from jaxgen_kernels.mosaic.layouts import MATRIX, full, index, repeated
from jaxgen_kernels.mosaic.products import add_products, publish
from jaxgen_kernels.mosaic.ptx import SLAB, Ref
from jaxgen_kernels.mosaic.ring import Release, Ring, Role, specialize_warpgroups
from jaxgen_kernels.pages import PAGE_SIZE

_QUERIES = 64
_MAX_SLOTS = 4
_PRODUCER_REGISTERS = 72

_Carry = tuple[OnlineSoftmax, list[Float[Array, "queries 64"]]]


@dataclass(frozen=True)
class _Plan:
    backend: Backend
    kv_heads: int
    group: int
    consumers: int
    has_producer: bool
    splits: int
    blocks: int
    options: ScoreOptions


def flash(
    backend: Backend,
    queries: Float[Array, "kv_heads tokens group width"],
    pool: Pool,
    batch: Batch,
    options: ScoreOptions,
    dtype: DTypeLike,
    skips_single_tokens: bool,
) -> tuple[Float[Array, "splits tokens*heads width"], Array | None]:
    """The operands of `merge_splits`. With `skips_single_tokens` there is one split."""
    (kv_heads, tokens, group, width), (rows, row_pages) = queries.shape, batch.page_table.shape
    is_quantized, is_hopper = pool.scales is not None, launch.is_hopper(backend)
    # Long prompts are limited by the L2 cache, unless two warpgroups share each page.
    is_long = tokens * group * kv_heads >= 4 * _QUERIES * launch.processors()
    is_long &= skips_single_tokens or tokens * group >= _QUERIES * rows
    consumers = 2 if is_long and width <= 128 and (is_hopper or not is_quantized) else 1
    has_producer = is_hopper and (consumers > 1 or is_quantized)
    tiles, tile_count = build_tiles(
        batch, group, consumers * _QUERIES, options.window, skips_single_tokens
    )
    max_splits = 1 if skips_single_tokens else min(MAX_SPLITS, row_pages // 2)
    splits = max(1, min(2 * launch.processors() // (kv_heads * len(tiles)), max_splits))

    buffer_bytes = 2 * PAGE_SIZE * width
    query_slots = 1 + has_producer
    available_slots = launch.shared_bytes(backend) // buffer_bytes - query_slots * consumers
    page_slots = min(_MAX_SLOTS, available_slots)
    resident = launch.processors() * (1 if has_producer or consumers > 1 else 2)
    blocks = min(resident, len(tiles) * kv_heads * splits)
    plan = _Plan(backend, kv_heads, group, consumers, has_producer, splits, blocks, options)
    call = launch.kernel(
        partial(_run_block, plan),
        backend,
        "flash",
        grid={"block": blocks},
        out_type=get_split_types(splits, tokens * kv_heads * group, width, dtype),
        scratch=(
            slabs(query_slots, consumers, width // SLAB, _QUERIES, dtype=queries.dtype),
            slabs(page_slots, width // SLAB, PAGE_SIZE, dtype=queries.dtype),
            [Ring.scratch(backend, count, consumers) for count in (query_slots, page_slots)],
            meeting_point(backend, consumers),
        ),
        warpgroups=consumers + has_producer,
    )
    if not is_quantized:  # as the matrix of which `Window` copies a part
        pool = pool.replace(blocks=pool.blocks.reshape(-1, width // SLAB, SLAB))
    matrix = queries.reshape(-1, width // SLAB, SLAB)
    outputs, log_sums = call(matrix, pool, batch.page_table, tiles, tile_count)
    return outputs, log_sums


def _run_block(
    plan: _Plan,
    queries: Ref,
    pool: Pool,
    table: Ref,
    tiles: Ref,
    tile_count: Ref,
    outputs: Ref,
    log_sums: Ref | None,
    query_slots: Ref,
    page_slots: Ref,
    ring_scratch: list[Any],
    barrier: Ref | None,
) -> None:
    backend, block, is_quantized = plan.backend, lax.axis_index("block"), pool.scales is not None
    query_ring = Ring.create(backend, ring_scratch[0], plan.consumers)
    page_ring = Ring.create(backend, ring_scratch[1], plan.consumers, is_quantized)
    job_count = tile_count[0] * plan.kv_heads * plan.splits

    def get_job(iteration: Array) -> Array:
        """Jobs shrink, so alternating the order of the blocks balances their loads."""
        return iteration * plan.blocks + jnp.where(
            iteration & 1 == 0, block, plan.blocks - 1 - block
        )

    def run_job(role: Role, iteration: Array, first_step: Array) -> Array:
        rest, split = (
            lax.div(get_job(iteration), plan.splits),
            lax.rem(get_job(iteration), plan.splits),
        )
        tile_index, kv_head = lax.div(rest, plan.kv_heads), lax.rem(rest, plan.kv_heads)
        tile = Tile(*(tiles[tile_index, field] for field in range(len(Tile._fields))))
        begin, end = (lax.div(tile.page_count * n, plan.splits) for n in (split, split + 1))
        tile = tile._replace(first_page=tile.first_page + begin, page_count=end - begin)

        def copy_queries(_: Array, slot: Array) -> list[Window]:
            first = kv_head * (queries.shape[0] // plan.kv_heads) + tile.first_query
            targets = (query_slots.at[slot, n] for n in range(plan.consumers))
            return [Window(queries, first + n * _QUERIES, 0, x) for n, x in enumerate(targets)]

        def copy_block(step: Array, slot: Array) -> list[Any]:
            """Even steps copy the keys of a page, and odd ones its values."""
            page_index, target = tile.first_page + (step >> 1), page_slots.at[slot]
            page = table[tile.row, jnp.minimum(page_index, table.shape[1] - 1)]
            source = get_block_index(page, plan.kv_heads, kv_head, step & 1)
            if is_quantized:
                return [
                    DequantizingCopy(pool, source, tile.length - page_index * PAGE_SIZE, target)
                ]
            return [Window(pool.blocks, source * PAGE_SIZE, 0, target)]

        def wait_for_block(step: Array) -> Ref:
            return page_slots.at[page_ring.wait(first_step + step)]

        def consume(release: Release) -> None:
            own_queries = query_slots.at[query_ring.wait(iteration), lax.axis_index("warpgroup")]
            carry = _attend(plan, tile, own_queries, wait_for_block, release, not is_quantized)
            query_ring.release(iteration)
            views = outputs.at[split], None if log_sums is None else log_sums.at[split]
            take_turns(barrier, plan.consumers, partial(_store, plan, tile, kv_head, carry, *views))

        query_ring.run_range(iteration, 1, copy_queries, lambda _: None, role & Role.PRODUCER)
        page_ring.run_range(first_step, 2 * tile.page_count, copy_block, consume, role)
        return first_step + 2 * tile.page_count

    def run_jobs(role: Role) -> None:
        full_iterations = lax.div(job_count, plan.blocks)
        iterations = full_iterations + jnp.int32(get_job(full_iterations) < job_count)
        lax.fori_loop(0, iterations, partial(run_job, role), jnp.int32(0))

    specialize_warpgroups(plan.consumers, plan.has_producer, _PRODUCER_REGISTERS, run_jobs)


def _get_query_indices(tile: Tile) -> tuple[Array, Array]:
    """This warpgroup's first query, and all of them."""
    first = tile.first_query + lax.axis_index("warpgroup") * _QUERIES
    return first, first + index((_QUERIES,), 0, MATRIX.reduce(1))


def _attend(
    plan: _Plan,
    tile: Tile,
    queries: Ref,
    wait_for_block: Callable[[Array], Ref],
    release: Release,
    clears_values: bool,
) -> _Carry:
    backend, options, slab_count = plan.backend, plan.options, queries.shape[0]
    first_position, positions = (
        lax.div(query, plan.group) + tile.position_offset for query in _get_query_indices(tile)
    )

    def attend_page(page: Array, carry: _Carry) -> _Carry:
        (softmax, sums), start = carry, (tile.first_page + page) * PAGE_SIZE
        keys = wait_for_block(2 * page)
        terms = [(0, queries.at[slab], keys.at[slab].T) for slab in range(slab_count)]
        [scores] = add_products(backend, [full((_QUERIES, PAGE_SIZE), 0)], terms)
        release(2 * page)

        is_unmasked = options.window is None and start + PAGE_SIZE <= first_position + 1
        mask = partial(_mask_scores, positions - start, options.window)
        scores = lax.cond(is_unmasked, lambda scores: scores, mask, options.apply_softcap(scores))
        softmax, weights, correction = softmax.update(scores, options.log2_scale, MATRIX)
        sums = [slab * repeated(correction, SLAB) for slab in sums]
        weights = weights.astype(queries.dtype)

        values, live = wait_for_block(2 * page + 1), tile.length - start
        if clears_values:
            pl.when(live < PAGE_SIZE)(lambda: _clear_unused_rows(backend, values, live))
        sums = add_products(backend, sums, [(n, weights, values.at[n]) for n in range(slab_count)])
        release(2 * page + 1)
        return softmax, sums

    initial = OnlineSoftmax.create((_QUERIES,), MATRIX), [full((_QUERIES, SLAB), 0)] * slab_count
    result: _Carry = lax.fori_loop(0, tile.page_count, attend_page, initial)
    return result


def _store(
    plan: _Plan, tile: Tile, kv_head: Array, carry: _Carry, outputs: Ref, log_sums: Ref | None
) -> None:
    (softmax, sums), (_, query) = carry, _get_query_indices(tile)
    factor, log_sum = softmax.finish(plan.options.log2_scale)
    row = (lax.div(query, plan.group) * (plan.kv_heads - 1) + kv_head) * plan.group + query
    row = repeated(jnp.where(query < tile.end_query, row, -1), SLAB)
    column = index(row.shape, 1)
    for slab, total in enumerate(sums):
        view = outputs.at[:, pl.ds(slab * SLAB, SLAB)]
        scatter(plan.backend, view, (row, column), total * repeated(factor, SLAB), MATRIX)
    if log_sums is not None:
        scatter(plan.backend, log_sums, (row[:, :8], column[:, :8]), repeated(log_sum, 8), MATRIX)


def _mask_scores(positions: Array, window: int | None, scores: Array) -> Array:
    """`positions` are those of the queries, counted from the first key."""
    age = repeated(positions, PAGE_SIZE) - index(scores.shape, 1)
    return jnp.where(age >= 0 if window is None else (age >= 0) & (age < window), scores, -jnp.inf)


def _clear_unused_rows(backend: Backend, values: Ref, live: Array) -> None:
    """The rest of a page may hold a NaN from its last owner, which a weight of 0 would not hide.

    Warpgroups that share the page each write the same numbers to it.
    """
    for slab in range(values.shape[0]):
        old = plgpu.load(values.at[slab], layout=MATRIX)
        values[slab] = jnp.where(index(old.shape, 0) < live, old, 0)
    publish(backend)
