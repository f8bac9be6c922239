"""The quantized matmul for many tokens.

It computes `weight @ x.T`, since the weights are dequantized in registers and only the left operand
can come from there. A job is some tiles of outputs, a run of tokens and a split of the inputs.
On Hopper each multiprocessor keeps one block, which takes jobs in turn, and has a warpgroup that
only copies: the next job's data arrives while this one's results are stored.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from jaxgen_kernels.backend import Backend
from jaxgen_kernels.linear.gpu_layout import PRODUCTS, TILE, by_token, dequantize, load_slab
from jaxgen_kernels.linear.gpu_plans import TiledPlan
from jaxgen_kernels.linear.gpu_stages import Stages, View
from jaxgen_kernels.mosaic import launch, plgpu
from jaxgen_kernels.mosaic.copies import Copy, Span, Window, slabs
from jaxgen_kernels.mosaic.elements import scatter
from jaxgen_kernels.mosaic.layouts import index
from jaxgen_kernels.mosaic.products import Add, sums_of_products
from jaxgen_kernels.mosaic.ptx import Ref
from jaxgen_kernels.mosaic.ring import Release, Ring
from jaxgen_kernels.weight import Weight

Inputs = Float[Array, "tokens slabs 64"]
Piece = tuple[View, list[Float[Array, "8 64"]]]
"""Where a tile's products for 8 tokens belong, and those of each part."""

_PIECES_AT_ONCE = 8


def matmul(
    x: Inputs, weight: Weight, plan: TiledPlan, live: Int[Array, ""] | None, stages: Stages
) -> Float[Array, "tokens outputs"]:
    """For a plan with one split."""

    def store(stages: Stages, out: Ref, _: Array, at: Any, pieces: list[Piece]) -> None:
        addends = [stages.load(view, at, PRODUCTS) for view, _ in pieces]  # all in flight at once
        for (view, products), some in zip(pieces, addends, strict=True):
            scatter(weight.backend, out.at[view], at, stages.apply(products, some), PRODUCTS)

    return _call(x, weight, plan, live, stages, store, stages.out_type(len(x)))


def partial_products(
    x: Inputs, weight: Weight, plan: TiledPlan, live: Int[Array, ""] | None
) -> Float[Array, "splits tokens parts outputs"]:
    parts, tiles, *_ = weight.values.shape

    def store(_: None, out: Ref, split: Array, at: Any, pieces: list[Piece]) -> None:
        for (tokens, outputs), products in pieces:
            for part, y in enumerate(products):
                scatter(weight.backend, out.at[split, tokens, part, outputs], at, y, PRODUCTS)

    out_type = jax.ShapeDtypeStruct((plan.splits, len(x), parts, tiles * TILE), jnp.float32)
    return _call(x, weight, plan, live, None, store, out_type)


