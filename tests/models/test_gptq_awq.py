"""GPTQ and AWQ checkpoints, against float checkpoints of the numbers that they stand for."""

import checkpoints
import jax
import numpy as np
import pytest

import jaxgen
from jaxgen.checkpoints import open_checkpoint
from jaxgen_kernels.weight import Weight
from jaxgen_models.formats.tensors import ALL

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
V2 = {**GPTQ, "checkpoint_format": "gptq_v2"}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True}
VARIANTS = {
    "symmetric": {**GPTQ, "sym": True},
    "v1": GPTQ,
    "v2": {**V2, "group_size": 64},
    "activation order": {**GPTQ, "desc_act": True},
    "one group": {**GPTQ, "group_size": -1},
    "groups of 48": {**GPTQ, "group_size": 48},
    "awq": AWQ,
    "symmetric awq": {**AWQ, "zero_point": False, "sym": True},
}
DOWN = "model.layers.0.mlp.down_proj"
numbers = jax.jit(Weight.matrix)


def words(codes, order=range(8)):
    """Packs the last axis. Place `k` of a word holds code `order[k]` of its eight."""
    eights = codes.reshape(*codes.shape[:-1], -1, 8).astype(np.int64)
    return sum(eights[..., code] * 16**place for place, code in enumerate(order)).astype(np.uint32)


def packed(shape, stated, rng):
    """Random tensors of one module, and the matrix that they mean."""
    outputs, inputs = shape
    groups = np.arange(inputs) // (inputs if stated["group_size"] == -1 else stated["group_size"])
    if stated.get("desc_act"):  # modules with the same input share an order
        groups = np.random.default_rng(inputs).permutation(groups)
    codes = rng.integers(0, 16, (inputs, outputs))
    zeros = rng.integers(*(8, 9) if stated.get("sym") else (0, 16), (groups.max() + 1, outputs))
    scales = (rng.integers(4, 32, zeros.shape) / 1024).astype(np.float16)
    if stated["quant_method"] == "awq":
        order = 0, 2, 4, 6, 1, 3, 5, 7
        parts = {"qweight": words(codes, order), "qzeros": words(zeros, order)}
    else:
        stored = words(zeros) - np.uint32(0 if "checkpoint_format" in stated else 0x11111111)
        parts = {"qweight": words(codes.T).T, "qzeros": stored, "g_idx": groups}
    parts = {name: np.ascontiguousarray(part.astype(np.int32)) for name, part in parts.items()}
    matrix = ((codes - zeros[groups]) * scales[groups]).T.astype(np.float32, order="C")
    return parts | {"scales": scales}, matrix


def write_pair(folder, stated, family="llama", changes=None):
    """A quantized checkpoint and its float twin. `changes` replaces tensors, or drops them."""
    config, rng = checkpoints.TINY[family], np.random.default_rng(0)
    floats = {name: x.astype(np.float32) for name, x in checkpoints.random_tensors(config)}
    tensors = dict(floats)
    for name in [name for name in floats if name.endswith("_proj.weight")]:
        parts, floats[name] = packed(tensors.pop(name).shape, stated, rng)
        tensors |= {name.replace("weight", part): value for part, value in parts.items()}
    tensors |= {f"{DOWN}.{part}": value for part, value in (changes or {}).items()}
    tensors = {name: value for name, value in tensors.items() if value is not None}
    folders = [checkpoints.write_tokenizer(folder / name) for name in ("packed", "floats")]
    checkpoints.write_weights(folders[0], {**config, "quantization_config": stated}, tensors)
    checkpoints.write_weights(folders[1], config, floats)
    return folders


def read(folder, *slices):
    return open_checkpoint(folder).tensors().read(f"{DOWN}.weight", *slices)


@pytest.mark.parametrize("name", VARIANTS)
def test_weights(name, tmp_path):
    ours, floats = write_pair(tmp_path, VARIANTS[name])
    weight = read(ours)
    np.testing.assert_array_equal(numbers(weight), read(floats))
    assert weight.bits == 4
    assert (weight.offsets is None) == name.startswith("symmetric")
    assert (weight.permutation is not None) == (name == "activation order")


