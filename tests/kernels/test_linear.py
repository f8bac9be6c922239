"""`linear` on every back end, against NumPy in float64."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from targets import cpu_targets

from jaxgen_kernels.activate import activate
from jaxgen_kernels.backend import REFERENCE, Backend
from jaxgen_kernels.linear import linear
from jaxgen_kernels.native.targets import runnable_targets
from jaxgen_kernels.stages import Norm
from jaxgen_kernels.weight import CODE_TYPES, Weight, quantize

KINDS = ["int4", "int8", "bfloat16", "float16", "float32"]
ACTIVATIONS = {
    "silu": lambda y: y / (1 + np.exp(-y)),
    "gelu_tanh": lambda y: y / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (y + 0.044715 * y**3))),
}


def random_weight(rng, kind, outputs, inputs, *, group=32, offsets=False, permuted=False, **rest):
    """A weight in the reference layout, and its matrix worked out independently."""
    if not kind.startswith("int"):
        values = jnp.asarray(rng.normal(size=(outputs, inputs)) / inputs**0.5, kind)
        return Weight(values, shape=(outputs, inputs), **rest), np.float64(values)
    bits = int(kind[3:])
    limit, groups = 2 ** (bits - 1), (outputs, -(-inputs // group))
    codes = rng.choice(rest.get("levels") or range(-limit, limit), (outputs, inputs))
    codes = codes.astype(np.int8)
    scales = np.float16(rng.uniform(-3, 3, groups) / limit / inputs**0.5)
    shifts = np.float16(rng.normal(size=groups) / inputs**0.5) * offsets
    order = rng.permutation(inputs) if permuted else np.arange(inputs)
    matrix, of_input = np.empty(codes.shape), np.arange(inputs) // group
    matrix[:, order] = codes * np.float64(scales)[:, of_input] + shifts[:, of_input]
    weight = Weight(
        jnp.asarray(codes).astype(CODE_TYPES[bits]),
        jnp.asarray(scales),
        jnp.asarray(shifts) if offsets else None,
        permutation=jnp.asarray(order, jnp.int32) if permuted else None,
        shape=(outputs, inputs),
        bits=bits,
        group=group,
        **rest,
    )
    return weight, matrix


def normal(rng, *shape):
    return jnp.asarray(rng.normal(size=shape), jnp.float32)


def assert_close(actual, expected, kind):
    """Row by row. Narrow kinds may round the activations to int8 or bfloat16."""
    error = np.linalg.norm(np.float64(actual) - expected, axis=-1)
    tolerance = 1e-5 if kind == "float32" else 2e-2
    assert actual.shape == expected.shape
    assert np.all(error <= tolerance * np.linalg.norm(expected, axis=-1))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("tokens", "outputs", "inputs"), [(1, 128, 1024), (19, 77, 203)])
def test_product(backend, kind, tokens, outputs, inputs):
    rng = np.random.default_rng(0)
    weight, matrix = random_weight(rng, kind, outputs, inputs)
    x = normal(rng, tokens, inputs)
    assert_close(linear(x, weight.packed(backend)), np.float64(x) @ matrix.T, kind)


@pytest.mark.parametrize(
    ("kind", "group", "offsets", "permuted"),
    [
        ("int4", 16, True, False),
        ("int4", 64, False, True),
        ("int4", 128, True, True),
        ("int8", 16, False, False),
        ("int8", 128, True, False),
    ],
)
def test_groups_offsets_and_permutations(backend, kind, group, offsets, permuted):
    rng = np.random.default_rng(1)
    weight, matrix = random_weight(
        rng, kind, 70, 400, group=group, offsets=offsets, permuted=permuted
    )
    x, scale = normal(rng, 5, 400) + 0.5, normal(rng, 400)
    normed = np.float64(x) / np.sqrt(np.mean(np.float64(x) ** 2, -1, keepdims=True)) * scale
    y = linear(x, weight.packed(backend), norm=Norm(scale, 1e-9))
    assert_close(y, normed @ matrix.T, kind)


@pytest.mark.parametrize(
    ("kind", "levels", "group", "stored_bits"),
    [
        ("int4", range(4), 16, 2),
        ("int8", range(-16, 16), 32, 5),
        ("int8", range(-16, 16), 16, 6),
        ("int8", (-127, -50, -3, 1, 20, 113), 32, 4),
    ],
    ids=["2 bits", "5 bits", "6 bits", "table"],
)
@pytest.mark.parametrize("target", cpu_targets())
def test_few_levels_take_few_bits(target, kind, levels, group, stored_bits):
    rng = np.random.default_rng(3)
    plain, matrix = random_weight(rng, kind, 64, 96, group=group, levels=tuple(levels))
    weight, x = plain.packed(Backend("cpu", target)), normal(rng, 7, 96)
    y, pull_back = jax.vjp(lambda x: linear(x, weight), x)
    assert_close(y, np.float64(x) @ matrix.T, kind)
    assert_close(pull_back(y)[0], np.float64(y) @ matrix, kind)
    np.testing.assert_array_equal(jax.jit(Weight.unpacked)(weight).values, plain.values)
    if target != "generic" or isinstance(levels, range):  # SSE2 has no table lookup
        assert 8 * weight.values.nbytes == stored_bits * matrix.size


@pytest.mark.parametrize(
    ("kind", "tokens", "activation", "gated"),
    [
        ("int4", 3, "silu", True),
        ("int4", 150, "silu", True),
        ("int8", 150, "gelu_tanh", False),
        ("bfloat16", 3, "gelu_tanh", True),
        ("float32", 7, "silu", True),
    ],
)
def test_every_stage_at_once(backend, kind, tokens, activation, gated):
    rng = np.random.default_rng(2)
    bias = normal(rng, 180)
    weight, matrix = random_weight(rng, kind, 180, 160, gated=gated, bias=bias)
    x, scale = 30 * normal(rng, tokens, 160), normal(rng, 160)
    residual = normal(rng, tokens, 90 if gated else 180)

    normed = np.float64(x) / np.sqrt(np.mean(np.float64(x) ** 2, -1, keepdims=True) + 100) * scale
    product = np.float64(normed) @ matrix.T + np.float64(bias)
    first, factor = np.split(product, 2, axis=1) if gated else (product, 1)
    expected = ACTIVATIONS[activation](first) * factor + np.float64(residual)
    stages = {"norm": Norm(scale, 100.0), "activation": activation, "residual": residual}
    assert_close(linear(x, weight.packed(backend), **stages), expected, kind)


def test_bfloat16_activations(backend):
    rng = np.random.default_rng(3)
    weight, matrix = random_weight(rng, "int4", 64, 256)
    x = normal(rng, 9, 256).astype(jnp.bfloat16)
    y = linear(x, weight.packed(backend), dtype=jnp.bfloat16)
    assert y.dtype == jnp.bfloat16
    assert_close(y, np.float64(x) @ matrix.T, "int4")


def test_padding_does_not_reach_live_tokens(backend):
    rng = np.random.default_rng(4)
    weight, matrix = random_weight(rng, "int4", 64, 256)
    x = normal(rng, 16, 256).at[5:].set(jnp.nan)
    y = linear(x, weight.packed(backend), live=jnp.int32(5))
    assert_close(y[:5], np.float64(x[:5]) @ matrix.T, "int4")


@pytest.mark.parametrize("kind", ["int4", "bfloat16"])
def test_zeros_stay_zero_and_a_nan_shows(backend, kind):
    weight, _ = random_weight(np.random.default_rng(5), kind, 64, 256)
    y = linear(jnp.zeros((2, 256)).at[1, 77].set(jnp.nan), weight.packed(backend))
    assert np.all(y[0] == 0)
    assert np.all(np.isnan(y[1]))


@pytest.mark.parametrize("kind", KINDS)
def test_packing_loses_nothing(backend, kind):
    rng = np.random.default_rng(6)
    weight, matrix = random_weight(rng, kind, 70, 100, offsets=True, permuted=True)
    rows = jnp.array([69, 0, 33, 33])
    np.testing.assert_allclose(np.float64(weight.packed(backend).matrix()), matrix, atol=1e-7)
    some = weight.packed(backend).matrix(rows)
    np.testing.assert_allclose(np.float64(some), matrix[np.asarray(rows)], atol=1e-7)

    gated = weight.replace(gated=True, bias=normal(rng, 70))
    jax.tree.map(np.testing.assert_array_equal, gated.packed(backend).unpacked(), gated)


@pytest.mark.parametrize("precision", ["highest", "default"])
def test_gradient(backend, precision):
    rng = np.random.default_rng(7)
    weight, matrix = random_weight(rng, "int4", 64, 128)
    packed, x, cotangent = weight.packed(backend), normal(rng, 4, 128), normal(rng, 4, 64)
    with jax.default_matmul_precision(precision):
        gradient = jax.grad(lambda x: jnp.vdot(linear(x, packed), cotangent))(x)
    kind = "float32" if precision == "highest" else "bfloat16"
    assert_close(gradient, np.float64(cotangent) @ matrix, kind)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "tokens", "activation", "layout"),
    [
        ("int4", 21, "silu", {"gated": True}),
        ("float32", 300, None, {"gated": True}),
        ("int8", 21, "gelu_tanh", {"group": 16, "offsets": True, "permuted": True}),
        ("bfloat16", 21, None, {}),
    ],
)
def test_gradient_of_every_operand(backend, kind, tokens, activation, layout):
    """Against the reference with no padding, where the kernel's operands have NaN."""
    rng, live = np.random.default_rng(11), tokens - 4
    weight, _ = random_weight(rng, kind, 300, 75, bias=normal(rng, 300), **layout)
    outputs = 150 if weight.gated and activation else 300
    x, scale = normal(rng, tokens, 75).at[live:].set(jnp.nan), normal(rng, 75)
    residual = normal(rng, tokens, outputs).at[live:].set(jnp.nan)
    dy = normal(rng, tokens, outputs).at[live:].set(0)
    trained = ["bias", "scales" if weight.bits else "values"] + ["offsets"] * ("offsets" in layout)

    @partial(jax.jit, static_argnums=(0, 1))
    def gradients(backend, end, live):
        def run(x, scale, residual, arrays):
            stages = {"norm": Norm(scale, 0.1), "residual": residual[:end], "live": live}
            packed = weight.replace(**arrays).packed(backend)
            return linear(x[:end], packed, activation=activation, **stages)

        arrays = {name: getattr(weight, name) for name in trained}
        y, back = jax.vjp(run, x, scale, residual, arrays)
        return y, back(dy[:end])

    y, actual = gradients(backend, None, live)
    expected_y, expected = gradients(REFERENCE, live, None)
    assert_close(y[:live], np.float64(expected_y), kind)
    assert weight.packed(backend).backend == REFERENCE or not y[live:].any()
    for ours, theirs in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert_close(ours.ravel(), np.float64(theirs).ravel(), kind)


