"""`linear` for integer weights on TPU: they stay packed until they are in VMEM.

The inputs are divided into slabs of 256:

    values           int32    [slabs, 8 * bits, outputs]
    scales, offsets  float16  [slabs, 256 / group, outputs]

Field `f` of word `w` holds input `f * 8 * bits + w` of the slab, so two shifts yield consecutive
inputs. Only int32 and int16 are read, because not every generation can load int4 or float16.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Shaped

from jaxgen_kernels.backend import Backend
from jaxgen_kernels.linear import reference
from jaxgen_kernels.padding import widened
from jaxgen_kernels.stages import Activation, Norm
from jaxgen_kernels.tpu_chips import (
    LANES,
    SUBLANES,
    get_chip_info,
    get_vmem_budget,
    get_vmem_limit,
    round_up,
)
from jaxgen_kernels.tpu_words import extract_finite_float, extract_integer
from jaxgen_kernels.weight import CODE_TYPES, Weight

SLAB_SIZE = 256

_BLOCK_LIMITS = ((1024, 2048, 8), (512, 2048, 8), (512, 1024, 4), (256, 1024, 2), (256, 512, 2))
"""Tokens, outputs and slabs, in order of preference. The last fits every chip and weight."""


def pack(weight: Weight, backend: Backend) -> Weight:
    """Dense weights are left to XLA."""
    if weight.bits is None:
        return weight
    num_slabs, num_outputs = pl.cdiv(weight.shape[1], SLAB_SIZE), round_up(weight.shape[0], LANES)

    def split_slabs(array: Array, slab_rows: int) -> Shaped[Array, "slabs rows outputs"]:
        array = widened(widened(array, num_slabs * slab_rows), num_outputs, axis=0)
        return array.T.reshape(num_slabs, slab_rows, num_outputs)

    fields = split_slabs(weight.values.astype(jnp.int8), SLAB_SIZE).astype(jnp.int32)
    fields = fields.reshape(num_slabs, 32 // weight.bits, -1, num_outputs) & (2**weight.bits - 1)
    values = jnp.sum(fields << jnp.arange(0, 32, weight.bits)[:, None, None], 1, dtype=jnp.int32)
    # These keep a float type, so that they have gradients.
    scales, offsets = jax.tree.map(
        lambda array: split_slabs(array.astype(jnp.float16), SLAB_SIZE // weight.group),
        (weight.scales, weight.offsets),
    )
    return weight.replace(values=values, scales=scales, offsets=offsets, backend=backend)


def unpack(weight: Weight, rows: Int[Array, " rows"] | None) -> Weight:
    assert weight.bits is not None
    num_outputs, num_inputs = weight.shape
    selected = slice(num_outputs) if rows is None else rows

    def join_slabs(array: Array, num_columns: int) -> Shaped[Array, "rows columns"]:
        return lax.collapse(array, 0, -1)[:num_columns].T

    words, bits = weight.values[..., selected], weight.bits
    fields = jnp.stack([extract_integer(words, i, bits) for i in range(32 // bits)], 1)
    values = join_slabs(fields, num_inputs).astype(CODE_TYPES[bits])
    scales, offsets = jax.tree.map(
        lambda array: join_slabs(array[..., selected], pl.cdiv(num_inputs, weight.group)),
        (weight.scales, weight.offsets),
    )
    bias = None if weight.bias is None else weight.bias[selected]
    return weight.replace(values=values, scales=scales, offsets=offsets, bias=bias)


ungated = reference.ungated
"""The outputs keep their order."""


class BlockConfig(NamedTuple):
    """The part of the product that one grid step computes."""

    num_tokens: int
    num_outputs: int
    num_slabs: int

    def estimate_vmem_bytes(self, weight: Weight) -> int:
        """Every block twice, for the pipeline, plus the dequantized block and its product."""
        num_inputs = self.num_slabs * SLAB_SIZE
        x_bytes = 2 * self.num_tokens * num_inputs
        slab_words = weight.values.shape[1] + 2 * SUBLANES
        weight_bytes = 4 * self.num_slabs * slab_words * self.num_outputs
        y_bytes = 4 * self.num_tokens * self.num_outputs
        dequantized_bytes = (2 * num_inputs + 4 * SLAB_SIZE) * self.num_outputs
        return 2 * (x_bytes + weight_bytes + y_bytes) + dequantized_bytes + y_bytes


def get_block_config(num_tokens: int, weight: Weight) -> BlockConfig:
    """The largest blocks that fit the chip's VMEM budget."""
    num_slabs, _, num_outputs = weight.values.shape

    def divide_evenly(size: int, limit: int, multiple: int) -> int:
        return round_up(pl.cdiv(size, pl.cdiv(size, limit)), multiple)

    sizes, multiples = (num_tokens, num_outputs, num_slabs), (2 * SUBLANES, LANES, 1)
    configs = (BlockConfig(*map(divide_evenly, sizes, it, multiples)) for it in _BLOCK_LIMITS)
    budget = get_vmem_budget(weight.backend)
    return next(config for config in configs if config.estimate_vmem_bytes(weight) <= budget)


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
    """The kernel multiplies; XLA fuses the stages on each side of it."""
    x = (x if norm is None else norm(x)).astype(jnp.bfloat16)
    y = _multiply(x if weight.permutation is None else x[:, weight.permutation], weight)
    return reference.finish(y, weight.bias, residual, weight.gated, activation).astype(dtype)


