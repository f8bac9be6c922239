import checkpoints
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgen
from jaxgen_kernels.batch import Batch
from jaxgen_kernels.weight import Weight
from jaxgen_models.cache import empty_cache
from jaxgen_models.decoder import decoder, unembed

TOKENS = np.random.default_rng(0).integers(5, checkpoints.VOCAB, (3, 100))
on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="a promise of the CPU kernels")


def test_cached_decoding_equals_one_pass(tiny):
    lengths, cache = np.array([60, 1, 30]), jaxgen.new_cache(tiny.model, 3, 100)
    whole = np.stack([tiny.logits(row) for row in TOKENS])
    logits, cache = jaxgen.forward(tiny.model, TOKENS[:, :60], lengths, cache)
    for row, length in enumerate(lengths):
        np.testing.assert_allclose(logits[row, :length], whole[row, :length], atol=1e-4)
        assert np.all(logits[row, length:] == 0)
    for positions in lengths + np.arange(8)[:, None]:
        logits, cache = jaxgen.forward(tiny.model, TOKENS[range(3), positions, None], cache=cache)
        np.testing.assert_allclose(logits[:, 0], whole[range(3), positions], atol=1e-4)


def test_a_row_that_overflows_or_holds_an_unknown_id_gets_nan(tiny):
    tokens, cache = TOKENS[:, :60].copy(), jaxgen.new_cache(tiny.model, 3, 100)
    tokens[1, 0] = checkpoints.VOCAB
    _, cache = jaxgen.forward(tiny.model, tokens, np.array([60, 5, 5]), cache)
    logits, _ = jaxgen.forward(tiny.model, TOKENS[:, :60], np.array([41, 5, 5]), cache)
    assert np.isnan(logits[:, 0]).all(-1).tolist() == [True, True, False]


def test_longrope_follows_the_rows_whole_length(tmp_path, expected):
    lm = jaxgen.load(checkpoints.write_tiny(tmp_path, "longrope"), dtype="float32")
    tokens = TOKENS[:1]
    _, cache = jaxgen.forward(lm.model, tokens[:, :6], cache=jaxgen.new_cache(lm.model, 1, 12))
    for position in range(6, 12):
        logits, cache = jaxgen.forward(lm.model, tokens[:, position, None], cache=cache)
        np.testing.assert_allclose(
            logits[0, 0], lm.logits(tokens[0, : position + 1])[-1], atol=1e-4
        )
    short, _ = jaxgen.forward(lm.model, tokens[:, :4], cache=jaxgen.new_cache(lm.model, 1, 8))
    np.testing.assert_allclose(short[0], lm.logits(tokens[0, :4]), atol=1e-4)

    prompts = checkpoints.prompts(6)
    padded, lengths = np.array([(p + [0] * 11)[:11] for p in prompts]), np.arange(1, 12, 2)
    settings = lm.settings(ignore_eos=True)
    done = jaxgen.generate(lm.model, padded, lengths, settings, jax.random.key(0), max_tokens=32)
    assert done.tokens.tolist() == expected["longrope/greedy"][:6].tolist()


def in_chunks(model, schedule, size):
    """Each row's logits, when every step gives the rows these counts of tokens."""
    rows = len(schedule[0])
    table = np.random.default_rng(size).permutation(2 * rows).reshape(rows, 2)

    @jax.jit
    def run(model, cache, cached, advance):
        batch = Batch.of(cached, advance, jnp.asarray(table), size)
        hidden, cache, _ = decoder(
            model, jnp.asarray(TOKENS)[batch.rows, batch.positions], batch, cache
        )
        return unembed(model, hidden), cache

    cache, cached, logits = (
        empty_cache(model, 2 * rows),
        np.zeros(rows, int),
        [[] for _ in range(rows)],
    )
    for advance in map(np.array, schedule):
        flat, cache = run(model, cache, cached, advance)
        for row, part in enumerate(np.split(np.asarray(flat), np.cumsum(advance))[:-1]):
            logits[row].extend(part)
        cached = cached + advance
    return [np.array(row) for row in logits]


MIXED = [[70, 3, 0], [1, 1, 50], [2, 33, 1], [1, 0, 17], [26, 1, 1]]


def test_prefill_and_decode_in_one_step_over_shuffled_pages(tiny):
    for row, logits in enumerate(in_chunks(tiny.model, MIXED, 75)):
        np.testing.assert_allclose(logits, tiny.logits(TOKENS[row])[: len(logits)], atol=1e-4)


@on_cpu
@pytest.mark.parametrize("options", [{"quantize": "int4"}, {}, {"dtype": "bfloat16"}], ids=str)
def test_a_rows_bits_depend_on_nothing_else(tiny_folder, options):
    lm = jaxgen.load(tiny_folder, **options)
    alone = lm.logits(TOKENS[0])
    assert in_chunks(lm.model, MIXED, 75)[0].tobytes() == alone.tobytes()
    assert in_chunks(lm.model, [[1]] * 100, 1)[0].tobytes() == alone.tobytes()


def test_grad_and_vmap(tiny):
    tokens, lengths = TOKENS[:2, :9], np.array([9, 4])

    def loss(model, tokens):
        return jnp.mean(jaxgen.forward(model, tokens, lengths)[0] ** 2)

    gradient = jax.jit(jax.grad(loss))(tiny.model, tokens)
    norm, step = sum(np.vdot(g, g) for g in jax.tree.leaves(jax.device_get(gradient))), 1e-3

    def moved(sign):
        return jax.tree.map(
            lambda w, g: np.asarray(w) + sign * step * np.asarray(g), tiny.model, gradient
        )

    slope = (loss(moved(1), tokens) - loss(moved(-1), tokens)) / (2 * step)
    assert slope == pytest.approx(norm, rel=1e-2)

    both = np.stack([tokens, tokens[::-1]])
    mapped = jax.jit(jax.vmap(loss, (None, 0)))(tiny.model, both)
    np.testing.assert_allclose(mapped, [loss(tiny.model, x) for x in both], rtol=1e-5)


def test_grad_through_int4_weights(tiny_int4):
    def loss(scale, model):
        layer = model.layers[0]
        mixer = layer.mixer.replace(norm=layer.mixer.norm.replace(scale=scale))
        model = model.replace(layers=(layer.replace(mixer=mixer), *model.layers[1:]))
        return jnp.mean(jaxgen.forward(model, TOKENS[:1, :9])[0] ** 2)

    def expanded(weight):
        return Weight.dense(weight.matrix(), gated=weight.gated) if is_weight(weight) else weight

    def is_weight(node):
        return isinstance(node, Weight)

    model, gradient = tiny_int4.model, jax.jit(jax.grad(loss))
    dense = jax.tree.map(expanded, model, is_leaf=is_weight)
    actual, exact = gradient(jnp.ones(64), model), gradient(jnp.ones(64), dense)
    assert np.linalg.norm(actual - exact) < 0.1 * np.linalg.norm(exact)
