"""From `load`'s `mesh` option to a mesh, and from a checkpoint to a model on it."""

import dataclasses
import logging
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh

from jaxgen.checkpoints import Checkpoint, sampled
from jaxgen.hosts import Hosts
from jaxgen_kernels.backend import REFERENCE
from jaxgen_kernels.dispatch import default_device
from jaxgen_models.assemble import Parts
from jaxgen_models.formats.tensors import Roles
from jaxgen_models.sharding.load import joined, local_shards
from jaxgen_models.sharding.shares import DATA, MODEL
from jaxgen_models.sharding.spmd import is_weight
from jaxgen_models.weights import Model

MeshOption = Mesh | Mapping[str, int] | None

_AUTOMATIC = AxisType.Auto, AxisType.Auto
_COMFORTABLE_SHARE, _MOST_SHARE = 0.5, 0.9
"""Of a device's memory, for the weights. The cache needs the rest."""

log = logging.getLogger("jaxgen")


def given_mesh(option: MeshOption) -> Mesh | None:
    """None for one device, and where `fitting_mesh` is to choose."""
    if option is None:
        return None
    sizes = option.shape if isinstance(option, Mesh) else option
    if not isinstance(sizes, Mapping) or not sizes or not set(sizes) <= {DATA, MODEL}:
        raise _refused(option, f"its axes must be named {DATA} and {MODEL}")
    shape = sizes.get(DATA, 1), sizes.get(MODEL, 1)
    if not all(isinstance(size, int | np.integer) and size >= 1 for size in shape):
        raise _refused(option, "its sizes must be positive whole numbers")
    count = shape[0] * shape[1]
    if isinstance(option, Mesh):
        devices = option.devices.T if option.axis_names[0] == MODEL else option.devices
        mesh = Mesh(devices.reshape(shape), (DATA, MODEL), _AUTOMATIC)
    elif count > jax.device_count():
        raise _refused(option, f"it needs {count} devices, and there are {jax.device_count()}")
    elif count == 1:
        return None
    else:
        mesh = jax.make_mesh(shape, (DATA, MODEL), _AUTOMATIC, devices=jax.devices()[:count])
    hosts = {device.process_index for device in mesh.devices.flat}
    is_own = isinstance(option, Mesh) and hosts == {jax.process_index()}
    if len(hosts) < jax.process_count() and not is_own:
        raise _refused(option, "it leaves some of the hosts out")
    return mesh


def fitting_mesh(option: MeshOption, weight_bytes: float) -> Mesh | None:
    """With none given: all accelerators, split as little as leaves room for the cache."""
    device, count = default_device(), jax.device_count()
    memory = (device.memory_stats() or {}).get("bytes_limit", np.inf)
    fewest = weight_bytes / (_MOST_SHARE * memory)
    if option is None and count > 1 and (device.platform != "cpu" or jax.process_count() > 1):
        roomy = (n for n in _divisors(count) if weight_bytes / n <= _COMFORTABLE_SHARE * memory)
        option = {DATA: count // (shards := next(roomy, count)), MODEL: shards}
        log.info("Using mesh=%s.", option)
    mesh = given_mesh(option)
    if option is not None and (1 if mesh is None else mesh.shape[MODEL]) < fewest:
        cause = (
            f"{weight_bytes / 1e9:.1f} GB of weights do not fit in {memory / 1e9:.1f} GB a device"
        )
        raise _refused(option, cause, fewest)
    return mesh


def assembled_on(
    mesh: Mesh,
    checkpoint: Checkpoint,
    roles: Roles,
    assemble: Callable[[Parts], Model],
    dtype: str | None,
) -> Model:
    """A kernel that fails its self-test on one host is replaced on all of them."""
    hosts = Hosts(mesh)
    with hosts.agreeing("checkpoints") as values:
        values += map(sampled, checkpoint.files() if hosts.are_several else ())
        shards = local_shards(roles, mesh, assemble, dtype or "bfloat16")
    own = [_plain_parts(shard) for shard in shards.values()]
    plain = hosts.gathered(np.any(own, 0)).any(0)
    shards = {index: _made_plain(shard, plain) for index, shard in shards.items()}
    hosts.agree("kernels or precision", jax.tree.structure(next(iter(shards.values()))))
    return joined(shards, mesh)


def _plain_parts(model: Model) -> list[bool]:
    """Whether attention, and then each leaf, is left to the reference."""
    nodes = jax.tree.leaves(model, is_weight)
    matrices = [is_weight(node) and node.backend == REFERENCE for node in nodes]
    return [model.kernels.attention == REFERENCE, *matrices]


def _made_plain(model: Model, plain: np.ndarray) -> Model:
    nodes, tree = jax.tree.flatten(model, is_weight)
    pairs = zip(nodes, plain[1:], strict=True)
    model = jax.tree.unflatten(tree, [it.packed(REFERENCE) if flag else it for it, flag in pairs])
    attention = REFERENCE if plain[0] else model.kernels.attention
    changed: Model = model.replace(kernels=dataclasses.replace(model.kernels, attention=attention))
    return changed


def _divisors(count: int) -> list[int]:
    return [size for size in range(1, count + 1) if count % size == 0]


def _refused(option: Any, cause: str, fewest_shards: float = 1) -> ValueError:
    count = jax.device_count()
    able = [str({DATA: count // n, MODEL: n}) for n in _divisors(count) if n >= fewest_shards]
    remedy = f"These can: {', '.join(able)}" if able else "None can: quantize, or add devices"
    shown = dict(option.shape) if isinstance(option, Mesh) else option
    return ValueError(f"mesh={shown!r} cannot work, since {cause}. {remedy}.")
