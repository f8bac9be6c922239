"""`sample_tokens` and `compute_top_logprobs`, staged and on a GPU, against a float64 sort."""

from functools import partial
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

from jaxgen_kernels import dispatch, ranking
from jaxgen_kernels.backend import REFERENCE, Backend
from jaxgen_kernels.dispatch import backend_for
from jaxgen_kernels.ranking import Filters, LogitBias, LogitEdits, Penalties, stages
from jaxgen_kernels.self_test import KernelSelfTest, KernelWarning
from jaxgen_kernels.self_test.ranking import measure_ranking_error

ON_GPU = jax.default_backend() == "gpu"
GPU = backend_for(jax.devices()[0]) if ON_GPU else Backend("gpu", "sm90", interpret=True)
# Sizes that are not a multiple of 4 use narrower loads. With many rows, each block takes several;
# with few, the first pass is a separate kernel.
SHAPES = [(300, 128256), (30, 262144), (60, 50257), (10, 1002)] if ON_GPU else [(20, 2002)]
HISTORY_CAPACITY = 1500


@pytest.fixture(params=[REFERENCE, GPU], ids=lambda backend: backend.name)
def backend(request):
    return request.param


def create_logits(rng, row_count, vocab_size):
    normal = partial(rng.normal, size=vocab_size)
    kinds = [
        normal(scale=6),  # peaked
        normal(),
        normal(scale=0.05) + 40,  # nearly uniform
        np.full(vocab_size, -3.0),  # uniform
        np.round(normal()),  # many ties, and both zeros
        np.where(rng.random(vocab_size) < 0.5, -np.inf, normal()),
        np.where(np.arange(vocab_size) >= vocab_size - 15, 0.0, -np.inf),
        np.where(rng.random(vocab_size) < 0.6, -1e30, normal()),
        1 + rng.integers(0, 3, vocab_size) * 2.0**-23,  # adjacent floats
        np.where(np.arange(vocab_size) == 7, 60, normal(scale=1e-3)),  # one bin holds all but one
    ]
    return np.resize(np.float32(kinds), (row_count, vocab_size))


