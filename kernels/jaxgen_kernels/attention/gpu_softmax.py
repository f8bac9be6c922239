"""The online softmax, as both GPU attention kernels compute it."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxgen_kernels.mosaic.layouts import Layout, full, repeated

_INITIAL_MAX = -1e30
"""Finite, so that a difference of two maxima is too."""


@dataclass(frozen=True)
class ScoreOptions:
    scale: float
    window: int | None
    softcap: float | None

    @property
    def log2_scale(self) -> float:
        """The factor from what `apply_softcap` returns to a base-2 exponent."""
        return (self.softcap or self.scale) * math.log2(math.e)

    def apply_softcap(self, products: Array) -> Array:
        if self.softcap is None:
            return products
        return jnp.tanh(products * (self.scale / self.softcap))


class OnlineSoftmax(NamedTuple):
    """Statistics over axis 1 of the scores, which holds the keys."""

    maximum: Float[Array, "*queries"]
    total: Float[Array, "*queries"]

    @staticmethod
    def create(shape: tuple[int, ...], layout: Layout) -> "OnlineSoftmax":
        """`layout` is that of the scores."""
        return OnlineSoftmax(*(full(shape, x, layout.reduce(1)) for x in (_INITIAL_MAX, 0)))

    def update(
        self, scores: Array, log2_scale: float, layout: Layout
    ) -> tuple["OnlineSoftmax", Array, Array]:
        """The new statistics, the weights of `scores`, and the factor for earlier weights."""
        maximum = jnp.maximum(self.maximum, scores.max(1))
        offset = repeated(maximum * log2_scale, scores.shape[1], 1, layout)
        weights = jnp.exp2(scores * log2_scale - offset)
        correction = jnp.exp2((self.maximum - maximum) * log2_scale)
        return OnlineSoftmax(maximum, self.total * correction + weights.sum(1)), weights, correction

    def finish(self, log2_scale: float) -> tuple[Array, Array]:
        """The factor that normalizes the weights, and the base-2 log of the denominator."""
        total = jnp.maximum(self.total, 1e-30)
        return 1 / total, self.maximum * log2_scale + jnp.log2(total)
