"""Back ends, inputs and assertions that the tests of the GPU kernels share."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxgen_kernels.backend import Backend

ON_GPU = jax.default_backend() == "gpu"
if ON_GPU:
    _OWN_TARGET = "sm" + jax.devices()[0].compute_capability.replace(".", "")
    # The kernels of the card with the least shared memory run on every other.
    BACKENDS = [Backend("gpu", target) for target in sorted({_OWN_TARGET, "sm86"})]
else:
    BACKENDS = [Backend("gpu", "sm90", interpret=True)]

on_each_gpu = pytest.mark.parametrize("backend", BACKENDS, ids=lambda x: f"gpu_{x.target}")
on_hardware = pytest.mark.skipif(not ON_GPU, reason="too large to interpret")


def sample_normal(*shape, dtype=jnp.float32):
    """Repeats a sample of prime size, which is quick for large arrays and compiles nothing."""
    sample = np.random.default_rng(shape).standard_normal(100_003).astype(dtype)
    return np.resize(sample, shape)


def jit_without_autotuning(function):
    """For the references, which on a GPU would spend most of the time choosing their matmuls."""
    return jax.jit(function, compiler_options={"xla_gpu_autotune_level": 0})


def assert_rows_close(actual, expected, tolerance=1.5e-2):
    actual, expected = np.float32(actual), np.float32(expected)
    error = np.linalg.norm(actual - expected, axis=1)
    assert np.all(error <= tolerance * np.linalg.norm(expected, axis=1))
