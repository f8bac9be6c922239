"""`linear` for FP8 weights on CPU, through the bfloat16 kernel, which keeps it batch-invariant.

FP8 values are exact in bfloat16, and are packed as an ungated bfloat16 matrix: twice the memory.
Scales and bias stay in the reference layout.
"""

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxgen_kernels.activate import activate
from jaxgen_kernels.backend import Backend
from jaxgen_kernels.fp8 import FP8, quantize_rows
from jaxgen_kernels.linear import cpu, reference
from jaxgen_kernels.linear.reference import ungated
from jaxgen_kernels.normalize import normalize
from jaxgen_kernels.stages import Activation, Norm
from jaxgen_kernels.weight import Weight

__all__ = ["input_gradient", "linear", "pack", "ungated", "unpack"]


def pack(weight: Weight, backend: Backend) -> Weight:
    return weight.replace(values=cpu.pack(_get_unscaled(weight), backend).values, backend=backend)


def unpack(weight: Weight, rows: Int[Array, " rows"] | None) -> Weight:
    values = cpu.unpack(_get_unscaled(weight), rows).values.astype(FP8)
    return reference.unpack(weight.replace(values=None), rows).replace(values=values)


def linear(
    x: Float[Array, "tokens inputs"],
    weight: Weight,
    norm: Norm | None,
    residual: Float[Array, "tokens outputs"] | None,
    live: Int[Array, ""] | None,
    *,
    activation: Activation | None,
    dtype: DTypeLike,
) -> Float[Array, "tokens outputs"]:
    values, token_scales = quantize_rows(x if norm is None else normalize(x, norm))
    unscaled = _get_unscaled(weight)
    y = cpu.linear(values, unscaled, None, None, live, activation=None, dtype=jnp.float32)
    y = y * token_scales * jnp.asarray(weight.scales).T
    if weight.bias is not None:
        y += weight.bias
    if activation is not None:
        y = activate(y, activation, weight.gated)
    return (y if residual is None else y + residual).astype(dtype)


def input_gradient(
    dy: Float[Array, "tokens products"], weight: Weight, live: Int[Array, ""] | None
) -> Float[Array, "tokens inputs"]:
    return cpu.input_gradient(dy * jnp.asarray(weight.scales).T, _get_unscaled(weight), live)


def _get_unscaled(weight: Weight) -> Weight:
    values = weight.values.astype(jnp.bfloat16)
    return weight.replace(values=values, scales=None, bias=None, gated=False)
