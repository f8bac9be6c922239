"""`load(kv_cache_dtype=)` through every interface that touches a KV cache."""

import checkpoints
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgen
from jaxgen.cli import main
from jaxgen_models.cache import empty_cache

TOKENS = np.random.default_rng(0).integers(5, checkpoints.VOCAB, (2, 100))
SAMPLING = jaxgen.Sampling(temperature=0.9, seed=5, max_tokens=12, logprobs=1, ignore_eos=True)

slow = pytest.mark.slow
on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs batch invariance")


@pytest.fixture(scope="module", params=["int8", pytest.param("fp8", marks=slow)])
def kv_cache_dtype(request):
    return request.param


@pytest.fixture(scope="module")
def lm(tiny_folder, kv_cache_dtype):
    return jaxgen.load(
        tiny_folder, dtype="float32", kernels="strict", kv_cache_dtype=kv_cache_dtype
    )


def compute_relative_error(actual, expected):
    actual, expected = (
        np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])
        for tree in (actual, expected)
    )
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def count_cache_bytes(model):
    return sum(array.nbytes for array in jax.tree.leaves(empty_cache(model, 1)))


def test_unknown_kv_cache_dtype_is_rejected(tiny_folder):
    with pytest.raises(ValueError, match=r"kv_cache_dtype must be one of 'int8', 'fp8'.*'int4'"):
        jaxgen.load(tiny_folder, kv_cache_dtype="int4")


@on_cpu
def test_a_vector_takes_one_byte_per_element_and_two_for_its_scale(tiny, lm):
    head_dim = tiny.model.config.head_dim
    vector_count = count_cache_bytes(tiny.model) // (4 * head_dim)
    assert count_cache_bytes(lm.model) == vector_count * (head_dim + 2)


def test_logits_are_close_to_those_of_a_float32_cache(tiny, lm, kv_cache_dtype):
    error = compute_relative_error(lm.logits(TOKENS[0]), tiny.logits(TOKENS[0]))
    assert 1e-4 < error < {"int8": 0.02, "fp8": 0.1}[kv_cache_dtype]


@on_cpu
def test_forward_in_chunks_equals_one_pass(lm):
    cache, chunks = jaxgen.new_cache(lm.model, 2, 100), []
    for chunk in np.split(TOKENS, 4, axis=1):  # odd lengths end between two paired slots
        logits, cache = jaxgen.forward(lm.model, chunk, cache=cache)
        chunks.append(logits)
    np.testing.assert_array_equal(np.concatenate(chunks, 1)[1], lm.logits(TOKENS[1]))


@on_cpu
@slow
def test_engine_with_prefix_caching_and_preemption_matches_teacher_forcing(lm):
    """The shared prefix ends inside a page, which must be copied with its scales."""
    prompts = [TOKENS[0, :75].tolist() + prompt for prompt in checkpoints.prompts(7)]
    completions = jaxgen.LM(lm.model, lm.tokenizer, cache_tokens=256).generate(prompts, SAMPLING)
    for prompt, completion in zip(prompts, completions, strict=True):
        logits = lm.logits([*prompt, *completion.tokens])[len(prompt) - 1 : -1]
        expected = jax.nn.log_softmax(logits)[np.arange(12), np.array(completion.tokens)]
        np.testing.assert_allclose([it.logprob for it in completion.logprobs], expected, atol=1e-5)


@on_cpu
@slow
def test_functional_generate_matches_the_engine(lm):
    settings, key = lm.settings(temperature=0, ignore_eos=True), jax.random.key(0)
    generation = jaxgen.generate(
        lm.model, TOKENS, np.array([100, 100]), settings, key, max_tokens=8
    )
    completions = lm.generate(TOKENS.tolist(), temperature=0, ignore_eos=True, max_tokens=8)
    assert generation.tokens.tolist() == [list(completion.tokens) for completion in completions]


