"""An `LM`, its model, its tokenizer and its name are easily passed for one another."""

import jax
import numpy as np
import optax
import pytest

import jaxgen

CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]
TOKENS, LENGTHS, KEY = np.array([[5, 6]]), np.array([2]), np.zeros(2, np.uint32)


def generate(model, settings):
    return jaxgen.generate(model, TOKENS, LENGTHS, settings, KEY, max_tokens=1)


CALLS = {
    "perplexity": ("lm", lambda given, lm: jaxgen.perplexity(given, "text")),
    "reference": ("lm", lambda given, lm: jaxgen.perplexity(lm, "text", reference=given)),
    "Trainer": ("lm", lambda given, lm: jaxgen.Trainer(given, [CHAT], optax.sgd(1))),
    "chat_examples": ("tokenizer", lambda given, lm: jaxgen.chat_examples(given, CHAT)),
    "Constraint": ("tokenizer", lambda given, lm: jaxgen.Constraint(given, jaxgen.Sampling())),
    "its sampling": (None, lambda given, lm: jaxgen.Constraint(lm.tokenizer, given)),
    "generate": ("model", lambda given, lm: generate(given, lm.settings())),
    "its settings": (None, lambda given, lm: generate(lm.model, given)),
    "forward": ("model", lambda given, lm: jaxgen.forward(given, TOKENS)),
    "token_logprobs": ("model", lambda given, lm: jaxgen.token_logprobs(given, TOKENS)),
    "new_cache": ("model", lambda given, lm: jaxgen.new_cache(given, 1, 8)),
    "unembed": ("model", lambda given, lm: jaxgen.unembed(given, np.ones((1, 64)))),
    "new_adapters": ("model", lambda given, lm: jaxgen.new_adapters(given, KEY)),
    "with_adapters": ("model", lambda given, lm: jaxgen.with_adapters(given, {})),
    "load_adapters": ("model", lambda given, lm: jaxgen.load_adapters("./name", given)),
    "save_adapters": ("model", lambda given, lm: jaxgen.save_adapters("./name", {}, given)),
    "with_model": ("model", lambda given, lm: lm.with_model(given)),
}


@pytest.mark.parametrize(("wanted", "call"), CALLS.values(), ids=CALLS)
def test_the_error_says_what_to_pass(tiny, wanted, call):
    things = {"lm": tiny, "model": tiny.model, "tokenizer": tiny.tokenizer, "name": "./name"}
    for name in things.keys() - {wanted}:
        with pytest.raises(ValueError, match=r"must be of type .* Pass"):
            call(things[name], tiny)


def test_calibration_takes_no_loaded_model(tiny):
    for loaded in tiny, tiny.model:
        with pytest.raises(ValueError, match="Pass its id or path"):
            jaxgen.quantize(loaded)


def test_tokens_are_an_array(tiny):
    with pytest.raises(ValueError, match="tokens must be"):
        jaxgen.forward(tiny.model, [[5, 6]])


def test_unembed_takes_any_leading_axes(tiny):
    hidden = jax.random.normal(jax.random.key(0), (2, 1, tiny.model.config.width))
    np.testing.assert_array_equal(
        jaxgen.unembed(tiny.model, hidden)[1, 0], jaxgen.unembed(tiny.model, hidden[1, 0])
    )
