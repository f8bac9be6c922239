"""Applies the query and key norms and RoPE to new tokens, and writes them to the KV cache."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxgen_kernels.attention.gpu_pool import KEYS, Pool, encode_elements, get_block_index
from jaxgen_kernels.attention.reference import cache_slots, split_heads
from jaxgen_kernels.backend import Backend
from jaxgen_kernels.batch import Batch
from jaxgen_kernels.mosaic import launch
from jaxgen_kernels.mosaic.elements import gather, scatter
from jaxgen_kernels.mosaic.layouts import ROWS, index, repeated, tiled
from jaxgen_kernels.mosaic.ptx import Ref
from jaxgen_kernels.padding import widened
from jaxgen_kernels.pages import QUANTIZED_MAX, Pages
from jaxgen_kernels.stages import Norm, Rope

PAIRS = tiled(((4, 64), (2,)), warps=-3, lanes=(-2,))
"""A warp per row, and two adjacent columns per lane."""


class NewTokens(NamedTuple):
    """Arrays outside a kernel, and references inside one."""

    qkv: Any
    """`[tokens, heads + 2 * kv_heads, dim]`."""
    page: Any
    slot: Any
    rope: Any
    qk_norm: Any


def prepare_new_tokens(
    qkv: Float[Array, "tokens (heads+2*kv_heads)*dim"],
    pages: Pages,
    batch: Batch,
    rope: Rope | None,
    qk_norm: tuple[Norm, Norm] | None,
) -> NewTokens:
    heads, dim = qkv.reshape(len(qkv), -1, pages.head_dim), pages.head_dim
    if dim % 2 or (rope is not None and rope.cos.shape[1] % 2):  # the kernel reads aligned pairs
        heads = jnp.concatenate(split_heads(qkv, pages, rope, qk_norm), axis=1)
        heads, rope, qk_norm = widened(heads, dim + dim % 2), None, None
    return NewTokens(heads, *cache_slots(batch, pages), rope, qk_norm)


def append(
    backend: Backend, new: NewTokens, pool: Pool, kv_heads: int
) -> Float[Array, "kv_heads tokens group width"]:
    """Write to `pool`, which holds references, and return the queries of each KV head."""
    tokens, group = len(new.qkv), new.qkv.shape[1] // kv_heads - 2

    def run_block(new: NewTokens, queries: Ref) -> None:
        token, kv_head = lax.axis_index("token"), lax.axis_index("kv_head")
        append_token(backend, new, token, kv_heads, kv_head, queries.at[kv_head, token], pool, True)

    out_type = jax.ShapeDtypeStruct((kv_heads, tokens, group, pool.width), pool.compute_dtype)
    grid = {"kv_head": kv_heads, "token": tokens}
    return jnp.asarray(launch.kernel(run_block, backend, "append", grid, out_type)(new))


def append_token(
    backend: Backend,
    new: NewTokens,
    token: Array,
    kv_heads: int,
    kv_head: Array,
    queries: Ref,
    pool: Pool,
    writes_cache: Array | bool,
) -> None:
    """In a kernel, process one token for one KV head, with a row per query, key and value.

    Rows of `queries` past the group receive finite values or nothing.
    """
    (_, all_heads, dim), width = new.qkv.shape, pool.width
    group, rope, qk_norm = all_heads // kv_heads - 2, new.rope, new.qk_norm
    shape = -(-(group + 2) // 4) * 4, width
    row, column = index(shape, 0, PAIRS), index(shape, 1, PAIRS)
    is_query, exists = row < group, (row < group + 2) & (column < dim)
    head = jnp.where(is_query, kv_head * group + row, row * kv_heads + kv_head)

    def load_columns(columns: Array) -> tuple[Array, Array]:
        """Without and with the norm's scale."""
        x = gather(backend, new.qkv.at[token], (jnp.where(exists, head, -1), columns), PAIRS)
        if qk_norm is None:
            return x, x
        query_scale, key_scale = (gather(backend, n.scale, (columns,), PAIRS) for n in qk_norm)
        return x, x * jnp.where(is_query, query_scale, key_scale)

    first_block = get_block_index(new.page[token], kv_heads, kv_head, KEYS)
    first_block, slot = jnp.where(writes_cache, first_block, -2), new.slot[token]
    x, y = load_columns(column)
    if rope is not None:
        pairs = rope.cos.shape[1]
        is_first, is_rotated = column < pairs, column < 2 * pairs
        pair = jnp.where(is_first, column, column - pairs)
        cos, sin = (gather(backend, t.at[token], (pair,), PAIRS) for t in (rope.cos, rope.sin))
        _, partner = load_columns(jnp.where(is_first, column + pairs, pair))
        y = jnp.where(is_rotated, y * cos + jnp.where(is_first, -partner, partner) * sin, y)
    if qk_norm is not None:
        mean_square = repeated(jnp.sum(x * x, 1), width, 1, PAIRS) / dim
        query_mean, key_mean = (mean_square + norm.epsilon for norm in qk_norm)
        y *= lax.rsqrt(jnp.where(is_query, query_mean, key_mean))
    scatter(backend, queries, (row, column), y, PAIRS)

    first_row = group // 4 * 4  # earlier rows hold only queries
    kv = jnp.where(row > group, x, y)[first_row:]

    def get_indices(shape: tuple[int, ...], layout: Any) -> tuple[Array, Array]:
        part = index(shape, 0, layout) + (first_row - group)
        return jnp.where((part >= 0) & (part < 2), first_block + part, -1), index(shape, 1, layout)

    if pool.scales is not None:
        limit = QUANTIZED_MAX[pool.dtype]
        # Adding the sum of zeros propagates NaN and infinity to the scale.
        scale = ((jnp.abs(kv).max(1) + (kv * 0).sum(1)) * (1 / limit)).astype(jnp.bfloat16)
        block, lane = get_indices((len(kv), 32), ROWS)
        at = block, jnp.where(lane == 0, slot, -1)
        scatter(backend, pool.scales, at, repeated(scale, 32, 1, ROWS), ROWS)
        divisor = repeated(jnp.float32(scale), width, 1, PAIRS)
        kv = jnp.clip(jnp.where(divisor > 0, kv / divisor, 0), -limit, limit)
        kv = encode_elements(kv, pool.dtype)
    scatter(backend, pool.blocks.at[:, slot], get_indices(kv.shape, PAIRS), kv, PAIRS)
