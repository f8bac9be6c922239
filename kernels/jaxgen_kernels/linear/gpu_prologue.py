"""Prepares the GEMM's left operand in one pass: the RMS norm, then per-token FP8 quantization."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxgen_kernels.backend import Backend
from jaxgen_kernels.fp8 import FP8, compute_fp8_scale, quantize_rows
from jaxgen_kernels.mosaic import launch, plgpu
from jaxgen_kernels.mosaic.ptx import Ref
from jaxgen_kernels.stages import Norm

_THREADS = 128
_MAX_INPUTS = 160 * _THREADS


def prepare_inputs(
    backend: Backend,
    x: Float[Array, "tokens inputs"],
    norm: Norm | None,
    live: Int[Array, ""] | None,
    dtype: DTypeLike,
    scale_count: int,
) -> tuple[Float[Array, "tokens inputs"], Float[Array, " scale_count"] | None]:
    """`norm(x)` as `dtype`, and for FP8 each token's scale.

    Rows from `live` on are uninitialized, and so is the padding of the scales to `scale_count`.
    """
    # The kernel divides a row among a warpgroup's threads in pairs, and holds it in registers.
    is_supported = x.shape[1] % (2 * _THREADS) == 0 and x.shape[1] <= _MAX_INPUTS
    if not is_supported or (norm is None and dtype != FP8):
        x = x if norm is None else norm(x)
        if dtype != FP8:
            return x.astype(dtype), None
        values, token_scales = quantize_rows(x)
        return values, token_scales[:, 0]

    out_type = [jax.ShapeDtypeStruct(x.shape, dtype)]
    if dtype == FP8:
        out_type.append(jax.ShapeDtypeStruct((scale_count,), jnp.float32))
    grid = {"token": len(x)}
    call = launch.kernel(_prepare_row, backend, "prologue", grid, out_type, warpgroups=None)
    values, *scales = call(x, norm, None if live is None else jnp.reshape(live, 1))
    return values, scales[0] if scales else None


def _prepare_row(
    x: Ref, norm: Any, live: Ref | None, values: Ref, scales: Ref | None = None
) -> None:
    token, input_count = lax.axis_index("token"), x.shape[1]
    vector_size = math.gcd(input_count // _THREADS, 16 // x.dtype.itemsize)
    layout = plgpu.Layout.WG_STRIDED((input_count,), vector_size)
    load = partial(plgpu.load, layout=layout, optimized=False)

    @pl.when(live is None or token < live[0])
    def _() -> None:
        row = load(x.at[token]).astype(jnp.float32)
        if norm is not None:
            factor = lax.rsqrt(jnp.sum(row * row) / input_count + norm.epsilon)
            row = row * load(norm.scale).astype(jnp.float32) * factor
        if scales is not None:
            scale = compute_fp8_scale(jnp.max(jnp.abs(row)))
            scales[token] = scale
            row *= 1 / scale
        values[token] = row.astype(values.dtype)
