"""The Hopper GEMM's schedules, interpreted or on hardware, against NumPy in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gpu_testing import assert_rows_close, sample_normal

from jaxgen_kernels.backend import Backend
from jaxgen_kernels.fp8 import FP8
from jaxgen_kernels.linear import gpu_dense, linear
from jaxgen_kernels.linear.gpu_gemm import Epilogue, compute_gemm
from jaxgen_kernels.linear.gpu_gemm_config import GemmConfig
from jaxgen_kernels.mosaic import launch
from jaxgen_kernels.stages import Norm
from jaxgen_kernels.weight import Weight, quantize_fp8

IS_HOPPER = getattr(jax.devices()[0], "compute_capability", None) == "9.0"
BACKEND = Backend("gpu", "sm90", interpret=not IS_HOPPER)


@pytest.mark.parametrize(
    ("config", "dtype", "part_count", "has_residual"),
    [
        (GemmConfig(64, 64, 2, 2, 2, group_size=2), FP8, 2, False),
        (GemmConfig(64, 32, 2, 2, 3, ping_pong=True), jnp.bfloat16, 1, True),
        (GemmConfig(64, 64, 1, 1, 2, 2), FP8, 1, True),
    ],
    ids=["cooperative", "ping-pong", "one consumer"],
)
def test_persistent_blocks_cover_live_tokens(monkeypatch, config, dtype, part_count, has_residual):
    """Each block takes several tiles, and no dimension is a multiple of the tile's."""
    monkeypatch.setattr(launch, "processors", lambda: 4)
    rng, live = np.random.default_rng(0), 2 * config.cluster_tokens + 3
    token_count, output_count, input_count = live + config.cluster_tokens, 72, 272
    x = rng.normal(size=(token_count, input_count)).astype(dtype)
    matrix = rng.normal(size=(part_count * output_count, input_count)).astype(dtype)
    token_scales = np.float32(rng.uniform(0.5, 2, token_count))
    channel_scales, bias = np.float32(rng.normal(size=(2, part_count, output_count)) / 16)
    residual = np.float32(rng.normal(size=(token_count, output_count))) if has_residual else None
    epilogue = Epilogue(token_scales, channel_scales, bias, "silu", part_count)

    run = jax.jit(lambda *operands: compute_gemm(BACKEND, config, *operands, jnp.float32))
    actual = run(x, matrix, epilogue, residual, live)

    products = np.float64(x) @ np.float64(matrix).T * token_scales[:, None] * channel_scales.ravel()
    gate, *factors = np.split(products + bias.ravel(), part_count, 1)
    expected = gate / (1 + np.exp(-gate)) * (factors[0] if factors else 1)
    expected += residual if has_residual else 0
    errors = np.linalg.norm((actual - expected)[:live], axis=1)
    assert np.all(errors < 2e-3 * np.linalg.norm(expected[:live], axis=1))


@pytest.mark.parametrize(("is_fp8", "token_count"), [(True, 1), (True, 70), (False, 9)])
def test_linear_matches_reference(monkeypatch, is_fp8, token_count):
    """With the selected configuration, the prologue kernel and every stage."""
    monkeypatch.setattr(gpu_dense, "GEMM_KERNEL_DTYPES", (FP8, jnp.bfloat16))
    matrix = jnp.asarray(sample_normal(80, 256) / 16, jnp.bfloat16)
    weight = Weight.dense(matrix, sample_normal(80), gated=True)
    weight = quantize_fp8(weight) if is_fp8 else weight
    packed, norm = weight.packed(BACKEND), Norm(sample_normal(256), 1e-5)
    x, residual = sample_normal(token_count, 256), sample_normal(token_count, 40)
    assert gpu_dense.uses_gemm_kernel(packed)

    run = jax.jit(lambda *args: gpu_dense.linear(*args, None, activation="silu", dtype=jnp.float32))
    expected = linear(x, weight, norm=norm, residual=residual, activation="silu")
    assert_rows_close(run(x, packed, norm, residual), expected, 5e-3)