def _multiply(x: Float[Array, "tokens inputs"], weight: Weight) -> Float[Array, "tokens outputs"]:
    """A last block may extend past the weight. What it reads there is finite, and `x` is zero."""
    config, backend = get_block_config(len(x), weight), weight.backend
    num_slabs, _, num_outputs = weight.values.shape
    grid = tuple(map(pl.cdiv, (len(x), num_outputs, num_slabs), config))
    num_tokens, block_inputs = grid[0] * config.num_tokens, config.num_slabs * SLAB_SIZE
    # Mosaic cannot load float16, so the kernel decodes the bits.
    factors = jax.tree.leaves((weight.scales, weight.offsets))
    arrays = [weight.values, *(lax.bitcast_convert_type(it, jnp.int16) for it in factors)]

    def create_weight_spec(array: Array) -> pl.BlockSpec:
        shape = config.num_slabs, array.shape[1], config.num_outputs
        return pl.BlockSpec(shape, lambda m, n, k: (k, 0, n))

    # A product per group would leave part of the MXU idle if the group is smaller than it.
    scales_products = weight.group >= get_chip_info(backend).mxu_column_size
    y: Array = pl.pallas_call(
        partial(_matmul_kernel, group=weight.group, scales_products=scales_products),
        jax.ShapeDtypeStruct(
            (num_tokens, num_outputs), jnp.float32, manual_axis_type=jax.typeof(x).mat
        ),
        grid=grid,
        in_specs=[
            pl.BlockSpec((config.num_tokens, block_inputs), lambda m, n, k: (m, k)),
            *map(create_weight_spec, arrays),
        ],
        out_specs=pl.BlockSpec((config.num_tokens, config.num_outputs), lambda m, n, k: (m, n)),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "parallel", "arbitrary"),
            vmem_limit_bytes=get_vmem_limit(backend),
        ),
        interpret=pltpu.InterpretParams() if backend.interpret else False,
        name="dequant_matmul",
    )(widened(widened(x, grid[2] * block_inputs), num_tokens, axis=0), *arrays)
    return y[: len(x), : weight.shape[0]]


def _matmul_kernel(
    x_ref: Any, words_ref: Any, *refs: Any, group: int, scales_products: bool
) -> None:
    """With `scales_products`, the MXU multiplies the integers and each group's sum is scaled."""
    *factor_refs, y_ref = refs
    num_slabs, num_words, _ = words_ref.shape
    bits = 32 * num_words // SLAB_SIZE
    dot = partial(jnp.dot, precision="default", preferred_element_type=jnp.float32)

    @pl.when(pl.program_id(2) == 0)
    def clear_output() -> None:
        y_ref[...] = jnp.zeros_like(y_ref)

    def load_slab(slab: int) -> list[list[Array]]:
        """For each group: its `[group, outputs]` integers, its scales, and its offsets if any."""
        words = words_ref[slab]
        fields = [extract_integer(words, i, bits).astype(jnp.float32) for i in range(32 // bits)]
        columns = [jnp.split(jnp.concatenate(fields), SLAB_SIZE // group)]
        for ref in factor_refs:
            factors = extract_finite_float(ref[slab].astype(jnp.int32), 0, jnp.float16)
            columns.append([factors[i : i + 1] for i in range(len(factors))])
        return [list(arrays) for arrays in zip(*columns, strict=True)]

    groups = [arrays for slab in range(num_slabs) for arrays in load_slab(slab)]
    if scales_products:
        y = y_ref[...]
        for index, (integers, scales, *offsets) in enumerate(groups):
            x = x_ref[:, pl.ds(index * group, group)]
            y += dot(x, integers.astype(jnp.bfloat16)) * scales
            if offsets:
                y += x.astype(jnp.float32).sum(1, keepdims=True) * offsets[0]
        y_ref[...] = y
    else:
        blocks = [sum(offsets, integers * scales) for integers, scales, *offsets in groups]
        y_ref[...] += dot(x_ref[...], jnp.concatenate(blocks).astype(jnp.bfloat16))