@pytest.mark.parametrize("name", ["v1", "activation order", "awq"])
def test_slices(name, tmp_path):
    ours, floats = write_pair(tmp_path, VARIANTS[name])
    for slices in (slice(3, 21), ALL), (slice(3, 21), slice(32, 96)):
        np.testing.assert_array_equal(numbers(read(ours, *slices)), read(floats)[slices])


@pytest.mark.slow
@pytest.mark.parametrize(("name", "family"), [("activation order", "qwen2"), ("awq", "phi3")])
def test_logits(name, family, tmp_path):
    ours, floats = write_pair(tmp_path, VARIANTS[name], family)
    lm, exact = jaxgen.load(ours, kernels="strict"), jaxgen.load(floats, dtype="float32")
    assert lm.model.layers[0].mixer.qkv.bits == 4
    logits, expected = lm.logits("Some text."), exact.logits("Some text.")
    assert np.linalg.norm(logits - expected) < 0.05 * np.linalg.norm(expected)


def filled(shape, word):
    return np.full(shape, word, np.uint32).view(np.int32)


@pytest.mark.parametrize(
    ("stated", "zeros", "codes", "expected"),
    [
        (GPTQ, 0x77777777, 0x88888888, [0] * 8),
        (V2, 0x88888888, 0x88888888, [0] * 8),
        (GPTQ, 0x7777776F, 0, [0, -4, -4, -4, -4, -4, -4, -4]),
        (AWQ, 0, 0x75316420, np.arange(8) / 2),
    ],
)
def test_known_words(stated, zeros, codes, expected, tmp_path):
    changes = {"qzeros": filled((3, 8), zeros), "scales": np.full((3, 64), 0.5, np.float16)}
    changes["qweight"] = filled((96, 8) if stated is AWQ else (12, 64), codes)
    folder, _ = write_pair(tmp_path, stated, changes=changes)
    np.testing.assert_array_equal(numbers(read(folder))[:8, 0], expected)


def test_a_bias_of_zeros_is_dropped(tmp_path):
    folder, _ = write_pair(tmp_path, GPTQ, changes={"bias": np.zeros(64, np.float16)})
    assert jaxgen.load(folder, kernels="reference").model.layers[0].feed_forward.down.bias is None


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        ("no qzeros", {"qzeros": None}),
        (r"scales of shape \(2, 64\)", {"scales": np.ones((2, 64), np.float16)}),
        ("qweight of shape", {"qweight": filled(5, 0)}),
        ("qweight of type float32", {"qweight": np.ones((12, 64), np.float32)}),
        ("g_idx that does not fit", {"g_idx": np.zeros(96, np.int32)}),
        ("not finite", {"scales": np.full((3, 64), 1e6, np.float32)}),
        ("down_proj.bias", {"bias": np.ones(64, np.float16)}),
    ],
)
def test_damage(message, changes, tmp_path):
    with pytest.raises(jaxgen.CheckpointError, match=message):
        jaxgen.load(write_pair(tmp_path, GPTQ, changes=changes)[0], kernels="reference")


@pytest.mark.parametrize(
    ("message", "stated"),
    [
        ("8 bits", {**GPTQ, "bits": 8}),
        ("layout marlin", {**GPTQ, "checkpoint_format": "marlin"}),
        ("is_marlin_format", {**GPTQ, "is_marlin_format": True}),
        ("group_size=8", {**GPTQ, "group_size": 8}),
        ("pack_dtype='int16'", {**GPTQ, "pack_dtype": "int16"}),
        ("dynamic", {**GPTQ, "dynamic": {r"+:.*\.1\..*": {"bits": 8}}}),
        ("layout gemv", {**AWQ, "version": "gemv"}),
        ("layout llm-awq", {**AWQ, "backend": "llm-awq"}),
        ("method compressed-tensors", {"quant_method": "compressed-tensors"}),
    ],
)
def test_refusals(message, stated, tmp_path):
    folder = checkpoints.write_tiny(tmp_path, quantization_config=stated)
    (folder / "model.safetensors").unlink()  # so the refusal comes before any download would
    with pytest.raises(jaxgen.CheckpointError, match=f"{message}.* not implemented"):
        jaxgen.load(folder)
