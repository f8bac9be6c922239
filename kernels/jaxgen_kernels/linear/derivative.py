"""The way back through a `linear` kernel: the activation, the matmul, then the norm.

A gradient that nobody asked for, such as a frozen weight's, is dead code, which XLA drops.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxgen_kernels import activate
from jaxgen_kernels.barriers import cleared
from jaxgen_kernels.linear import reference
from jaxgen_kernels.padding import without_padding
from jaxgen_kernels.stages import Activation, Norm
from jaxgen_kernels.transforms import after, opaque
from jaxgen_kernels.weight import Weight


def backward(
    linear: Callable[..., Array],
    activation: Activation | None,
    operands: tuple[Any, ...],
    y: Float[Array, "tokens outputs"],
    dy: Float[Array, "tokens outputs"],
) -> tuple[Any, ...]:
    """`linear` is the entry point, which computes again what the kernel activated."""
    x, weight, norm, residual, live = operands
    x = x if norm is None else after(dy, x)
    dproducts = dy = dy.astype(jnp.float32)
    if activation is not None:
        products = cleared(linear(x, weight, norm=norm, live=live), live, weight.backend)
        dproducts = activate.gradient(products, dy, activation=activation, gated=weight.gated)

    def prepare(x: Array, norm: Norm | None) -> Array:
        return x if norm is None else reference.prepare(x, norm, live)

    prepared, back_through_norm = jax.vjp(prepare, x, norm)
    dweight = _weight_gradient(without_padding(prepared, live), dproducts, weight)
    if weight.backend.name == "cpu":
        native = weight.get_kernels()
        dprepared = opaque(native.input_gradient)(dproducts, weight, live)
        if weight.values.dtype == jnp.float32:  # as adapters are, whose thin shapes XLA is slow at
            dvalues = opaque(native.values_gradient)(prepared, dproducts, weight, live)
            dweight = dweight.replace(values=dvalues)
    else:
        dprepared = reference.product(dproducts, reference.matrix_for(x, weight, y.dtype).T)
    dx, dnorm = back_through_norm(dprepared.astype(prepared.dtype))
    return dx, dweight, dnorm, None if residual is None else dy.astype(residual.dtype), None


def _weight_gradient(
    x: Float[Array, "tokens inputs"], dy: Float[Array, "tokens products"], weight: Weight
) -> Weight:
    """In the weight's own layout. Of a quantized one, the scales and offsets have a gradient."""

    def products(weight: Weight) -> Array:
        return reference.linear(x, weight, None, None, None, activation=None, dtype=dy.dtype)

    dweight: Weight = jax.vjp(products, weight)[1](dy)[0]
    return dweight
