"""What the shared attention tests leave out on GPUs: persistent blocks and real sizes."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest
from gpu_testing import (
    BACKENDS,
    assert_rows_close,
    jit_without_autotuning,
    on_each_gpu,
    on_hardware,
    sample_normal,
)

from jaxgen_kernels.attention import attention
from jaxgen_kernels.attention.gpu_pool import encode_elements
from jaxgen_kernels.backend import REFERENCE
from jaxgen_kernels.batch import Batch
from jaxgen_kernels.mosaic import launch
from jaxgen_kernels.pages import PAGE_SIZE, QUANTIZED_MAX, Pages
from jaxgen_kernels.stages import Rope

MANY_LENGTHS = list(range(0, 300, 2))


def check_attention(backend, dtype, cached, advance, dim, window=None, heads=8):
    decoding, row_pages = max(advance) == 1, (max(cached) + max(advance)) // PAGE_SIZE + 1
    tokens = len(cached) if decoding else sum(advance) + 70
    table = np.random.default_rng(0).permutation(len(cached) * row_pages).reshape(-1, row_pages)
    qkv = 2 * sample_normal(tokens, (heads + 4) * dim, dtype=jnp.bfloat16)
    pool = sample_normal(2, table.size, PAGE_SIZE, 2, dim)
    for row, length in enumerate(cached):
        page, slot = np.divmod(np.arange(length, row_pages * PAGE_SIZE), PAGE_SIZE)
        pool[:, table[row, page], slot] = np.nan

    def run_attention(backend, qkv, pool, angles, *rows):
        batch, rope = (
            Batch.of(*rows, tokens, decoding=decoding),
            Rope(jnp.cos(angles), jnp.sin(angles)),
        )
        pages = Pages.of(*pool, backend, dtype)
        y, pages = attention(qkv, pages, batch, scale=dim**-0.5, rope=rope, window=window)
        return y, jnp.stack(pages.unpacked())

    operands = qkv, pool, sample_normal(tokens, dim // 2), *map(np.int32, (cached, advance, table))
    (y, cache), (expected, expected_cache) = (
        jit_without_autotuning(partial(run_attention, it))(*operands) for it in (backend, REFERENCE)
    )
    # The flash kernel rounds dequantized keys to bfloat16, which adds to the error of the queries.
    assert_rows_close(y, expected, 2e-2 if dtype in QUANTIZED_MAX else 1.5e-2)
    cache, expected_cache = np.float32(cache), np.float32(expected_cache)
    if dtype in QUANTIZED_MAX:  # RoPE's last bit can move a key across a rounding boundary
        np.testing.assert_allclose(cache, expected_cache, 0.13, 0.08)
        assert np.mean(np.abs(cache - expected_cache) > 1e-3) < 1e-4
    else:
        np.testing.assert_allclose(cache, expected_cache, 1e-2, 1e-3)


@on_each_gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn"])
def test_one_persistent_block_and_the_decode_kernel_share_a_batch(monkeypatch, backend, dtype):
    monkeypatch.setattr(launch, "processors", lambda: 1)
    check_attention(backend, dtype, [200, 10, 70], [21, 1, 0], 64)


@on_hardware
@on_each_gpu
@pytest.mark.parametrize("dtype", ["bfloat16", *QUANTIZED_MAX])
@pytest.mark.parametrize(
    ("cached", "advance", "dim", "window", "heads"),
    [
        ([8000], [1], 128, None, 8),
        (range(0, 1280, 20), [1] * 61 + [0] * 3, 128, None, 8),
        (MANY_LENGTHS, [1] * 150, 64, 70, 24),
        ([*MANY_LENGTHS, 0, 100], [1] * 147 + [0] * 3 + [1200, 500], 128, None, 16),
        ([0, 900, 0, 3000], [600, 1, 0, 37], 128, 1000, 8),
        ([70, 100], [4500, 1], 128, None, 8),
        ([1500, 70], [1, 1], 256, 1000, 8),
        ([1500, 70], [90, 1], 256, None, 8),
    ],
)
def test_attention_at_full_size(backend, dtype, cached, advance, dim, window, heads):
    check_attention(backend, dtype, cached, advance, dim, window, heads)


@pytest.mark.parametrize("dtype", QUANTIZED_MAX)
def test_encoding_rounds_as_numpy_does(dtype):
    values = np.arange(256, dtype=np.uint8).view(jnp.dtype(dtype)).astype(np.float32)
    values = np.sort(values[np.abs(values) <= QUANTIZED_MAX[dtype]])
    ties = (values[1:] + values[:-1]) / 2
    x = np.concatenate([values, ties, np.nextafter(ties, 1000), np.nextafter(ties, -1000)])
    expected = (np.round(x) if dtype == "int8" else x).astype(jnp.dtype(dtype))
    actual = np.asarray(encode_elements(jnp.asarray(x), dtype)).view(jnp.dtype(dtype))
    np.testing.assert_array_equal(np.float32(actual), np.float32(expected))


def test_float32_cache_is_refused():
    pool = sample_normal(1, PAGE_SIZE, 1, 64)
    with pytest.raises(ValueError, match="16-bit cache"):
        Pages.of(pool, pool, BACKENDS[0])
