"""A flat batch: the tokens of all rows end to end, with what locates each of them."""

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Int


class Batch(struct.PyTreeNode):
    """Row `r` brings tokens `starts[r]:starts[r + 1]`, perhaps none. Padding follows the last."""

    starts: Int[Array, " rows+1"]
    lengths: Int[Array, " rows"]
    """Tokens of each row in the cache once this batch is written; 0 if it brings none."""
    page_table: Int[Array, "rows row_pages"]
    """Every entry is in range. Past a row's length its pages may hold anything, even NaN."""
    rows: Int[Array, " tokens"]
    """The row of each token. Padding has the last row, and position 0."""
    positions: Int[Array, " tokens"]
    decoding: bool = struct.field(pytree_node=False, default=False)
    """A promise that token `i` is the only one of row `i`, or else is padding."""

    @classmethod
    def of(
        cls,
        cached: Int[Array, " rows"],
        advance: Int[Array, " rows"],
        page_table: Int[Array, "rows row_pages"],
        tokens: int,
        *,
        decoding: bool = False,
    ) -> "Batch":
        """Each row has `cached` tokens in its pages and brings `advance` more."""
        ends = jnp.cumsum(advance, dtype=jnp.int32)
        starts = jnp.concatenate([jnp.zeros(1, jnp.int32), ends])
        index = jnp.arange(tokens, dtype=jnp.int32)
        rows = jnp.sum(index[:, None] >= ends[:-1], axis=1, dtype=jnp.int32)
        positions = jnp.where(index < ends[-1], cached[rows] + index - starts[rows], 0)
        lengths = jnp.where(advance > 0, cached + advance, 0)
        return cls(starts, lengths, page_table, rows, positions, decoding)

    @property
    def live(self) -> Int[Array, ""]:
        """How many tokens are not padding."""
        return self.starts[-1]

    @property
    def is_live(self) -> Bool[Array, " tokens"]:
        return jnp.arange(len(self.positions)) < self.live
