"""How likely given tokens are. Logits exist for one block of tokens at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxgen.pure.forward import new_cache
from jaxgen.pure.rows import check_rows
from jaxgen_kernels import ranking
from jaxgen_kernels.batch import Batch
from jaxgen_kernels.padding import widened
from jaxgen_kernels.ranking import Logits
from jaxgen_kernels.transforms import varying, varying_axes
from jaxgen_models.decoder import Hidden, decoder, unembed
from jaxgen_models.hooks import Hooks, Replacements
from jaxgen_models.sharding.spmd import for_any_axis_type, over_rows
from jaxgen_models.weights import Model, check_model

_BLOCK = 128
"""Larger ones cost more in fresh memory than they save in reading the output head."""


def token_logprobs(
    model: Model,
    tokens: Int[Array, "rows length"],
    lengths: Int[Array, " rows"] | None = None,
    *,
    mask: Bool[Array, "rows length"] | None = None,
    hooks: Replacements | None = None,
    remat: bool = False,
) -> Float[Array, "rows length"]:
    """The log-probability of each token, given those before it in its row. It is differentiable.

    A row's first token, its padding, and tokens where `mask` is false get 0, and skip the output
    head. A length out of range, or an unknown id, gives NaN. With `remat`, the way back computes
    each layer again, in place of keeping its activations.
    """
    check_model(model)
    check_rows(tokens, lengths)
    if mask is not None and jnp.shape(mask) != tokens.shape:
        raise ValueError(
            f"mask must have the shape of tokens, {tokens.shape}, not {jnp.shape(mask)}."
        )
    scores: Array = _score(model, tokens, lengths, mask, Hooks.of(model.config, hooks), remat=remat)
    return scores


@partial(jax.jit, static_argnames="remat")
@for_any_axis_type
def _score(
    model: Model,
    tokens: Int[Array, "rows length"],
    lengths: Int[Array, " rows"] | None,
    mask: Bool[Array, "rows length"] | None,
    hooks: Hooks,
    remat: bool,
) -> Float[Array, "rows length"]:
    return over_rows(model, partial(_score_rows, remat), (tokens, lengths, mask), hooks)


def _score_rows(remat: bool, model: Model, own: Any, hooks: Hooks) -> Float[Array, "rows length"]:
    tokens, lengths, mask = own
    (rows, length), tokens = tokens.shape, tokens.astype(jnp.int32)
    lengths = jnp.full(rows, length) if lengths is None else lengths
    fits = (lengths >= 0) & (lengths <= length)
    lengths = jnp.where(fits, lengths, 0).astype(jnp.int32)

    cache = varying(new_cache(model, rows, length), varying_axes((model, tokens, lengths)))
    batch = Batch.of(cache.lengths, lengths, cache.page_table, tokens.size)
    flat = jnp.where(batch.is_live, tokens[batch.rows, batch.positions], 0)
    hidden, _, _ = decoder(model, flat, batch, cache.pages, hooks=hooks, remat=remat)

    columns = jnp.arange(length)
    wanted = (columns > 0) & (columns < lengths[:, None])
    wanted = wanted if mask is None else wanted & mask.astype(bool)
    row, column = jnp.nonzero(wanted, size=tokens.size, fill_value=(rows, 0))
    before = hidden[batch.starts[row] + column - 1]
    found = target_logprobs(model, before, tokens[row, column], wanted.sum())
    scores = jnp.zeros(tokens.shape, jnp.float32).at[row, column].set(found, mode="drop")
    return jnp.where(fits[:, None], scores, jnp.nan)


def target_logprobs(
    model: Model, hidden: Hidden, targets: Int[Array, " tokens"], live: Int[Array, ""]
) -> Float[Array, " tokens"]:
    """The log-probability that each of the first `live` targets follows its hidden state, or 0."""
    is_live = jnp.arange(len(targets)) < live
    # Padding may hold NaN, which would reach the gradient.
    operands = is_live, jnp.where(is_live[:, None], hidden, 0), jnp.where(is_live, targets, 0)
    scores: Array = _scores(model, *varying(operands, varying_axes((model, operands))))
    return scores


def _score_block(model: Model, is_live: Array, hidden: Hidden, targets: Array) -> Array:
    return jnp.where(is_live, _logprobs(unembed(model, hidden), targets), 0)


def _in_blocks[Result](function: Callable[..., Result], *operands: Array) -> Result:
    """`function` of each block whose first token is live, and zeros for the others."""
    tokens = len(operands[0])
    blocks = -(-tokens // _BLOCK)
    size = -(-tokens // blocks)

    def skip(*block: Array) -> Result:
        zeros: Result = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *block))
        return varying(zeros, varying_axes(block))

    # Without the checkpoint, the way back would keep every block's logits.
    one = jax.checkpoint(lambda it: lax.cond(it[0][0], function, skip, *it), prevent_cse=False)
    cut = [widened(x, blocks * size, 0).reshape(blocks, size, *x.shape[1:]) for x in operands]
    joined: Result = jax.tree.map(lambda x: lax.collapse(x, 0, 2)[:tokens], lax.map(one, cut))
    return joined


@jax.custom_vjp
def _scores(model: Model, is_live: Array, hidden: Hidden, targets: Array) -> Array:
    return _in_blocks(partial(_score_block, model), is_live, hidden, targets)


def _scores_and_slopes(model: Model, *operands: Array) -> tuple[Array, Any]:
    """A score depends on one hidden state, so its slope is found now, while the logits exist."""

    def both(is_live: Array, hidden: Hidden, targets: Array) -> tuple[Array, Hidden]:
        scores, back = jax.vjp(lambda it: _score_block(model, is_live, it, targets), hidden)
        return scores, back(jnp.ones_like(scores))[0]

    scores, slopes = _in_blocks(both, *operands)
    return scores, (model, operands, slopes)


def _backward(kept: Any, cotangent: Array) -> tuple[Any, ...]:
    """Only a gradient of the head or its norm, if one is wanted, computes the logits again."""
    model, operands, slopes = kept
    _, back = jax.vjp(lambda model: _in_blocks(partial(_score_block, model), *operands), model)
    return *back(cotangent), None, cotangent[:, None] * slopes, None


_scores.defvjp(_scores_and_slopes, _backward)


def likelihood(
    logits: Logits, targets: Int[Array, " rows"]
) -> tuple[Float[Array, " rows"], ranking.Summary]:
    """Each target's log-probability, NaN for an unknown id; and the summary that it came from."""
    place, summary = (jnp.arange(len(logits)), targets), ranking.summarize(logits)
    logit = logits.at[place].get(mode="fill", wrap_negative_indices=False)
    return logit - summary.peak - summary.log_total, summary


@jax.custom_jvp
def _logprobs(logits: Logits, targets: Int[Array, " rows"]) -> Float[Array, " rows"]:
    return likelihood(logits, targets)[0]


@_logprobs.defjvp
def _slope(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """One pass over the logits, where the derivatives of the peak and the sum take several."""
    (logits, targets), (logprobs, summary) = primals, likelihood(*primals)
    shares = jnp.exp(logits - (summary.peak + summary.log_total)[:, None])
    return logprobs, ((jax.nn.one_hot(targets, logits.shape[1]) - shares) * tangents[0]).sum(1)
