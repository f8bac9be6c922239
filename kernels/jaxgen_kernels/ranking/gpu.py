"""Sampling and top logprobs on NVIDIA GPUs, with all branches inside the kernels.

A block processes one row at a time. Its first pass summarizes the row's chunks, which is all that
greedy and temperature sampling need. Filters revisit only the chunks that reach their cutoff.
With few rows, a preceding kernel spreads that first pass over the idle multiprocessors.
"""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Bool, Float, Int

from jaxgen_kernels.backend import Backend
from jaxgen_kernels.mosaic import launch, plgpu
from jaxgen_kernels.mosaic.ptx import Ref
from jaxgen_kernels.mosaic.simt import BLOCK_SIZE, WARP_COUNT, ThreadBlock
from jaxgen_kernels.ranking.gpu_edits import MASK_WORD_BITS, RowEditor
from jaxgen_kernels.ranking.gpu_row import (
    CHUNK_SIZE,
    FLOAT_MAX,
    LOG2_E,
    MAX_VOCAB_SIZE,
    SEGMENT_SIZE,
    ChunkSummaries,
    Cutoff,
    Overlay,
    Row,
    find_crossing,
    is_finite,
)
from jaxgen_kernels.ranking.gpu_select import MAX_CANDIDATES, SelectionScratch, Selector
from jaxgen_kernels.ranking.operands import Filters, LogitEdits, SampledTokens
from jaxgen_kernels.ranking.reference import Logits

_TOTAL_WEIGHT = 2.0**30
"""A probability of 1 in fixed point."""
_MIN_SPLIT_FACTOR = 4
"""The first pass gets its own launch if there are this many multiprocessors for each row."""


def is_supported(logits: Logits, top_count: int = 1) -> bool:
    has_valid_shape = logits.size > 0 and logits.shape[1] <= MAX_VOCAB_SIZE
    return has_valid_shape and 0 < top_count <= min(MAX_CANDIDATES, logits.shape[1])


