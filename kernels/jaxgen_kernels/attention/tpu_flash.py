"""The TPU's flash attention kernel over a ragged batch and a paged KV cache.

Each grid step owns a block of query tokens, and streams the pages of each sequence in it. An 8-bit
cache goes to the MXU unscaled: key scales multiply the scores, value scales the probabilities.
"""

from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Bool, Float

from jaxgen_kernels.attention.tpu_layout import PAGES_PER_VECTOR, Layout, get_layout
from jaxgen_kernels.attention.tpu_pipeline import (
    KVPipeline,
    PipelineScratch,
    Segment,
    allocate_pipeline_scratch,
    flatten_page_table,
)
from jaxgen_kernels.attention.tpu_schedule import (
    BlockConfig,
    Segments,
    build_segments,
    select_block_config,
)
from jaxgen_kernels.batch import Batch
from jaxgen_kernels.padding import widened
from jaxgen_kernels.pages import PAGE_SIZE, Pages
from jaxgen_kernels.tpu_chips import LANES, get_chip_info, get_vmem_budget, get_vmem_limit
from jaxgen_kernels.tpu_words import extract_bfloat16, extract_finite_float, extract_integer

_MASKED_SCORE = -1e30
"""Finite, so that a row with no visible key has a correction factor of 1 and not NaN."""


@dataclass(frozen=True)
class _Options:
    layout: Layout
    config: BlockConfig
    has_fp8: bool
    scale: float
    window: int | None
    softcap: float | None


class _SoftmaxState(NamedTuple):
    """References of shape `[packed_heads, rows, lanes]`. The first two repeat along the lanes."""

    maxima: Any
    denominators: Any
    numerators: Any


def flash_attention(
    queries: Float[Array, "packed_heads tokens group lanes"],
    pages: Pages,
    batch: Batch,
    *,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> Float[Array, "packed_heads tokens group lanes"]:
    """`pages` already holds the batch's keys and values. Padding tokens get zeros."""
    (num_heads, num_tokens, group, num_lanes), backend = queries.shape, pages.backend
    layout = get_layout(pages)
    config = select_block_config(layout, group, batch, get_vmem_budget(backend))
    has_fp8 = get_chip_info(backend).is_matmul_supported(jnp.bfloat16, jnp.float8_e4m3fn)
    page_table, row_stride = flatten_page_table(batch.page_table, config.num_pages)
    num_blocks, block_rows = pl.cdiv(num_tokens, config.num_tokens), config.num_tokens * group
    rows = widened(lax.collapse(queries, 1, 3), num_blocks * block_rows, axis=1)

    row_spec = pl.BlockSpec((num_heads, block_rows, num_lanes), lambda block, _: (0, block, 0))
    hbm_spec = pl.BlockSpec(memory_space=pltpu.HBM)
    state_shapes = [(num_heads, block_rows, lanes) for lanes in (LANES, LANES, num_lanes)]
    outputs: Array = pl.pallas_call(
        partial(
            _flash_kernel, _Options(layout, config, has_fp8, scale, window, softcap), row_stride
        ),
        jax.ShapeDtypeStruct(rows.shape, rows.dtype, manual_axis_type=jax.typeof(rows).mat),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(num_blocks,),
            in_specs=[row_spec, hbm_spec, jax.tree.map(lambda _: hbm_spec, pages.arrays)],
            out_specs=row_spec,
            scratch_shapes=[
                _SoftmaxState(*(pltpu.VMEM(shape, jnp.float32) for shape in state_shapes)),
                allocate_pipeline_scratch(pages.arrays, config.num_pages),
            ],
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel",), vmem_limit_bytes=get_vmem_limit(backend)
        ),
        # The generic interpreter, since the TPU one cannot bitcast a reference.
        interpret=backend.interpret,
        name="paged_flash_attention",
    )(build_segments(batch, config.num_tokens), rows, page_table, pages.arrays)
    return outputs[:, : num_tokens * group].reshape(queries.shape)


