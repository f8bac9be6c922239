"""The quantized matmul for a few tokens, where all that counts is to keep the memory busy.

A team of warpgroups takes a few strips of 16 outputs, and its warps split the inputs: four slabs at
a time to a warpgroup, one to a warp. Weights go straight to registers, a step ahead of their use.
No warp waits for another until their sums are added, in a fixed order, so one launch does
everything from the norm to the residual.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from jaxgen_kernels.backend import Backend
from jaxgen_kernels.linear.gpu_layout import PRODUCTS, STRIP, by_token, dequantize, load_slab
from jaxgen_kernels.linear.gpu_plans import NarrowPlan
from jaxgen_kernels.linear.gpu_stages import Stages
from jaxgen_kernels.mosaic import launch, plgpu
from jaxgen_kernels.mosaic.barriers import meet, meeting_point, warp_barrier
from jaxgen_kernels.mosaic.elements import gather, scatter
from jaxgen_kernels.mosaic.layouts import ROWS, full, index, repeated, tiled
from jaxgen_kernels.mosaic.products import add_per_warp
from jaxgen_kernels.mosaic.ptx import SLAB, Ref
from jaxgen_kernels.stages import Norm
from jaxgen_kernels.weight import Weight

_INPUTS = tiled(((4, 1, SLAB), (2,)), warps=-4, lanes=(-2,))
"""For `[warp, token, input]`."""


def matmul(
    x: Float[Array, "tokens slabs 64"],
    weight: Weight,
    plan: NarrowPlan,
    norm: Norm | None,
    stages: Stages,
) -> Float[Array, "tokens outputs"]:
    backend, (parts, tiles, *_) = weight.backend, weight.values.shape
    warpgroups = plan.teams * plan.splits
    # The spare columns spread rows over the banks. In the sums, two of them are for the squares.
    inputs = plgpu.SMEM((warpgroups, 4, len(x), SLAB + 8), jnp.bfloat16)
    sums = plgpu.SMEM((warpgroups, 4, len(x), parts * plan.strips * STRIP + 4), jnp.float32)
    call = launch.kernel(
        partial(_block, backend, plan, weight.shape[1]),
        backend,
        f"int{weight.bits}_narrow",
        grid={"block": 4 * tiles // (plan.teams * plan.strips)},
        out_type=stages.out_type(len(x)),
        scratch=(inputs, sums, meeting_point(backend, warpgroups)),
        warpgroups=warpgroups,
    )
    arrays = jax.tree.leaves((weight.values, weight.scales, weight.offsets))
    return jnp.asarray(call(x, arrays, norm, stages))


def _block(
    backend: Backend,
    plan: NarrowPlan,
    input_count: int,
    x: Ref,
    arrays: list[Ref],
    norm: Any,
    stages: Stages,
    out: Ref,
    inputs: Ref,
    sums: Ref,
    point: Ref | None,
) -> None:
    tokens, parts, width = x.shape[0], arrays[0].shape[0], plan.strips * STRIP
    warpgroup = lax.axis_index("warpgroup")
    team, split = lax.div(warpgroup, plan.splits), lax.rem(warpgroup, plan.splits)
    first_strip = (lax.axis_index("block") * plan.teams + team) * plan.strips
    strips = [(part, first_strip + n) for part in range(parts) for n in range(plan.strips)]

    view = slice(None), pl.ds(first_strip * STRIP, width)
    shape = pl.cdiv(tokens, 4) * 4, pl.cdiv(width, 32) * 32
    token, column = index(shape, 0, ROWS), index(shape, 1, ROWS)

    last_step = _multiply(backend, plan, split, strips, x, arrays, norm, inputs.at[warpgroup])
    addends = stages.load(view, (jnp.where(split == 0, token, -1), column), ROWS)
    *_, totals, squares = last_step()
    for strip, total in enumerate(by_token(backend, total) for total in totals):
        row, place = (index(total.shape, axis, PRODUCTS) for axis in range(2))
        at = place >> 4, row, strip * STRIP + (place & 15)
        scatter(backend, sums.at[warpgroup], at, total, PRODUCTS)
    if norm is not None:
        every = tuple(index(squares.shape, axis, _INPUTS) for axis in range(3))
        squares = repeated(squares.sum(2), SLAB, 2, _INPUTS)
        scatter(backend, sums.at[warpgroup, :, :, pl.ds(parts * width, 2)], every, squares, _INPUTS)
    meet(point)

    def team_sum(column: Array) -> Array:
        warps = (sums.at[warpgroup + n // 4, n % 4] for n in range(4 * plan.splits))
        return jnp.asarray(sum(gather(backend, ref, (token, column), ROWS) for ref in warps))

    @pl.when(split == 0)
    def finish() -> None:
        products = [team_sum(part * width + column) for part in range(parts)]
        if norm is not None:
            factor = lax.rsqrt(team_sum(0 * column + parts * width) / input_count + norm.epsilon)
            products = [product * factor for product in products]
        scatter(backend, out.at[view], (token, column), stages.apply(products, addends), ROWS)


def _multiply(
    backend: Backend,
    plan: NarrowPlan,
    split: Array,
    strips: list[tuple[int, Array]],
    x: Ref,
    arrays: list[Ref],
    norm: Any,
    inputs: Ref,
) -> Callable[[], Any]:
    """Each warp's share of the product for each strip, and of the squares of `x`.

    The norm's scale is applied here; its root mean square has to wait for the sums. The last step
    is left for the caller to take, since it loads nothing and so has registers to spare.
    """
    tokens, slab_count, _ = x.shape
    turns, spare = divmod(slab_count // (4 * plan.slabs), plan.splits)
    steps = turns + jnp.int32(split < spare) if spare else turns

    def slabs_of(step: Array | int) -> list[Any]:
        first = (step * plan.splits + split) * plan.slabs
        return [pl.ds(4 * (first + n), 4) for n in range(plan.slabs)]

    def load_weights(slabs: Any) -> list[Any]:
        return [
            load_slab(backend, *(array.at[part, strip >> 2, slabs, strip & 3] for array in arrays))
            for part, strip in strips
        ]

    def load_inputs(slabs: Any) -> Any:
        values = plgpu.load(x.at[:, slabs].transpose((1, 0, 2)), layout=_INPUTS, optimized=False)
        scale = norm and plgpu.load(norm.scale.at[slabs], layout=_INPUTS.reduce(1), optimized=False)
        return values, scale

    def advance(ahead: list[Any], state: Any) -> Any:
        """Multiplies what is loaded, and loads the slabs `ahead` as soon as there are registers."""
        all_inputs, all_weights, totals, squares = state
        is_crowded = tokens > 8 and len(strips) > 3
        next_inputs, next_weights = [], [load_weights(x) for x in ahead if not is_crowded]
        for n, ((values, scale), weights) in enumerate(zip(all_inputs, all_weights, strict=True)):
            if norm is not None:
                values = jnp.float32(values)
                squares += values * values
                values *= repeated(jnp.float32(scale), tokens, 1, _INPUTS)
            warp_barrier(backend)
            inputs[..., :SLAB] = values.astype(inputs.dtype)
            warp_barrier(backend)
            if ahead:
                next_inputs.append(load_inputs(ahead[n]))
                next_weights += [load_weights(ahead[n])] if is_crowded else []
            matrices = [dequantize(backend, *slab) for slab in weights]
            totals = add_per_warp(backend, totals, matrices, inputs.at[..., :SLAB])
        return next_inputs, next_weights, totals, squares

    loaded = ([load(slabs) for slabs in slabs_of(0)] for load in (load_inputs, load_weights))
    totals = [full((64, -(-tokens // 8) * 8), 0)] * len(strips)
    state = *loaded, totals, full((4, tokens, SLAB), 0, _INPUTS)
    state = lax.fori_loop(1, steps, lambda step, state: advance(slabs_of(step), state), state)
    return partial(advance, [], state)
