"""FP8 weights on every back end, against NumPy in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from targets import cpu_targets

from jaxgen_kernels.backend import Backend
from jaxgen_kernels.linear import linear
from jaxgen_kernels.stages import Norm
from jaxgen_kernels.weight import Weight, quantize, quantize_fp8, stack

E4M3 = jnp.float8_e4m3fn
TOLERANCE = 5e-3
"""A fifth of the error of FP8 activations, so a back end that skipped their rounding would fail."""


def create_weight(rng, outputs, inputs, **fields):
    """A weight in the reference layout, with arbitrary scales, and its matrix."""
    values = (rng.normal(size=(outputs, inputs)) * 50).astype(E4M3)
    scales = np.float32(rng.uniform(0.5, 2, (outputs, 1)) / 50 / inputs**0.5)
    weight = Weight(jnp.asarray(values), jnp.asarray(scales), shape=values.shape, **fields)
    return weight, np.float64(values) * scales


def sample_normal(rng, *shape):
    return np.float32(rng.normal(size=shape))


def round_per_token(x):
    scales = np.abs(np.float64(x)).max(-1, keepdims=True) / 448
    return np.float64((x / scales).astype(E4M3)) * scales


def assert_close(actual, expected, tolerance=TOLERANCE):
    assert actual.shape == expected.shape
    error = np.linalg.norm(np.float64(actual) - expected, axis=-1)
    assert np.all(error <= tolerance * np.linalg.norm(expected, axis=-1))


@pytest.mark.parametrize(("tokens", "outputs", "inputs"), [(1, 128, 512), (5, 72, 208), (3, 7, 9)])
def test_activations_are_quantized_per_token(backend, tokens, outputs, inputs):
    rng = np.random.default_rng(0)
    weight, matrix = create_weight(rng, outputs, inputs)
    x = sample_normal(rng, tokens, inputs) * np.float32(1e3) ** np.arange(tokens)[:, None]
    assert_close(linear(np.float32(x), weight.packed(backend)), round_per_token(x) @ matrix.T)


@pytest.mark.parametrize("activation", ["silu", None])
def test_norm_bias_gate_and_residual(backend, activation):
    rng = np.random.default_rng(1)
    bias = sample_normal(rng, 144)
    weight, matrix = create_weight(rng, 144, 256, gated=True, bias=bias)
    x, scale = 30 * sample_normal(rng, 4, 256), sample_normal(rng, 256)
    residual = sample_normal(rng, 4, 72 if activation else 144)
    normed = x / np.sqrt(np.mean(np.float64(x) ** 2, -1, keepdims=True) + 100) * scale
    expected = round_per_token(normed) @ matrix.T + bias
    if activation:
        expected = expected[:, :72] / (1 + np.exp(-expected[:, :72])) * expected[:, 72:]
    stages = {"norm": Norm(scale, 100.0), "activation": activation, "residual": residual}
    assert_close(linear(x, weight.packed(backend), **stages), expected + residual)


def test_zero_and_nan_rows_stay_separate(backend):
    weight, _ = create_weight(np.random.default_rng(2), 64, 256)
    y = linear(jnp.zeros((2, 256)).at[1, 77].set(jnp.nan), weight.packed(backend))
    assert np.all(y[0] == 0)
    assert np.all(np.isnan(y[1]))


def test_packing_is_lossless(backend):
    rng = np.random.default_rng(3)
    weight, matrix = create_weight(rng, 80, 48, bias=jnp.asarray(sample_normal(rng, 80)))
    rows = np.array([79, 0, 33, 33])
    np.testing.assert_allclose(weight.packed(backend).matrix(rows), matrix[rows], 1e-6)
    gated = weight.replace(gated=True)
    jax.tree.map(np.testing.assert_array_equal, gated.packed(backend).unpacked(), gated)


def test_gradient_is_straight_through(backend):
    rng = np.random.default_rng(4)
    weight, matrix = create_weight(rng, 64, 128)
    x, dy = sample_normal(rng, 4, 128), sample_normal(rng, 4, 64)

    def compute_loss(x, scales):
        return jnp.vdot(linear(x, weight.packed(backend).replace(scales=scales)), dy)

    dx, dscales = jax.jit(jax.grad(compute_loss, (0, 1)))(x, weight.scales)
    assert_close(dx, dy @ matrix)
    assert_close(dscales[:, 0], (dy * (x @ np.float64(weight.values).T)).sum(0))


@pytest.mark.parametrize("target", cpu_targets())
def test_cpu_results_are_batch_invariant(target):
    rng = np.random.default_rng(5)
    weight, _ = create_weight(rng, 140, 200, gated=True, bias=sample_normal(rng, 140))
    weight, x = weight.packed(Backend("cpu", target)), sample_normal(rng, 37, 200)
    stages = {"norm": Norm(sample_normal(rng, 200), 1e-5), "activation": "silu"}
    np.testing.assert_array_equal(
        linear(x[36:], weight, **stages), linear(x, weight, **stages)[36:]
    )


def test_quantize_fp8_rounds_to_nearest(monkeypatch):
    monkeypatch.setattr("jaxgen_kernels.weight._QUANTIZED_AT_ONCE", 320)
    matrix = (
        sample_normal(np.random.default_rng(6), 6, 80)
        * np.float32([0, 1e-9, 1, 3, 7, 1e9])[:, None]
    )
    weight = quantize_fp8(Weight.dense(matrix))
    assert weight.is_fp8
    assert not np.any(weight.matrix()[0])
    grid = np.float64(np.arange(256, dtype=np.uint8).view(E4M3))
    for row, actual in zip(matrix[1:], weight.matrix()[1:], strict=True):
        candidates = grid[np.isfinite(grid)] * 2 ** np.ceil(np.log2(np.abs(row).max() / 448))
        np.testing.assert_array_equal(
            actual, candidates[np.abs(row[:, None] - candidates).argmin(1)]
        )


def test_stack_and_part_keep_values():
    rng = np.random.default_rng(7)
    (first, top), (second, bottom) = create_weight(rng, 6, 80), create_weight(rng, 4, 80)
    part = stack([first, second]).part(slice(3, 9), slice(41, 77))
    assert part.is_fp8
    np.testing.assert_allclose(part.matrix(), np.vstack([top, bottom])[3:9, 41:77], 1e-6)
    integers = quantize(second, 8)
    mixed = stack([first, integers])
    assert not mixed.is_quantized
    np.testing.assert_allclose(mixed.matrix(), np.vstack([top, integers.matrix()]), 1e-6)