def _flash_kernel(
    options: _Options,
    row_stride: int,
    segments: Segments,
    queries_ref: Any,
    page_table_ref: Any,
    pool_refs: Any,
    outputs_ref: Any,
    state: _SoftmaxState,
    scratch: PipelineScratch,
) -> None:
    config, query_block = options.config, pl.program_id(0)
    for ref, value in zip(state, (_MASKED_SCORE, 0.0, 0.0), strict=True):
        ref[...] = jnp.full(ref.shape, value, jnp.float32)

    def process_block(segment: Segment, kv_position: Array, buffer_index: Array) -> None:
        first_row = (segment.token_start - query_block * config.num_tokens) * config.group
        num_rows = (segment.token_end - segment.token_start) * config.group
        kv_block = _KVBlock(options, scratch.buffers, buffer_index, segment, kv_position)

        def process_tiles(tile_size: int) -> None:
            @pl.loop(lax.div(first_row, tile_size), pl.cdiv(first_row + num_rows, tile_size))
            def process_tile(tile: Array) -> None:
                rows = pl.ds(pl.multiple_of(tile * tile_size, tile_size), tile_size)
                offsets = (
                    rows.start - first_row + lax.broadcasted_iota(jnp.int32, (tile_size, 1), 0)
                )
                _update_softmax(kv_block, queries_ref, state, rows, offsets, num_rows)

        small, *large = (partial(process_tiles, size) for size in config.tile_sizes)
        if large:
            lax.cond(num_rows <= config.tile_sizes[0], small, *large)
        else:
            small()

    pipeline = KVPipeline(
        segments, page_table_ref, pool_refs, scratch, row_stride, config.num_pages, options.window
    )
    pipeline.run(query_block, process_block)
    for head in range(len(outputs_ref)):
        denominators = _repeat_lanes(state.denominators[head], outputs_ref.shape[2])
        outputs = state.numerators[head] / jnp.where(denominators == 0, 1.0, denominators)
        outputs_ref[head] = outputs.astype(outputs_ref.dtype)


@dataclass(frozen=True)
class _KVBlock:
    """The pages in one VMEM buffer. Slots outside the segment's range may hold anything."""

    options: _Options
    buffers: Any
    buffer_index: Array
    segment: Segment
    position: Array

    @property
    def num_tokens(self) -> int:
        return self.options.config.num_pages * PAGE_SIZE

    def load_words(self, word_row: int) -> Array:
        """`[tokens, 128]`, with zeros outside the segment's range, where a NaN could be."""
        ref, stride = self.buffers.vectors, self.options.layout.word_rows
        ref = ref if ref.dtype == jnp.int32 else ref.bitcast(jnp.int32)
        words = ref.at[self.buffer_index][pl.ds(word_row, self.num_tokens, stride), :]
        positions = self.position + lax.broadcasted_iota(jnp.int32, words.shape, 0)
        is_valid = (positions >= self.segment.kv_start) & (positions < self.segment.kv_end)
        return jnp.where(is_valid, words, 0)

    def decode_field(self, words: Array, field: int) -> Float[Array, "tokens 128"]:
        dtype = self.options.layout.dtype
        if dtype == "bfloat16":
            values = extract_bfloat16(words, field)
        elif dtype == "int8":
            values = extract_integer(words, field, 8).astype(jnp.float32)
        elif self.options.has_fp8:
            values = lax.bitcast_convert_type((words >> 8 * field).astype(jnp.int8), dtype)
        else:
            values = extract_finite_float(words, field, dtype)
        return values.astype(jnp.bfloat16)

    def load_scale_words(self, kv_head: int) -> Array:
        """`[1, tokens]`."""
        is_first_page = lax.broadcasted_iota(jnp.int32, (1, LANES), 1) < PAGE_SIZE
        pages = [
            self.buffers.scales[self.buffer_index, page, pl.ds(kv_head, 1), :]
            for page in range(self.options.config.num_pages)
        ]
        pairs = zip(pages[::PAGES_PER_VECTOR], pages[1::PAGES_PER_VECTOR], strict=True)
        return jnp.concatenate([jnp.where(is_first_page, *pair) for pair in pairs], axis=1)


