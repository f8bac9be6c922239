"""`linear` in plain `jax.numpy`: the meaning, and the path of last resort."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxgen_kernels.backend import Backend
from jaxgen_kernels.fp8 import quantize_rows
from jaxgen_kernels.padding import without_padding
from jaxgen_kernels.stages import Activation, Norm, activated
from jaxgen_kernels.weight import Weight


def pack(weight: Weight, backend: Backend) -> Weight:
    """From the reference layout to that of `backend`, which the result names."""
    return weight


def unpack(weight: Weight, rows: Int[Array, " rows"] | None) -> Weight:
    """The arrays of the reference layout, exactly: all outputs, or only `rows`."""
    if rows is None:
        return weight
    per_output = weight.values, weight.scales, weight.offsets, weight.bias
    values, scales, offsets, bias = jax.tree.map(lambda array: array[rows], per_output)
    return weight.replace(values=values, scales=scales, offsets=offsets, bias=bias)


def ungated(weight: Weight) -> tuple[Weight, int]:
    """A gated weight's own arrays as a plain weight, and the length of a run of its outputs.

    Runs of gates alternate with runs of what they multiply. Both may end in padding.
    """
    return weight.replace(gated=False), weight.shape[0] // 2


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
    weight = weight.unpacked()
    if weight.is_fp8:
        y = _compute_fp8_product(prepare(x, norm, live), weight, _get_product_dtype(x, dtype))
    else:
        y = product(prepare(x, norm, live), matrix_for(x, weight, dtype))
    return finish(y, weight.bias, residual, weight.gated, activation).astype(dtype)


def matrix_for(x: Array, weight: Weight, dtype: DTypeLike) -> Float[Array, "outputs inputs"]:
    """At a dense weight's precision; for a quantized one, at the activations'."""
    matrix = weight.matrix()
    return matrix.astype(_get_product_dtype(x, dtype)) if weight.is_quantized else matrix


def _get_product_dtype(x: Array, output_dtype: DTypeLike) -> DTypeLike:
    return min(x.dtype, jnp.dtype(output_dtype), key=lambda dtype: dtype.itemsize)


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def _compute_fp8_product(
    x: Float[Array, "tokens inputs"], weight: Weight, _tangent_dtype: DTypeLike
) -> Float[Array, "tokens outputs"]:
    """XLA runs the product on FP8 tensor cores where there are any, and widens it elsewhere."""
    values, token_scales = quantize_rows(x)
    return product(values, weight.values) * token_scales * jnp.asarray(weight.scales).T


@_compute_fp8_product.defjvp
def _differentiate_fp8_product(
    tangent_dtype: DTypeLike, operands: tuple[Array, Weight], tangents: tuple[Array, Weight]
) -> tuple[Array, Array]:
    """The straight-through estimator: the derivative ignores the rounding of `x`."""

    def compute_unrounded_product(x: Array, weight: Weight) -> Array:
        return product(x, weight.matrix().astype(tangent_dtype))

    _, tangent = jax.jvp(compute_unrounded_product, operands, tangents)
    return _compute_fp8_product(*operands, tangent_dtype), tangent


def prepare(
    x: Float[Array, "tokens inputs"], norm: Norm | None, live: Int[Array, ""] | None
) -> Float[Array, "tokens inputs"]:
    """The stages before the matmul."""
    x = without_padding(x, live)
    return x if norm is None else norm(x)


def product(
    x: Float[Array, "tokens inputs"], matrix: Float[Array, "outputs inputs"]
) -> Float[Array, "tokens outputs"]:
    """At the matrix's precision, summed in float32."""
    return jnp.einsum(
        "tk,nk->tn",
        x.astype(matrix.dtype),
        matrix,
        precision="highest" if matrix.dtype == jnp.float32 else None,
        preferred_element_type=jnp.float32,
    )


def finish(
    y: Float[Array, "tokens products"],
    bias: Float[Array, " products"] | None,
    residual: Float[Array, "tokens outputs"] | None,
    gated: bool,
    activation: Activation | None,
) -> Float[Array, "tokens outputs"]:
    """The stages after the matmul."""
    if bias is not None:
        y += bias
    if activation is not None:
        y = activated(y, activation, gated)
    return y if residual is None else y + residual
