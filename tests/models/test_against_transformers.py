"""Float32 results against those that transformers gave for the same checkpoints."""

import checkpoints
import jax
import numpy as np
import pytest
import smollm

import jaxgen

GREEDY = jaxgen.Sampling(temperature=0, max_tokens=32, ignore_eos=True)


def tiny(name, folder):
    return jaxgen.load(checkpoints.write_tiny(folder, name), dtype="float32", kernels="strict")


@pytest.mark.parametrize("name", checkpoints.TINY)
def test_tiny_logits(name, tmp_path, expected):
    logits = tiny(name, tmp_path).logits(checkpoints.prompts()[-1])[:, checkpoints.COLUMNS]
    np.testing.assert_allclose(logits, expected[f"{name}/logits"], rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(
            name, marks=() if name in ("llama", "longrope", "gemma3") else pytest.mark.slow
        )
        for name in checkpoints.TINY
    ],
)
def test_tiny_generation(name, tmp_path, expected):
    """The expected tokens come from forward passes with no cache, one prompt at a time."""
    completions = tiny(name, tmp_path).generate(checkpoints.prompts(), GREEDY)
    assert [c.tokens for c in completions] == expected[f"{name}/greedy"].tolist()


@pytest.mark.hub
@pytest.mark.slow
def test_smollm(expected):
    lm = jaxgen.load(smollm.NAME, dtype="float32", kernels="strict")
    exact = lm.logits(smollm.TEXT)
    np.testing.assert_allclose(exact[:, smollm.COLUMNS], expected["smollm/logits"], 0, 1e-3)
    for case, penalty in {"greedy": 1, "penalized": 1.3}.items():
        completions = lm.generate(smollm.PROMPTS, GREEDY, repetition_penalty=penalty)
        assert [c.tokens for c in completions] == expected[f"smollm/{case}"].tolist()

    default = jaxgen.load(smollm.NAME, kernels="strict").logits(smollm.TEXT)
    p, q = jax.nn.log_softmax(exact), jax.nn.log_softmax(default)
    assert np.mean(np.sum(np.exp(p) * (p - q), -1)) < 0.002


@pytest.mark.hub
@pytest.mark.slow
def test_gpt2(expected):
    lm = jaxgen.load(smollm.GPT2, dtype="float32", kernels="strict")
    logits = lm.logits(smollm.TEXT)[:, smollm.COLUMNS]
    np.testing.assert_allclose(logits, expected["real-gpt2/logits"], 0, 1e-3)
    completions = lm.generate(smollm.PROMPTS[:4], GREEDY)
    assert [c.tokens for c in completions] == expected["real-gpt2/greedy"].tolist()
