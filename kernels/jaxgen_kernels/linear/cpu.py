"""`linear` on CPU: the layout of weights, and the call of the kernel.

Outputs are cut into panels two vectors wide, each of which streams from memory in order. In a
gated weight, a panel's first vector holds gates and its second the outputs that they multiply.

    values           [panels, steps, columns, inputs that one lane multiplies in a step]
    scales, offsets  [panels, groups, columns]
    bias             [panels, columns]
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxgen_kernels.backend import Backend
from jaxgen_kernels.linear.cpu_derivative import CHUNK, InputGradient, WeightGradient
from jaxgen_kernels.linear.cpu_kernel import Linear
from jaxgen_kernels.linear.cpu_products import Product, Quantized, dense_product, product_for
from jaxgen_kernels.native.call import check_shape, padded, run
from jaxgen_kernels.native.targets import target_named
from jaxgen_kernels.native.values import BF16, F32
from jaxgen_kernels.stages import Activation, Norm
from jaxgen_kernels.weight import CODE_TYPES, Weight


def pack(weight: Weight, backend: Backend) -> Weight:
    product = _product(weight, backend)
    values = padded(weight.values, product.block)
    if isinstance(product, Quantized):
        values = product.coding.pack(values.astype(jnp.int8))
    values = values.reshape(len(values), -1, product.lane_elements)

    def to_panels(array: Array) -> Array:
        if array.dtype == jnp.uint8:  # XLA moves whole words several times as fast
            words = to_panels(jax.lax.bitcast_convert_type(array, jnp.uint32))
            return jax.lax.bitcast_convert_type(words, jnp.uint8)
        halves = 2 if weight.gated else 1
        columns, rest = product.columns // halves, array.shape[1:]
        parts = padded(array.reshape(halves, -1, *rest), columns, axis=1)
        panels = parts.reshape(halves, -1, columns, *rest).swapaxes(0, 1)
        panels = panels.reshape(-1, product.columns, *rest)
        return panels.swapaxes(1, 2) if rest else panels

    return _per_output(to_panels, weight.replace(values=values, backend=backend))


def unpack(weight: Weight, rows: Int[Array, " rows"] | None) -> Weight:
    product = _product(weight, weight.backend)
    outputs, inputs = weight.shape

    def from_panels(array: Array) -> Array:
        if rows is not None:
            panel, column = jnp.divmod(rows, product.columns)
            return array[panel, :, column] if array.ndim > 2 else array[panel, column]
        panels = array.swapaxes(1, 2) if array.ndim > 2 else array
        halves, rest = 2 if weight.gated else 1, panels.shape[2:]
        parts = panels.reshape(len(panels), halves, -1, *rest).swapaxes(0, 1)
        return parts.reshape(halves, -1, *rest)[:, : outputs // halves].reshape(outputs, *rest)

    plain = _per_output(from_panels, weight)
    values = plain.values
    if isinstance(product, Quantized) and weight.bits:
        values = product.coding.unpack(values).astype(CODE_TYPES[weight.bits])
    return plain.replace(values=values.reshape(len(values), -1)[:, :inputs])


def ungated(weight: Weight) -> tuple[Weight, int]:
    columns = _product(weight, weight.backend).columns
    shape = len(weight.values) * columns, weight.shape[1]
    return weight.replace(gated=False, shape=shape), columns // 2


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
    product = _product(weight, weight.backend)
    halves = 2 if weight.gated else 1
    outputs, inputs = weight.shape[0] // halves, weight.shape[1]
    tokens, columns = len(x), product.columns // halves
    panels = -(-outputs // columns), product.blocks * product.steps, product.columns
    check_shape("The packed weight", weight.values, *panels, product.lane_elements)
    check_shape("x", x, tokens, inputs)
    check_shape("The norm's scale", None if norm is None else norm.scale, inputs)
    check_shape("The residual", residual, tokens, outputs)

    order, scale = weight.permutation, None if norm is None else norm.scale.astype(jnp.float32)
    check_shape("The permutation", order, inputs)
    if scale is not None and order is not None:
        scale = scale[order]
    operands = {
        "x": padded(x.astype(jnp.float32), product.block),
        "values": weight.values,
        "scales": weight.scales,
        "offsets": weight.offsets,
        "bias": None if weight.bias is None else weight.bias.astype(jnp.float32),
        "permutation": None if order is None else order.astype(jnp.int32),
        "norm": None if scale is None else padded(scale, product.block),
        "residual": None if residual is None else padded(residual.astype(jnp.float32), columns),
        "live": _count(live),
    }
    results = {
        "y": jax.ShapeDtypeStruct((tokens, len(weight.values) * columns), jnp.float32),
        "prepared": jax.ShapeDtypeStruct((tokens, product.prepared_bytes), jnp.uint8),
    }
    kernel = Linear(product, None if norm is None else norm.epsilon, activation, weight.gated)
    return run(kernel, operands, results)["y"][:, :outputs].astype(dtype)


def input_gradient(
    dy: Float[Array, "tokens products"], weight: Weight, live: Int[Array, ""] | None
) -> Float[Array, "tokens inputs"]:
    """`dy @ weight.matrix()`, and zeros from `live` on.

    It multiplies in bfloat16 where the processor can and `linear` rounds its inputs too.
    """
    source, (tokens, panels) = _product(weight, weight.backend), (len(dy), len(weight.values))
    is_exact = jax.config.values["jax_default_matmul_precision"] in ("highest", "float32")
    is_exact |= weight.values.dtype in (jnp.float32, jnp.float16)
    product = dense_product(source.target, weight.shape[0], F32 if is_exact else BF16)
    kernel, inputs = InputGradient(source, product), weight.shape[1]
    operands = {
        "dy": _in_halves(dy, weight),
        "values": weight.values,
        "scales": weight.scales,
        "offsets": weight.offsets,
        "live": _count(live),
    }
    shapes = {
        "dx": (tokens, inputs + -inputs % kernel.strip),
        "prepared": (-(-panels // CHUNK) * tokens, CHUNK, kernel.words),
    }
    results = {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}
    dx = run(kernel, operands, results)["dx"][:, :inputs]
    return dx if weight.permutation is None else dx[:, jnp.argsort(weight.permutation)]


def values_gradient(
    x: Float[Array, "tokens inputs"],
    dy: Float[Array, "tokens products"],
    weight: Weight,
    live: Int[Array, ""] | None,
) -> Array:
    """Of the packed `values` of a dense float32 weight, from the first `live` tokens."""
    product = _product(weight, weight.backend)
    x = x if weight.permutation is None else x[:, weight.permutation]
    x = padded(x.astype(jnp.float32), product.block)
    operands = {"x": x, "dy": _in_halves(dy, weight), "live": _count(live)}
    results = {"dvalues": jax.ShapeDtypeStruct(weight.values.shape[:3], jnp.float32)}
    return run(WeightGradient(product.target), operands, results)["dvalues"][..., None]


def _in_halves(dy: Float[Array, "tokens products"], weight: Weight) -> Array:
    halves, columns = 1 + weight.gated, _product(weight, weight.backend).columns
    return padded(dy.reshape(len(dy), halves, -1), columns // halves)


def _count(live: Int[Array, ""] | None) -> Array | None:
    return None if live is None else jnp.asarray(live, jnp.int32).reshape(1)


def _product(weight: Weight, backend: Backend) -> Product:
    return product_for(weight, target_named(backend.target))


def _per_output(function: Callable[[Array], Array], weight: Weight) -> Weight:
    """Applies `function` to each array that has an entry per output."""
    mapped: Weight = jax.tree.map(function, weight.replace(permutation=None))
    return mapped.replace(permutation=weight.permutation)