def test_both_halves_then_activate(backend):
    rng = np.random.default_rng(12)
    bias = normal(rng, 180)
    weight, matrix = random_weight(rng, "int4", 180, 160, gated=True, bias=bias)
    packed, x = weight.packed(backend), normal(rng, 3, 160)
    halves = linear(x, packed)
    assert_close(halves, np.float64(x) @ matrix.T + np.float64(bias), "int4")
    apart, fused = activate(halves, "silu", True), linear(x, packed, activation="silu")
    assert_close(apart, np.float64(fused), "int4")
    if backend == Backend("cpu", runnable_targets()[0]):
        np.testing.assert_array_equal(apart, fused)


def test_vmap_over_inputs_and_over_weights(backend):
    rng = np.random.default_rng(8)
    weights, matrices = zip(*(random_weight(rng, "int4", 64, 128) for _ in range(2)), strict=True)
    packed, x = [weight.packed(backend) for weight in weights], normal(rng, 2, 4, 128)
    residual = normal(rng, 4, 64)
    shared = jax.vmap(lambda x: linear(x, packed[0], residual=residual))(x)
    assert_close(shared, np.float64(x) @ matrices[0].T + np.float64(residual), "int4")
    stacked = jax.tree.map(lambda *arrays: jnp.stack(arrays), *packed)
    assert_close(jax.vmap(linear)(x, stacked), np.float64(x) @ np.stack(matrices).mT, "int4")


