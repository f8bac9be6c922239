"""On CPU a row's bits depend on nothing around it: batch, chunks, pages, threads or other calls."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from targets import cpu_targets

from jaxgen_kernels import ranking
from jaxgen_kernels.attention import attention
from jaxgen_kernels.backend import Backend
from jaxgen_kernels.batch import Batch
from jaxgen_kernels.linear import linear
from jaxgen_kernels.native import threads
from jaxgen_kernels.native.targets import runnable_targets
from jaxgen_kernels.pages import PAGE_SIZE, Pages
from jaxgen_kernels.stages import Norm, Rope
from jaxgen_kernels.weight import Weight, quantize

pytestmark = pytest.mark.skipif(
    jax.default_backend() != "cpu" or not runnable_targets(), reason="needs the CPU kernels"
)
targets = pytest.mark.parametrize("target", cpu_targets())


@pytest.fixture
def set_threads():
    before = threads.count()
    yield threads.set_count
    threads.set_count(before)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def layer(kind, target):
    """`linear` with every stage, as a function of the inputs and the count of live tokens."""
    matrix = normal(0, 256, 128).astype(jnp.bfloat16)
    weight = Weight.dense(matrix, normal(1, 256), gated=True)
    weight = (quantize(weight, 4) if kind == "int4" else weight).packed(Backend("cpu", target))
    stages = {"norm": Norm(normal(2, 128), 1e-5), "activation": "silu"}
    return lambda x, live: np.asarray(linear(x, weight, residual=x, live=live, **stages))[:live]


@targets
@pytest.mark.parametrize("kind", ["int4", "bfloat16"])
def test_linear(target, kind, set_threads):
    apply, x = layer(kind, target), normal(3, 150, 128)
    whole = apply(x, 150)
    np.testing.assert_array_equal(apply(x[77:78], 1), whole[77:78])
    for live in [*range(16), 63, 64, 65, 149]:
        set_threads(1 + live % 5)
        np.testing.assert_array_equal(apply(np.roll(x, -1, 0), live), whole[1 : 1 + live])


@targets
@pytest.mark.parametrize("dtype", ["float16", "int8", "float8_e4m3fn"])
def test_attention(target, dtype, set_threads):
    length, dim, window = 200, 32, 90
    qkv, angles = normal(4, 2, length, 10 * dim), normal(5, length, dim // 2)
    norms = Norm(normal(6, dim), 1e-5), Norm(normal(7, dim), 1e-5)

    @jax.jit(static_argnums=4)
    def step(pages, cached, advance, table, decoding):
        batch = Batch.of(cached, advance, table, 2 if decoding else length, decoding=decoding)
        rope = Rope(*(jnp.asarray(f(angles))[batch.positions] for f in (np.cos, np.sin)))
        tokens = jnp.asarray(qkv)[batch.rows, batch.positions]
        return attention(tokens, pages, batch, scale=0.2, rope=rope, qk_norm=norms, window=window)

    def second_row(chunks, seed):
        """Each chunk says how far two rows advance."""
        table = np.random.default_rng(seed).permutation(8).reshape(2, 4)
        stale = np.full((8, PAGE_SIZE, 2, dim), np.nan, np.float16)
        pages, cached, outputs = Pages.of(stale, stale, Backend("cpu", target), dtype), (0, 0), []
        for chunk in chunks:
            y, pages = step(pages, np.array(cached), np.array(chunk), table, chunk == (1, 1))
            outputs.append(np.asarray(y)[chunk[0] : sum(chunk)])
            cached = np.add(cached, chunk)
        return np.concatenate(outputs)

    whole = second_row([(0, length)], seed=0)
    assert np.isfinite(whole).all()
    np.testing.assert_array_equal(second_row([(1, 1)] * length, seed=1), whole)
    for count in 1, 5:
        set_threads(count)
        chunks = [(9, 3), (1, 58), (1, 1), (40, 7), (0, 1), (3, 130)]
        np.testing.assert_array_equal(second_row(chunks, seed=count), whole)


@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_decoding_with_any_number_of_kv_heads_per_task(dtype, set_threads):
    """Eleven KV heads leave the last task of a sequence short, except at one head per task."""
    backend, qkv = Backend("cpu", runnable_targets()[0]), normal(0, 2, 4 * 11 * 16)
    pages = Pages.of(*normal(1, 2, 6, PAGE_SIZE, 11, 16), backend, dtype)
    rows = jnp.array([130, 64]), jnp.array([1, 1]), jnp.arange(6).reshape(2, 3)
    expected = jax.device_get(attention(qkv, pages, Batch.of(*rows, 2), scale=0.2))
    for count in 1, 2, 3, 12:
        set_threads(count)
        actual = attention(qkv, pages, Batch.of(*rows, 2, decoding=True), scale=0.2)
        jax.tree.map(np.testing.assert_array_equal, actual, expected)


def test_ranking_on_any_number_of_threads(set_threads):
    logits, settings = normal(8, 9, 4096), np.linspace(0.1, 0.9, 9, dtype=np.float32)

    def results(count):
        set_threads(count)
        ones = np.ones_like(settings)
        filters = ranking.Filters(ones, np.int32(0 * ones), settings, -np.inf * ones)
        sampled = ranking.sample_tokens(logits, ranking.LogitEdits(), filters, settings)
        kept = ranking.apply_filters(logits, filters)
        return jax.device_get((kept, ranking.summarize(logits), sampled))

    jax.tree.map(np.testing.assert_array_equal, results(1), results(7))


def test_concurrent_calls(set_threads):
    """More callers than there are places for jobs, each with inputs of its own."""
    apply, inputs = layer("int4", runnable_targets()[0]), normal(9, 12, 150, 128)
    set_threads(1)
    expected = [apply(x, 150) for x in inputs]
    set_threads(4)

    def agrees(index):
        return all(np.array_equal(apply(inputs[index], 150), expected[index]) for _ in range(40))

    with ThreadPoolExecutor(len(inputs)) as pool:
        assert all(pool.map(agrees, range(len(inputs))))
