import jax
import jax.numpy as jnp
import numpy as np
import pytest
import readings
import smollm
from jax.tree_util import Partial

import jaxgen

SHORT = readings.TOKENS[:20]


def assert_as_stored(lm, prompt, name, tolerance):
    stored = readings.stored(name)
    found = lm.activations(prompt, stored)
    assert list(found) == list(stored)
    assert len(stored) >= 8
    for point, values in found.items():
        limit = tolerance * np.abs(stored[point]).max()
        np.testing.assert_allclose(
            readings.sampled(values), stored[point], atol=limit, err_msg=point
        )


def test_llama_matches_transformers(tiny):
    assert_as_stored(tiny, readings.TOKENS, "llama", 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", readings.FAMILIES[1:])
def test_other_families_match_transformers(tmp_path, name):
    lm = jaxgen.load(readings.write_tiny(tmp_path, name), dtype="float32")
    assert_as_stored(lm, readings.TOKENS, name, 1e-4)


@pytest.mark.hub
@pytest.mark.slow
def test_a_real_model_matches_transformers():
    lm = jaxgen.load(smollm.NAME, dtype="float32")
    assert_as_stored(lm, smollm.TEXT, "smollm", 1e-4)
    tokens = lm.tokenizer.encode(smollm.TEXT)
    scores = lm.score(tokens[:1], tokens[1:]).token_logprobs
    np.testing.assert_allclose(scores, np.load(readings.FILE)["smollm-scores"], atol=2e-4)


def test_the_last_residual_unembeds_to_the_logits(tiny):
    found = tiny.activations(SHORT, ["layers.*.residual", "layers.0.attention_weights"])
    assert [values.shape for values in found.values()] == [(20, 64), (20, 64), (20, 4, 20)]
    lens = jaxgen.unembed(tiny.model, found["layers.1.residual"])
    np.testing.assert_allclose(lens, tiny.logits(SHORT), atol=1e-4)
    early = tiny.activations(SHORT, "layers.0.residual")
    np.testing.assert_allclose(early["layers.0.residual"], found["layers.0.residual"], atol=1e-5)


@pytest.mark.slow
def test_patching_in_another_prompts_stream_gives_its_results(tiny):
    def patch(saved, _, positions):
        return saved[positions]

    other, plain = SHORT[::-1], tiny.logits(SHORT)
    saved = jnp.asarray(tiny.activations(other, "layers.0.residual")["layers.0.residual"])
    hooks = {"layers.0.residual": Partial(patch, saved)}
    logits = tiny.logits(other)
    np.testing.assert_allclose(tiny.logits(SHORT, hooks=hooks), logits, atol=1e-4)
    wanted = jax.nn.log_softmax(logits)[np.arange(19), np.array(SHORT[1:])]
    score = tiny.score(SHORT[:1], SHORT[1:], hooks=hooks)
    np.testing.assert_allclose(score.token_logprobs, wanted, atol=1e-4)
    pure = jaxgen.token_logprobs(tiny.model, np.array([SHORT]), hooks=hooks)
    np.testing.assert_allclose(pure[0, 1:], wanted, atol=1e-4)
    np.testing.assert_array_equal(tiny.logits(SHORT), plain)


def test_an_unknown_point(tiny):
    with pytest.raises(ValueError, match=r"no point 'layers\.2\.mlp'.* from 0 to 1"):
        tiny.activations("x", "layers.2.mlp")
