import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest

from jaxgen_kernels.attention import attention
from jaxgen_kernels.attention.reference import weighted_values
from jaxgen_kernels.backend import REFERENCE
from jaxgen_kernels.batch import Batch
from jaxgen_kernels.dispatch import backend_for
from jaxgen_kernels.pages import PAGE_SIZE, Pages, empty_pages, quantize_kv

grown = jax.jit(Pages.grown, static_argnums=1)


def random_pages(backend, dtype="float16"):
    keys, values = np.random.default_rng(0).normal(size=(2, 3, PAGE_SIZE, 2, 64))
    return Pages.of(jnp.float32(keys), jnp.float32(values), backend, dtype)


@pytest.mark.parametrize("dtype", ["float16", "int8", "float8_e4m3fn"])
def test_growing_keeps_the_pages(dtype):
    pages = random_pages(backend_for(jax.devices()[0]), dtype)
    for old, new in zip(pages.unpacked(), grown(pages, 7).unpacked(), strict=True):
        assert len(new) == 7
        np.testing.assert_array_equal(new[:3], old)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs the CPU kernels")
def test_new_pages_take_no_memory_on_cpu():
    pages, process = random_pages(backend_for(jax.devices()[0])), psutil.Process()
    before = process.memory_info().rss
    size = jax.block_until_ready(grown(pages, 1 << 15)).arrays.nbytes
    assert process.memory_info().rss - before < size / 4


def test_replaced_attention_weights_read_only_their_rows_pages():
    pool = jax.eval_shape(lambda: grown(random_pages(backend_for(jax.devices()[0])), 1 << 12))
    batch = Batch.of(jnp.array([5]), jnp.array([1]), jnp.array([[0]]), 1)
    operands = jnp.ones((1, 2, PAGE_SIZE)), pool, batch, jnp.ones((1, 6 * 64))
    program = jax.jit(weighted_values).lower(*operands).compile()
    assert program.memory_analysis().temp_size_in_bytes < 1 << 20


@pytest.mark.parametrize(
    ("dtype", "vector", "expected_values", "expected_scale"),
    [
        ("int8", [254, -5, 3, 0], [127, -2, 2, 0], 2),  # ties round to even
        ("int8", [127.49, -127.49, 1, 0], [127, -127, 1, 0], 1),  # the scale rounds down
        ("float8_e4m3fn", [-224, 8.5, 9.5, 2**-10], [-448, 16, 20, 2**-9], 0.5),
        ("int8", [0, 0, 0, 0], [0, 0, 0, 0], 0),
        ("float8_e4m3fn", [0, 0, 0, 0], [0, 0, 0, 0], 0),
    ],
)
def test_quantize_kv(dtype, vector, expected_values, expected_scale):
    values, scale = jax.jit(quantize_kv, static_argnums=1)(np.float32(vector), dtype)
    assert (values.dtype, scale.dtype) == (dtype, jnp.bfloat16)
    assert (np.float32(values).tolist(), float(scale)) == (expected_values, expected_scale)


@pytest.mark.parametrize("dtype", ["int8", "float8_e4m3fn"])
def test_reference_attention_never_copies_a_quantized_pool(dtype):
    pool = jax.eval_shape(lambda: empty_pages(1 << 12, 2, 64, dtype, REFERENCE))
    batch = Batch.of(jnp.array([5]), jnp.array([1]), jnp.array([[0]]), 1)
    attend = jax.jit(lambda *operands: attention(*operands, scale=1), donate_argnums=1)
    program = attend.lower(jnp.ones((1, 6 * 64)), pool, batch).compile()
    assert program.memory_analysis().temp_size_in_bytes < 1 << 20
