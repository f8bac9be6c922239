"""The self-test of `attention`: four sequences, padded to the static shapes of real steps.

The padding selects the kernel variants and block shapes of a large step, while the reference and
the page pool stay small.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxgen_kernels.attention import attention
from jaxgen_kernels.backend import REFERENCE, Backend
from jaxgen_kernels.batch import Batch
from jaxgen_kernels.dispatch import Kernels
from jaxgen_kernels.padding import widened
from jaxgen_kernels.pages import PAGE_SIZE, Pages
from jaxgen_kernels.self_test.comparison import (
    MAX_NUM_SEQS,
    MAX_NUM_TOKENS,
    compute_relative_error,
)
from jaxgen_kernels.stages import Norm, Rope


@dataclass(frozen=True)
class AttentionUsage:
    """How a model calls `attention` in one layer."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    window: int | None = None
    softcap: float | None = None
    qk_norm: bool = False


class _BatchShape(NamedTuple):
    num_seqs: int
    num_tokens: int
    pages_per_seq: int

    @property
    def is_decode(self) -> bool:
        return self.num_seqs == self.num_tokens


_CACHED_LENGTHS = np.array([600, 5, 63, 64], np.int32)
"""The first is longer than any kernel's block of pages; the last two are at a page boundary."""


class _Case(NamedTuple):
    token_counts: tuple[int, ...]
    shapes: tuple[_BatchShape, ...]
    """The reference runs at the first."""


_DECODE = _Case((1, 1, 1, 1), (_BatchShape(4, 4, 16),))
_MIXED = _Case((1, 200, 0, 8), (_BatchShape(4, 256, 16),))
"""Decode, prefill, an idle sequence, and draft verification."""

_CPU_CASES = _DECODE, _MIXED
"""The CPU's kernel takes the sizes at run time."""

# The large shapes have the page table of a 131,072-token context. A GPU splits the context only in
# the shapes with few tokens, and the 700-token prefill gives each persistent block several jobs.
_ACCELERATOR_CASES = (
    _Case(_DECODE.token_counts, (*_DECODE.shapes, _BatchShape(MAX_NUM_SEQS, MAX_NUM_SEQS, 2048))),
    _Case((8, 8, 0, 8), (_BatchShape(4, 32, 16),)),
    _Case(
        (1, 700, 0, 8), (_BatchShape(4, 768, 16), _BatchShape(MAX_NUM_SEQS, MAX_NUM_TOKENS, 2048))
    ),
)


def measure_attention_error(kernels: Kernels, usage: AttentionUsage) -> float:
    """Compares the outputs, and the cache after the write."""
    rng = np.random.default_rng(0)
    cases = _CPU_CASES if kernels.attention.name == "cpu" else _ACCELERATOR_CASES
    max_token_counts = np.max([case.token_counts for case in cases], axis=0)
    page_counts = (_CACHED_LENGTHS + max_token_counts) // PAGE_SIZE + 1
    page_ids = np.split(rng.permutation(page_counts.sum()), np.cumsum(page_counts)[:-1])
    pool_shape = 2, page_counts.sum(), PAGE_SIZE, usage.num_kv_heads, usage.head_dim
    pool = rng.standard_normal(pool_shape, np.float32)
    qkv_size = (usage.num_heads + 2 * usage.num_kv_heads) * usage.head_dim
    run_attention = jax.jit(
        partial(_run_attention, usage, kernels.cache_dtype), static_argnums=(0, 1)
    )

    errors: list[float] = []
    for token_counts, shapes in cases:
        qkv = rng.standard_normal((shapes[0].num_tokens, qkv_size), np.float32)
        operands = qkv.astype(kernels.activation_dtype), pool
        sequences = _build_sequences(shapes[0], token_counts, page_ids)
        expected = run_attention(REFERENCE, shapes[0], *operands, *sequences)
        for shape in shapes:
            sequences = _build_sequences(shape, token_counts, page_ids)
            actual = run_attention(kernels.attention, shape, *operands, *sequences)
            errors += map(partial(compute_relative_error, block_rows=1), actual, expected)
    return float(np.max(errors))


def _build_sequences(
    shape: _BatchShape, counts: tuple[int, ...], page_ids: list[np.ndarray]
) -> tuple[np.ndarray, ...]:
    """Cached lengths, new token counts and the page table. A mixed step uses its last rows."""
    cached_lengths, token_counts = np.zeros((2, shape.num_seqs), np.int32)
    page_table = np.zeros((shape.num_seqs, shape.pages_per_seq), np.int32)
    rows = np.arange(len(page_ids)) - (0 if shape.is_decode else len(page_ids))
    cached_lengths[rows] = _CACHED_LENGTHS
    token_counts[rows] = counts
    for row, ids in zip(rows, page_ids, strict=True):
        page_table[row, : len(ids)] = ids
    return cached_lengths, token_counts, page_table


def _run_attention(
    usage: AttentionUsage,
    cache_dtype: str,
    backend: Backend,
    shape: _BatchShape,
    qkv: Float[Array, "tokens all_heads*dim"],
    pool: Float[Array, "2 pages page_size kv_heads dim"],
    *sequences: Int[Array, "seqs ..."],
) -> tuple[Float[Array, "tokens heads*dim"], Float[Array, "slots kv_heads dim"]]:
    cached_lengths, token_counts, page_table = sequences
    batch = Batch.of(
        cached_lengths, token_counts, page_table, shape.num_tokens, decoding=shape.is_decode
    )
    angles = batch.positions[:, None] / jnp.arange(1, usage.head_dim // 2 + 1)
    norm = Norm(jnp.linspace(0.5, 1.5, usage.head_dim), 1e-6)
    y, pages = attention(
        widened(qkv, shape.num_tokens, axis=0),
        Pages.of(pool[0], pool[1], backend, cache_dtype),
        batch,
        scale=usage.head_dim**-0.5,
        rope=Rope(jnp.cos(angles), jnp.sin(angles)),
        qk_norm=(norm, norm) if usage.qk_norm else None,
        window=usage.window,
        softcap=usage.softcap,
    )
    return y[: len(qkv)], jax.lax.collapse(jnp.stack(pages.unpacked()), 0, 3)
