"""The stages after the product, as both GPU matmul kernels apply them."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxgen_kernels.backend import Backend
from jaxgen_kernels.mosaic.elements import gather, prefetch
from jaxgen_kernels.mosaic.layouts import ROWS, Layout, index
from jaxgen_kernels.stages import ACTIVATIONS, Activation

View = tuple[Any, Any]
"""A slice of the tokens and one of the outputs."""

Addends = tuple[list[Array], Array | None]
"""A bias for each part, and a residual."""


class Stages(struct.PyTreeNode):
    """Outside a kernel it holds arrays, and inside one references to them."""

    bias: Any
    """`[parts, outputs]`, if any."""
    residual: Any
    """`[tokens, outputs]`, if any."""
    backend: Backend = struct.field(pytree_node=False)
    outputs: int = struct.field(pytree_node=False)
    """Of each part, rounded up to whole tiles."""
    activation: Activation | None = struct.field(pytree_node=False)
    dtype: DTypeLike = struct.field(pytree_node=False)

    def out_type(self, tokens: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((tokens, self.outputs), self.dtype)

    def prefetch(self, outputs: Any, first_token: Array, tokens: int) -> None:
        """Brings the residual of some tokens, at a slice of the outputs, into the L2 cache."""
        if self.residual is not None:
            per_sector = 32 // self.residual.dtype.itemsize
            shape = outputs.size // per_sector, tokens
            at = first_token + index(shape, 1, ROWS), per_sector * index(shape, 0, ROWS)
            prefetch(self.backend, self.residual.at[:, outputs], at, ROWS)

    def load(self, view: View, at: tuple[Array, Array], layout: Layout) -> Addends:
        """What `apply` will add at these tokens and outputs of the view."""
        parts = range(0 if self.bias is None else self.bias.shape[0])
        biases = [gather(self.backend, self.bias.at[n, view[1]], at[1:], layout) for n in parts]
        if self.residual is None:
            return biases, None
        return biases, gather(self.backend, self.residual.at[view], at, layout)

    def apply(self, products: list[Array], addends: Addends) -> Array:
        biases, residual = addends
        y, *factors = map(jnp.add, products, biases) if biases else products
        if self.activation is not None:
            y = math.prod(factors, start=ACTIVATIONS[self.activation](y))
        return y if residual is None else y + residual
