"""The small stages around matmul and attention. A back end fuses them or calls these."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float

Activation = Literal["silu", "gelu_tanh"]
ACTIVATIONS: dict[Activation, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
}


def activated(
    x: Float[Array, "tokens products"], activation: Activation, gated: bool
) -> Float[Array, "tokens outputs"]:
    """If `gated`, the first half of `x`, once activated, multiplies the second half."""
    x, factor = jnp.split(x, 2, axis=-1) if gated else (x, 1)
    return ACTIVATIONS[activation](x) * factor


class Norm(struct.PyTreeNode):
    """Root-mean-square normalisation of the last axis, in float32."""

    scale: Float[Array, " width"]
    epsilon: float = struct.field(pytree_node=False)

    def __call__(self, x: Float[Array, "*lead width"]) -> Float[Array, "*lead width"]:
        x = x.astype(jnp.float32)
        return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + self.epsilon) * self.scale


class LayerNorm(struct.PyTreeNode):
    """`Norm` about the mean, with a bias. No matmul kernel absorbs it."""

    scale: Float[Array, " width"]
    bias: Float[Array, " width"]
    epsilon: float = struct.field(pytree_node=False)

    def __call__(self, x: Float[Array, "*lead width"]) -> Float[Array, "*lead width"]:
        x = x.astype(jnp.float32)
        return Norm(self.scale, self.epsilon)(x - x.mean(-1, keepdims=True)) + self.bias


class Rope(struct.PyTreeNode):
    """Turns each pair `(i, i + pairs)` of a head; dimensions from `2 * pairs` on pass through."""

    cos: Float[Array, "tokens pairs"]
    sin: Float[Array, "tokens pairs"]

    def __call__(self, x: Float[Array, "tokens heads dim"]) -> Float[Array, "tokens heads dim"]:
        pairs, cos, sin = self.cos.shape[-1], self.cos[:, None], self.sin[:, None]
        first, second, rest = jnp.split(x.astype(jnp.float32), [pairs, 2 * pairs], axis=-1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], -1)