def _call(
    x: Inputs,
    weight: Weight,
    plan: TiledPlan,
    live: Int[Array, ""] | None,
    stages: Stages | None,
    store: Callable[..., None],
    out_type: jax.ShapeDtypeStruct,
) -> Array:
    backend, (parts, tiles, *_) = weight.backend, weight.values.shape
    arrays = jax.tree.leaves((weight.values, weight.scales, weight.offsets))
    slots = plan.slots, plan.warpgroups, parts * plan.tiles, plan.slabs
    runs = -(-len(x) // plan.tokens)
    jobs = runs * plan.splits * tiles // (plan.warpgroups * plan.tiles)
    blocks = min(jobs, launch.processors()) if launch.is_hopper(backend) else jobs
    call = launch.kernel(
        partial(_block, backend, plan, blocks, store),
        backend,
        f"int{weight.bits}_tiled",
        grid={"block": blocks},
        out_type=out_type,
        scratch=(
            slabs(plan.slots, plan.slabs, plan.tokens, dtype=x.dtype),
            [plgpu.SMEM((*slots, *array.shape[3:]), array.dtype) for array in arrays],
            Ring.scratch(backend, plan.slots, plan.warpgroups),
        ),
        warpgroups=Ring.warpgroups(backend, plan.warpgroups),
    )
    live = None if live is None or runs == 1 else jnp.reshape(live, 1)
    return jnp.asarray(call(x, arrays, live, stages))


def _block(
    backend: Backend,
    plan: TiledPlan,
    blocks: int,
    store: Callable[..., None],
    x: Ref,
    arrays: list[Ref],
    live: Ref | None,
    stages: Stages | None,
    out: Ref,
    x_slots: Ref,
    array_slots: list[Ref],
    ring_scratch: Any,
) -> None:
    parts, tile_count, slab_count = arrays[0].shape[:3]
    block, warpgroup = lax.axis_index("block"), lax.axis_index("warpgroup")
    tiles, steps = plan.warpgroups * plan.tiles, slab_count // (plan.slabs * plan.splits)
    tokens = x.shape[0] if live is None else jnp.minimum(live[0], x.shape[0])
    runs = lax.div(tokens + plan.tokens - 1, plan.tokens)
    turns = lax.div(runs * plan.splits * (tile_count // tiles) + blocks - 1 - block, blocks)

    def job(turn: Array) -> tuple[Array, Array, Array]:
        """Its first token, first tile and split. Jobs that run together share their weights."""
        number = turn * blocks + block
        run, rest = lax.rem(number, runs), lax.div(number, runs)
        return run * plan.tokens, lax.div(rest, plan.splits) * tiles, lax.rem(rest, plan.splits)

    def copies(step: Array, slot: Array) -> list[Copy]:
        first_token, first_tile, split = job(lax.div(step, steps))
        slab = (split * steps + lax.rem(step, steps)) * plan.slabs
        weights = [
            Span(
                array.at[part, first_tile + tile, pl.ds(slab, plan.slabs)],
                slots.at[slot, tile // plan.tiles, part * plan.tiles + tile % plan.tiles],
            )
            for part in range(parts)
            for tile in range(tiles)
            for array, slots in zip(arrays, array_slots, strict=True)
        ]
        return [Window(x, first_token, slab, x_slots.at[slot]), *weights]

    def do_job(release: Release, turn: Array) -> None:
        def multiply(step: Array, add: Add) -> None:
            slot = ring.wait(turn * steps + step)
            for slab in range(plan.slabs):
                stored = (
                    load_slab(
                        backend, *(slots.at[slot, warpgroup, tile, slab] for slots in array_slots)
                    )
                    for tile in range(parts * plan.tiles)
                )
                add((dequantize(backend, *tile) for tile in stored), x_slots.at[slot, slab].T)
                if slab == 0:
                    release(turn * steps + step - 1)

        first_token, first_tile, split = job(turn)
        own_tiles = (first_tile + warpgroup * plan.tiles + n for n in range(plan.tiles))
        outputs = [pl.ds(tile * TILE, TILE) for tile in own_tiles]
        if stages is not None:
            for some in outputs:
                stages.prefetch(some, first_token, plan.tokens)
        totals = sums_of_products(backend, parts * plan.tiles, plan.tokens, steps, multiply)
        totals = [by_token(backend, total) for total in totals]

        # Pieces share their indices and differ in their views, whose offsets cost no registers.
        at = first_token + index((8, TILE), 0, PRODUCTS), index((8, TILE), 1, PRODUCTS)
        if not launch.is_hopper(backend):  # with one job, addresses would be held from the start
            at = lax.optimization_barrier(at)
        pieces = [
            ((slice(token, None), some), [y[token : token + 8] for y in totals[n :: plan.tiles]])
            for n, some in enumerate(outputs)
            for token in range(0, min(plan.tokens, x.shape[0]), 8)
        ]
        for first in range(0, len(pieces), _PIECES_AT_ONCE):
            store(stages, out, split, at, pieces[first : first + _PIECES_AT_ONCE])

    ring = Ring.create(backend, ring_scratch, plan.warpgroups)
    ring.run(turns * steps, copies, lambda release: pl.loop(0, turns)(partial(do_job, release)))
