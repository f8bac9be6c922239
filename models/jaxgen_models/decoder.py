"""The decoder, as pure functions over a flat batch of tokens.

Given a whole sharded model, each runs on the shards, and every replica does the same work.
"""

from functools import partial

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxgen_kernels.barriers import barrier, rematerialized
from jaxgen_kernels.batch import Batch
from jaxgen_models.cache import Cache
from jaxgen_models.hooks import NO_HOOKS, Captured, Hooks, Taps
from jaxgen_models.layer import Hidden, Recipe, run_layer
from jaxgen_models.projection import project
from jaxgen_models.sharding.shares import MODEL, Share
from jaxgen_models.sharding.spmd import PAGES, SAME, with_shards
from jaxgen_models.weights import Model, check_model

__all__ = ["Hidden", "decoder", "embed", "unembed"]


def decoder(
    model: Model,
    tokens: Int[Array, " tokens"],
    batch: Batch,
    cache: Cache,
    row_lengths: Int[Array, " rows"] | None = None,
    hooks: Hooks = NO_HOOKS,
    *,
    remat: bool = False,
) -> tuple[Hidden, Cache, Captured]:
    """Runs `tokens` through the layers, and writes their keys and values to the cache.

    `row_lengths` are the rows' whole lengths, where the batch holds only a chunk of a prompt.
    With `remat`, a derivative keeps only each layer's input, and computes the layer again.
    """
    if model.mesh is not None:
        specs = (SAME, SAME, PAGES, SAME, SAME), (SAME, PAGES, SAME)
        sharded = with_shards(model, partial(decoder, remat=remat), *specs)
        return sharded(tokens, batch, cache, row_lengths, hooks)
    rotations, tap = model.config.rotations, Taps(hooks, batch.positions)
    lengths = (batch.lengths if row_lengths is None else row_lengths)[batch.rows]
    ropes = {it: it and it.at(batch.positions, lengths) for it in dict.fromkeys(rotations)}
    hidden, written = tap("embedding", embed(model, tokens, batch.positions)), []
    for index, (layer, pages) in enumerate(zip(model.layers, cache, strict=True)):
        run, prefix = partial(run_layer, Recipe.of(model, index)), f"layers.{index}."
        hidden = barrier(hidden, batch.live, model.kernels.attention)
        operands = layer, hidden, pages, batch, ropes[rotations[index]], hooks.within(prefix)
        hidden, pages, captured = (rematerialized(run) if remat else run)(*operands)
        tap.captured |= {prefix + point: value for point, value in captured.items()}
        written.append(pages)
    return hidden, tuple(written), tap.captured


def embed(model: Model, tokens: Int[Array, " tokens"], positions: Int[Array, " tokens"]) -> Hidden:
    """An id outside the vocabulary becomes NaN, rather than some other token."""
    table = model.head if model.embedding is None else model.embedding
    known = jnp.clip(tokens, 0, model.config.vocab_size - 1)
    if model.shards == 1:
        hidden = table.matrix(known).astype(jnp.float32)
    else:
        owner, row = jnp.divmod(_vocabulary_sources(model)[known], table.shape[0])
        is_own = (owner == lax.axis_index(MODEL))[:, None]
        hidden = lax.psum(jnp.where(is_own, table.matrix(row).astype(jnp.float32), 0), MODEL)
    hidden *= model.config.embedding_scale
    if model.positions is not None:
        hidden += model.positions.at[positions].get(mode="fill")
    return jnp.where((tokens == known)[:, None], hidden, jnp.nan)


def unembed(
    model: Model, hidden: Float[Array, "*tokens width"], live: Int[Array, ""] | None = None
) -> Float[Array, "*tokens vocab"]:
    """Logits for the first `live` tokens; the other rows of the result may hold anything."""
    check_model(model)
    if hidden.ndim != 2:
        flat = unembed(model, hidden.reshape(-1, hidden.shape[-1]), live)
        return flat.reshape(*hidden.shape[:-1], -1)
    if model.mesh is not None:
        return with_shards(model, unembed, (SAME, SAME), SAME)(hidden, live)
    logits = project(hidden, model.head, norm=model.norm, live=live)
    if model.shards > 1:
        logits = lax.all_gather(logits, MODEL, axis=1, tiled=True)
        if logits.shape[1] > model.config.vocab_size:
            logits = logits[:, _vocabulary_sources(model)]
    cap = model.config.logit_softcap
    return logits if cap is None else cap * jnp.tanh(logits / cap)


def _vocabulary_sources(model: Model) -> Int[Array, " vocab"]:
    return jnp.asarray(Share(model.config, model.shards).sources("head"))
