"""How the TPU attention kernel divides a ragged batch: block sizes, and segments."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxgen_kernels.attention.tpu_layout import Layout
from jaxgen_kernels.batch import Batch
from jaxgen_kernels.padding import widened
from jaxgen_kernels.pages import PAGE_SIZE
from jaxgen_kernels.tpu_chips import LANES, SUBLANES, round_up

_MIN_ROWS = 2 * SUBLANES
_BLOCK_LIMITS = ((256, 8), (128, 8), (64, 8), (64, 4), (32, 4), (16, 4), (16, 2))
"""Query tokens and KV pages, in order of preference."""
_MAX_DECODE_TOKENS = 32
"""Enough sequences to amortize a block's first DMA, which nothing overlaps."""


class BlockConfig(NamedTuple):
    num_tokens: int
    """Query tokens per grid step."""
    num_pages: int
    """Pages per KV block."""
    group: int
    """Query rows per token and packed head."""
    tile_sizes: tuple[int, ...]
    """Query rows per MXU product, ascending. A segment uses the first that it fits, or the last."""

    def estimate_vmem_bytes(self, layout: Layout) -> int:
        head_lanes, kv_tokens = layout.vectors_per_head * LANES, self.num_pages * PAGE_SIZE
        num_rows = layout.num_packed_heads * self.num_tokens * self.group
        query_and_output_buffers = 2 * 2 * 2 * num_rows * head_lanes
        page_rows = PAGE_SIZE * layout.word_rows + round_up(layout.num_kv_heads, SUBLANES)
        page_buffers = 2 * 4 * self.num_pages * page_rows * LANES
        softmax_state = 4 * num_rows * (head_lanes + 2 * LANES)
        temporaries = 4 * 4 * kv_tokens * (self.tile_sizes[-1] + head_lanes)
        return query_and_output_buffers + page_buffers + softmax_state + temporaries


def select_block_config(layout: Layout, group: int, batch: Batch, vmem_budget: int) -> BlockConfig:
    """The largest blocks that fit `vmem_budget`, or else the smallest."""
    max_tokens = max(_MIN_ROWS, pl.next_power_of_2(len(batch.positions)))
    if batch.decoding:
        max_tokens = min(max_tokens, _MAX_DECODE_TOKENS)
    tile_limits = (pl.next_power_of_2(max(group, _MIN_ROWS)),) if batch.decoding else (64, 256)
    for token_limit, num_pages in _BLOCK_LIMITS:
        num_tokens = min(token_limit, max_tokens)
        tile_sizes = sorted({math.gcd(limit, num_tokens * group) for limit in tile_limits})
        config = BlockConfig(num_tokens, num_pages, group, tuple(tile_sizes))
        if config.estimate_vmem_bytes(layout) <= vmem_budget:
            break
    return config


class Segments(NamedTuple):
    """A segment is the tokens of one sequence within one query block. All fields are int32."""

    block_starts: Any
    """`[blocks + 1]`: the index of each query block's first segment."""
    token_starts: Any
    """`[segments + 1]`: the index of each segment's first token."""
    positions: Any
    """`[segments]`: the position of that token."""
    sequences: Any
    """`[segments]`: the row of the page table."""


def build_segments(batch: Batch, block_tokens: int) -> Segments:
    """Idle sequences and padding get none. The result is the same for every layer of a step."""
    num_tokens = len(batch.positions)
    num_blocks, indices = pl.cdiv(num_tokens, block_tokens), jnp.arange(num_tokens)
    is_first = (indices == batch.starts[batch.rows]) | (indices % block_tokens == 0)
    is_first &= batch.is_live
    counts = widened(is_first, num_blocks * block_tokens).reshape(num_blocks, -1).sum(1)
    max_segments = min(num_tokens, len(batch.lengths) + num_blocks - 1)
    token_starts = jnp.sort(jnp.where(is_first, indices, batch.live))[:max_segments]
    return Segments(
        jnp.cumulative_sum(counts, dtype=jnp.int32, include_initial=True),
        jnp.append(token_starts, batch.live).astype(jnp.int32),
        batch.positions.at[token_starts].get(mode="clip"),
        batch.rows.at[token_starts].get(mode="clip"),
    )
