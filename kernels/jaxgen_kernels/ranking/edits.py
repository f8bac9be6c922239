"""`LogitEdits` in plain JAX: gathers and scatters at the listed tokens, with no count table."""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxgen_kernels.ranking.operands import LogitEdits, Penalties
from jaxgen_kernels.ranking.reference import Logits

_LENGTH_BUCKETS = (512, 4096, 32768)
_DROP_INVALID: dict[str, Any] = {"mode": "drop", "wrap_negative_indices": False}


def apply_edits(logits: Logits, edits: LogitEdits, *, use_conditional: bool = True) -> Logits:
    """Without `use_conditional`, penalties read the token buffer's whole capacity."""
    if edits.penalties is None:
        return _apply_edits(edits, 0, logits)
    capacity = edits.penalties.tokens.shape[1]
    if not use_conditional:
        return _apply_edits(edits, capacity, logits)
    # Each branch applies all the edits, since XLA copies an operand that a branch modifies.
    sizes = [0, *(size for size in _LENGTH_BUCKETS if size < capacity)]
    branches = [partial(_apply_edits, edits, size) for size in (*sizes, capacity)]
    bucket = jnp.sum(edits.penalties.stops.max() > jnp.array(sizes))
    edited: Logits = lax.switch(bucket, branches, logits)
    return edited


def preserves_best_token(edits: LogitEdits, best: Int[Array, " rows"]) -> Bool[Array, " rows"]:
    """Whether the row's only edits are bans, and `best` is not among them."""
    is_preserved = jnp.ones_like(best, bool)
    if edits.mask is not None:
        is_preserved &= edits.mask[jnp.arange(len(best)) % len(edits.mask), best]
    if edits.bias is not None:
        is_preserved &= (edits.bias.tokens < 0).all(1)
    if edits.penalties is not None:
        is_preserved &= edits.penalties.stops == 0
    for tokens in edits.banned_tokens, edits.padding_tokens:
        if tokens is not None:
            is_preserved &= (tokens != best[:, None]).all(1)
    return is_preserved


def penalize_logit(
    logit: Float[Array, "*shape"],
    output_count: Float[Array, "*shape"] | Int[Array, "*shape"],
    repetition: Float[Array, "*#shape"],
    frequency: Float[Array, "*#shape"],
    presence: Float[Array, "*#shape"],
) -> Float[Array, "*shape"]:
    """The logit of a token that is in the window, `output_count` times in its output part."""
    logit = jnp.where(logit > 0, logit / repetition, logit * repetition)
    # Selecting the product prevents a fused multiply-add, which XLA would use, with different
    # rounding, for some row counts only.
    logit -= jnp.where(output_count > 0, output_count.astype(jnp.float32) * frequency, 0)
    return logit - jnp.where(output_count > 0, presence, 0)


def _apply_edits(edits: LogitEdits, history_size: int, logits: Logits) -> Logits:
    rows = jnp.arange(len(logits))[:, None]
    if edits.mask is not None:
        logits = jnp.where(edits.mask, logits, -jnp.inf)
    if edits.bias is not None:
        logits = logits.at[rows, edits.bias.tokens].add(edits.bias.values, **_DROP_INVALID)
    if edits.penalties is not None and history_size:
        logits = _apply_penalties(edits.penalties, history_size, logits)
    if edits.banned_tokens is not None:
        logits = logits.at[rows, edits.banned_tokens].set(-jnp.inf, **_DROP_INVALID)
    if edits.padding_tokens is not None:
        logits = logits.at[:, edits.padding_tokens].set(-jnp.inf)
    return logits


def _apply_penalties(penalties: Penalties, size: int, logits: Logits) -> Logits:
    """Reads the first `size` positions of the token buffer."""
    positions = jnp.arange(size)
    is_counted = (positions >= penalties.starts[:, None]) & (positions < penalties.stops[:, None])
    tokens = jnp.where(is_counted, penalties.tokens[penalties.row_indices, :size], -1)
    indices = jnp.arange(len(logits))[:, None], tokens
    is_output = positions >= penalties.prompt_lengths[:, None]

    # The logits that are about to be overwritten serve as their own tokens' counters.
    # The barrier keeps XLA from delaying the gather, for which it would copy the logits.
    original, logits = lax.optimization_barrier((logits.at[indices].get(mode="clip"), logits))
    logits = logits.at[indices].set(0, **_DROP_INVALID)
    logits = logits.at[indices].add(is_output.astype(logits.dtype), **_DROP_INVALID)
    counts = lax.stop_gradient(logits.at[indices].get(mode="clip"))
    strengths = penalties.repetition, penalties.frequency, penalties.presence
    penalized = penalize_logit(original, counts, *(x[:, None] for x in strengths))
    return logits.at[indices].set(penalized, **_DROP_INVALID)
