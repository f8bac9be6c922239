"""The TPU's page pool: its layout, and the writes to it.

    vectors  [pages, page_size * vectors_per_token, 128]    bfloat16, int8 or FP8
    scales   [pages, kv_heads (padded), 128]                int32; only for an 8-bit cache

A token's vectors are contiguous, so XLA writes them with one update, and one DMA reads a page.
Key and value vectors alternate. A TPU packs consecutive rows into 32-bit words, so a load with a
stride of one token yields a head's keys and values together.

Heads smaller than 128 lanes lie side by side in one *packed head*, and each query has zeros in the
lanes of the others. A head larger than 128 lanes takes several vectors.

A word of `scales` holds one token's bfloat16 key scale (low half) and value scale. Slot `s` is
stored in lanes `s` and `s + 64`, so that two pages combine into one vector with a select.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int, Int32, Shaped

from jaxgen_kernels.attention.reference import Heads
from jaxgen_kernels.backend import Backend
from jaxgen_kernels.padding import widened
from jaxgen_kernels.pages import PAGE_SIZE, QUANTIZED_MAX, Paged, Pages, dequantize_kv, quantize_kv
from jaxgen_kernels.tpu_chips import LANES, round_up_to_tile_rows
from jaxgen_kernels.tpu_words import extract_bfloat16

PAGES_PER_VECTOR = LANES // PAGE_SIZE


class Pool(NamedTuple):
    vectors: Shaped[Array, "pages page_size*vectors 128"]
    scales: Int32[Array, "pages padded_kv_heads 128"] | None


class Layout(NamedTuple):
    num_kv_heads: int
    head_dim: int
    dtype: str

    @property
    def heads_per_pack(self) -> int:
        return max(1, min(LANES // self.head_dim, self.num_kv_heads))

    @property
    def num_packed_heads(self) -> int:
        return pl.cdiv(self.num_kv_heads, self.heads_per_pack)

    @property
    def vectors_per_head(self) -> int:
        return pl.cdiv(self.head_dim, LANES)

    @property
    def values_per_word(self) -> int:
        return 4 // jnp.dtype(self.dtype).itemsize

    @property
    def word_rows(self) -> int:
        """Rows of 128 words per token."""
        num_vectors = 2 * self.num_packed_heads * self.vectors_per_head
        return round_up_to_tile_rows(pl.cdiv(num_vectors, self.values_per_word))

    def encode_tokens(
        self, keys: Heads, values: Heads
    ) -> tuple[Shaped[Array, "tokens vectors 128"], Int32[Array, "tokens padded_kv_heads"] | None]:
        kv, scale_words = jnp.stack([keys, values]), None
        if self.dtype in QUANTIZED_MAX:
            kv, scales = quantize_kv(kv, self.dtype)
            low, high = lax.bitcast_convert_type(scales, jnp.uint16).astype(jnp.int32)
            scale_words = widened(low | high << 16, round_up_to_tile_rows(self.num_kv_heads))
        kv = widened(kv.astype(self.dtype), self.num_packed_heads * self.heads_per_pack, axis=2)
        kv = kv.reshape(2, len(keys), self.num_packed_heads, -1)
        kv = widened(kv, self.vectors_per_head * LANES).reshape(2, len(keys), -1, LANES)
        vectors = lax.collapse(jnp.moveaxis(kv, 0, 2), 1, 3)
        return widened(vectors, self.word_rows * self.values_per_word, axis=1), scale_words

    def pack_queries(self, queries: Heads) -> Float[Array, "packed_heads tokens group lanes"]:
        """Puts each query in the lanes of its own KV head."""
        num_tokens, per_pack = len(queries), self.heads_per_pack
        queries = queries.reshape(num_tokens, self.num_kv_heads, -1, self.head_dim)
        queries = widened(queries, self.num_packed_heads * per_pack, axis=1)
        queries = queries.reshape(num_tokens, self.num_packed_heads, per_pack, -1, 1, self.head_dim)
        queries = jnp.where(jnp.eye(per_pack, dtype=bool)[:, None, :, None], queries, 0)
        queries = queries.reshape(num_tokens, self.num_packed_heads, -1, per_pack * self.head_dim)
        return widened(queries, self.vectors_per_head * LANES).swapaxes(0, 1)

    def unpack_outputs(self, outputs: Float[Array, "packed_heads tokens group lanes"]) -> Heads:
        """The inverse of `pack_queries`. The discarded lanes hold other heads' values."""
        parts = jnp.split(outputs.swapaxes(0, 1), self.heads_per_pack, axis=2)
        size = self.head_dim
        heads = jnp.stack([x[..., i * size : (i + 1) * size] for i, x in enumerate(parts)], 2)
        return lax.collapse(lax.collapse(heads, 1, 3)[:, : self.num_kv_heads], 1, 3)


