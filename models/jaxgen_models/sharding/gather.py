"""Puts one matrix of a sharded model together again."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from jaxgen_kernels.weight import CODE_TYPES, Weight, quantize_fp8
from jaxgen_models.config import Config
from jaxgen_models.sharding.shares import MODEL, SPLIT_OUTPUTS, Share
from jaxgen_models.sharding.spmd import SAME, on_shards
from jaxgen_models.weights import AnyMesh


@partial(jax.jit, static_argnums=(1, 2, 3))
def whole(weight: Weight, role: str, config: Config, mesh: AnyMesh) -> Weight:
    """In the reference layout, without padding, on every device."""
    share = Share(config, mesh.shape[MODEL])
    return on_shards(mesh, partial(_gathered, role, share), PartitionSpec(MODEL), SAME)(weight)


def _gathered(role: str, share: Share, weight: Weight) -> Weight:
    weight, sources = weight.unpacked(), share.sources(role)
    axis = 0 if role in SPLIT_OUTPUTS else 1
    if share.shards == 1:
        return weight
    if axis == 1 and weight.is_fp8:  # each shard has its own scale for an output
        return quantize_fp8(_gathered(role, share, Weight.dense(weight.matrix(), weight.bias)))
    if axis == 1 and weight.bits and share.unit(role) % weight.group:  # its groups are its own
        weight = Weight.dense(weight.matrix(), weight.bias)

    def gather(places: Any, array: jax.Array) -> jax.Array:
        array = array.astype(jnp.int8) if array.dtype == jnp.int4 else array
        return jnp.take(lax.all_gather(array, MODEL, axis=axis, tiled=True), places, axis)

    values = gather(sources, weight.values)
    groups = sources[:: weight.group] // weight.group if axis else sources
    scales, offsets = jax.tree.map(partial(gather, groups), (weight.scales, weight.offsets))
    bias = jax.tree.map(lambda x: lax.psum(x, MODEL) if axis else gather(sources, x), weight.bias)
    values = values.astype(CODE_TYPES[weight.bits]) if weight.bits else values
    return weight.replace(
        values=values, scales=scales, offsets=offsets, bias=bias, shape=values.shape
    )
