"""The ranking operations, in plain JAX and on each CPU target, against a NumPy sort."""

from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from targets import cpu_targets

from jaxgen_kernels import ranking
from jaxgen_kernels.native.targets import TARGETS
from jaxgen_kernels.ranking import cpu, reference

NAMES = ["summarize", "keep_count", "keep_mass", "draw"]
ON_CPU = jax.default_backend() == "cpu"
sizes = pytest.mark.parametrize("vocab", [5, 9001])


@pytest.fixture(scope="module", params=["reference", *(cpu_targets() if ON_CPU else [])])
def kernels(request):
    def kernel(name):
        if request.param == "reference":
            return getattr(reference, name)
        return partial(getattr(cpu, name), TARGETS[request.param])

    return SimpleNamespace(**{name: jax.jit(kernel(name)) for name in NAMES})


def rows(vocab):
    rng = np.random.default_rng(vocab)
    normal = partial(rng.normal, size=vocab)
    kinds = [
        normal(scale=6),  # peaked
        normal(scale=0.05) + 40,  # nearly flat
        np.full(vocab, -3.0),  # flat
        np.round(normal(scale=2)),  # many ties, and both zeros
        np.where(rng.random(vocab) < 0.5, -np.inf, normal()),
        np.where(np.arange(vocab) == vocab - 1, 0.0, -np.inf),
        np.where(rng.random(vocab) < 0.3, -1e30, normal()),
        1 + rng.integers(0, 3, vocab) * 2.0**-23,  # neighbouring floats
    ]
    return np.float32(kinds)


def probabilities(logits):
    weights = np.exp(np.float64(logits) - logits.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def leading(row, count):
    kept, order = np.full_like(row, -np.inf), np.argsort(-row, kind="stable")[:count]
    kept[order] = row[order]
    return kept


def broken_rows(vocab):
    logits = rows(vocab)
    logits[0, 3], logits[1, 2], logits[2], logits[3] = np.nan, np.inf, -np.inf, np.nan
    return logits


@sizes
def test_summarize(kernels, vocab):
    logits = rows(vocab)
    best, peak, log_total = kernels.summarize(logits)
    np.testing.assert_array_equal(best, logits.argmax(-1))
    np.testing.assert_array_equal(peak, logits.max(-1))
    np.testing.assert_allclose(log_total, -np.log(probabilities(logits).max(-1)), atol=2e-6)


@sizes
def test_keep_count(kernels, vocab):
    logits = rows(vocab)
    choices = [-1, 0, 1, 2, 40, vocab // 2, vocab - 1, vocab + 7]
    for turn in range(len(choices)):
        counts = np.int32(np.roll(choices, turn))
        expected = [
            leading(row, n if n > 0 else vocab) for row, n in zip(logits, counts, strict=True)
        ]
        np.testing.assert_array_equal(kernels.keep_count(logits, counts), expected)


@sizes
def test_keep_mass(kernels, vocab):
    logits = rows(vocab)
    choices = [0, 1e-4, 0.3, 0.5, 0.9, 0.999, 1, 2]
    for turn in range(len(choices)):
        shares = np.float32(np.roll(choices, turn))
        for row, share, kept in zip(logits, shares, kernels.keep_mass(logits, shares), strict=True):
            count = int(np.sum(np.asarray(kept) > -np.inf))
            np.testing.assert_array_equal(kept, leading(row, count if share < 1 else vocab))
            running = np.cumsum(np.sort(probabilities(row))[::-1])
            fewest, most = np.searchsorted(running, [share - 1e-6, share + 1e-6]) + 1
            assert share >= 1 or fewest <= count <= most


def test_a_share_that_is_met_exactly_takes_no_more(kernels):
    kept = kernels.keep_mass(np.float32([[1, 1, 1, 1, -np.inf]] * 8), np.arange(8, dtype="f") / 8)
    assert np.isfinite(kept).sum(-1).tolist() == [1, 1, 1, 2, 2, 3, 3, 4]


@sizes
def test_draw(kernels, vocab):
    logits = rows(vocab)
    shares, each = probabilities(logits), np.arange(len(logits))
    for uniform in np.float32([0, 1e-3, 0.25, 0.61, 0.97, 1 - 2**-24]):
        token, logprob = map(np.asarray, kernels.draw(logits, np.full(len(logits), uniform)))
        share, reached = shares[each, token], np.cumsum(shares, -1)[each, token]
        assert np.all(
            (share > 0) & (reached - share <= uniform + 2e-6) & (reached > uniform - 2e-6)
        )
        np.testing.assert_allclose(logprob, np.log(share), atol=1e-5)

    token, logprob = kernels.draw(logits, np.full(len(logits), -1, np.float32))
    np.testing.assert_array_equal(token, logits.argmax(-1))
    np.testing.assert_array_equal(logprob, 0)


@sizes
def test_broken_rows_show_and_spare_their_neighbours(kernels, vocab):
    sound, broken = rows(vocab), broken_rows(vocab)
    half, three = np.full(len(sound), 0.5, np.float32), np.full(len(sound), 3, np.int32)
    assert np.isnan(kernels.summarize(broken).log_total).tolist() == [True] * 4 + [False] * 4
    for tokens in kernels.summarize(broken).best, kernels.draw(broken, half)[0]:
        assert np.all((tokens >= 0) & (tokens < vocab))
    for keep, limit in (kernels.keep_mass, half), (kernels.keep_count, three):
        np.testing.assert_array_equal(keep(broken, limit)[4:], keep(sound, limit)[4:])


def sample(logits, top_k, top_p, uniform):
    filters = ranking.Filters(jnp.ones_like(top_p), top_k, top_p, jnp.full_like(top_p, -jnp.inf))
    sampled = ranking.sample_tokens(logits, ranking.LogitEdits(), filters, uniform)
    return (*ranking.summarize(logits), *ranking.apply_filters(logits, filters), *sampled)


def operands():
    settings = np.arange(8, dtype=np.int32) * 300, *np.float32([np.linspace(0.2, 0.95, 8)] * 2)
    return rows(9001), *settings


@pytest.mark.skipif(not ON_CPU, reason="only the CPU promises equal bits")
def test_a_row_is_the_same_alone_in_a_batch_and_under_vmap():
    together = sample(*operands())
    alone = jax.vmap(sample)(*(x[:, None] for x in operands()))
    for batched, single in zip(together, alone, strict=True):
        np.testing.assert_array_equal(batched, single[:, 0])


@pytest.mark.skipif(not ON_CPU or jax.device_count() < 4, reason="needs four CPU devices")
def test_rows_in_shard_map():
    mesh = jax.sharding.Mesh(jax.devices()[:4], ("data",))
    sharded = jax.shard_map(sample, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data"))
    jax.tree.map(np.testing.assert_array_equal, jax.jit(sharded)(*operands()), sample(*operands()))


def test_gradient_of_the_normaliser():
    def normaliser(logits):
        summary = ranking.summarize(logits)
        return jnp.sum(summary.peak + summary.log_total)

    logits = rows(9001)[:2]
    np.testing.assert_allclose(jax.grad(normaliser)(logits), probabilities(logits), atol=1e-6)