def create_operands(rng, logits):
    row_count, vocab_size = logits.shape

    def mix(values, neutral, dtype=np.float32):
        return np.where(rng.random(row_count) < 0.5, values, neutral).astype(dtype)

    bias_tokens, banned_tokens = np.full((2, row_count, 64), -1, np.int32)
    for row in np.flatnonzero(rng.random(row_count) < 0.3):
        bias_tokens[row, :20] = rng.choice(vocab_size, 20, replace=False)
    for row in np.flatnonzero(rng.random(row_count) < 0.3):
        banned_tokens[row, :3] = logits[row].argmax(), 0, vocab_size
    stops = mix(rng.integers(HISTORY_CAPACITY, size=row_count), 0, np.int32)
    tokens = rng.integers(vocab_size, size=(row_count, HISTORY_CAPACITY))
    tokens //= rng.choice([1, 100], (row_count, 1))  # Some rows repeat a few tokens many times.
    row_indices, starts = np.int32(rng.permutation(row_count)), mix(stops // 3, 0, np.int32)
    strengths = mix(1.5, 1), mix(0.125, 0), mix(-0.5, 0)
    edits = LogitEdits(
        (rng.random(logits.shape, np.float32) < 0.7) | (rng.random((row_count, 1)) < 0.7),
        LogitBias(bias_tokens, np.float32(rng.normal(scale=3, size=bias_tokens.shape))),
        Penalties(np.int32(tokens), row_indices, starts, stops, stops // 2, *strengths),
        banned_tokens,
        np.int32([5, vocab_size - 1]),
    )
    filters = Filters(
        mix(2.0 ** rng.integers(-1, 3, row_count), 1),  # Powers of 2 create no new ties.
        mix(rng.choice([1, 3, 50, 700, vocab_size // 2], row_count), 0, np.int32),
        mix(rng.choice([-1e-6, 0.3, 0.9, 0.999], row_count), 1),
        mix(8 * np.log(rng.uniform(size=row_count)), -np.inf),
    )
    uniform = np.where(np.arange(row_count) % 7 == 6, -1, rng.random(row_count))
    return edits, filters, np.float32(uniform)


def edit_row(logits, edits, row):
    """In float32, like the rules, since the rounding of an edit decides ties."""
    logits = np.where(edits.mask[row], logits[row], -np.inf)
    for token, value in zip(*(array[row] for array in edits.bias), strict=True):
        logits[token] += value if token >= 0 else 0
    index, start, stop, prompt_length, repetition, frequency, presence = (
        array[row] for array in edits.penalties[1:]
    )
    history = edits.penalties.tokens[index]
    for token in set(history[start:stop]):
        logit = logits[token] / repetition if logits[token] > 0 else logits[token] * repetition
        count = np.float32(np.sum(history[max(start, prompt_length) : stop] == token))
        logits[token] = logit - count * frequency - presence if count else logit
    banned_tokens = [token for token in edits.banned_tokens[row] if 0 <= token < len(logits)]
    logits[[*banned_tokens, *edits.padding_tokens]] = -np.inf
    return np.float64(logits)


def list_distributions(logits, inverse_temperature, top_k, top_p, log_min_p):
    """One for each size of the nucleus whose mass is within 1e-6 of `top_p`."""
    order = np.argsort(-logits, kind="stable")[: top_k or None]
    exponents = (logits[order] - logits.max()) * inverse_temperature
    cdf = np.cumsum(np.exp(log_softmax(exponents)))
    bounds = np.searchsorted(cdf, top_p + np.array([-1e-6, 1e-6])) if top_p < 1 else [len(cdf)] * 2
    for last in range(bounds[0], bounds[1] + 1):
        weights = (np.exp(exponents) * (exponents >= log_min_p))[: last + 1]
        yield np.bincount(order[: last + 1], weights / weights.sum(), len(logits))


def is_consistent(probabilities, uniform, token, logprob):
    upper = probabilities[: token + 1].sum()
    contains_uniform = upper - probabilities[token] - 2e-6 <= uniform < upper + 2e-6
    return contains_uniform and np.isclose(
        np.exp(np.float64(logprob)), probabilities[token], 2e-5, 0
    )


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_sampling_matches_a_sort(backend, shape, monkeypatch):
    if backend.interpret:  # The other tests have few rows for their multiprocessors.
        monkeypatch.setattr("jaxgen_kernels.mosaic.launch.processors", lambda: 3)
    rng = np.random.default_rng(0)
    logits = create_logits(rng, *shape)
    edits, filters, uniform = create_operands(rng, logits)
    sampled = jax.device_get(ranking.sample_tokens(logits, edits, filters, uniform, backend))
    assert sampled.is_valid.all()
    for row, (token, logprob, filtered_logprob, _) in enumerate(zip(*sampled, strict=True)):
        expected = log_softmax(np.float64(logits[row]))[token]
        np.testing.assert_allclose(logprob, expected, rtol=1e-6, atol=1e-5)
        edited = edit_row(logits, edits, row)
        if uniform[row] < 0:
            assert (token, filtered_logprob) == (edited.argmax(), 0)
            continue
        distributions = list_distributions(edited, *(array[row] for array in filters))
        assert any(is_consistent(x, uniform[row], token, filtered_logprob) for x in distributions)
    if ON_GPU:  # A missing barrier would show here.
        repeated = ranking.sample_tokens(logits, edits, filters, uniform, backend)
        jax.tree.map(np.testing.assert_array_equal, repeated, sampled)


def test_top_p_ignores_the_ties_that_top_k_removed(backend):
    logits, ones = np.zeros((6, 601), np.float32), np.ones(6, np.float32)
    top_k, top_p = np.int32([1, 3, 3, 5, 10, 599]), np.float32([0.9, 0.5, 0.9, 0.5, 0.75, 0.9])
    filters, mask = Filters(ones, top_k, top_p, -np.inf * ones), np.ones(logits.shape, bool)
    sampled = ranking.sample_tokens(logits, LogitEdits(mask), filters, 0.9999 * ones, backend)
    assert sampled.token.tolist() == [0, 1, 2, 2, 7, 539]


def test_invalid_rows_are_flagged(backend):
    logits = np.float32(np.random.default_rng(0).normal(size=(6, 601)))
    logits[0, 3], logits[1, 600], logits[2], logits[4, 9] = np.nan, np.inf, -np.inf, np.nan
    mask = np.ones(logits.shape, bool)
    mask[3], mask[4, 9] = False, False  # A masked NaN still makes the model's logprob undefined.
    ones = np.ones(6, np.float32)
    filters = Filters(ones, np.int32(3 * ones), 0 * ones, -np.inf * ones)
    sampled = ranking.sample_tokens(logits, LogitEdits(mask), filters, ones / 2, backend)
    assert sampled.is_valid.tolist() == [False] * 5 + [True]
    assert sampled.token[5] == logits[5].argmax()
    assert np.all((sampled.token >= 0) & (sampled.token < 601))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_top_logprobs_match_a_sort(backend, shape):
    logits = create_logits(np.random.default_rng(1), 11, shape[1])
    logits[4] += 0  # `lax.top_k` ranks 0 before -0.
    tokens, logprobs = ranking.compute_top_logprobs(logits, 20, np.arange(11) < 10, backend)
    expected = np.argsort(-logits[:10], axis=1, kind="stable")[:, :20]
    np.testing.assert_array_equal(tokens[:10], expected)
    expected_logprobs = np.take_along_axis(log_softmax(np.float64(logits[:10]), 1), expected, 1)
    np.testing.assert_allclose(logprobs[:10], expected_logprobs, rtol=1e-6, atol=1e-5)


def test_the_self_test_accepts_a_correct_kernel(backend):
    assert measure_ranking_error(backend, 700) < 1e-5


def test_a_kernel_that_fails_its_self_test_is_not_selected(monkeypatch, tmp_path):
    def ignore_edits(logits, edits, filters, uniform, backend):
        return stages.sample_tokens(logits, LogitEdits(), filters, uniform)

    monkeypatch.setenv("JAXGEN_CACHE", str(tmp_path))
    monkeypatch.setattr(ranking, "sample_tokens", ignore_edits)
    monkeypatch.setattr(
        ranking,
        "compute_top_logprobs",
        lambda x, n, rows, _: stages.compute_top_logprobs(n, x, rows),
    )
    monkeypatch.setattr(dispatch, "_rejected_ranking_backends", set())
    monkeypatch.setattr(jax, "clear_caches", lambda: None)
    device = jax.devices()[0]
    monkeypatch.setattr(jax, "local_devices", lambda: [SimpleNamespace(platform="gpu")])
    monkeypatch.setattr(dispatch, "backend_for", lambda _: GPU)
    assert dispatch.get_ranking_backend() == GPU
    with pytest.warns(KernelWarning, match="sampling kernel disagrees"):
        KernelSelfTest(device).check_ranking(700)
    assert dispatch.get_ranking_backend() == REFERENCE
