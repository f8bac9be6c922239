"""The ranking operations in plain `jax.numpy`. TPUs run these, so they sort nothing."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxgen_kernels.padding import widened

Logits = Float[Array, "rows vocab"]

_DIGIT_BITS = 4
"""Bits of the boundary logit that one pass over the vocabulary determines."""
_CHUNK_SIZE = 512
"""Prefix sums run over the totals of chunks and then within one, never over the vocabulary."""


class Summary(NamedTuple):
    best: Int[Array, " rows"]
    peak: Float[Array, " rows"]
    log_total: Float[Array, " rows"]
    """NaN if the row holds a NaN or +inf, or nothing but -inf."""


def summarize(logits: Logits) -> Summary:
    peak = logits.max(-1)
    log_total = jnp.log(jnp.exp(logits - peak[:, None]).sum(-1))
    return Summary(logits.argmax(-1).astype(jnp.int32), peak, log_total)


def keep_count(logits: Logits, count: Int[Array, " rows"]) -> Logits:
    """Sets all but the first `count` tokens to -inf. A count under 1 leaves the row unchanged."""

    def cut() -> Bool[Array, "rows vocab"]:
        return _leading(logits, jnp.ones_like(logits), count.astype(jnp.float32))

    return _keep(logits, (count > 0) & (count < logits.shape[-1]), cut)


def keep_mass(logits: Logits, share: Float[Array, " rows"]) -> Logits:
    """Keeps the fewest leading tokens, at least one, whose probabilities add up to `share`.

    The others become -inf. A share of 1 or more leaves the row unchanged.
    """

    def cut() -> Bool[Array, "rows vocab"]:
        weights = _weights(logits)
        return _leading(logits, weights, jnp.maximum(share * weights.sum(-1), 1))

    return _keep(logits, share < 1, cut)


def draw(
    logits: Logits, uniform: Float[Array, " rows"]
) -> tuple[Int[Array, " rows"], Float[Array, " rows"]]:
    """The token at which the CDF exceeds `uniform`, and its logprob.

    A negative `uniform` selects the first-ranked token instead, with a logprob of 0.
    """
    weights = _weights(logits)
    total = weights.sum(-1)
    token = jnp.where(uniform < 0, logits.argmax(-1), _find_token(weights, uniform * total))
    logit = jnp.take_along_axis(logits, token[:, None], -1)[:, 0]
    logprob = logit - logits.max(-1) - jnp.log(total)
    return token.astype(jnp.int32), jnp.where(uniform < 0, 0, logprob)


def _find_token(
    weights: Float[Array, "rows vocab"], target: Float[Array, " rows"]
) -> Int[Array, " rows"]:
    """The token at which the running sum of `weights` exceeds `target`, or the last with weight."""
    row_count, vocab_size = weights.shape
    padded_size = -(-vocab_size // _CHUNK_SIZE) * _CHUNK_SIZE
    chunks = widened(weights, padded_size, axis=1).reshape(row_count, -1, _CHUNK_SIZE)
    chunk, remainder = _find_crossing(chunks.sum(-1), target)
    offset, _ = _find_crossing(chunks[jnp.arange(row_count), chunk], remainder)
    return chunk * _CHUNK_SIZE + offset


def _find_crossing(
    weights: Float[Array, "rows entries"], target: Float[Array, " rows"]
) -> tuple[Int[Array, " rows"], Float[Array, " rows"]]:
    """As `_find_token`, by one prefix sum. Also returns the rest of `target` at that entry."""
    preceding = jnp.cumsum(jnp.pad(weights[:, :-1], ((0, 0), (1, 0))), -1)
    # A parallel prefix sum is not exactly monotonic, so only entries with weight are candidates.
    is_candidate = (weights > 0) & (preceding <= target[:, None])
    index = jnp.where(is_candidate, jnp.arange(weights.shape[1]), 0).max(-1)
    return index, target - jnp.take_along_axis(preceding, index[:, None], -1)[:, 0]


def _weights(logits: Logits) -> Float[Array, "rows vocab"]:
    return jnp.exp(logits - logits.max(-1, keepdims=True))


def _keep(logits: Logits, active: Bool[Array, " rows"], cut: Callable[[], Array]) -> Logits:
    def filtered() -> Logits:
        return jnp.where(cut() | ~active[:, None], logits, -jnp.inf)

    kept: Logits = lax.cond(active.any(), filtered, lambda: logits)
    return kept


def _leading(
    logits: Logits, weights: Float[Array, "rows vocab"], goal: Float[Array, " rows"]
) -> Bool[Array, "rows vocab"]:
    """The fewest leading tokens whose weights reach `goal`, by a radix search for the last."""
    bits = lax.bitcast_convert_type(jnp.where(logits == 0, 0, logits), jnp.uint32)
    sign = jnp.uint32(1 << 31)
    keys = jnp.where(bits >= sign, ~bits, bits | sign)  # these order as the logits do

    def weight_where(chosen: Bool[Array, "rows vocab"]) -> Float[Array, "rows 1"]:
        return jnp.where(chosen, weights, 0).sum(-1, keepdims=True)

    goal = goal[:, None]
    boundary = jnp.zeros_like(goal, jnp.uint32)
    for shift in range(32 - _DIGIT_BITS, -1, -_DIGIT_BITS):
        trials = (
            boundary | jnp.arange(1, 1 << _DIGIT_BITS, dtype=jnp.uint32)[:, None, None] << shift
        )
        reached = jax.vmap(lambda trial: weight_where(keys >= trial) >= goal)(trials)
        boundary = jnp.where(reached, trials, boundary).max(0)

    above, tied = keys > boundary, keys == boundary
    each = jnp.where(tied, weights, 0).max(-1, keepdims=True)
    tie_count = jnp.ceil((goal - weight_where(above)) / each)[:, 0]
    last_token = _find_token(tied.astype(jnp.float32), jnp.maximum(tie_count - 1, 0))
    return above | tied & (jnp.arange(logits.shape[1]) <= last_token[:, None])
