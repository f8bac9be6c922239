"""`quantize="fp8"` through the public API: accuracy, saving, meshes and adapters."""

import json

import adapted
import checkpoints
import jax
import numpy as np
import pytest

import jaxgen

PROMPT = checkpoints.prompts(30)[-1]


@pytest.fixture(scope="module")
def fp8_lm(tiny_folder):
    return jaxgen.load(tiny_folder, quantize="fp8", kernels="strict")


def compute_relative_error(actual, expected):
    return np.linalg.norm(np.asarray(actual) - expected) / np.linalg.norm(expected)


def read_description(directory):
    return json.loads((directory / "save_1/about/model.json").read_text())


def assert_same_layer_matrices(actual, expected):
    for first, second in zip(actual.layers, expected.layers, strict=True):
        pairs = (
            (first.mixer.qkv, second.mixer.qkv),
            (first.feed_forward.down, second.feed_forward.down),
        )
        for weight, expected_weight in pairs:
            assert weight.is_fp8
            # Only subnormal FP8 values depend on a shard's scale.
            tolerance = float(expected_weight.scales.max()) * 2**-9
            np.testing.assert_allclose(weight.matrix(), expected_weight.matrix(), 0, tolerance)


def test_layers_are_fp8_and_logits_stay_close(fp8_lm, tiny):
    assert fp8_lm.model.layers[0].feed_forward.gate_up.is_fp8
    assert fp8_lm.model.head.bits == 8
    assert 0.005 < compute_relative_error(fp8_lm.logits(PROMPT), tiny.logits(PROMPT)) < 0.2


@pytest.mark.parametrize("options", [{}, {"quantize": "int8"}, {"dtype": "bfloat16"}], ids=str)
def test_saved_model_is_identical(fp8_lm, tmp_path, options):
    fp8_lm.save(tmp_path)
    assert read_description(tmp_path)["version"] == 2
    loaded = jaxgen.load(tmp_path, **options)
    jax.tree.map(np.testing.assert_array_equal, loaded.model, fp8_lm.model)


def test_model_without_fp8_is_saved_as_version_1(tiny_int4, tmp_path):
    tiny_int4.save(tmp_path)
    description = read_description(tmp_path)
    assert description["version"] == 1
    assert not any("fp8" in entry for entry in description["tensors"].values())


@pytest.mark.slow
@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
def test_mesh_loads_and_saves(fp8_lm, tiny, tiny_folder, tmp_path):
    expected = fp8_lm.logits(PROMPT)
    quantization_error = compute_relative_error(expected, tiny.logits(PROMPT))
    mesh = {"data": 1, "model": 2}
    sharded = jaxgen.load(tiny_folder, quantize="fp8", mesh=mesh)
    assert compute_relative_error(sharded.logits(PROMPT), expected) < quantization_error
    sharded.save(tmp_path)
    assert_same_layer_matrices(jaxgen.load(tmp_path).model, fp8_lm.model)
    reloaded = jaxgen.load(tmp_path, mesh=mesh)
    assert compute_relative_error(reloaded.logits(PROMPT), expected) < quantization_error


@pytest.mark.slow
def test_adapter_gradients_follow_the_dense_model(fp8_lm, tiny):
    tokens, adapters = np.arange(5, 29).reshape(2, 12), adapted.ours(tiny.model)

    @jax.jit
    @jax.grad
    def compute_gradient(adapters, model):
        return jaxgen.token_logprobs(jaxgen.with_adapters(model, adapters), tokens).sum()

    actual, expected = (
        np.concatenate(
            [leaf.ravel() for leaf in jax.tree.leaves(compute_gradient(adapters, lm.model))]
        )
        for lm in (fp8_lm, tiny)
    )
    assert compute_relative_error(actual, expected) < 0.35
