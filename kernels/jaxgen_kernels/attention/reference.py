"""`attention` in plain `jax.numpy`: the meaning, and the path of last resort."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxgen_kernels.backend import Backend
from jaxgen_kernels.batch import Batch
from jaxgen_kernels.pages import PAGE_SIZE, QUANTIZED_MAX, Paged, Pages, dequantize_kv, quantize_kv
from jaxgen_kernels.stages import Norm, Rope

Heads = Float[Array, "tokens heads dim"]
Cached = Float[Array, "positions kv_heads dim"]

_TILE = 128
_GATHER_BYTES = 256 << 20
"""Tiles go in blocks that gather about this much of the cache."""


def pack(keys: Paged, values: Paged, backend: Backend, dtype: str) -> Any:
    """The `arrays` of `Pages`. `keys` and `values` have type `dtype`, unless that is 8-bit."""
    if dtype not in QUANTIZED_MAX:
        return keys, values
    # FP8 is stored as its bits, because XLA converts a whole FP8 array in order to scatter into it.
    quantized = quantize_kv(keys, dtype), quantize_kv(values, dtype)
    return tuple((elements.view(jnp.int8), scales) for elements, scales in quantized)


def unpack(pages: Pages) -> tuple[Paged, Paged]:
    keys, values = pages.arrays
    if pages.is_quantized:
        keys, values = (dequantize_kv(x.view(pages.dtype), scales) for x, scales in pages.arrays)
    return keys, values


def attention(
    qkv: Float[Array, "tokens (heads+2*kv_heads)*dim"],
    pages: Pages,
    batch: Batch,
    rope: Rope | None,
    qk_norm: tuple[Norm, Norm] | None,
    *,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> tuple[Float[Array, "tokens heads*dim"], Pages]:
    q, pages = write(qkv, pages, batch, rope, qk_norm)
    y = attend(q, pages, batch, scale=scale, window=window, softcap=softcap)
    return y.astype(qkv.dtype), pages


def write(
    qkv: Float[Array, "tokens (heads+2*kv_heads)*dim"],
    pages: Pages,
    batch: Batch,
    rope: Rope | None,
    qk_norm: tuple[Norm, Norm] | None,
) -> tuple[Heads, Pages]:
    """The queries, and `pages` (in the reference layout) with the batch's keys and values."""
    q, k, v = _split_live_heads(qkv, pages, batch, rope, qk_norm)
    page, slot = cache_slots(batch, pages)
    page += jnp.where(batch.is_live, 0, jnp.arange(len(page)))  # unique: a faster backward pass

    def scatter(pool: Array, update: Array) -> Array:
        return pool.at[page, slot].set(update, mode="drop", unique_indices=True)

    updates = Pages.of(k, v, dtype=pages.dtype)
    return q, pages.replace(arrays=jax.tree.map(scatter, pages.arrays, updates.arrays))


def _split_live_heads(
    qkv: Float[Array, "tokens (heads+2*kv_heads)*dim"],
    pages: Pages,
    batch: Batch,
    rope: Rope | None,
    qk_norm: tuple[Norm, Norm] | None,
) -> tuple[Heads, Heads, Heads]:
    return split_heads(jnp.where(batch.is_live[:, None], qkv, 0), pages, rope, qk_norm)