def test_nan_keys_raise_and_leave_reused_pages_harmless(lm):
    """A hook makes the residual stream NaN from position 70 on, so only the long prompt fails."""

    def poison_residual(hidden, positions):
        return jnp.where(positions[:, None] >= 70, jnp.nan, hidden)

    hooks, prompt = {"layers.0.residual": poison_residual}, TOKENS[1, :3].tolist()
    small_lm = jaxgen.LM(lm.model, lm.tokenizer, cache_tokens=128)
    with pytest.raises(jaxgen.GenerationError, match="NaN"):
        small_lm.generate(TOKENS[0].tolist(), SAMPLING, hooks=hooks)
    # Two sequences take both pages of the pool.
    completions = small_lm.generate([prompt, prompt[::-1]], SAMPLING, max_tokens=60, hooks=hooks)
    assert np.isfinite(
        [it.logprob for completion in completions for it in completion.logprobs]
    ).all()


@slow
@pytest.mark.parametrize("hooks", [None, {"layers.0.attention_weights": lambda x: x}])
def test_gradient_is_close_to_that_of_a_float32_cache(tiny, lm, kv_cache_dtype, hooks):
    @jax.jit
    @jax.grad
    def compute_gradient(model):
        return jaxgen.token_logprobs(model, TOKENS, hooks=hooks, remat=True).sum()

    actual, expected = (compute_gradient(it.model).layers[0].mixer for it in (lm, tiny))
    assert compute_relative_error(actual, expected) < {"int8": 0.05, "fp8": 0.25}[kv_cache_dtype]


@slow
def test_gradient_stops_at_the_cache_of_an_earlier_call(lm):
    def compute_loss(first_model, second_model):
        cache = jaxgen.new_cache(first_model, 2, 100)
        _, cache = jaxgen.forward(first_model, TOKENS[:, :50], cache=cache)
        return jaxgen.forward(second_model, TOKENS[:, 50:], cache=cache)[0].var()

    first, second = jax.jit(jax.grad(compute_loss, (0, 1)))(lm.model, lm.model)
    assert optax.tree.norm(first) == 0 < optax.tree.norm(second)


@slow
def test_training_lowers_the_loss(lm):
    chats = [[{"role": "user", "content": "ab"}, {"role": "assistant", "content": "cab"}]]
    trainer = jaxgen.Trainer(lm, chats, optax.adam(1e-2), batch_tokens=16)
    trainer.train(steps=20)
    assert trainer.losses[-1] < trainer.losses[0] / 2


@slow
@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
def test_mesh_matches_one_device(tiny_folder, lm, kv_cache_dtype):
    mesh = {"data": 2, "model": 2}
    sharded = jaxgen.load(tiny_folder, dtype="float32", mesh=mesh, kv_cache_dtype=kv_cache_dtype)
    prompts = [TOKENS[0, :75].tolist() + prompt for prompt in checkpoints.prompts(4)]
    actual, expected = (it.generate(prompts, SAMPLING, temperature=0) for it in (sharded, lm))
    assert [it.tokens for it in actual] == [it.tokens for it in expected]

    compute_gradient = jax.jit(jax.grad(lambda model: jaxgen.token_logprobs(model, TOKENS).sum()))
    gradients = (compute_gradient(it.model).layers[0].mixer.norm for it in (sharded, lm))
    assert compute_relative_error(*gradients) < 0.01


def test_saved_model_does_not_keep_the_kv_cache_dtype(tiny, lm, tmp_path):
    lm.save(tmp_path)
    loaded = jaxgen.load(tmp_path, dtype="float32")
    np.testing.assert_array_equal(loaded.logits(TOKENS[0]), tiny.logits(TOKENS[0]))


def test_inspect_reports_the_cache_dtype(tiny_folder, capsys):
    assert main(["inspect", "--model", str(tiny_folder), "--kv-cache-dtype", "fp8"]) == 0
    assert "float8_e4m3fn cache" in capsys.readouterr().out
