"""Runs a function on each shard of a model."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec, get_abstract_mesh, reshard, use_abstract_mesh

from jaxgen_kernels.pages import Pages
from jaxgen_kernels.weight import Weight
from jaxgen_models.sharding.shares import DATA, MODEL
from jaxgen_models.weights import AnyMesh, Model

SAME = PartitionSpec()
ROWS = PartitionSpec(DATA)
PAGES = PartitionSpec((DATA, MODEL))


def weight_specs(model: Model) -> Any:
    """The shards' matrices lie end to end along the first axis of each array, already packed."""

    def spec(node: Any) -> Any:
        return jax.tree.map(lambda _: PartitionSpec(MODEL), node) if is_weight(node) else SAME

    return jax.tree.map(spec, model, is_leaf=is_weight)


def on_shards[Result](
    mesh: AnyMesh | None, function: Callable[..., Result], in_specs: Any, out_specs: Any
) -> Callable[..., Result]:
    """`shard_map`, or with no mesh just `function`."""
    if mesh is None:
        return function

    def mapped(*operands: Any) -> Result:
        # Pallas kernels cannot say over which axes their results vary.
        specs = {"in_specs": in_specs, "out_specs": out_specs, "check_vma": False}
        with use_abstract_mesh(mesh.abstract_mesh):
            result: Result = jax.shard_map(function, mesh=mesh, **specs)(*operands)
        return result

    return mapped


def with_shards[Result](
    model: Model, function: Callable[..., Result], in_specs: tuple[Any, ...], out_specs: Any
) -> Callable[..., Result]:
    """`function(shard, *operands)` as a function of the operands."""
    if model.mesh is None:
        return lambda *operands: function(model, *operands)

    def local(shard: Model, *operands: Any) -> Result:
        return function(shard.replace(mesh=None), *operands)

    mapped = on_shards(model.mesh, local, (weight_specs(model), *in_specs), out_specs)
    return lambda *operands: mapped(model, *operands)


def over_rows[Result](
    model: Model, function: Callable[..., Result], rows: Any, common: Any
) -> Result:
    """`function(shard, rows, common)`, with the first axis of `rows` and of the result split."""
    count = len(jax.tree.leaves(rows)[0])
    if not (extra := -count % replicas(model.mesh)):
        return with_shards(model, function, (ROWS, SAME), ROWS)(rows, common)
    repeating = jnp.minimum(jnp.arange(count + extra), count - 1)
    results = over_rows(model, function, jax.tree.map(lambda x: x[repeating], rows), common)
    trimmed: Result = jax.tree.map(lambda x: x[:count], results)
    return trimmed


def for_any_axis_type[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """Lets `function(model, *arrays)` be called on a mesh with explicit axes, as `make_mesh` gives.

    A model's own are automatic. The results, other than pages, go back whole to the caller's mesh.
    """

    @functools.wraps(function)
    def adapted(model: Model, *arrays: Any, **static: Any) -> Result:
        used = (jax.typeof(array).sharding.mesh for array in jax.tree.leaves(arrays))
        callers = next((it for it in (get_abstract_mesh(), *used) if it.explicit_axes), None)
        if model.mesh is None or callers is None:
            return function(model, *arrays, **static)
        with use_abstract_mesh(model.mesh.abstract_mesh):
            results = function(model, *_moved(arrays), **static)
        with use_abstract_mesh(callers):
            moved: Result = _moved(results)
            return moved

    return adapted


def _moved(arrays: Any) -> Any:
    """To the mesh in context."""

    def is_pages(node: Any) -> bool:
        return isinstance(node, Pages)

    return jax.tree.map(lambda x: x if is_pages(x) else reshard(x, SAME), arrays, is_leaf=is_pages)


@contextlib.contextmanager
def outside_any_mesh() -> Iterator[None]:
    """For host code, which places its arrays itself whatever `jax.set_mesh` the caller is in."""
    with jax.set_mesh(None):
        yield


def replicas(mesh: AnyMesh | None) -> int:
    return 1 if mesh is None else int(mesh.shape[DATA])


def everywhere[Result](mesh: AnyMesh | None, arrays: Result) -> Result:
    """Whole on every device, so that every host can read them."""
    if mesh is None:
        return arrays
    whole: Result = jax.lax.with_sharding_constraint(arrays, NamedSharding(mesh, SAME))
    return whole


def is_weight(node: Any) -> bool:
    return isinstance(node, Weight)
