"""`linear`: a matmul with the norm before it, and the activation and residual after it.

A back end is a module with `pack`, `unpack`, `ungated` and `linear` as in `reference.py`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxgen_kernels.backend import REFERENCE
from jaxgen_kernels.barriers import cleared
from jaxgen_kernels.linear import derivative, reference
from jaxgen_kernels.stages import Activation, Norm
from jaxgen_kernels.transforms import map_in_turn, varying, varying_axes, with_backward
from jaxgen_kernels.weight import Weight


@partial(jax.jit, static_argnames=("activation", "dtype", "sum_over"))
def linear(
    x: Float[Array, "tokens inputs"],
    weight: Weight,
    *,
    norm: Norm | None = None,
    activation: Activation | None = None,
    residual: Float[Array, "tokens outputs"] | None = None,
    live: Int[Array, ""] | None = None,
    dtype: DTypeLike = jnp.float32,
    sum_over: str | None = None,
) -> Float[Array, "tokens outputs"]:
    """`activation(norm(x) @ weight.T + bias) + residual`, summed in float32, as `dtype`.

    Only the first `live` tokens need be computed: the rest of the result may hold anything.
    `sum_over` names a mesh axis that splits the inputs; its partial products are added up, each
    with its own bias. With no activation, a gated weight gives both halves of its outputs.
    """
    if sum_over is not None:
        if norm is not None or activation is not None:
            raise ValueError("A norm or an activation cannot apply to a partial product.")
        y: Array = jax.lax.psum(linear(x, weight, live=live), sum_over)
        return (y if residual is None else y + residual).astype(dtype)

    operands = x, weight, norm, residual, live
    if weight.backend == REFERENCE:
        return reference.linear(*operands, activation=activation, dtype=dtype)
    axes = varying_axes(operands)
    fast = partial(weight.get_kernels().linear, activation=activation, dtype=dtype)
    if weight.gated and activation is None:
        fast = partial(_both_halves, dtype=dtype)
    kernel = jax.custom_batching.custom_vmap(lambda *operands: varying(fast(*operands), axes))
    kernel.def_vmap(partial(_vmap_rule, kernel))

    def under_grad(*operands: Any) -> Array:
        """What the kernel leaves in the padding could reach a later stage's gradient."""
        return cleared(kernel(*operands), operands[-1], weight.backend)

    backward = partial(derivative.backward, linear, activation)
    differentiable: Callable[..., Array] = with_backward(backward, kernel, under_grad)
    return differentiable(*varying(operands, axes))


def _both_halves(
    x: Float[Array, "tokens inputs"],
    weight: Weight,
    norm: Norm | None,
    residual: Float[Array, "tokens outputs"] | None,
    live: Int[Array, ""] | None,
    dtype: DTypeLike,
) -> Float[Array, "tokens outputs"]:
    """Sorts the products, which spares the weight a second packing."""
    backend, tokens = weight.get_kernels(), len(x)
    plain, run = backend.ungated(weight)
    runs: Array = backend.linear(x, plain, norm, None, live, activation=None, dtype=jnp.float32)
    halves = runs.reshape(tokens, -1, 2, run).swapaxes(1, 2).reshape(tokens, 2, -1)
    y = halves[..., : weight.shape[0] // 2].reshape(tokens, -1)
    return (y if residual is None else y + residual).astype(dtype)


def _vmap_rule(kernel: Any, size: int, batched: list[Any], *operands: Any) -> tuple[Array, bool]:
    """Shared weights are read once: the mapped axis becomes more tokens."""
    x, weight, norm, residual, _ = operands
    x_batched, weight_batched, norm_batched, residual_batched, _ = batched
    if any(jax.tree.leaves((weight_batched, norm_batched))):
        return map_in_turn(kernel, batched, operands), True

    def fold(array: Array, is_batched: bool) -> Array:
        return array.reshape(-1, array.shape[-1]) if is_batched else jnp.tile(array, (size, 1))

    residual = None if residual is None else fold(residual, residual_batched)
    y = kernel(fold(x, x_batched), weight, norm, residual, None)
    return y.reshape(size, -1, y.shape[-1]), True
