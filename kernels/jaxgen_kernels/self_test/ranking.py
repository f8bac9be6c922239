"""The self-test of the GPU sampler, against a NumPy sort, which needs no compilation."""

import itertools
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgen_kernels import ranking
from jaxgen_kernels.backend import Backend

_ROW_COUNT, _TOP_COUNT, _HISTORY_LENGTH = 8, 4, 2000
_LARGE_BATCH_COPIES = 40
"""Over two rows per multiprocessor, so that each block reuses its scratch memory."""


def measure_ranking_error(backend: Backend, vocab_size: int) -> float:
    """The largest absolute error of a logprob or of the CDF. Infinite if a top token is wrong."""
    rng = np.random.default_rng(0)
    logits = rng.standard_normal((_ROW_COUNT, vocab_size), np.float32) * 4
    tokens = rng.integers(vocab_size, size=(_ROW_COUNT, _HISTORY_LENGTH), dtype=np.int32)
    tokens[:, -2:] = logits.argmax(1)[:, None]  # So that the penalty changes the result.
    rows, ones = np.arange(_ROW_COUNT, dtype=np.int32), np.ones(_ROW_COUNT, np.float32)
    zeros, stops = np.zeros_like(rows), rows % 2 * _HISTORY_LENGTH
    penalties = tokens, rows, zeros, stops, zeros, ones, ones, 0 * ones  # A frequency penalty of 1.
    top_k = np.array([0, 0, 40, 40] * 2, np.int32)
    top_p = np.array([1] * 4 + [0.9] * 4, np.float32)
    filters = ones, top_k, top_p, -np.inf * ones
    uniform = rng.random(_ROW_COUNT, np.float32)
    top_count = min(_TOP_COUNT, vocab_size)

    @partial(jax.jit, static_argnums=0)
    def run_kernels(copies: int, *operands: Any) -> Any:
        """Returns the results for the last copy of the rows."""
        logits, penalties, filters, uniform = jax.tree.map(
            lambda array: jnp.concatenate([array] * copies), operands
        )
        edits = ranking.LogitEdits(penalties=ranking.Penalties(*penalties))
        sampled = ranking.sample_tokens(logits, edits, ranking.Filters(*filters), uniform, backend)
        top = ranking.compute_top_logprobs(logits, top_count, uniform >= 0, backend)
        return jax.tree.map(lambda array: array[-_ROW_COUNT:], (sampled, top))

    results = [
        jax.device_get(run_kernels(copies, logits, penalties, filters, uniform))
        for copies in ((1,) if backend.interpret else (1, _LARGE_BATCH_COPIES))
    ]
    errors = []
    for row, (sampled, (top_tokens, top_logprobs)) in itertools.product(rows, results):
        token, raw = sampled.token[row], logits[row].astype(np.float64)
        counts = np.bincount(tokens[row], minlength=vocab_size) * (row % 2)
        probabilities = _filter_probabilities(raw - counts, top_k[row], top_p[row])
        logprobs, cdf = raw - np.logaddexp.reduce(raw), np.cumsum(probabilities)
        expected_top = np.argsort(-raw, kind="stable")[:top_count]
        if not (sampled.is_valid[row] and np.array_equal(top_tokens[row], expected_top)):
            return np.inf
        errors += [
            abs(sampled.logprob[row] - logprobs[token]),
            abs(sampled.filtered_logprob[row] - np.log(probabilities[token] + 1e-30)),
            np.abs(top_logprobs[row] - logprobs[expected_top]).max(),
            max(uniform[row] - cdf[token], cdf[token] - probabilities[token] - uniform[row]),
        ]
    return float(np.max(errors))


def _filter_probabilities(logits: np.ndarray, top_k: int, top_p: float) -> np.ndarray:
    order = np.argsort(-logits, kind="stable")[: top_k or None]
    weights = np.exp(logits[order] - logits.max())
    weights = weights[: np.searchsorted(np.cumsum(weights), top_p * weights.sum()) + 1]
    return np.bincount(order[: len(weights)], weights / weights.sum(), len(logits))
