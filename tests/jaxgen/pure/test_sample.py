import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import jaxgen
from jaxgen import Finish, History, Sampling, Settings
from jaxgen.pure.penalties import build_edits
from jaxgen_kernels import ranking

P = np.log([0.5, 0.3, 0.15, 0.05])
KEY = jax.random.key(0)


def history(prompt=(), output=(), rows=1, capacity=8):
    tokens = np.zeros((rows, capacity), np.int32)
    tokens[:, : len(prompt) + len(output)] = [*prompt, *output]
    return History(tokens, np.full(rows, len(prompt) + len(output)), np.full(rows, len(prompt)))


@jax.jit
def adjusted(logits, settings, seen):
    return ranking.apply_edits(logits, build_edits(logits, settings, seen, None))


def draws(logits, rows=2000, **fields):
    tiled = np.tile(np.float32(logits), (rows, 1))
    return jaxgen.sample(tiled, Settings.of(Sampling(**fields)), history(rows=rows), KEY)


@pytest.mark.parametrize(
    ("logits", "prompt", "output", "fields", "expected"),
    [
        ([2, -2, 1], [0, 1, 1], [0, 0], {"repetition_penalty": 2}, [1, -4, 1]),
        (
            [2, 1, 0],
            [],
            [0, 0, 1],
            {"frequency_penalty": 0.5, "presence_penalty": 0.25},
            [0.75, 0.25, 0],
        ),
        ([2, 1, 0], [0, 0, 1], [], {"frequency_penalty": 0.5, "presence_penalty": 0.25}, [2, 1, 0]),
        ([2, 2, 2], [2], [], {"repetition_penalty": 2}, [2, 2, 1]),  # padding is 0, and unseen
        ([2, 2, 2], [0], [1, 2], {"repetition_penalty": 2, "penalty_window": 2}, [2, 1, 1]),
        (
            [1, 1, 1],
            [],
            [0],
            {"logit_bias": {0: -3}, "repetition_penalty": 2, "presence_penalty": 1},
            [-5, 1, 1],
        ),
        ([1, 1, 1], [], [0], {"min_tokens": 2, "stop_tokens": [1]}, [1, -np.inf, 1]),
        ([1, 1, 1], [], [0, 0], {"min_tokens": 2, "stop_tokens": [1]}, [1, 1, 1]),
    ],
)
def test_adjustments(logits, prompt, output, fields, expected):
    settings = Settings.of(Sampling(**fields))
    assert adjusted(np.float32([logits]), settings, history(prompt, output))[0].tolist() == expected


def test_neutral_values_change_no_bit_even_beside_a_row_that_has_penalties():
    logits = np.float32(np.random.default_rng(0).normal(size=(2, 9)))
    logits[0, :3] = -0.0, -np.inf, 1e-30
    settings = Settings.of([Sampling.neutral(), Sampling(repetition_penalty=2, presence_penalty=1)])
    after = adjusted(logits, settings, history([0, 1], [0, 2, 3, 3], rows=2))
    assert np.asarray(after[0]).tobytes() == logits[0].tobytes()


@pytest.mark.parametrize(
    ("logits", "fields", "kept"),
    [
        (P, {"top_p": 0.6}, {0, 1}),
        (np.log([0.5, 0.25, 0.125, 0.125]), {"top_p": 0.75}, {0, 1}),
        (np.log([0.5, 0.25, 0.125, 0.125]) + 10, {"top_p": 0.75}, {0, 1}),
        (P, {"temperature": 0.5, "top_p": 0.9}, {0, 1}),
        (P, {"top_k": 2, "top_p": 0.6}, {0}),
        (P, {"top_p": 0.82, "min_p": 0.2}, {0, 1, 2}),
        (P, {"min_p": 0.6}, {0, 1}),
        (P, {"min_p": 1}, {0}),
        (P, {"top_p": 0}, {0}),
        (P, {"temperature": 1e-30}, {0}),
        (P, {"temperature": 1e-8, "min_p": 0.5, "top_p": 0.9}, {0}),
        (P, {"temperature": 3e38, "logit_bias": {1: -np.inf}}, {0, 2, 3}),
        ([1, 1, 1, 1], {"top_p": 0.5}, {0, 1}),
        *[(P, {"top_k": k}, {0, 1, 2, 3}) for k in (0, -1, 4, 10**12)],
    ],
)
def test_filters(logits, fields, kept):
    assert set(draws(logits, **fields).token.tolist()) == kept


