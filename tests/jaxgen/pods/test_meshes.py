"""A model on a mesh of CPU devices, against the same model on one device."""

import re
from types import SimpleNamespace

import abstract
import checkpoints
import jax
import numpy as np
import pytest
import smollm
from jax.sharding import NamedSharding, PartitionSpec

import jaxgen
from jaxgen import meshes
from jaxgen.checkpoints import open_checkpoint
from jaxgen.pure.step import StepShape
from jaxgen_kernels.weight import Weight
from jaxgen_models.formats.safetensors import Safetensors

pytestmark = pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")
slow = pytest.mark.slow

MESHES = ["1x1", "2x1", "1x2", "2x4", "1x8"]
PROMPTS = checkpoints.prompts(7)
SAMPLED = jaxgen.Sampling(temperature=0.9, top_p=0.9, seed=5, max_tokens=12, logprobs=2)


def mesh_of(text):
    return jax.make_mesh(tuple(map(int, text.split("x"))), ("data", "model"))


def tokens_of(completions):
    return [completion.tokens for completion in completions]


def kl(exact, other):
    p, q = jax.nn.log_softmax(exact), jax.nn.log_softmax(other)
    return float(np.mean(np.sum(np.exp(p) * (p - q), -1)))


@pytest.fixture(scope="module")
def sharded(tiny_folder):
    return jaxgen.load(tiny_folder, dtype="float32", mesh=mesh_of("2x4"), cache_tokens=512)


def test_the_engine(tiny, sharded):
    np.testing.assert_allclose(sharded.logits(PROMPTS[-1]), tiny.logits(PROMPTS[-1]), 0, 1e-4)
    # More rows than pages, with a start in common that ends within a page.
    prompts = [checkpoints.prompts(45)[-1] + prompt for prompt in PROMPTS * 2]
    expected = tokens_of(tiny.generate(prompts, SAMPLED))
    assert tokens_of(sharded.generate(prompts, SAMPLED)) == expected
    assert all(pool._page_contents for pool in sharded.engine._scheduler.pools), (
        "a replica was idle"
    )


@pytest.mark.parametrize("rows", [4, 3])
@slow
def test_the_pure_loop_inside_a_callers_jit(tiny, sharded, rows):
    mesh, settings = mesh_of("2x4"), tiny.settings(temperature=1, ignore_eos=True)
    given = np.arange(5, 5 + 6 * rows).reshape(rows, 6), np.arange(3, 3 + rows)

    @jax.jit
    def rollout(model, tokens, lengths):
        generation = jaxgen.generate(
            model, tokens, lengths, settings, jax.random.key(1), max_tokens=6
        )
        return generation.tokens - tokens

    split = NamedSharding(mesh, PartitionSpec("data" if rows % 2 == 0 else None))
    expected = rollout(tiny.model, *given)
    np.testing.assert_array_equal(rollout(sharded.model, *jax.device_put(given, split)), expected)


@slow
def test_within_a_mesh_context(tiny, tiny_folder):
    tokens = np.array([PROMPTS[-1]] * 2)
    expected = tiny.logits(PROMPTS[-1]), tiny.score("a", "b c").logprob
    with jax.set_mesh(mesh := mesh_of("2x4")):
        lm = jaxgen.load(tiny_folder, dtype="float32", mesh=mesh)
        first, cache = jaxgen.forward(
            lm.model, tokens[:, :5], cache=jaxgen.new_cache(lm.model, 2, 70)
        )
        rest, _ = jaxgen.forward(lm.model, tokens[:, 5:], cache=cache)
        assert lm.score("a", "b c").logprob == pytest.approx(expected[1], abs=1e-4)
    np.testing.assert_allclose(np.concatenate([first, rest], 1)[1], expected[0], 0, 1e-4)


@slow
def test_gradients(tiny, sharded):
    tokens = np.array([PROMPTS[-1], PROMPTS[-1][::-1]])

    def gradient(model):
        def loss(norm):
            first = model.layers[0].replace(mixer=model.layers[0].mixer.replace(norm=norm))
            changed = model.replace(layers=(first, *model.layers[1:]))
            return jaxgen.token_logprobs(changed, tokens).sum()

        return jax.grad(loss)(model.layers[0].mixer.norm).scale

    np.testing.assert_allclose(gradient(sharded.model), gradient(tiny.model), 1e-3, 1e-3)


@slow
@pytest.mark.parametrize(
    ("name", "mesh"), [("linear", "1x3"), ("gemma3", "1x8"), ("gpt2", "1x3"), ("phi4", "2x2")]
)
def test_families(name, mesh, tmp_path, expected):
    lm = jaxgen.load(checkpoints.write_tiny(tmp_path, name), dtype="float32", mesh=mesh_of(mesh))
    logits = lm.logits(checkpoints.prompts()[-1])[:, checkpoints.COLUMNS]
    np.testing.assert_allclose(logits, expected[f"{name}/logits"], rtol=0, atol=1e-3)


def smollm_results(mesh):
    lm = jaxgen.load(smollm.NAME, dtype="float32", mesh=mesh)
    exact, tokens = lm.logits(smollm.TEXT), tokens_of(lm.generate(smollm.PROMPTS[:3], SAMPLED))
    return (
        exact,
        tokens,
        kl(exact, jaxgen.load(smollm.NAME, quantize="int4", mesh=mesh).logits(smollm.TEXT)),
    )


@pytest.fixture(scope="module")
def smollm_alone():
    return smollm_results(None)


