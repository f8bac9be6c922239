import os
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxgen import executables
from jaxgen.executables import compile_cached
from jaxgen_kernels.stages import Norm

VALUES = np.arange(4, dtype=np.float32)
traces = []


def scale_and_shift(norm, x, exponent, transform=None):
    traces.append(exponent)
    y = norm.scale * x**exponent + norm.epsilon
    return {"y": y if transform is None else transform(y)}


def negate(x):
    return -x


jitted = jax.jit(scale_and_shift, static_argnums=(2, 3))
jitted.__module__ = "jaxgen.example"


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    """Enables the cache on CPU too, which is sound for a function without native kernels."""
    monkeypatch.setenv("JAXGEN_CACHE", str(tmp_path))
    monkeypatch.setattr(executables, "CACHED_PLATFORMS", (jax.default_backend(),))
    monkeypatch.setattr(executables, "_is_persistent_cache_enabled", lambda: True)
    monkeypatch.setattr(executables, "_executables", {})
    simulate_restart()
    # On CPU, an executable that came from JAX's cache serializes without its machine code.
    option = "jax_persistent_cache_min_compile_time_secs"
    previous = jax.config.values[option]
    jax.config.update(option, 1e9)
    yield tmp_path / "executables"
    jax.config.update(option, previous)


def simulate_restart():
    executables._executables.clear()
    jitted.clear_cache()
    traces.clear()


def evaluate(x=VALUES, exponent=2, epsilon=0.5, transform=None):
    norm = Norm(jnp.full(len(x), 3.0), epsilon)
    return np.asarray(compile_cached(jitted, norm, x, exponent, transform)(norm, x)["y"])


def test_a_hit_does_not_trace(cache_directory):
    evaluate()
    assert traces == [2]
    simulate_restart()
    np.testing.assert_array_equal(evaluate(VALUES + 1), 3 * (VALUES + 1) ** 2 + 0.5)
    assert (traces, len(list(cache_directory.iterdir()))) == ([], 1)


def test_abstract_and_concurrent_calls_share_one_executable(cache_directory):
    norm = Norm(jnp.ones(4), 0.5)
    abstract = jax.eval_shape(lambda *args: args, norm, VALUES)
    with ThreadPoolExecutor(4) as executor:
        operands = [(norm, VALUES), abstract] * 2
        compiled = list(executor.map(lambda args: compile_cached(jitted, *args, 2), operands))
    assert len(set(map(id, compiled))) == 1


def test_the_key_covers_types_static_values_and_pytree_metadata(cache_directory):
    evaluate()
    np.testing.assert_array_equal(evaluate(exponent=3), 3 * VALUES**3 + 0.5)
    np.testing.assert_array_equal(evaluate(epsilon=0.25), 3 * VALUES**2 + 0.25)
    np.testing.assert_array_equal(evaluate(VALUES[:2]), 3 * VALUES[:2] ** 2 + 0.5)
    np.testing.assert_array_equal(evaluate(VALUES.astype(np.int32)), 3 * VALUES**2 + 0.5)
    assert len(list(cache_directory.iterdir())) == 5


def test_the_key_covers_sources_options_and_environment(cache_directory, monkeypatch):
    evaluate()
    with jax.default_matmul_precision("highest"):
        evaluate()
    monkeypatch.setenv("XLA_FLAGS", " ")
    evaluate()
    monkeypatch.setattr(executables, "_hash_sources", lambda: "edited")
    evaluate()
    monkeypatch.setattr(executables, "get_ranking_backend", lambda: "another sampler")
    evaluate()
    assert len(list(cache_directory.iterdir())) == 5


def test_the_least_recently_used_executable_is_evicted(cache_directory, monkeypatch):
    paths = []
    for exponent in 2, 3:
        evaluate(exponent=exponent)
        paths += set(cache_directory.iterdir()) - set(paths)
        os.utime(paths[-1], (exponent, exponent))
    monkeypatch.setattr(executables, "MAX_CACHE_BYTES", 2.5 * paths[0].stat().st_size)
    simulate_restart()
    evaluate(exponent=2)
    evaluate(exponent=4)
    assert [path.exists() for path in paths] == [True, False]
    assert len(list(cache_directory.iterdir())) == 2


@pytest.mark.parametrize("transform", [negate, lambda x: -x])
def test_user_code_is_never_cached(cache_directory, transform):
    np.testing.assert_array_equal(evaluate(transform=transform), -3 * VALUES**2 - 0.5)
    assert not cache_directory.exists()


@pytest.mark.parametrize("corrupt", [lambda data: data[:-9], lambda data: data[:-1] + b"!"])
def test_a_corrupt_file_is_replaced(cache_directory, corrupt):
    expected = evaluate()
    (path,) = cache_directory.iterdir()
    path.write_bytes(corrupt(path.read_bytes()))
    for expected_traces in [2], []:
        simulate_restart()
        np.testing.assert_array_equal(evaluate(), expected)
        assert traces == expected_traces
