"""How the flash kernel divides a ragged batch: into tiles of queries, each from one sequence."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxgen_kernels.batch import Batch
from jaxgen_kernels.pages import PAGE_SIZE


class Tile(NamedTuple):
    """Of the `group` query heads that share a KV head, numbered `token * group + head`."""

    row: Array
    first_query: Array
    end_query: Array
    position_offset: Array
    """From a token's index in the batch to its position in its sequence."""
    length: Array
    """Of the sequence."""
    first_page: Array
    page_count: Array


def build_tiles(
    batch: Batch, group: int, size: int, window: int | None, skips_single_tokens: bool
) -> tuple[Int[Array, "max_tiles fields"], Int[Array, " 1"]]:
    """The tiles and their count. Later ones, which read more pages, come first.

    Padding is one more sequence, which reads no page. The result is the same for every layer, so
    XLA computes it once per step.
    """
    tokens, rows = len(batch.positions), len(batch.lengths)
    bounds, lengths = jnp.append(batch.starts, tokens), jnp.append(batch.lengths, 0)
    counts = -(-jnp.diff(bounds) * group // size)
    if skips_single_tokens:
        counts = jnp.where(jnp.append(jnp.diff(batch.starts) == 1, False), 0, counts)
    ends = jnp.cumsum(counts, dtype=jnp.int32)
    tile = jnp.maximum(ends[-1] - 1 - jnp.arange(tokens * group // size + rows + 1), 0)
    row = jnp.sum(tile[:, None] >= ends[:-1], axis=1)
    first = bounds[row] * group + (tile - (ends - counts)[row]) * size
    end = jnp.minimum(first + size, bounds[row + 1] * group)
    offset = lengths[row] - bounds[row + 1]
    oldest = 0 * first if window is None else jnp.maximum(first // group + offset + 1 - window, 0)
    page_count = ((end - 1) // group + offset) // PAGE_SIZE + 1 - oldest // PAGE_SIZE
    page_count = jnp.where(row < rows, page_count, 0)
    fields = Tile(row, first, end, offset, lengths[row], oldest // PAGE_SIZE, page_count)
    return jnp.stack(fields, axis=1, dtype=jnp.int32), ends[-1:]
