"""Brings arrays to the sizes that kernels work in."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int


def widened(array: Array, size: int, axis: int = -1, fill: float = 0) -> Array:
    """`array`, with `fill` after its end up to `size` along `axis`."""
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, size - array.shape[axis])
    return jnp.pad(array, widths, constant_values=fill) if widths[axis][1] else array


def without_padding(
    x: Float[Array, "tokens width"], live: Int[Array, ""] | None
) -> Float[Array, "tokens width"]:
    """Zeros from `live` on. A NaN there would spoil any gradient that sums over the tokens."""
    return x if live is None else jnp.where(jnp.arange(len(x))[:, None] < live, x, 0)
