"""Hooks during generation."""

import checkpoints
import jax
import numpy as np
import pytest
from jax.tree_util import Partial

import jaxgen
from jaxgen.jobs import run_all
from jaxgen_models.hooks import Hooks

PROMPT = checkpoints.prompts(45)[-1]  # more than a page
GREEDY = jaxgen.Sampling(temperature=0, max_tokens=5, ignore_eos=True)
VECTOR = np.random.default_rng(0).normal(size=64).astype("f")


def push(vector, stream, positions):
    return stream + (positions[:, None] % 2) * vector


def steering(strength):
    return {"layers.0.residual": Partial(push, strength * VECTOR)}


def without_a_cache(lm, hooks):
    tokens = list(PROMPT)
    for _ in range(GREEDY.max_tokens):
        tokens.append(int(lm.logits(tokens, hooks=hooks)[-1].argmax()))
    return tokens[len(PROMPT) :]


def test_plain_steered_plain(tiny, compilations):
    lm = tiny.with_model(tiny.model)
    plain, steered, harder = (without_a_cache(lm, it) for it in (None, steering(2), steering(-3)))
    assert len({tuple(plain), tuple(steered), tuple(harder)}) == 3
    assert lm.generate(PROMPT, GREEDY, hooks=steering(2)).tokens == steered
    assert lm.generate(PROMPT, GREEDY).tokens == plain
    compilations.clear()
    assert lm.generate(PROMPT, GREEDY, hooks=steering(-3)).tokens == harder
    assert lm.generate(PROMPT, GREEDY, hooks={}).tokens == plain
    assert compilations == []

    hooks = [Hooks.of(lm.model.config, steering(2)), None, Hooks.of(lm.model.config, steering(-3))]
    together = run_all(
        lm.engine,
        [lm.input_processor.create_prompt_request(PROMPT, GREEDY, hooks=it) for it in hooks],
    )
    assert [completion.tokens for completion in together] == [steered, plain, harder]


@pytest.mark.slow
def test_the_pure_loop(tiny):
    operands = np.array([PROMPT]), np.array([len(PROMPT)]), tiny.settings(GREEDY), jax.random.key(0)
    generation = jaxgen.generate(tiny.model, *operands, max_tokens=5, hooks=steering(2))
    assert generation.tokens[0].tolist() == without_a_cache(tiny, steering(2))


def test_a_faulty_hook_fails_its_own_call(tiny):
    with pytest.raises(ValueError, match=r"residual should return shape"):
        tiny.generate("a", GREEDY, hooks={"layers.1.residual": lambda stream: stream[0]})
    with pytest.raises(ValueError, match=r"no point 'layers\.2\.mlp'.*0 to 1"):
        tiny.generate("a", GREEDY, hooks={"layers.2.mlp": abs})
    assert len(tiny.generate("a", GREEDY).tokens) == 5
