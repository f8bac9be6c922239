"""Adapters against PEFT, whose results support/make_peft.py stores, and against plain sums."""

import json
from pathlib import Path

import adapted
import checkpoints
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxgen
from jaxgen.checkpoints import open_checkpoint
from jaxgen_kernels.backend import Backend
from jaxgen_kernels.dispatch import Kernels
from jaxgen_models.assemble import assemble
from jaxgen_models.formats.peft import CONFIG_FILE, WEIGHTS_FILE
from jaxgen_models.formats.tensors import Roles

PEFT = np.load(Path(adapted.__file__).with_name("peft.npz"))
PROMPT = checkpoints.prompts()[-1]
Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"


def families(names):
    return [
        name if name == "llama" else pytest.param(name, marks=pytest.mark.slow) for name in names
    ]


def write_theirs(folder, name="llama"):
    folder.mkdir(exist_ok=True)
    for file in CONFIG_FILE, WEIGHTS_FILE:
        (folder / file).write_bytes(PEFT[f"theirs/{name}/{file}"].tobytes())
    return folder


def assert_logits(lm, key):
    np.testing.assert_allclose(lm.logits(PROMPT)[-8:, checkpoints.COLUMNS], PEFT[key], atol=1e-4)


def flat(adapters):
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(adapters)])


def gradient(model, adapters, tokens, lengths=None, remat=False):
    def loss(adapters, model):
        tuned = jaxgen.with_adapters(model, adapters)
        return -jaxgen.token_logprobs(tuned, tokens, lengths, remat=remat).sum() / (len(PROMPT) - 1)

    return flat(jax.jit(jax.grad(loss))(adapters, model))


@pytest.mark.parametrize("name", families(adapted.THEIRS))
def test_pefts_adapters_give_its_logits_and_gradient(name, tmp_path):
    base, folder = checkpoints.write_tiny(tmp_path, name), write_theirs(tmp_path / "lora", name)
    lm = jaxgen.load(base, dtype="float32", adapter=folder)
    assert_logits(lm, f"theirs/{name}/logits")
    ours = gradient(lm.model, jaxgen.load_adapters(folder, lm.model), np.array([PROMPT]))
    theirs = PEFT[f"theirs/{name}/gradient"]
    assert np.linalg.norm(ours - theirs) < 1e-4 * np.linalg.norm(theirs)


@pytest.mark.parametrize("name", families(adapted.OURS))
def test_peft_gives_our_logits_from_our_files(name, tmp_path):
    lm = jaxgen.load(checkpoints.write_tiny(tmp_path, name), dtype="float32")
    adapters, folder = adapted.ours(lm.model, adapted.OURS[name]), tmp_path / "new" / "lora"
    assert_logits(lm.with_adapters(adapters), f"ours/{name}/logits")

    jaxgen.save_adapters(folder, adapters, lm.model)
    assert (folder / CONFIG_FILE).read_text() == PEFT[f"ours/{name}/config"]
    assert sorted(load_file(folder / WEIGHTS_FILE)) == list(PEFT[f"ours/{name}/names"])
    again = jaxgen.load_adapters(folder, lm.model)
    np.testing.assert_array_equal(flat(again), flat(adapters))
    assert {n: it.scale for n, it in again.items()} == {n: it.scale for n, it in adapters.items()}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"peft_type": "IA3"}, "peft_type to 'IA3'"),
        ({"bias": "all"}, "bias"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights to 'pissa'"),
        ({"some_later_variant": {"a": 1}}, "some_later_variant"),
        ({"r": 4}, "rank of 4"),
        ({"lora_alpha": "16"}, "bad lora_alpha"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern"),
    ],
)
def test_settings_that_are_refused(tiny, tmp_path, change, message):
    config = write_theirs(tmp_path) / CONFIG_FILE
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(jaxgen.CheckpointError, match=message):
        jaxgen.load_adapters(tmp_path, tiny.model)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({f"{Q_PROJ}.lora_magnitude_vector": (64,)}, "lora_magnitude_vector"),
        ({f"base_model.model.lm_head.lora_{x}.weight": (2, 2) for x in "AB"}, "for lm_head, but"),
        ({f"{Q_PROJ}.lora_A.weight": (2, 65)}, "another model"),
        ({f"{Q_PROJ}.lora_B.weight": None}, "only one factor"),
    ],
)
def test_tensors_that_are_refused(tiny, tmp_path, change, message):
    file = write_theirs(tmp_path) / WEIGHTS_FILE
    tensors = load_file(file) | {k: shape and np.ones(shape, "f") for k, shape in change.items()}
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, file)
    with pytest.raises(jaxgen.CheckpointError, match=message):
        jaxgen.load_adapters(tmp_path, tiny.model)


def test_a_trainers_note_is_ignored(tiny, tmp_path):
    config, note = write_theirs(tmp_path) / CONFIG_FILE, {"unsloth_training_method": "qlora"}
    config.write_text(json.dumps(json.loads(config.read_text()) | note))
    assert jaxgen.load_adapters(tmp_path, tiny.model)