def test_greedy_applies_penalties():
    settings = Settings.of(Sampling(temperature=0, repetition_penalty=2))
    assert jaxgen.sample(np.float32([[2, 1.5]]), settings, history([0]), KEY).token[0] == 1


def probabilities(logits, s, prompt, output):
    """The rules as the manual states them, in float64."""
    x = np.float64(logits)
    for token, bias in s.logit_bias.items():
        x[token] += bias
    for token in set((prompt + output)[-s.penalty_window :]):
        x[token] *= 1 / s.repetition_penalty if x[token] > 0 else s.repetition_penalty
    counts = np.bincount(output[-s.penalty_window :], minlength=len(x))
    x -= counts * s.frequency_penalty + (counts > 0) * s.presence_penalty
    if len(output) < s.min_tokens:
        x[list(s.stop_tokens)] = -np.inf
    order = np.argsort(-x, kind="stable")
    p = np.exp((x[order] - x.max()) / s.temperature)[: s.top_k or None]
    p = p[: 1 + np.searchsorted(np.cumsum(p / p.sum()), s.top_p - 1e-6)] if s.top_p < 1 else p
    p = p[p >= s.min_p * p[0]]
    return np.bincount(order[: len(p)], p / p.sum(), len(x))


def random_sampling(rng, vocab):
    fields = {
        "temperature": rng.uniform(0.2, 2),
        "top_k": rng.integers(1, vocab),
        "top_p": rng.uniform(),
        "min_p": rng.uniform() ** 4,
        "repetition_penalty": rng.uniform(0.5, 2),
        "frequency_penalty": rng.uniform(-0.3, 2),
        "presence_penalty": rng.uniform(-2, 2),
        "penalty_window": rng.integers(1, 700),
        "logit_bias": dict(zip(rng.integers(vocab, size=5), rng.normal(size=5) * 3, strict=True)),
        "min_tokens": rng.integers(900),
        "stop_tokens": rng.integers(vocab, size=90),
    }
    return Sampling.neutral(**{name: x for name, x in fields.items() if rng.random() < 0.6})


def test_equals_a_numpy_reference():
    rng, rows, vocab = np.random.default_rng(0), 200, 1003
    logits = np.float32(rng.normal(size=(rows, vocab)) * rng.uniform(0.1, 5, (rows, 1)))
    samplings = [random_sampling(rng, vocab) for _ in range(rows)]
    tokens, (starts, ends) = (
        rng.integers(vocab, size=(rows, 1100)),
        np.sort(rng.integers(1100, size=(2, rows)), 0),
    )
    drawn = jaxgen.sample(logits, Settings.of(samplings), History(tokens, ends, starts), KEY)
    for row, (token, own, logprob, error) in enumerate(zip(*jax.device_get(drawn), strict=True)):
        prompt, output, _ = map(np.ndarray.tolist, np.split(tokens[row], [starts[row], ends[row]]))
        p = probabilities(logits[row], samplings[row], prompt, output)
        uniform = jax.random.uniform(jax.random.fold_in(jax.random.fold_in(KEY, row), len(output)))
        assert (error, token) == (0, np.searchsorted(np.cumsum(p), uniform, "right"))
        assert logprob == pytest.approx(np.log(p[token]), abs=1e-4)
        assert own == pytest.approx(scipy.special.log_softmax(logits[row])[token], abs=1e-4)


@pytest.mark.parametrize("fields", [{}, {"seed": 3, "temperature": 1.5, "top_k": 30, "top_p": 0.9}])
def test_frequencies(fields):
    logits, rows = np.random.default_rng(1).normal(size=40), 20000
    p = probabilities(logits, Sampling.neutral(**fields), [], [])
    counts = np.bincount(draws(logits, rows, **fields).token, minlength=40)
    assert counts[p == 0].sum() == 0
    assert scipy.stats.chisquare(counts[p > 0], rows * p[p > 0]).pvalue > 0.001


def test_top_p_has_no_cap_on_candidates():
    drawn = draws(-np.arange(50000) * 1e-6, rows=4, top_p=0.9)
    np.testing.assert_allclose(drawn.drawn_logprob, -np.log(45000), atol=0.03)


