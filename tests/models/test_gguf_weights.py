"""Weights and configurations from GGUF, against the gguf package and the original checkpoints."""

import dataclasses

import checkpoints
import gguf
import gguf_files
import jax
import ml_dtypes
import numpy as np
import pytest

import jaxgen
from jaxgen.checkpoints import open_checkpoint
from jaxgen_kernels.weight import Weight
from jaxgen_models.formats.gguf import blocks
from jaxgen_models.formats.tensors import Roles

EXACT = {"Q4_0": 4, "Q5_0": 8, "Q5_1": 8, "Q8_0": 8, "IQ4_NL": 8}
ROUNDED = {"Q4_1": 4, "Q2_K": 4, "Q3_K": 4, "Q4_K": 4, "Q5_K": 8, "Q6_K": 8, "IQ4_XS": 8}
"""The types whose scales or offsets are computed, and the bits that each type's codes take."""


def per_input(weight, factors):
    return 0 if factors is None else np.float32(factors).repeat(weight.group, 1)


def matrix_of(weight):
    if not isinstance(weight, Weight) or weight.bits is None:
        return np.float32(getattr(weight, "values", weight))
    codes = np.asarray(weight.values).astype(np.float32)
    return codes * per_input(weight, weight.scales) + per_input(weight, weight.offsets)


def roles_of(source):
    checkpoint = open_checkpoint(source)
    return Roles(checkpoint.config, checkpoint.tensors())


@pytest.mark.parametrize(("kind", "bits"), (EXACT | ROUNDED).items())
def test_blocks_keep_their_codes(kind, bits, monkeypatch):
    monkeypatch.setattr(blocks, "_WEIGHTS_AT_ONCE", 1024)
    (_, raw), expected = gguf_files.random_blocks(kind, 5, 512)
    weight = blocks.decode(kind, raw, 512)
    assert (weight.bits, weight.shape) == (bits, (5, 512))
    assert set(np.int8(weight.values).flat) == set(weight.possible_codes)
    magnitudes = abs(np.float32(weight.values) * per_input(weight, weight.scales))
    half_an_ulp = 2**-11 * 1.01 * (magnitudes + abs(per_input(weight, weight.offsets)))
    assert np.all(abs(matrix_of(weight) - expected) <= (kind in ROUNDED) * half_an_ulp)


@pytest.mark.parametrize("name", gguf_files.CONFIGS)
def test_a_conversion_is_the_original_model(name, tmp_path):
    ours = roles_of(gguf_files.write_tiny(tmp_path / "tiny.gguf", name))
    original = roles_of(gguf_files.write_original(tmp_path, gguf_files.CONFIGS[name]))

    found, wanted = (dataclasses.asdict(roles.config) for roles in (ours, original))
    wanted["family"] = wanted["family"].replace("mistral", "llama")
    rotations, structure = jax.tree.flatten(wanted.pop("rotations"))
    assert structure.flatten_up_to(found.pop("rotations")) == pytest.approx(rotations, rel=1e-6)
    assert found == wanted
    assert ours.tied == original.tied
    for (role, layer), shape in original.config.shapes.items():
        found, stored = (
            roles.matrix(role, layer) if len(shape) == 2 else roles.array(role, layer)
            for roles in (ours, original)
        )
        jax.tree.map(np.testing.assert_array_equal, found, stored)
        if "norm" in role:
            np.testing.assert_equal(*(it.array(role, layer, "bias") for it in (ours, original)))


@pytest.mark.parametrize("name", ["yarn", pytest.param("longrope", marks=pytest.mark.slow)])
def test_logits_match_transformers(name, tmp_path, expected):
    lm = jaxgen.load(gguf_files.write_tiny(tmp_path / "tiny.gguf", name), dtype="float32")
    logits = lm.logits(checkpoints.prompts()[-1])[:, checkpoints.COLUMNS]
    np.testing.assert_allclose(logits, expected[f"{name}/logits"], rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "order"),
    [("llama", [0, 4, 1, 5, 2, 6, 3, 7]), ("qwen2", range(8)), ("qwen3", range(8))],
)
def test_the_order_of_query_and_key_rows(name, order, tmp_path):
    keys = {f"{name}.attention.key_length": 8, f"{name}.rope.dimension_count": 8}
    stored = np.float32([*order, *(8 + row for row in order)])[:, None].repeat(64, 1)
    tensors = {"blk.0.attn_q.weight": np.tile(stored, (2, 1)), "blk.0.attn_k.weight": stored}
    path = gguf_files.write_tiny(tmp_path / "tiny.gguf", name, keys, tensors)
    read = open_checkpoint(path).tensors().read
    assert read("blk.0.attn_q.weight")[:, 0].tolist() == 2 * list(range(16))
    assert read("blk.0.attn_k.weight", slice(6, 11))[:, 0].tolist() == list(range(6, 11))


