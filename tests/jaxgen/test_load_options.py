"""The options of `load` that configure the engine, and their flags."""

import json
import threading
from types import SimpleNamespace

import checkpoints
import jax
import pytest

import jaxgen
from jaxgen import executables, loading
from jaxgen.checkpoints.transformers import TransformersCheckpoint
from jaxgen.cli import parser
from jaxgen.cli.flags import load_model
from jaxgen.engine.memory import create_memory_plan


@pytest.fixture
def unreadable_weights(monkeypatch):
    monkeypatch.setattr(TransformersCheckpoint, "tensors", lambda _: pytest.fail("read weights"))


@pytest.mark.usefixtures("unreadable_weights")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_num_seqs": 0}, "max_num_seqs .*0"),
        ({"max_num_seqs": 2.5}, r"max_num_seqs .*2\.5"),
        ({"kv_cache_dtype": "int4"}, "kv_cache_dtype must be one of .*'fp8'.*not 'int4'"),
        ({"quantize": "fp4"}, "quantize must be one of .*'fp8'.*not 'fp4'"),
        ({"draft_model": 7}, "draft_model must be a hub id or a path, not 7"),
        ({"draft_model": "./missing"}, r"\./missing"),
        ({"draft_model": "./draft", "speculate": False}, "needs speculate=True"),
    ],
)
def test_bad_options_are_rejected_before_any_weight_is_read(tiny_folder, options, message):
    with pytest.raises(ValueError, match=message):
        jaxgen.load(tiny_folder, **options)


@pytest.mark.usefixtures("unreadable_weights")
def test_a_draft_with_another_vocabulary_is_rejected(tiny_folder, tmp_path):
    checkpoints.write_tiny(tmp_path)
    path = tmp_path / "tokenizer.json"
    content = json.loads(path.read_text())
    vocab = content["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    path.write_text(json.dumps(content))
    with pytest.raises(ValueError, match="must have the model's vocabulary"):
        jaxgen.load(tiny_folder, draft_model=tmp_path)


@pytest.mark.parametrize("kernels", loading.KERNELS)
def test_load_runs_the_samplers_self_test(tiny_folder, tiny, monkeypatch, kernels):
    vocab_sizes = []
    monkeypatch.setattr(loading.KernelSelfTest, "check_ranking", staticmethod(vocab_sizes.append))
    jaxgen.load(tiny_folder, dtype="float32", kernels=kernels)
    assert vocab_sizes == [tiny.model.config.vocab_size]


def test_flags_reach_the_engine_and_survive_with_model(tiny_folder, tmp_path):
    draft_directory = checkpoints.write_tiny(tmp_path, num_hidden_layers=1)
    flags = f"--max-num-seqs 3 --kv-cache-dtype int8 --quantize int8 --model {tiny_folder}"
    arguments = ["generate", "x", *flags.split(), "--draft-model", str(draft_directory)]
    loaded = load_model(parser().parse_args(arguments))
    for lm in loaded, loaded.with_model(loaded.model):
        assert (lm.engine.num_slots, lm.model.kernels.cache_dtype) == (3, "int8")
        (layer,) = lm.draft_model.layers
        assert layer.mixer.qkv.bits == 8


def test_the_first_request_uses_the_steps_compiled_during_loading(tiny_folder, monkeypatch):
    accelerator = SimpleNamespace(memory_stats=lambda: {"bytes_limit": 1 << 26, "bytes_in_use": 0})

    def plan_accelerator_memory(model, proposer, _, *options):
        return create_memory_plan(model, proposer, accelerator, *options)

    monkeypatch.setattr("jaxgen.engine.engine.create_memory_plan", plan_accelerator_memory)
    monkeypatch.setattr(loading, "_should_precompile", lambda *_: True)
    monkeypatch.setattr(executables, "CACHED_PLATFORMS", (jax.default_backend(),))
    monkeypatch.setattr(executables, "_executables", {})
    lm = jaxgen.load(tiny_folder, kernels="reference", speculate=False)
    for thread in threading.enumerate():
        if thread.name == "jaxgen-precompile":
            thread.join()
    precompiled_keys = set(executables._executables)
    assert len(precompiled_keys) == 2
    assert len(lm.generate("abc", max_tokens=3, ignore_eos=True).tokens) == 3
    assert set(executables._executables) == precompiled_keys
