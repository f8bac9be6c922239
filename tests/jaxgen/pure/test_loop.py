import checkpoints
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgen
from jaxgen import Finish, Sampling

KEY = jax.random.key(0)
TOKENS = np.random.default_rng(0).integers(5, checkpoints.VOCAB, (4, 9))
LENGTHS = np.array([9, 3, 1, 6])


def generate(lm, settings, key=KEY, tokens=TOKENS, lengths=LENGTHS):
    return jaxgen.generate(lm.model, tokens, lengths, settings, key, max_tokens=12)


def test_equals_the_engine_seed_for_seed(tiny):
    sampling = Sampling(seed=5, top_p=0.9, repetition_penalty=1.4, ignore_eos=True, max_tokens=10)
    done = generate(tiny, tiny.settings(sampling))
    prompts = [row[:length] for row, length in zip(TOKENS, LENGTHS, strict=True)]
    for row, completion in enumerate(tiny.generate(prompts, sampling, logprobs=0)):
        assert done.tokens[row].tolist() == [*completion.tokens, -1, -1]
        own = [entry.logprob for entry in completion.logprobs]
        np.testing.assert_allclose(done.logprobs[row], [*own, 0, 0], atol=1e-4)
    assert done.mask.sum(1).tolist() == [10] * 4
    assert np.all(done.drawn_logprobs <= 0)
    assert not np.allclose(done.drawn_logprobs, done.logprobs)


def test_equals_a_loop_of_the_three_parts(tiny):
    settings = tiny.settings(temperature=1, frequency_penalty=1, stop_tokens=range(40))

    @jax.jit
    def by_hand(model):
        def step(carry, _):
            history, logits, cache, done = carry
            token = jaxgen.sample(logits, settings, history, KEY).token
            history = history.append(token, ~done)
            logits, cache = jaxgen.forward(model, token[:, None], cache=cache)
            stopped = done | jaxgen.stop_mask(history, settings).mask
            return (history, logits[:, 0], cache, stopped), jnp.where(done, -1, token)

        logits, cache = jaxgen.forward(model, TOKENS, LENGTHS, jaxgen.new_cache(model, 4, 21))
        history, first = (
            jaxgen.History.of(TOKENS, LENGTHS, room=12),
            logits[np.arange(4), LENGTHS - 1],
        )
        return jax.lax.scan(step, (history, first, cache, jnp.zeros(4, bool)), length=12)[1].T

    done = generate(tiny, settings)
    assert done.tokens.tolist() == by_hand(tiny.model).tolist()
    assert len(set(done.mask.sum(1).tolist())) > 2


def test_bad_rows_get_codes_and_spare_the_others(tiny):
    settings = tiny.settings(ignore_eos=True)
    tokens = TOKENS.copy()
    tokens[2, 0] = -1
    broken = settings.set(repetition_penalty=np.array([1, 0, 1, 1]))
    done = generate(tiny, broken, tokens=tokens, lengths=np.array([9, 3, 1, 0]))
    assert done.finish.tolist() == [Finish.LENGTH, Finish.BAD_SETTINGS, *[Finish.BAD_PROMPT] * 2]
    assert done.tokens[0].tolist() == generate(tiny, settings).tokens[0].tolist()
    assert not done.mask[1:].any()


def test_new_values_compile_nothing(tiny, compilations):
    generate(tiny, tiny.settings())
    compilations.clear()
    for n in range(1, 20):
        generate(tiny, tiny.settings(top_k=n, seed=n, max_tokens=n, stop_tokens=range(n)))
    assert compilations == []


def test_under_vmap(tiny):
    settings, keys = tiny.settings(temperature=1), jax.random.split(KEY, 2)
    mapped = jax.jit(jax.vmap(lambda key: generate(tiny, settings, key).tokens))(keys)
    assert mapped.tolist() == [generate(tiny, settings, key).tokens.tolist() for key in keys]
    assert mapped[0].tolist() != mapped[1].tolist()


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
def test_under_shard_map(tiny_int4):
    settings, keys = tiny_int4.settings(temperature=1, presence_penalty=1), jax.random.split(KEY, 4)

    @jax.jit
    @jax.shard_map(
        mesh=jax.sharding.Mesh(jax.devices()[:4], ("data",)),
        in_specs=(jax.P(), *[jax.P("data")] * 3),
        out_specs=jax.P("data"),
    )
    def sharded(model, tokens, lengths, keys):
        return jaxgen.generate(model, tokens, lengths, settings, keys, max_tokens=12).tokens

    expected = generate(tiny_int4, settings, keys).tokens
    assert sharded(tiny_int4.model, TOKENS, LENGTHS, keys).tolist() == expected.tolist()


def test_with_64_bit_types_switched_on(tiny):
    sampling = Sampling(seed=1, top_p=0.9, presence_penalty=1, stop="zz", max_tokens=12)
    expected = generate(tiny, tiny.settings(sampling)).tokens.tolist()
    with jax.enable_x64(True):
        assert generate(tiny, tiny.settings(sampling)).tokens.tolist() == expected
        assert tiny.generate(TOKENS[0], sampling).tokens == expected[0]
        assert tiny.logits(TOKENS[0]).dtype == np.float32


def test_wrong_shapes(tiny):
    with pytest.raises(ValueError, match=r"tokens must have the shape \[rows, length\]"):
        generate(tiny, tiny.settings(), tokens=TOKENS[0])
    with pytest.raises(ValueError, match=r"lengths must have the shape \(4,\)"):
        generate(tiny, tiny.settings(), lengths=LENGTHS[:1])