def test_fused_queries_keys_and_values(tmp_path):
    metadata, tensors = gguf_files.converted("linear")
    apart = roles_of(gguf_files.write(tmp_path / "apart.gguf", metadata, tensors))
    for pattern in [f"blk.{n}.attn_{{}}.{kind}" for n in (0, 1) for kind in ("weight", "bias")]:
        parts = [tensors.pop(pattern.format(part)) for part in "qkv"]
        tensors[pattern.format("qkv")] = np.concatenate(parts)
    fused = roles_of(gguf_files.write(tmp_path / "fused.gguf", metadata, tensors))
    jax.tree.map(np.testing.assert_array_equal, fused.matrix("qkv", 1), apart.matrix("qkv", 1))


@pytest.mark.parametrize(("name", "layers", "scale"), [("gemma2", 46, 16), ("gemma3", 61, 24)])
def test_the_largest_gemmas_scale_queries_by_their_width(name, layers, scale, tmp_path):
    path = gguf_files.write_tiny(tmp_path / "tiny.gguf", name, {f"{name}.block_count": layers})
    assert open_checkpoint(path).config.attention_scale == scale**-0.5


def test_keys_that_only_some_files_have(tmp_path):
    def config(name, keys):
        keys = {f"{name}.{key}": value for key, value in keys.items()}
        return open_checkpoint(gguf_files.write_tiny(tmp_path / "x.gguf", name, keys)).config

    assert config("gemma2", {"attention.sliding_window": None}).windows == (4096, None)
    assert config("gemma2", {"attention.sliding_window_pattern": [False, True]}).windows == (
        None,
        5,
    )
    assert config("gemma3", {"attention.sliding_window_pattern": 2}).windows == (5, None) * 3
    assert config("llama", {"rope.scale_linear": 4.0}).rotations[0].frequencies[0] == 0.25
    yarn = {"rope.scaling.type": "yarn", "rope.scaling.factor": 128.0}
    assert config("qwen3", yarn).rotations[0].attention_factor == pytest.approx(1.485203)
    yarn["rope.scaling.yarn_attn_factor"] = 1.25
    assert config("qwen3", yarn).rotations[0].attention_factor == 1.25


