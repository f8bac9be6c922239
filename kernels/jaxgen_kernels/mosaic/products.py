"""Products of registers and shared memory on the matrix units: `wgmma` on Hopper, else `mma`."""

from collections.abc import Callable, Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jaxlib.mlir import ir
from jaxtyping import Array, Float

from jaxgen_kernels.backend import Backend
from jaxgen_kernels.mosaic import mgpu, plgpu, utils
from jaxgen_kernels.mosaic.launch import is_hopper
from jaxgen_kernels.mosaic.layouts import MATRIX, assembled, full
from jaxgen_kernels.mosaic.ptx import SCALAR, Fragments, Ref, inline, inlined, is_ref, thread_index

Add = Callable[[Iterable[Float[Array, "64 k"]], Ref], None]
"""Adds `left @ right` to a sum for each left. `right` is in use until the next call returns."""


def sums_of_products(
    backend: Backend, count: int, width: int, steps: int, body: Callable[[Array, Add], None]
) -> list[Float[Array, "64 width"]]:
    """`count` sums of what `body` adds. If the lefts are lazy, each is made during a product."""

    def on_hopper(totals: list[Ref]) -> list[Array]:
        def add(lefts: Iterable[Array], right: Ref) -> None:
            for total, left in zip(totals, lefts, strict=True):
                plgpu.wgmma(total, left, right)
                plgpu.wgmma_wait(1)

        pl.loop(0, steps)(lambda step: body(step, add))
        return [total[...] for total in totals]

    def elsewhere(step: Array, totals: list[Array]) -> list[Array]:
        def add(lefts: Iterable[Array], right: Ref) -> None:
            loaded = _load_right(right)
            totals[:] = [_mma(*pair, loaded) for pair in zip(totals, lefts, strict=True)]

        body(step, add)
        return totals

    if is_hopper(backend):
        return list(pl.run_scoped(on_hopper, [plgpu.ACC((64, width), jnp.float32)] * count))
    return list(lax.fori_loop(0, steps, elsewhere, [full((64, width), 0)] * count))


def add_products(
    backend: Backend, totals: list[Float[Array, "m n"]], terms: list[tuple[int, Array | Ref, Ref]]
) -> list[Float[Array, "m n"]]:
    """Adds `a @ b` to `totals[which]` for each term `(which, a, b)`."""

    def on_hopper(accumulators: list[Ref]) -> None:
        for which, a, b in terms:
            plgpu.wgmma(accumulators[which], a, b)

    if is_hopper(backend):
        return list(pl.run_state(on_hopper)([plgpu.ACC.init(total) for total in totals]))
    totals = list(totals)
    for which, a, b in terms:
        totals[which] = _mma(totals[which], a, _load_right(b))
    return totals


def add_per_warp(
    backend: Backend,
    totals: list[Float[Array, "64 n"]],
    lefts: Iterable[Float[Array, "64 k"]],
    b: Ref,
) -> list[Float[Array, "64 n"]]:
    """Adds `left @ b[w].T` to each total, in the 16 rows of each warp `w`. Always by `mma`.

    If `b` has fewer than `n` rows, its last one stands in for the rest.
    """
    (_, rows, depth), width = b.shape, totals[0].shape[1]
    if backend.interpret:
        right = jnp.float32(b[...])[:, jnp.minimum(jnp.arange(width), rows - 1)]
        products = (jnp.float32(left).reshape(4, 16, depth) @ right.mT for left in lefts)
        return [x + y.reshape(64, width) for x, y in zip(totals, products, strict=True)]

    # `mma` believes that its right operand is the same in every warp, and never finds out.
    layout = plgpu.Layout.MMA_RHS(b.dtype)

    @inlined(plgpu.RefType(), SCALAR, SCALAR, returns=((depth, width), b.dtype, layout))
    def load(memref: Any, warp: Any, lane: Any) -> Fragments:
        (per_warp, per_row, _), _ = memref.type.get_strides_and_offset()
        pair, i32 = ir.VectorType.get((2,), memref.type.element_type), lane.mlir_dtype
        pairs = np.empty((depth // 16, width // 8, 2), object)
        for n, k in np.ndindex(width // 8, depth // 32):
            row = (8 * n + (lane & 7)).min(rows - 1)
            offset = (warp * per_warp + row * per_row + 32 * k + (lane & 24)).registers.item()
            address = utils.getelementptr(utils.memref_ptr(memref), [offset], pair.element_type)
            text = "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$0, $1, $2, $3}, [$4];"
            words = utils.inline_ptx(
                text, address, result_types=[i32] * 4, has_side_effects=True, convergent=True
            )
            for half, word in enumerate(words):
                pairs[2 * k + half // 2, n, half % 2] = utils.bitcast(word, pair)
        return assembled(pairs, (depth, width), layout)

    thread = thread_index()
    right = load(b, thread >> 5 & 3, thread & 31)
    return [_mma(total, left, right) for total, left in zip(totals, lefts, strict=True)]


def publish(backend: Backend) -> None:
    """Lets a warpgroup's products read what its threads have written to shared memory."""
    if is_hopper(backend):
        plgpu.commit_smem()
    else:
        inline(lambda _: mgpu.warpgroup_barrier())


def _load_right(right: Ref) -> Array:
    return jnp.asarray(plgpu.load(right, layout=plgpu.Layout.MMA_RHS(right.dtype)))


def _mma(total: Array, left: Array | Ref, right: Array) -> Array:
    layout = plgpu.Layout.MMA_LHS(left.dtype)
    left = plgpu.load(left, layout=layout) if is_ref(left) else _relabel(left, layout)
    return jnp.asarray(plgpu.mma(total, left, right))


def _relabel(a: Array, layout: Any) -> Array:
    """`mma` takes its left operand in the same registers as `wgmma`, under another layout."""

    @inlined(MATRIX, returns=(a.shape, a.dtype, layout))
    def relabel(a: Fragments) -> Fragments:
        return assembled(a.registers, a.shape, layout)

    return relabel(a)