def sample_tokens(
    backend: Backend,
    logits: Logits,
    edits: LogitEdits,
    filters: Filters,
    uniform: Float[Array, " rows"],
) -> SampledTokens:
    row_count, vocab_size = logits.shape
    block_count = min(row_count, launch.processors())
    padded_size = -(-vocab_size // CHUNK_SIZE) * CHUNK_SIZE
    penalties = edits.penalties
    scalars, load_scalars = _pack_scalars(
        (filters, uniform, penalties and penalties._replace(tokens=None))  # type: ignore[arg-type]
    )
    lists = edits._replace(mask=_pack_mask(edits.mask), penalties=penalties and penalties.tokens)  # type: ignore[arg-type]

    is_split = row_count * _MIN_SPLIT_FACTOR <= launch.processors()
    precomputed = _summarize_rows(backend, logits, filters) if is_split else None

    def body(logits: Ref, scalars: Ref, lists: Any, precomputed: Ref | None, *refs: Any) -> None:
        *outputs, values, counts, exchange, flags, summaries, raw_summaries, selection = refs
        block, block_index = ThreadBlock(backend, exchange), lax.axis_index("block")
        overlay = Overlay(values.at[block_index], flags)

        @pl.loop(0, lax.div(row_count - 1 - block_index, block_count) + 1)
        def _(step: Array) -> None:
            index = step * block_count + block_index
            filters, uniform, penalties = load_scalars(block, scalars.at[index])
            row = Row(block, logits.at[index], summaries, overlay)
            raw_row = Row(block, logits.at[index], raw_summaries)
            row_edits = _get_row_edits(lists, penalties, index)
            if precomputed is not None:  # The editor's barrier publishes these copies.
                for field, ref in enumerate((*summaries, *raw_summaries)):
                    value = block.load(precomputed.at[index, field], block.thread)
                    block.store(ref, block.thread, value, block.thread < row.chunk_count)
            RowEditor(row, overlay, counts.at[block_index], row_edits).write_overlay()
            unsummarized = None if is_split else raw_row
            row.for_each_chunk(partial(_summarize, row, unsummarized, filters.inverse_temperature))
            results = _sample_row(row, raw_row, selection, filters, uniform)
            for output, result in zip(outputs, results, strict=True):
                block.store(output, index, result, block.thread == 0)
            block.synchronize()

    dtypes = jnp.int32, jnp.float32, jnp.float32, jnp.int32
    out_type = [jax.ShapeDtypeStruct((row_count,), dtype) for dtype in dtypes]
    # Pallas has no scratch space in global memory, so the overlay and the counts are outputs.
    out_type += [jax.ShapeDtypeStruct((block_count, padded_size), x) for x in ("float32", "int32")]
    scratch = [
        ThreadBlock.get_scratch_type(),
        plgpu.SMEM((padded_size // SEGMENT_SIZE,), jnp.int32),
        *[ChunkSummaries.get_scratch_type()] * 2,
        SelectionScratch.get_scratch_type(),
    ]
    warpgroups = ThreadBlock.get_warpgroup_count(backend)
    grid = {"block": block_count}
    call = launch.kernel(body, backend, "sample", grid, out_type, scratch, warpgroups)
    token, logprob, filtered_logprob, is_valid, *_ = call(logits, scalars, lists, precomputed)
    return SampledTokens(token, logprob, filtered_logprob, is_valid != 0)


def compute_top_logprobs(
    backend: Backend, count: int, logits: Logits, is_requested: Bool[Array, " rows"]
) -> tuple[Int[Array, "rows count"], Float[Array, "rows count"]]:
    def body(logits: Ref, is_requested: Ref, tokens: Ref, logprobs: Ref, *scratch: Any) -> None:
        exchange, summaries, selection = scratch
        block, index = ThreadBlock(backend, exchange), lax.axis_index("row")
        outputs = tokens.at[index], logprobs.at[index]
        for output in outputs:
            block.store(output, block.thread, 0, block.thread < count)
        row = Row(block, logits.at[index], summaries)
        write = partial(_write_top_logprobs, row, selection, *outputs)
        block.when(block.load(is_requested, index) != 0)(write)

    out_type = [jax.ShapeDtypeStruct((len(logits), count), x) for x in (jnp.int32, jnp.float32)]
    scratch = [x.get_scratch_type() for x in (ThreadBlock, ChunkSummaries, SelectionScratch)]
    grid, warpgroups = {"row": len(logits)}, ThreadBlock.get_warpgroup_count(backend)
    call = launch.kernel(body, backend, "top_logprobs", grid, out_type, scratch, warpgroups)
    tokens, logprobs = call(logits.astype(jnp.float32), is_requested.astype(jnp.int32))
    return tokens, logprobs


def _pack_scalars(per_row: Any) -> tuple[Int[Array, "rows fields"], Callable[..., Any]]:
    """One operand, so that XLA computes all fields in one fusion; and its in-kernel loader."""
    leaves, tree = jax.tree.flatten(per_row)
    dtypes = [jnp.float32 if jnp.issubdtype(x.dtype, jnp.floating) else jnp.int32 for x in leaves]

    def load(block: ThreadBlock, ref: Ref) -> Any:
        words = [block.to_scalar(block.load(ref, index)) for index in range(len(dtypes))]
        return jax.tree.unflatten(tree, list(map(lax.bitcast_convert_type, words, dtypes)))

    typed = map(lax.convert_element_type, leaves, dtypes)
    return jnp.stack([lax.bitcast_convert_type(x, jnp.int32) for x in typed], 1), load


def _pack_mask(mask: Bool[Array, "rows vocab"] | None) -> Int[Array, "rows words"] | None:
    if mask is None:
        return None
    bits = jnp.pad(mask, ((0, 0), (0, -mask.shape[1] % MASK_WORD_BITS))).astype(jnp.int32)
    shifts = jnp.arange(MASK_WORD_BITS, dtype=jnp.int32)
    return (bits.reshape(len(mask), -1, MASK_WORD_BITS) << shifts).sum(-1, dtype=jnp.int32)


def _get_row_edits(lists: Any, penalties: Any, index: Array) -> LogitEdits:
    def get_row(ref: Ref, row: Array = index) -> Ref:
        return ref.at[jnp.clip(row, 0, ref.shape[0] - 1)]  # A one-row mask serves every row.

    mask, bias, banned_tokens = jax.tree.map(get_row, (lists.mask, lists.bias, lists.banned_tokens))
    if penalties is not None:
        penalties = penalties._replace(tokens=get_row(lists.penalties, penalties.row_indices))
    return LogitEdits(mask, bias, penalties, banned_tokens, lists.padding_tokens)


def _summarize_rows(
    backend: Backend, logits: Logits, filters: Filters
) -> Float[Array, "rows 4 chunks"]:
    """The `ChunkSummaries` of the unedited logits: at each row's temperature, and then at 1."""

    def body(logits: Ref, inverse_temperatures: Ref, output: Ref, exchange: Ref) -> None:
        block, index = ThreadBlock(backend, exchange), lax.axis_index("row")
        fields = [output.at[index, field] for field in range(4)]
        row, raw_row = (
            Row(block, logits.at[index], ChunkSummaries(*refs)) for refs in (fields[:2], fields[2:])
        )
        chunk = lax.axis_index("part") * WARP_COUNT + block.warp
        inverse_temperature = block.to_scalar(block.load(inverse_temperatures, index))
        _summarize(row, raw_row, inverse_temperature, chunk, chunk < row.chunk_count)

    grid = {"row": len(logits), "part": -(-logits.shape[1] // (WARP_COUNT * CHUNK_SIZE))}
    out_type = jax.ShapeDtypeStruct((len(logits), 4, BLOCK_SIZE), jnp.float32)
    scratch, warpgroups = [ThreadBlock.get_scratch_type()], ThreadBlock.get_warpgroup_count(backend)
    call = launch.kernel(body, backend, "summarize", grid, out_type, scratch, warpgroups)
    summaries: Array = call(logits, filters.inverse_temperature)
    return summaries


def _summarize(
    row: Row, raw_row: Row | None, inverse_temperature: Array, chunk: Array, where: Array
) -> None:
    """Without `raw_row`, the summaries are already correct for every chunk that has no edits."""
    is_outdated = row.has_edits(chunk, where)
    if raw_row is not None:
        summary = row.summarize_chunk(raw_row.load_chunk(chunk, where), LOG2_E)
        raw_row.store_summary(chunk, summary, where)
        row.store_summary(chunk, summary, where)
        is_outdated |= where & (inverse_temperature != 1)

    @row.block.when(is_outdated)
    def _() -> None:
        logits = row.load_chunk(chunk, is_outdated)
        summary = row.summarize_chunk(logits, inverse_temperature * LOG2_E)
        row.store_summary(chunk, summary, is_outdated)


def _sample_row(
    row: Row, raw_row: Row, selection: SelectionScratch, filters: Filters, uniform: Array
) -> SampledTokens:
    block, is_greedy = row.block, uniform < 0
    exponent_scale = filters.inverse_temperature * LOG2_E

    peak = block.reduce(lax.max, row.load_maxima())
    cutoff, total = _apply_filters(row, selection, peak, filters, is_finite(peak) & ~is_greedy)

    def select(logits: Array, weights: Array, target: Array) -> tuple[Array, Array]:
        weights = jnp.where(is_greedy, (logits == peak).astype(jnp.float32), weights)
        return find_crossing(block, weights, jnp.where(is_greedy, 0, target))

    masses = _load_kept_masses(row, cutoff, peak, exponent_scale)
    chunk, remainder = select(row.load_maxima(), masses, uniform * total)
    tokens = chunk * CHUNK_SIZE + block.thread
    is_in_chunk = (block.thread < CHUNK_SIZE) & (tokens < row.vocab_size)
    logits, raw_logits = (x.load_logit(tokens, is_in_chunk) for x in (row, raw_row))
    weights = jnp.where(cutoff.keeps(logits, tokens), jnp.exp2((logits - peak) * exponent_scale), 0)
    thread, _ = select(logits, weights, remainder)
    token, logit, raw_logit = block.broadcast([tokens, logits, raw_logits], block.thread == thread)

    raw_peak, raw_log_total = raw_row.compute_normalizer()
    is_valid = is_finite(raw_log_total) & is_finite(peak)
    filtered_logprob = (logit - peak) * filters.inverse_temperature - jnp.log(total)
    return SampledTokens(
        jnp.where(is_valid, token, 0),
        raw_logit - raw_peak - raw_log_total,
        jnp.where(is_greedy, 0, filtered_logprob),
        is_valid,
    )


def _load_kept_masses(row: Row, cutoff: Cutoff, peak: Array, exponent_scale: Array) -> Array:
    return jnp.where(row.load_maxima() >= cutoff.logit, row.load_masses(peak, exponent_scale), 0)


def _apply_filters(
    row: Row, selection: SelectionScratch, peak: Array, filters: Filters, is_sampled: Array
) -> tuple[Cutoff, Array]:
    """The combined cutoff and the mass that it keeps. Updates the summaries to match."""
    block, exponent_scale = row.block, filters.inverse_temperature * LOG2_E
    has_top_k = is_sampled & (filters.top_k > 0) & (filters.top_k < row.vocab_size)
    has_top_p = is_sampled & (filters.top_p < 1)
    has_min_p = is_sampled & (filters.log_min_p > -math.inf)
    min_p_logit = peak + jnp.minimum(filters.log_min_p, 0) / filters.inverse_temperature

    def find_cutoff(is_top_k: Array, cutoff: Cutoff, total: Array) -> Cutoff:
        selector = Selector(dataclasses.replace(row, cutoff=cutoff), selection, peak)
        # All the tokens below this weight together have less than the mass that top-p removes.
        min_weight = (1 - jnp.maximum(filters.top_p, 0)) * total * (0.5 / row.vocab_size)
        low = lax.cond(
            is_top_k,
            lambda: selector.estimate_top_k_bound(filters.top_k, -FLOAT_MAX),
            lambda: jnp.maximum(peak + jnp.log2(min_weight) / exponent_scale, cutoff.logit),
        )
        mass_target = (jnp.maximum(filters.top_p, 0) * _TOTAL_WEIGHT).astype(jnp.int32)
        # Dithering keeps the rounding errors of equal weights from accumulating.
        dither = (block.thread.astype(jnp.float32) + 0.5) * (1 / BLOCK_SIZE)

        def weigh(logits: Array) -> Array:
            weights = jnp.exp2((logits - peak) * exponent_scale) * (_TOTAL_WEIGHT / total)
            return jnp.where(is_top_k, 1, (weights + dither).astype(jnp.int32))

        target = jnp.where(is_top_k, filters.top_k - 1, mass_target)
        return selector.find_cutoff(low, target, weigh)

    def compute_total(cutoff: Cutoff) -> Array:
        return block.reduce(lax.add, _load_kept_masses(row, cutoff, peak, exponent_scale))

    def run_stage(stage: Array, state: tuple[Cutoff, Array]) -> tuple[Cutoff, Array]:
        """Stage 0 is top-k, and stage 1 is top-p with min-p. They share their code."""
        (cutoff, total), is_top_k = state, stage == 0
        search = partial(find_cutoff, is_top_k, cutoff, total)
        cutoff = lax.cond(is_top_k | has_top_p, search, lambda: cutoff)
        min_logit = jnp.where(has_min_p & ~is_top_k, min_p_logit, -math.inf)
        cutoff = cutoff.intersect(Cutoff.at_logit(min_logit))

        def summarize(chunk: Array, logits: Array, where: Array) -> None:
            row.store_summary(chunk, row.summarize_chunk(logits, exponent_scale), where)

        filtered_row = dataclasses.replace(row, cutoff=cutoff)
        filtered_row.scan_chunks(lambda _, maximum: maximum >= cutoff.logit, summarize)
        return cutoff, compute_total(cutoff)

    cutoff = Cutoff.at_logit(-math.inf)
    first, stop = jnp.where(has_top_k, 0, 1), jnp.where(has_top_p | has_min_p, 2, 1)
    cutoff, total = lax.fori_loop(first, stop, run_stage, (cutoff, compute_total(cutoff)))
    return cutoff, total


def _write_top_logprobs(row: Row, selection: SelectionScratch, tokens: Ref, logprobs: Ref) -> None:
    block, count = row.block, jnp.int32(tokens.shape[0])

    def summarize(chunk: Array, where: Array) -> None:
        row.store_summary(chunk, row.summarize_chunk(row.load_chunk(chunk, where), LOG2_E), where)

    row.for_each_chunk(summarize)
    peak, log_total = row.compute_normalizer()
    selector = Selector(row, selection, peak)

    @block.when(is_finite(log_total))
    def _() -> None:
        low = selector.estimate_top_k_bound(count, -math.inf)
        cutoff = selector.find_cutoff(low, count - 1, lambda x: jnp.where(x <= peak, 1, 0))
        selector.collect(
            lambda _, maximum: maximum >= cutoff.logit,
            lambda chunk, logits: cutoff.keeps(logits, row.get_tokens(chunk)),
        )
        exists, logit, token, rank, _ = selector.rank_candidates(count, jnp.int32(1))
        block.store(tokens, rank, token, exists)
        block.store(logprobs, rank, logit - peak - log_total, exists)