def test_recommended_sampling(tmp_path):
    stated = {"temp": 0.6, "top_k": 20, "penalty_repeat": 1.1, "mirostat": 2}
    keys = {f"general.sampling.{key}": value for key, value in stated.items()}
    found = open_checkpoint(gguf_files.write_tiny(tmp_path / "x.gguf", keys=keys)).recommended
    assert found == jaxgen.Sampling(temperature=0.6, top_k=20, repetition_penalty=1.1)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A model in several types, as Q4_K_M is, and the same with its weights as floats."""
    kinds = {"attn_q": "Q4_K", "attn_k": "Q4_K", "attn_v": "Q6_K", "attn_output": "Q2_K"}
    kinds |= {"ffn_gate": "Q4_0", "ffn_up": "Q4_1", "ffn_down": "Q8_0"}
    metadata, _ = gguf_files.converted("llama")
    sizes = {"embedding_length": 256, "feed_forward_length": 256, "attention.head_count": 16}
    sizes |= {"attention.head_count_kv": 16, "block_count": 1}
    metadata |= {f"llama.{key}": size for key, size in sizes.items()}
    shapes = {f"blk.0.{name}": (kind, 256) for name, kind in kinds.items()}
    quantized, floats = {}, {}
    for seed, (name, shape) in enumerate({**shapes, "token_embd": ("Q5_K", 268)}.items()):
        both = gguf_files.random_blocks(*shape, 256, seed)
        quantized[f"{name}.weight"], floats[f"{name}.weight"] = both
    norm_names = "output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"
    norms = {f"{name}.weight": np.full(256, 0.3, np.float32) for name in norm_names}
    folder = tmp_path_factory.mktemp("mixed")
    return [
        gguf_files.write(folder / f"{name}.gguf", metadata, tensors | norms)
        for name, tensors in {"quantized": quantized, "floats": floats}.items()
    ]


def test_a_slice_is_that_part_of_the_matrix(mixed):
    quantized, floats = map(roles_of, mixed)
    for roles in (quantized, floats):
        part = roles.matrix("qkv", 0, slice(250, 600), slice(64, 192))
        expected = floats.matrix("qkv", 0).values[250:600, 64:192]
        np.testing.assert_allclose(matrix_of(part), expected, rtol=0, atol=1e-3)


@pytest.mark.slow
def test_mixed_types_run_on_the_kernels(mixed):
    lm, prompt = jaxgen.load(mixed[0], kernels="strict"), checkpoints.prompts()[-1]
    weights = jax.tree.leaves(lm.model.layers, lambda node: isinstance(node, Weight))
    kinds = [(it.bits, it.group, it.backend) for it in weights if isinstance(it, Weight)]
    backend = lm.model.kernels.linear
    assert kinds == [(8, 16, backend), (4, 16, backend), (4, 32, backend), (8, 32, backend)]
    exact = jaxgen.load(mixed[1], dtype="float32").logits(prompt)
    for model, tolerance in {lm: 0.05, jaxgen.load(mixed[0], dtype="float32"): 0.002}.items():
        assert np.linalg.norm(model.logits(prompt) - exact) < tolerance * np.linalg.norm(exact)


@pytest.mark.slow
def test_mixed_types_can_be_split_and_saved(mixed, tmp_path):
    whole, prompt = jaxgen.load(mixed[0], dtype="float32"), checkpoints.prompts()[-1]
    split = jaxgen.load(mixed[0], dtype="float32", mesh={"model": 2})
    whole.save(tmp_path / "saved")
    saved = jaxgen.load(tmp_path / "saved", dtype="float32")
    for lm in (split, saved):
        np.testing.assert_allclose(lm.logits(prompt), whole.logits(prompt), rtol=0, atol=1e-4)
    assert saved.model.layers[0].mixer.qkv.levels == tuple(range(-32, 32))
    assert saved.tokenizer.stop_sources == whole.tokenizer.stop_sources


def test_quantize_narrows_only_what_has_more_bits(mixed):
    stored, model = (
        roles_of(mixed[0]),
        jaxgen.load(mixed[0], quantize="int4", kernels="reference").model,
    )
    feed_forward = model.layers[0].feed_forward
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(model))
    assert (feed_forward.down.bits, model.head.bits) == (4, 8)
    np.testing.assert_array_equal(
        matrix_of(feed_forward.gate_up), matrix_of(stored.matrix("gate_up", 0))
    )
    down = matrix_of(stored.matrix("down", 0))
    assert np.linalg.norm(matrix_of(feed_forward.down) - down) < 0.1 * np.linalg.norm(down)


@pytest.mark.parametrize(("kind", "dtype"), [("F16", np.float16), ("BF16", ml_dtypes.bfloat16)])
def test_floats_keep_their_type(kind, dtype, tmp_path):
    matrix = np.random.default_rng(0).normal(size=(64, 96)).astype(dtype)
    tensors = {"blk.0.ffn_down.weight": (kind, matrix.view(np.uint8))}
    path = gguf_files.write_tiny(tmp_path / "x.gguf", tensors=tensors)
    np.testing.assert_array_equal(roles_of(path).matrix("down", 0).values, matrix, strict=True)


def test_other_types_are_expanded_with_a_line_that_says_so(tmp_path, caplog):
    matrix = np.float32(np.random.default_rng(0).normal(size=(64, 96)))
    raw = gguf.quantize(matrix, kind := gguf.GGMLQuantizationType.MXFP4)
    tensors = {f"blk.{n}.ffn_down.weight": ("MXFP4", raw) for n in (0, 1)}
    down = roles_of(gguf_files.write_tiny(tmp_path / "x.gguf", tensors=tensors)).matrix("down", 1)
    expected = gguf.dequantize(raw, kind).astype(ml_dtypes.bfloat16)
    np.testing.assert_array_equal(down.values, expected, strict=True)
    (line,) = caplog.messages
    assert "no kernel for MXFP4, so those weights are expanded to bfloat16" in line
