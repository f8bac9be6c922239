"""`forward`: logits for a rectangle of tokens, for people who write their own loop."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Float, Int

from jaxgen.pure.rows import check_rows
from jaxgen_kernels.batch import Batch
from jaxgen_kernels.pages import PAGE_SIZE
from jaxgen_kernels.transforms import varying, varying_axes
from jaxgen_models.cache import Cache, empty_cache
from jaxgen_models.decoder import Hidden, decoder, unembed
from jaxgen_models.hooks import Captured, Hooks, Replacements
from jaxgen_models.sharding.spmd import for_any_axis_type
from jaxgen_models.weights import Model, check_model


class RowCache(struct.PyTreeNode):
    """A cache in which each row has the same number of pages to itself."""

    pages: Cache
    tokens: Int[Array, "rows capacity"]
    lengths: Int[Array, " rows"]

    @property
    def page_table(self) -> Int[Array, "rows row_pages"]:
        rows, capacity = self.tokens.shape
        return jnp.arange(rows * -(-capacity // PAGE_SIZE), dtype=jnp.int32).reshape(rows, -1)


def new_cache(model: Model, rows: int, capacity: int) -> RowCache:
    """Room for `capacity` tokens in each row."""
    check_model(model)
    pages = empty_cache(model, rows * -(-capacity // PAGE_SIZE))
    return RowCache(pages, jnp.zeros((rows, capacity), jnp.int32), jnp.zeros(rows, jnp.int32))


def forward(
    model: Model,
    tokens: Int[Array, "rows length"],
    lengths: Int[Array, " rows"] | None = None,
    cache: RowCache | None = None,
    *,
    hooks: Replacements | None = None,
    capture: str | Iterable[str] | None = None,
) -> Any:
    """The logits after each of a row's first `lengths` tokens, which follow those in `cache`.

    Returns `[rows, length, vocab]` logits and the cache; with `capture`, also the values at those
    points, each `[rows, length, ...]`. `hooks` replace the values at theirs.
    Padding gets zeros. A row that outgrows the cache, or holds an unknown id, gets NaN.
    """
    check_model(model)
    check_rows(tokens, lengths)
    results = _forward(model, tokens, lengths, cache, Hooks.of(model.config, hooks, capture or ()))
    return results[:2] if capture is None else results


@jax.jit
@for_any_axis_type
def _forward(
    model: Model,
    tokens: Int[Array, "rows length"],
    lengths: Int[Array, " rows"] | None,
    cache: RowCache | None,
    hooks: Hooks,
) -> tuple[Float[Array, "rows length vocab"], RowCache, dict[str, Float[Array, "rows length ..."]]]:
    (rows, length), tokens = tokens.shape, tokens.astype(jnp.int32)
    lengths = jnp.full(rows, length) if lengths is None else lengths
    is_fresh, cache = cache is None, cache or new_cache(model, rows, length)
    cache = varying(cache, varying_axes((model, tokens, lengths, cache)))
    capacity, columns = cache.tokens.shape[1], jnp.arange(length)
    fits = (lengths >= 0) & (lengths <= length) & (cache.lengths + lengths <= capacity)
    advance = jnp.where(fits, lengths, 0).astype(jnp.int32)
    is_token = columns < advance[:, None]

    place = (
        jnp.arange(rows)[:, None],
        jnp.where(is_token, cache.lengths[:, None] + columns, capacity),
    )
    before = cache.lengths
    cache = cache.replace(
        tokens=cache.tokens.at[place].set(tokens, mode="drop"), lengths=before + advance
    )
    if not is_fresh and model.config.long_after is not None:
        again = jnp.where(model.config.outdates_cache(before, cache.lengths), before, 0)
        cache = lax.cond(
            again.any(),
            lambda cache: _feed(model, cache, jnp.zeros_like(before), again, capacity, hooks)[2],
            lambda cache: cache,
            cache,
        )
    batch, hidden, cache, captured = _feed(model, cache, before, advance, length, hooks)

    def by_row(flat: Array) -> Array:
        trailing = tuple(range(2, flat.ndim + 1))
        blank = jnp.expand_dims(jnp.where(fits, 0, jnp.nan)[:, None], trailing)
        values = flat[batch.starts[:-1, None] + columns].astype(jnp.float32)
        return jnp.where(jnp.expand_dims(is_token, trailing), values, blank)

    return by_row(unembed(model, hidden, batch.live)), cache, jax.tree.map(by_row, captured)


def _feed(
    model: Model,
    cache: RowCache,
    first: Int[Array, " rows"],
    count: Int[Array, " rows"],
    most: int,
    hooks: Hooks,
) -> tuple[Batch, Hidden, RowCache, Captured]:
    """Runs `count` of each row's tokens, at `most` that many, from position `first` on."""
    batch = Batch.of(first, count, cache.page_table, len(first) * most)
    tokens = cache.tokens[batch.rows, batch.positions]
    hidden, pages, captured = decoder(
        model, jnp.where(batch.is_live, tokens, 0), batch, cache.pages, cache.lengths, hooks
    )
    return batch, hidden, cache.replace(pages=pages), captured