def test_draws_differ_from_step_to_step():
    seen = History(np.zeros((50, 64), int), np.arange(50), np.zeros(50, int))
    settings = Settings.of([Sampling(seed=1)] * 50)
    assert len(set(jaxgen.sample(np.zeros((50, 1000)), settings, seen, KEY).token.tolist())) > 45


def test_padding_of_the_head_is_never_drawn():
    settings = Settings.of(Sampling(temperature=0), vocab_size=3)
    assert jaxgen.sample(np.float32([[0, 1, 0, 9]]), settings, history(), KEY).token[0] == 1


def test_a_bad_row_gets_a_code_and_spares_the_others():
    @jax.jit
    def run(logits, penalty, top_p):
        settings = Settings.of(Sampling(top_k=1)).set(repetition_penalty=penalty, top_p=top_p)
        return jaxgen.sample(logits, settings, history(rows=6), KEY)

    logits = np.float32([P, P, P, [0, np.nan, 0, 0], [np.inf, 0, 0, 0], [-np.inf] * 4])
    drawn = run(logits, jnp.ones(6).at[1].set(0), jnp.ones(6).at[2].set(np.nan))
    assert drawn.error.tolist() == [0] + [Finish.BAD_SETTINGS] * 2 + [Finish.BAD_LOGITS] * 3
    assert drawn.token.tolist() == [0] + [-1] * 5


def test_a_processor_runs_after_the_penalties_and_before_the_filters():
    def reverse(logits, _):
        return logits[:, ::-1]

    settings = Settings.of(Sampling(top_k=1, logit_bias={1: 5}))
    assert jaxgen.sample(P[None], settings, history(), KEY, processor=reverse).token[0] == 2


def test_a_traced_count_is_never_rounded():
    settings = Settings.of(Sampling()).set(top_k=jnp.array([2, np.nan, -1.5, 0.5]))
    assert settings.for_rows(4).are_valid().tolist() == [True, False, False, False]


def test_logprob_is_differentiable():
    logits = np.float32(np.random.default_rng(0).normal(size=(1, 600)))
    history, key = jaxgen.History.of(np.int32([[1]]), np.int32([1])), jax.random.key(0)
    settings = jaxgen.Settings.of(jaxgen.Sampling(temperature=0))
    gradient = jax.grad(lambda x: jaxgen.sample(x, settings, history, key).logprob[0])(logits)
    expected = (logits == logits.max()) - jax.nn.softmax(logits)
    np.testing.assert_allclose(gradient, expected, atol=1e-6)


def test_row_indices_select_rows_of_the_token_buffer():
    rng = np.random.default_rng(0)
    tokens, logits = rng.integers(20, size=(3, 12)), np.float32(rng.normal(size=(4, 20)))
    row_indices, lengths, prompt_lengths = np.int32([[2, 0, 2, 1], [5, 12, 6, 9], [1, 2, 1, 3]])
    settings = Settings.of(Sampling(frequency_penalty=1, stop_tokens=[tokens[2, 5]]))

    def sample_and_stop(history):
        return jaxgen.sample(logits, settings, history, KEY), jaxgen.stop_mask(history, settings)

    actual = sample_and_stop(History(tokens, lengths, prompt_lengths, row_indices))
    expected = sample_and_stop(History(tokens[row_indices], lengths, prompt_lengths))
    jax.tree.map(np.testing.assert_array_equal, actual, expected)
    assert actual[1].mask[2]


@pytest.mark.parametrize(
    ("fields", "mask", "expected"),
    [
        ({}, [True, False, True, True], 0),
        ({}, [False, True, True, True], 1),
        ({"min_tokens": 1, "stop_tokens": [1]}, [True] * 4, 0),
        ({"min_tokens": 1, "stop_tokens": [0]}, [True] * 4, 1),
        ({"logit_bias": {3: 9}}, [True] * 4, 3),
    ],
)
def test_a_greedy_batch_skips_no_edit_that_changes_its_token(fields, mask, expected):
    settings = Settings.of(Sampling(temperature=0, **fields))
    sampled = jaxgen.sample(P[None], settings, history(), KEY, mask=np.array(mask))
    assert (sampled.token[0], sampled.drawn_logprob[0]) == (expected, 0)
    assert sampled.logprob[0] == pytest.approx(P[expected])