def test_other_files(tiny, tmp_path):
    expected = flat(jaxgen.load_adapters(write_theirs(tmp_path), tiny.model))
    config, file = tmp_path / CONFIG_FILE, tmp_path / WEIGHTS_FILE
    config.write_text(config.read_text(), "utf-8-sig", newline="\r\n")
    save_file({name: x.astype(jnp.bfloat16) for name, x in load_file(file).items()}, file)
    halved = flat(jaxgen.load_adapters(tmp_path, tiny.model))
    np.testing.assert_array_equal(halved, np.float32(expected.astype(jnp.bfloat16)), strict=True)

    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(jaxgen.CheckpointError, match="cut short"):
        jaxgen.load_adapters(tmp_path, tiny.model)
    file.rename(tmp_path / "adapter_model.bin")
    with pytest.raises(jaxgen.CheckpointError, match="pickle"):
        jaxgen.load_adapters(tmp_path, tiny.model)


def test_bad_arguments(tiny, tmp_path):
    for option in {"rank": 0}, {"alpha": float("nan")}, {"targets": ["proj"]}, {"targets": []}:
        with pytest.raises(ValueError, match=next(iter(option))):
            jaxgen.new_adapters(tiny.model, jax.random.key(0), **option)
    adapters = adapted.ours(tiny.model)
    with pytest.raises(ValueError, match="one device"):
        jaxgen.with_adapters(tiny.model.replace(shards=2), adapters)
    with pytest.raises(ValueError, match="save_adapters"):
        tiny.with_adapters(adapters).save(tmp_path / "saved")


@pytest.mark.slow
def test_generating_with_adapters(tiny_int4, compilations):
    """New ones change nothing, other values compile nothing, and no prefix or row leaks."""
    fresh = jaxgen.new_adapters(tiny_int4.model, jax.random.key(0))
    rng = np.random.default_rng(0)
    trained = jax.tree.map(lambda x: x + np.float32(rng.normal(size=x.shape) / 6), fresh)
    prompt, options = PROMPT * 2, {"temperature": 0, "max_tokens": 6, "logprobs": 0}

    def logprobs(lm, others=()):
        return [it.logprob for it in lm.generate([prompt, *others], **options)[0].logprobs]

    untrained, plain = tiny_int4.with_adapters(fresh), logprobs(tiny_int4)
    if jax.default_backend() == "cpu":
        assert logprobs(untrained) == plain
    logprobs(untrained), compilations.clear()
    tuned = untrained.with_adapters(trained)
    changed = logprobs(tuned)
    assert changed != plain
    assert not compilations
    if jax.default_backend() == "cpu":
        assert logprobs(tiny_int4.with_adapters(trained), [PROMPT[3:]]) == changed
    assert logprobs(tuned.with_adapters({})) == plain


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "precision", "tolerance"),
    [("llama", {"quantize": "int4"}, 0.05), ("gemma3", {"dtype": "float32"}, 1e-4)],
)
def test_the_gradient_is_the_plain_references(name, precision, tolerance, tmp_path):
    """With padding, and with layers computed again."""
    folder = checkpoints.write_tiny(tmp_path, name)
    fast = jaxgen.load(folder, **precision, kernels="strict").model
    plain = jaxgen.load(folder, **precision | {"dtype": "float32"}, kernels="reference").model
    operands = adapted.ours(fast), np.array([PROMPT, PROMPT[::-1]]), np.array([len(PROMPT), 9])
    ours, expected = gradient(fast, *operands, remat=True), gradient(plain, *operands)
    assert np.linalg.norm(ours - expected) < tolerance * np.linalg.norm(expected)


@pytest.mark.skipif(jax.__version_info__ < (0, 12, 2), reason="older interpreters lack too much")
@pytest.mark.parametrize(
    "backend",
    [Backend("gpu", "sm90", interpret=True), Backend("tpu", "TPU v5 lite", interpret=True)],
    ids=str,
)
def test_the_gradient_on_simulated_accelerators(backend, tmp_path):
    checkpoint = open_checkpoint(checkpoints.write_tiny(tmp_path, num_hidden_layers=1), None)
    roles = Roles(checkpoint.config, checkpoint.tensors())

    def loss(adapters, model):
        logits, _ = jaxgen.forward(jaxgen.with_adapters(model, adapters), np.array([PROMPT[:9]]))
        return jax.nn.log_softmax(logits)[..., 7].sum()

    fast, plain = (
        assemble(roles, it, bits=4) for it in (Kernels.of(backend.name, backend), Kernels("cpu"))
    )
    ours, expected = (flat(jax.jit(jax.grad(loss))(adapted.ours(it), it)) for it in (fast, plain))
    assert np.linalg.norm(ours - expected) < 0.05 * np.linalg.norm(expected)
