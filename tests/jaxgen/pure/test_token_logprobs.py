import checkpoints
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

import jaxgen
from jaxgen.pure.score import token_logprobs

TOKENS = np.random.default_rng(0).integers(0, checkpoints.VOCAB, (4, 150))
LENGTHS = np.array([150, 1, 97, 149])
MASK = np.random.default_rng(1).random(TOKENS.shape) < 0.8
"""It leaves one whole block of tokens, a part of another, and nothing of the third."""


def plain(model, tokens, lengths, mask):
    logprobs = jax.nn.log_softmax(jaxgen.forward(model, tokens, lengths)[0][:, :-1])
    chosen = jnp.take_along_axis(logprobs, tokens[:, 1:, None], -1)[..., 0]
    wanted = mask & (np.arange(tokens.shape[1]) < lengths[:, None])
    return jnp.where(wanted, jnp.pad(chosen, ((0, 0), (1, 0))), 0)


@pytest.mark.parametrize("remat", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_values_and_gradient_equal_those_through_all_the_logits(tiny, tiny_folder, remat):
    weights = np.random.default_rng(2).normal(size=TOKENS.shape)

    def with_gradient(function, model):
        values, back = jax.vjp(function, model)
        return values, back(weights.astype(np.float32))[0]

    run = jax.jit(with_gradient, static_argnums=0)
    reference = jaxgen.load(tiny_folder, dtype="float32", kernels="reference").model
    ours = run(lambda m: token_logprobs(m, TOKENS, LENGTHS, mask=MASK, remat=remat), tiny.model)
    theirs = run(lambda m: plain(m, TOKENS, LENGTHS, MASK), reference)

    np.testing.assert_allclose(ours[0], theirs[0], atol=1e-4)
    for part in (lambda m: m.head.matrix(), lambda m: m.layers[0].mixer.qkv.matrix()):
        assert np.abs(part(theirs[1])).max() > 1
        np.testing.assert_allclose(part(ours[1]), part(theirs[1]), atol=2e-3)


def test_bad_rows_get_nan_and_spare_the_others(tiny):
    tokens = np.array([[5, 6, 7], [5, 6, checkpoints.VOCAB], [5, 6, -1], [5, 6, 7], [5, 6, -1]])
    scores = np.asarray(token_logprobs(tiny.model, tokens, np.array([3, 3, 3, 4, 2])))
    assert np.isnan(scores[:, 2]).tolist() == [False, True, True, True, False]
    assert scores[4].tolist() == [0, scores[0, 1], 0]
    with pytest.raises(ValueError, match="mask must have the shape of tokens"):
        token_logprobs(tiny.model, tokens, mask=np.ones(3, bool))


@pytest.mark.slow
def test_the_way_back_never_holds_all_the_logits(tmp_path):
    vocab, tokens = 65536, np.zeros((64, 64), np.int32)
    model = jaxgen.load(checkpoints.write_tiny(tmp_path, vocab_size=vocab), dtype="float32").model
    gradient = jax.jit(jax.grad(lambda model: token_logprobs(model, tokens).sum()))
    memory = gradient.lower(model).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4 * tokens.size * vocab / 2


@pytest.mark.slow
def test_under_vmap_and_shard_map(tiny_int4):
    def scores(tokens, lengths):
        return token_logprobs(tiny_int4.model, tokens, lengths)

    whole = scores(TOKENS, LENGTHS)
    mapped = jax.vmap(scores)(TOKENS.reshape(2, 2, -1), LENGTHS.reshape(2, 2))
    np.testing.assert_allclose(mapped.reshape(whole.shape), whole, atol=1e-4)
    rows, mesh = PartitionSpec("data"), Mesh(jax.devices()[:2], ("data",))
    sharded = jax.jit(jax.shard_map(scores, mesh=mesh, in_specs=rows, out_specs=rows))
    np.testing.assert_allclose(sharded(TOKENS, LENGTHS), whole, atol=1e-4)