def test_partial_products_in_shard_map(backend):
    if jax.device_count() < 4 or backend.interpret:
        pytest.skip("needs four devices that run the kernel itself")
    rng = np.random.default_rng(9)
    weights, matrices = zip(*(random_weight(rng, "int4", 64, 96) for _ in range(4)), strict=True)
    stacked = jax.tree.map(lambda *xs: jnp.stack(xs), *(w.packed(backend) for w in weights))
    x, residual = normal(rng, 3, 4 * 96), normal(rng, 3, 64)

    @jax.shard_map(
        mesh=jax.sharding.Mesh(jax.devices()[:4], ("model",)),
        in_specs=(jax.P(None, "model"), jax.P("model"), jax.P()),
        out_specs=jax.P(),
    )
    def sharded(x, weights, residual):
        weight = jax.tree.map(lambda array: array[0], weights)
        return linear(x, weight, residual=residual, sum_over="model")

    expected = np.float64(x) @ np.hstack(matrices).T + np.float64(residual)
    assert_close(jax.jit(sharded)(x, stacked, residual), expected, "int4")


@pytest.mark.parametrize("bits", [4, 8])
def test_quantize_rounds_to_nearest(bits, monkeypatch):
    monkeypatch.setattr("jaxgen_kernels.weight._QUANTIZED_AT_ONCE", 320)
    matrix = np.float32(np.random.default_rng(10).normal(size=(6, 80)))
    matrix[0, :32] = 0
    weight = quantize(Weight.dense(jnp.asarray(matrix)), bits)
    limit = 2 ** (bits - 1)
    for start in range(0, 80, 32):
        for row, actual in zip(matrix, np.asarray(weight.matrix()), strict=True):
            group = row[start : start + 32]
            step = np.float32(np.float16(group[np.abs(group).argmax()] / -limit))
            grid = step * np.arange(-limit, limit)
            nearest = grid[np.abs(group[:, None] - grid).argmin(1)]
            np.testing.assert_allclose(actual[start : start + 32], nearest, rtol=1e-6)
