import json

import checkpoints
import gguf_files
import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxgen


@pytest.fixture
def folder(tmp_path):
    return checkpoints.write_tiny(tmp_path)


def rewrite(folder, changes):
    tensors = load_file(folder / "model.safetensors") | changes
    save_file({k: v for k, v in tensors.items() if v is not None}, folder / "model.safetensors")


def refused(source, message, **options):
    with pytest.raises(ValueError, match=message):
        jaxgen.load(source, kernels="reference", **options)


def test_missing_folder(tmp_path):
    refused(tmp_path / "absent", "no folder .*absent")
    refused("./absent", r"no folder \./absent")
    refused("https://example.invalid/owner/name", "web address.*OWNER/REPOSITORY")


def test_an_adapter_is_no_model(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    refused(tmp_path, "holds a LoRA adapter")


@pytest.mark.parametrize("size", [0, 100, -1])
def test_truncated_file(folder, size):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:size])
    refused(folder, r"model\.safetensors is missing, cut short or damaged")


def test_missing_shard(tmp_path):
    (checkpoints.write_tiny(tmp_path, "phi3") / "model-1.safetensors").unlink()
    refused(tmp_path, r"model-1\.safetensors is missing")


@pytest.mark.parametrize(
    ("file", "named"), [("model.onnx", "ONNX"), ("weights.npz", "MLX"), ("model.bin", "PyTorch")]
)
def test_other_formats(folder, file, named):
    (folder / "model.safetensors").rename(folder / file)
    refused(folder, f"{named}.*jaxgen reads config.json with safetensors")
    (folder / "config.json").unlink()
    refused(folder, f"{named}.*jaxgen reads config.json with safetensors")


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("model.layers.0.self_attn.q_proj.bias", np.ones(64, "f"), r"q_proj\.bias.*no use"),
        ("model.norm.weight", None, r"lack model\.norm\.weight"),
        ("model.layers.1.mlp.up_proj.weight", np.ones((9, 64), "f"), r"up_proj.*implies"),
        ("lm_head.weight", np.ones((checkpoints.VOCAB, 64), "b"), "lm_head.weight.*I8"),
    ],
)
def test_tensors_that_do_not_match(folder, name, tensor, message):
    rewrite(folder, {name: tensor})
    refused(folder, message)


def test_a_tied_head_is_kept_once_unless_it_differs(folder):
    (folder / "config.json").write_text(
        json.dumps(checkpoints.LLAMA | {"tie_word_embeddings": True})
    )
    assert jaxgen.load(folder, kernels="reference").model.embedding is not None
    embedding = load_file(folder / "model.safetensors")["model.embed_tokens.weight"]
    rewrite(folder, {"lm_head.weight": embedding})
    assert jaxgen.load(folder, kernels="reference").model.embedding is None


def test_precision(tmp_path, tiny_int4):
    stored = jaxgen.load(checkpoints.write_tiny(tmp_path, "llama3"), kernels="reference").model
    assert stored.layers[0].mixer.qkv.values.dtype == "bfloat16"
    assert (tiny_int4.model.layers[0].mixer.qkv.bits, tiny_int4.model.head.bits) == (4, 8)


@pytest.mark.parametrize(
    "option", [{"quantize": "q4"}, {"dtype": "int8"}, {"kernels": "fast"}, {"cache_tokens": 0}]
)
def test_bad_options(folder, option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} must be"):
        jaxgen.load(folder, **option)


@pytest.mark.parametrize("kind", ["safetensors", "gguf"])
def test_a_loaded_model_no_longer_needs_its_file(kind, tmp_path):
    if kind == "gguf":
        source = file = gguf_files.write_tiny(tmp_path / "x.gguf")
    else:
        source, file = checkpoints.write_tiny(tmp_path, "gpt2"), tmp_path / "model.safetensors"
    model = jaxgen.load(source, kernels="reference").model
    before = jax.tree.map(np.array, model)
    np.memmap(file, np.uint8, "r+")[:] = 0
    jax.tree.map(np.testing.assert_array_equal, model, before)