def _update_softmax(
    block: _KVBlock,
    queries_ref: Any,
    state: _SoftmaxState,
    rows: Any,
    offsets: Array,
    num_rows: Array,
) -> None:
    """Adds `block` to the online softmax of the query tile `rows`, for every head.

    `offsets` is `[rows, 1]`, and counts from the segment's first row. Rows outside
    `range(num_rows)` belong to other sequences, and keep their state.
    """
    options, layout, group = block.options, block.options.layout, block.options.config.group
    is_own_row = (offsets >= 0) & (offsets < num_rows)
    is_visible = _compute_mask(block, jnp.where(is_own_row, offsets, -(1 << 30)))
    load_words = cache(block.load_words)

    def load_head(head: int, part: int) -> Float[Array, "tokens lanes"]:
        """The keys (`part` 0) or the values (`part` 1) of a packed head."""
        first = 2 * head * layout.vectors_per_head + part
        indices = range(first, first + 2 * layout.vectors_per_head, 2)
        locations = (divmod(index, layout.values_per_word) for index in indices)
        return jnp.concatenate([block.decode_field(load_words(r), f) for r, f in locations], axis=1)

    def load_scales(head: int) -> list[Array]:
        """The key and value scales, each broadcastable to the scores."""
        first = head * layout.heads_per_pack
        words = block.load_scale_words(first)
        for i in range(1, min(layout.heads_per_pack, layout.num_kv_heads - first)):
            is_later_head = lax.rem(offsets, group) >= i * group // layout.heads_per_pack
            words = jnp.where(is_later_head, block.load_scale_words(first + i), words)
        return [extract_bfloat16(words, part) for part in range(2)]

    dot = partial(lax.dot_general, precision="default", preferred_element_type=jnp.float32)
    for head in range(layout.num_packed_heads):
        scales = None if block.buffers.scales is None else load_scales(head)
        scores = dot(queries_ref[head, rows, :], load_head(head, 0), (((1,), (1,)), ((), ())))
        scores *= options.scale if scales is None else options.scale * scales[0]
        if options.softcap is not None:
            scores = options.softcap * jnp.tanh(scores * (1 / options.softcap))
        scores = jnp.where(is_visible, scores, _MASKED_SCORE)

        old_maxima = state.maxima[head, rows, :]
        maxima = jnp.maximum(old_maxima, scores.max(1, keepdims=True))
        corrections = jnp.exp(old_maxima - maxima)
        weights = jnp.where(
            is_visible, jnp.exp(scores - _repeat_lanes(maxima, block.num_tokens)), 0
        )
        denominators = corrections * state.denominators[head, rows, :]
        state.maxima[head, rows, :] = maxima
        state.denominators[head, rows, :] = denominators + weights.sum(1, keepdims=True)

        if scales is not None:
            weights = jnp.where(is_visible, weights * scales[1], 0)
        update = dot(weights.astype(jnp.bfloat16), load_head(head, 1), (((1,), (0,)), ((), ())))
        numerators = _repeat_lanes(corrections, update.shape[1]) * state.numerators[head, rows, :]
        # A weight of zero would not keep this sequence's NaN out of another's rows.
        state.numerators[head, rows, :] = numerators + jnp.where(is_own_row, update, 0)


def _compute_mask(block: _KVBlock, offsets: Array) -> Bool[Array, "rows tokens"]:
    """Distances are in rows, `group` per token, which avoids a vector division."""
    options, group = block.options, block.options.config.group
    columns = lax.broadcasted_iota(jnp.int32, (1, block.num_tokens), 1)
    distances = offsets - (block.position - block.segment.position + columns) * group
    is_causal: Array = distances >= 0
    return is_causal if options.window is None else is_causal & (distances < options.window * group)


def _repeat_lanes(x: Float[Array, "rows 128"], num_lanes: int) -> Float[Array, "rows lanes"]:
    return jnp.concatenate([x] * (num_lanes // LANES), axis=1)
