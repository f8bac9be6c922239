"""The one way in which the decoder multiplies by a weight."""

from functools import partial

import jax.numpy as jnp
from flax import struct
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxgen_kernels.activate import activate
from jaxgen_kernels.linear import linear
from jaxgen_kernels.normalize import normalize
from jaxgen_kernels.stages import Activation, LayerNorm, Norm
from jaxgen_kernels.weight import Weight


class Adapted(struct.PyTreeNode):
    """The matrix `base + up @ down`, which is never formed: `base` may be quantized."""

    base: Weight
    down: Weight
    up: Weight


def project(
    x: Float[Array, "tokens inputs"],
    weight: Weight | Adapted,
    *,
    norm: Norm | LayerNorm | None = None,
    activation: Activation | None = None,
    residual: Float[Array, "tokens outputs"] | None = None,
    live: Int[Array, ""] | None = None,
    dtype: DTypeLike = jnp.float32,
    sum_over: str | None = None,
) -> Float[Array, "tokens outputs"]:
    """`linear`, after either kind of norm, and with any adapter."""
    if isinstance(norm, LayerNorm):
        x, norm = normalize(x, norm), None
    fused = partial(linear, live=live, norm=norm, sum_over=sum_over)
    y: Array
    if isinstance(weight, Weight):
        y = fused(x, weight, activation=activation, residual=residual, dtype=dtype)
        return y
    # The adapter goes through the same kernels, so on CPU a row's bits still ignore its batch.
    early = residual if activation is None else None
    change = linear(fused(x, weight.down), weight.up, residual=early, live=live)
    y = fused(x, weight.base, residual=change)
    if activation is not None:
        y = activate(y, activation, weight.base.gated)
        y = y if residual is None else y + residual
    return y.astype(dtype)