@slow
@pytest.mark.hub
@pytest.mark.parametrize("mesh", MESHES)
def test_smollm(mesh, smollm_alone):
    """Its 9 query heads and 3 key heads divide by none of these."""
    logits, tokens, divergence = smollm_results(mesh_of(mesh))
    np.testing.assert_allclose(logits, smollm_alone[0], rtol=0, atol=1e-3)
    assert tokens == smollm_alone[1]
    assert divergence == pytest.approx(smollm_alone[2], rel=0.05)


@slow
@pytest.mark.hub
def test_fifteen_heads_and_five():
    name, results = smollm.NAME.replace("135M", "360M"), []
    for mesh in None, mesh_of("1x4"):
        results.append(jaxgen.load(name, dtype="float32", mesh=mesh).logits(smollm.PROMPTS[0]))
    np.testing.assert_allclose(*results, rtol=0, atol=1e-3)


def matrices(model):
    nodes = jax.tree.leaves(model, lambda node: isinstance(node, Weight))
    weights = [node.unpacked() for node in nodes if isinstance(node, Weight)]
    return [(weight.bits, weight.matrix(), weight.bias) for weight in weights]


@slow
def test_saved_on_one_mesh_and_opened_on_another(tmp_path):
    """Heads of 16 inputs cut the groups of 32 in half."""
    options = {"kernels": "reference"}
    whole = jaxgen.load(
        checkpoints.write_tiny(tmp_path / "0", "linear"), quantize="int4", **options
    )
    whole.save(tmp_path / "1")
    jaxgen.load(tmp_path / "1", mesh={"model": 3}).save(tmp_path / "2")
    jaxgen.load(tmp_path / "2", mesh={"data": 2, "model": 4}).save(tmp_path / "3")
    np.testing.assert_equal(
        *jax.device_get(
            [matrices(it.model) for it in (jaxgen.load(tmp_path / "3", **options), whole)]
        )
    )


def test_a_shard_reads_only_its_slices(tmp_path, monkeypatch):
    sizes = {"hidden_size": 512, "intermediate_size": 512, "num_key_value_heads": 4}
    folder, read, shares = checkpoints.write_tiny(tmp_path, **sizes), Safetensors.read, []

    def counted(self, name, *slices):
        tensor = read(self, name, *slices)
        if tensor.ndim == 2 and len(tensor) > 1:  # a first row is read for its type
            shares.append(tensor.size / np.prod(self.shapes[name]))
        return tensor

    monkeypatch.setattr(Safetensors, "read", counted)
    jaxgen.load(folder, mesh={"data": 2, "model": 4}, kernels="reference")
    assert shares == [0.25] * 4 * (2 + 2 * 7)


def test_the_collectives_of_a_decoding_step(sharded):
    text = (
        abstract.trace_engine_program(sharded.model, StepShape(4, 4, 20))
        .lower()
        .compile()
        .as_text()
    )

    def shapes(operation):
        results = re.findall(rf"= (.*?) {operation}(?:-start)?\(", text)
        return [shape for result in results for shape in re.findall(r"\w+\[[\d,]*\]", result)]

    assert shapes("all-reduce") == ["f32[4,64]"] * (1 + 2 * 2), "the embedding, and two a layer"
    # The logits; then for the host each sample, its logprobs, and speculation's gain.
    logits, report = {"f32[4,268]", "f32[268,4]"}, r"\w+\[(128(,3|,20)?|2)\]"
    assert sum(shape in logits for shape in shapes("all-gather")) == 1
    assert all(shape in logits or re.fullmatch(report, shape) for shape in shapes("all-gather"))
    assert shapes("all-to-all") == shapes("collective-permute") == []


@pytest.mark.parametrize(
    ("mesh", "cause"),
    [
        ({"data": 3, "model": 4}, "needs 12 devices"),
        ({"tensor": 2}, "named data and model"),
        ({"model": 0}, "positive whole"),
        ((2, 4), "named data and model"),
    ],
)
def test_a_mesh_that_cannot_work(mesh, cause):
    with pytest.raises(ValueError, match=f"{cause}.*These can: .*'data': 2, 'model': 4"):
        jaxgen.load("no/download", mesh=mesh)


def test_a_mesh_is_chosen_for_several_accelerators(monkeypatch, caplog):
    chip = SimpleNamespace(platform="tpu", memory_stats=lambda: {"bytes_limit": 16e9})
    assert meshes.fitting_mesh(None, 40e9) is None
    monkeypatch.setattr(meshes, "default_device", lambda: chip)
    with caplog.at_level("INFO", "jaxgen"):
        sizes = [
            tuple(meshes.fitting_mesh(None, size).shape.values()) for size in (1e9, 20e9, 100e9)
        ]
    assert sizes == [(8, 1), (2, 4), (1, 8)]
    assert "mesh={'data': 2, 'model': 4}" in caplog.text
    with pytest.raises(
        ValueError, match=r"do not fit.*These can: {'data': 2, 'model': 4}, {'data': 1"
    ):
        meshes.fitting_mesh({"data": 4, "model": 2}, 40e9)
    with pytest.raises(ValueError, match="None can"):
        meshes.fitting_mesh(None, 140e9)


def test_a_saved_model_is_measured_too(tiny_int4, tmp_path):
    tiny_int4.save(tmp_path / "saved")
    held = sum(array.nbytes for array in jax.tree.leaves(tiny_int4.model))
    assert open_checkpoint(tmp_path / "saved").stored_bytes() == pytest.approx(held, rel=0.1)


def test_a_split_point_is_refused(sharded):
    with pytest.raises(ValueError, match="neurons is split"):
        sharded.activations("a", "layers.0.neurons")
