"""`linear` for quantized weights on NVIDIA GPUs, in bfloat16 with float32 sums."""

import dataclasses
from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxgen_kernels.linear import gpu_narrow, gpu_plans, gpu_tiled, reference
from jaxgen_kernels.linear.gpu_layout import TILE, pack, ungated, unpack
from jaxgen_kernels.linear.gpu_stages import Stages
from jaxgen_kernels.mosaic.ptx import SLAB
from jaxgen_kernels.padding import widened
from jaxgen_kernels.stages import Activation, Norm
from jaxgen_kernels.weight import Weight

__all__ = ["get_block_config", "linear", "pack", "ungated", "unpack"]


def get_block_config(num_tokens: int, weight: Weight) -> Hashable:
    """Equal for token counts that run the same kernel with the same block shapes."""
    if num_tokens <= gpu_plans.NARROW_TOKENS:
        return gpu_plans.narrow_plan(num_tokens, weight), num_tokens <= gpu_plans.NORMED_TOKENS
    plan = gpu_plans.tiled_plan(num_tokens, weight)
    return dataclasses.replace(plan, splits=min(plan.splits, 2))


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
    parts, tiles, slabs = weight.values.shape[:3]
    tokens, outputs = len(x), weight.shape[0] // parts

    def in_slabs(inputs: Array) -> Array:
        inputs = inputs if weight.permutation is None else inputs[..., weight.permutation]
        return widened(inputs, slabs * SLAB).reshape(*inputs.shape[:-1], slabs, SLAB)

    if tokens > gpu_plans.NORMED_TOKENS:
        x, norm = (x if norm is None else norm(x)).astype(jnp.bfloat16), None
    bias = None if weight.bias is None else weight.bias.reshape(parts, outputs)
    in_tiles = jax.tree.map(lambda array: widened(array, tiles * TILE), [bias, residual])
    stages = Stages(in_tiles[0], in_tiles[1], weight.backend, tiles * TILE, activation, dtype)
    if tokens <= gpu_plans.NARROW_TOKENS:
        x, norm = jax.tree.map(in_slabs, (x, norm))
        y = gpu_narrow.matmul(x, weight, gpu_plans.narrow_plan(tokens, weight), norm, stages)
        return y[:, :outputs]

    x, plan = in_slabs(x), gpu_plans.tiled_plan(tokens, weight)
    if plan.splits == 1:
        return gpu_tiled.matmul(x, weight, plan, live, stages)[:, :outputs]
    y = gpu_tiled.partial_products(x, weight, plan, live).sum(0)[..., :outputs].reshape(tokens, -1)
    return reference.finish(y, weight.bias, residual, weight.gated, activation).astype(dtype)