def get_layout(pages: Pages) -> Layout:
    return Layout(pages.kv_heads, pages.head_dim, pages.dtype)


def pack(keys: Paged, values: Paged, backend: Backend, dtype: str) -> Pool:
    if dtype != "bfloat16" and dtype not in QUANTIZED_MAX:
        raise ValueError(f"The TPU kernel reads a bfloat16, int8 or FP8 cache, not {dtype}.")
    num_pages, _, num_kv_heads, head_dim = keys.shape
    layout = Layout(num_kv_heads, head_dim, dtype)
    vectors, scales = layout.encode_tokens(lax.collapse(keys, 0, 2), lax.collapse(values, 0, 2))
    if scales is not None:
        scales = jnp.tile(scales.reshape(num_pages, PAGE_SIZE, -1).swapaxes(1, 2), PAGES_PER_VECTOR)
    return Pool(vectors.reshape(num_pages, -1, LANES), scales)


def unpack(pages: Pages) -> tuple[Paged, Paged]:
    layout, (vectors, scales) = get_layout(pages), pages.arrays
    kv = jnp.moveaxis(vectors.reshape(pages.count, PAGE_SIZE, -1, 2, LANES), 3, 0)
    leading_shape = kv.shape[:3]
    kv = kv[..., : layout.num_packed_heads * layout.vectors_per_head, :]
    kv = kv.reshape(*leading_shape, layout.num_packed_heads, -1)
    kv = kv[..., : layout.heads_per_pack * layout.head_dim]
    keys, values = kv.reshape(*leading_shape, -1, layout.head_dim)[..., : pages.kv_heads, :]
    if scales is None:
        return keys, values
    words = scales[:, : pages.kv_heads, :PAGE_SIZE].swapaxes(1, 2)
    key_scales, value_scales = (extract_bfloat16(words, index) for index in range(2))
    return dequantize_kv(keys, key_scales), dequantize_kv(values, value_scales)


def write_tokens(
    pages: Pages,
    keys: Heads,
    values: Heads,
    page_ids: Int[Array, " tokens"],
    slots: Int[Array, " tokens"],
) -> Pages:
    """A token whose entry of `page_ids` is out of range is not written."""
    vectors, scales = pages.arrays
    new_vectors, new_scales = get_layout(pages).encode_tokens(keys, values)
    by_token = vectors.reshape(pages.count, PAGE_SIZE, -1, LANES)
    vectors = by_token.at[page_ids, slots].set(new_vectors, mode="drop").reshape(vectors.shape)
    if new_scales is not None:
        # A scatter along the lanes could make XLA transpose the whole array. Whole tiles are
        # updated instead: the tokens of a page add, with wraparound, to disjoint lanes.
        differences = new_scales[..., None] - scales.at[page_ids].get(mode="clip")
        is_own_lane = jnp.arange(LANES) % PAGE_SIZE == slots[:, None, None]
        scales = scales.at[page_ids].add(jnp.where(is_own_lane, differences, 0), mode="drop")
    return pages.replace(arrays=Pool(vectors, scales))
