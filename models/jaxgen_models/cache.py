"""The keys and values of all layers."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxgen_kernels.pages import Pages, empty_pages
from jaxgen_models.sharding.shares import Share
from jaxgen_models.sharding.spmd import PAGES, ROWS, on_shards, replicas
from jaxgen_models.weights import AnyMesh, Model

Cache = tuple[Pages, ...]
"""A pool of pages for each layer, and on a mesh for each device. One page table serves them all."""


def empty_cache(model: Model, pages: int) -> Cache:
    config, kernels = Share(model.config, model.shards).config, model.kernels
    layout = config.kv_heads, config.head_dim, kernels.cache_dtype, kernels.attention
    return tuple(_empty(model.mesh, pages, *layout) for _ in model.layers)


@partial(jax.jit, static_argnums=range(6))
def _empty(mesh: AnyMesh | None, *layout: object) -> Pages:
    pages: Pages = on_shards(mesh, partial(empty_pages, *layout), (), PAGES)()
    return pages


@partial(jax.jit, static_argnums=(0, 2))
def grown(mesh: AnyMesh | None, pages: Pages, count: int) -> Pages:
    larger: Pages = on_shards(mesh, partial(Pages.grown, count=count), PAGES, PAGES)(pages)
    return larger


@partial(jax.jit, static_argnums=0, donate_argnums=1)
def copy_page(
    mesh: AnyMesh | None,
    cache: Cache,
    source: int | Int[Array, " replicas"],
    target: int | Int[Array, " replicas"],
) -> Cache:
    def copy(cache: Cache, source: Array, target: Array) -> Cache:
        return tuple(_copied(pages, source, target) for pages in cache)

    places = (jnp.broadcast_to(page, replicas(mesh)) for page in (source, target))
    return on_shards(mesh, copy, (PAGES, ROWS, ROWS), PAGES)(cache, *places)


@jax.jit  # so that all layers share one trace
def _copied(pages: Pages, source: Int[Array, " 1"], target: Int[Array, " 1"]) -> Pages:
    copied: Pages = jax.tree.map(lambda x: x.at[target[0]].set(x[source[0]]), pages)
    return copied
