"""Builds a sharded model. Each host reads only the shares of its own devices."""

import logging
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxgen_kernels.weight import Weight, stack
from jaxgen_models.assemble import Parts
from jaxgen_models.formats.tensors import Roles
from jaxgen_models.sharding.shares import MODEL, SPLIT_OUTPUTS, Share
from jaxgen_models.sharding.spmd import weight_specs
from jaxgen_models.weights import Model

_SMALLEST_GROUP, _LARGEST_GROUP = 16, 128

log = logging.getLogger("jaxgen")


class Shard:
    """One share of a checkpoint, which `assemble` takes for a small model."""

    def __init__(self, roles: Roles, shards: int, shard: int, dtype: str = "bfloat16") -> None:
        """`dtype` is for a quantized matrix whose groups cannot be dealt out to the shards."""
        self._dtype = dtype
        self._roles, self._share = roles, Share(roles.config, shards, shard)
        self.config, self.tied = self._share.config, roles.tied

    def array(self, role: str, layer: int | None, kind: str = "weight") -> Any:
        return self._roles.array(role, layer, kind)

    def matrix(self, role: str, layer: int | None) -> Weight:
        if role not in SPLIT_OUTPUTS:
            return self._columns(role, layer)
        parts = [self._roles.matrix(role, layer, span.slice) for span in self._share.spans(role)]
        return stack(parts, gated=role == "gate_up" and self.config.gated)

    def _columns(self, role: str, layer: int | None) -> Weight:
        """Read out to the bounds of any group, then cut, with zeros in the padding."""
        (span,), inputs = self._share.spans(role), self._roles.config.layer_shapes[role][1]
        first, last = span.start - span.start % _LARGEST_GROUP, span.slice.stop
        last = min(last + -last % _LARGEST_GROUP, inputs)
        weight = self._roles.matrix(role, layer, columns=slice(first, last))
        group = math.gcd(weight.group, self._share.unit(role))
        stored = self._roles.matrix(role, layer, slice(1))  # a cut may have expanded it already
        if stored.bits and (stored.permutation is not None or group < _SMALLEST_GROUP):
            weight = Weight.dense(weight.matrix().astype(self._dtype), weight.bias)
            if not layer and not self._share.shard:
                log.warning("The groups of %s do not split over shards, so it is expanded.", role)
        weight = weight.regrouped(group) if weight.bits else weight
        weight = weight.part(columns=span.after(-first).slice)

        def without(count: int, array: Any) -> Any:
            return array * (np.arange(array.shape[-1]) >= count) if count else array

        if weight.bits:
            per_group = weight.scales, weight.offsets
            scales, offsets = jax.tree.map(lambda x: without(span.padding // group, x), per_group)
            weight = weight.replace(scales=scales, offsets=offsets)
        else:
            weight = weight.replace(values=without(span.padding, weight.values))
        is_added_elsewhere = weight.bias is not None and self._share.shard > 0
        return (
            weight.replace(bias=without(weight.shape[0], weight.bias))
            if is_added_elsewhere
            else weight
        )


def local_shards(
    roles: Roles, mesh: Mesh, assemble: Callable[[Parts], Model], dtype: str
) -> dict[int, Model]:
    """The shards that this host's devices hold, by their index, each on one of those devices."""
    shards, built = mesh.shape[MODEL], {}
    for device, index in _local_devices(mesh).items():
        if index not in built:
            with jax.default_device(device):
                built[index] = assemble(
                    roles if shards == 1 else Shard(roles, shards, index, dtype)
                )
    whole = {"config": roles.config, "shards": shards}
    return {index: shard.replace(**whole) for index, shard in built.items()}


def joined(shards: dict[int, Model], mesh: Mesh) -> Model:
    """One model whose arrays span the mesh."""
    devices = _local_devices(mesh)

    def join(spec: Any, *arrays: jax.Array) -> jax.Array:
        by_index, (length, *rest) = dict(zip(shards, arrays, strict=True)), arrays[0].shape
        parts = [jax.device_put(by_index[index], device) for device, index in devices.items()]
        shape = length * (mesh.shape[MODEL] if spec else 1), *rest
        return jax.make_array_from_single_device_arrays(shape, NamedSharding(mesh, spec), parts)

    specs = weight_specs(next(iter(shards.values())))
    model: Model = jax.tree.map(join, specs, *shards.values()).replace(mesh=mesh)
    return model


def _local_devices(mesh: Mesh) -> dict[Any, int]:
    axis, local = mesh.axis_names.index(MODEL), set(mesh.local_devices)
    return {device: at[axis] for at, device in np.ndenumerate(mesh.devices) if device in local}