def attend(
    q: Heads,
    pages: Pages,
    batch: Batch,
    *,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> Float[Array, "tokens heads*dim"]:
    def tile(row: Array, tokens: Array) -> Float[Array, "tile heads*dim"]:
        k, v = _of_row(pages, batch, row)
        return _mixed(_weights(q[tokens], k, batch.positions[tokens], scale, window, softcap), v)

    return _by_tile(tile, batch, pages)


def attention_weights(
    qkv: Float[Array, "tokens (heads+2*kv_heads)*dim"],
    pages: Pages,
    batch: Batch,
    rope: Rope | None,
    qk_norm: tuple[Norm, Norm] | None,
    *,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> Float[Array, "tokens heads positions"]:
    """The weights that `attention` used, given the `pages` that it returned."""
    q, new_keys, _ = _split_live_heads(qkv, pages, batch, rope, qk_norm)

    def weigh(row: Array, tokens: Array) -> Float[Array, "tile heads positions"]:
        k, _ = _of_row(pages, batch, row)
        k = _attach_gradient(k, new_keys, batch, row) if pages.is_quantized else k
        return _weights(q[tokens], k, batch.positions[tokens], scale, window, softcap)

    return _by_tile(weigh, batch, pages)


def weighted_values(
    weights: Float[Array, "tokens heads positions"],
    pages: Pages,
    batch: Batch,
    qkv: Float[Array, "tokens (heads+2*kv_heads)*dim"],
) -> Float[Array, "tokens heads*dim"]:
    """What `attention` would have returned with these weights, given the `pages` it returned."""

    def mix(row: Array, tokens: Array) -> Float[Array, "tile heads*dim"]:
        _, v = _of_row(pages, batch, row)
        if pages.is_quantized:
            _, _, new_values = _split_live_heads(qkv, pages, batch, None, None)
            v = _attach_gradient(v, new_values, batch, row)
        return _mixed(weights[tokens], v)

    return _by_tile(mix, batch, pages)


def _attach_gradient(cached: Cached, new: Heads, batch: Batch, row: Int[Array, ""]) -> Cached:
    """A row's dequantized keys or values, with a straight-through gradient to the batch's `new`."""
    start, end = batch.starts[row], batch.starts[row + 1]
    tokens = jnp.arange(len(cached)) + end - batch.lengths[row]
    is_new = (tokens >= start) & (tokens < end)
    zeros = new - jax.lax.stop_gradient(new)
    return cached + jnp.where(is_new[:, None, None], zeros[tokens], 0)


def _of_row(pages: Pages, batch: Batch, row: Int[Array, ""]) -> tuple[Cached, Cached]:
    """Its keys and values. No other page is unpacked, since the pool may be far larger."""
    own = jax.tree.map(lambda array: array[batch.page_table[row]], pages)
    keys, values = (jax.lax.collapse(paged, 0, 2) for paged in own.unpacked())
    # A page may hold a NaN from its last owner, which a weight of zero would not hide.
    is_cached = jnp.arange(len(keys))[:, None, None] < batch.lengths[row]
    return jnp.where(is_cached, keys, 0), jnp.where(is_cached, values, 0)


def _weights(
    q: Heads,
    k: Cached,
    positions: Int[Array, " tokens"],
    scale: float,
    window: int | None,
    softcap: float | None,
) -> Float[Array, "tokens heads positions"]:
    grouped = q.reshape(len(q), k.shape[1], -1, k.shape[2])
    scores = scale * jnp.einsum("thgd,shd->hgts", grouped, k, precision="highest")
    if softcap is not None:
        scores = softcap * jnp.tanh(scores / softcap)
    age = positions[:, None] - jnp.arange(len(k))
    visible = (age >= 0) & (age < (window or len(k)))
    weights = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf))
    return weights.reshape(-1, len(q), len(k)).swapaxes(0, 1)


def _mixed(
    weights: Float[Array, "tokens heads positions"], v: Cached
) -> Float[Array, "tokens heads*dim"]:
    grouped = weights.swapaxes(0, 1).reshape(v.shape[1], -1, len(weights), len(v))
    return jnp.einsum("hgts,shd->thgd", grouped, v, precision="highest").reshape(len(weights), -1)


def _by_tile(function: Callable[[Array, Array], Array], batch: Batch, pages: Pages) -> Array:
    """Each token's part of `function(row, tokens)`, which gathers `pages`. Padding gets zeros."""
    tiles, places = _tiles(batch)
    row_size = batch.page_table.shape[1] * PAGE_SIZE * pages.kv_heads * pages.head_dim
    at_once = max(1, _GATHER_BYTES // (8 * row_size))
    run = jax.checkpoint(lambda tile: function(*tile))
    y = jax.lax.map(run, tiles, batch_size=min(at_once, len(tiles[0])))[places]
    return jnp.where(jnp.expand_dims(batch.is_live, range(1, y.ndim)), y, 0)


def _tiles(batch: Batch) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """Cuts each row's tokens into tiles, which share one gather of the row's pages.

    Returns each tile's row and tokens, and each token's tile and place in it.
    """
    rows, tokens = len(batch.lengths), len(batch.positions)
    size = 1 if batch.decoding else min(_TILE, -(-tokens // rows))
    counts = -(-jnp.diff(batch.starts) // size)
    firsts = jnp.cumsum(counts) - counts
    tile = jnp.arange(min(tokens, rows + (tokens - 1) // size))
    row = jnp.sum(tile[:, None] >= firsts[1:], axis=1)
    members = (batch.starts[row] + (tile - firsts[row]) * size)[:, None] + jnp.arange(size)
    within, place = jnp.divmod(jnp.arange(tokens) - batch.starts[batch.rows], size)
    return (row, jnp.minimum(members, tokens - 1)), (firsts[batch.rows] + within, place)


def split_heads(
    qkv: Float[Array, "tokens (heads+2*kv_heads)*dim"],
    pages: Pages,
    rope: Rope | None,
    qk_norm: tuple[Norm, Norm] | None,
) -> tuple[Heads, Heads, Heads]:
    """Queries, keys and values in float32, normalised and rotated."""
    heads = qkv.astype(jnp.float32).reshape(len(qkv), -1, pages.head_dim)
    first_key = heads.shape[1] - 2 * pages.kv_heads
    q, k, v = jnp.split(heads, [first_key, first_key + pages.kv_heads], axis=1)
    if qk_norm is not None:
        q, k = qk_norm[0](q), qk_norm[1](k)
    return (q, k, v) if rope is None else (rope(q), rope(k), v)


def cache_slots(batch: Batch, pages: Pages) -> tuple[Int[Array, " tokens"], Int[Array, " tokens"]]:
    """The page of each token, out of range for padding, and its place within that page."""
    page = batch.page_table[batch.rows, batch.positions // PAGE_SIZE]
    return jnp.where(batch.is_live, page, pages.count), batch.positions % PAGE_SIZE
