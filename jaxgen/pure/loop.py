"""`generate`: the step in a compiled loop, with a cache of its own."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxgen.finish import Finish
from jaxgen.pure.buckets import BucketConfig
from jaxgen.pure.drafts import DraftLengthPolicy, Proposer, create_proposer
from jaxgen.pure.drafts.policy import INITIAL_BUDGET, update_budget
from jaxgen.pure.forward import new_cache
from jaxgen.pure.rows import NOTHING, History, Settings, check_rows
from jaxgen.pure.sample import Processor, row_keys
from jaxgen.pure.step import DecodeState, StepShape, step
from jaxgen.pure.stop import stop_mask
from jaxgen.schema import expect
from jaxgen_kernels.transforms import varying, varying_axes
from jaxgen_models.hooks import Hooks, Replacements
from jaxgen_models.sharding.spmd import for_any_axis_type, over_rows
from jaxgen_models.weights import Model, check_model


class Generation(NamedTuple):
    tokens: Int[Array, "rows max_tokens"]
    """The output, with the token that stopped it; -1 after that."""
    mask: Bool[Array, "rows max_tokens"]
    finish: Int[Array, " rows"]
    """A `Finish` code."""
    logprobs: Float[Array, "rows max_tokens"]
    """Under the model; 0 outside the mask."""
    drawn_logprobs: Float[Array, "rows max_tokens"]
    """Under the distribution that each token was drawn from."""


class _LoopState(NamedTuple):
    state: DecodeState
    logprobs: Float[Array, "rows max_tokens 2"]
    budget: Float[Array, ""]
    """Speculation runs while this is positive."""


def generate(
    model: Model,
    tokens: Int[Array, "rows length"],
    lengths: Int[Array, " rows"],
    settings: Settings,
    key: PRNGKeyArray,
    *,
    max_tokens: int,
    processor: Processor | None = None,
    hooks: Replacements | None = None,
    speculate: bool | None = None,
    draft_model: Model | None = None,
) -> Generation:
    """Continues right-padded prompts until every row has stopped.

    `max_tokens` sizes the result; a row's own `max_tokens` setting can end it sooner.
    `speculate` turns on speculative decoding, with `draft_model` if there is one and otherwise
    with n-gram drafts. By default it is on only if there is a `draft_model`.
    """
    check_model(model)
    check_rows(tokens, lengths)
    expect("settings", settings, Settings, "Pass what lm.settings returns.")
    if max_tokens < 1:
        raise ValueError(f"max_tokens must be at least 1, not {max_tokens}.")
    speculate = draft_model is not None if speculate is None else speculate
    expect("speculate", speculate, bool, "Pass True, False or None.")
    proposer = create_proposer(model, speculate, draft_model)
    operands = model, tokens, lengths, settings, key, Hooks.of(model.config, hooks), proposer
    generation: Generation = _generate(*operands, max_tokens=max_tokens, processor=processor)
    return generation


@partial(jax.jit, static_argnames=("max_tokens", "processor"))
@for_any_axis_type
def _generate(
    model: Model,
    tokens: Int[Array, "rows length"],
    lengths: Int[Array, " rows"],
    settings: Settings,
    key: PRNGKeyArray,
    hooks: Hooks,
    proposer: Proposer | None,
    max_tokens: int,
    processor: Processor | None,
) -> Generation:
    """Rows get their keys before they are split, so a mesh changes no sampled token."""
    settings = settings.for_rows(len(tokens))
    rows = tokens, lengths, settings.per_row, row_keys(settings, key)
    common = settings.replace(per_row={}), hooks, proposer
    return over_rows(model, partial(_run_loop, max_tokens, processor), rows, common)


def _run_loop(
    max_tokens: int,
    processor: Processor | None,
    model: Model,
    row_operands: Any,
    common: tuple[Settings, Hooks, Proposer | None],
) -> Generation:
    (tokens, lengths, per_row, keys), (settings, hooks, proposer) = row_operands, common
    (num_seqs, length), buckets = tokens.shape, BucketConfig.for_model(model)
    draft_length = DraftLengthPolicy(model, proposer).select_draft_length(num_seqs)
    proposer = proposer if draft_length else None

    def run_step(shape: StepShape, loop: _LoopState) -> _LoopState:
        state, output = step(model, loop.state, shape, processor, hooks, proposer)
        positions = jnp.arange(shape.num_outputs) // num_seqs
        columns = loop.state.history.generated[output.slot] + positions
        indices = output.slot, jnp.where(output.is_valid, columns, max_tokens)
        logprobs = jnp.stack([output.sample.logprob, output.sample.drawn_logprob], -1)
        budget = update_budget(loop.budget, output.gain.sum(), 1)
        return _LoopState(state, loop.logprobs.at[indices].set(logprobs, mode="drop"), budget)

    def run_decode(length: int, loop: _LoopState) -> _LoopState:
        """Decodes for as long as the budget calls for this draft `length`."""

        def should_continue(loop: _LoopState) -> Array:
            is_selected = jnp.where(loop.budget > 0, draft_length, 0) == length
            return is_selected & (loop.state.pending_counts.max() == 1)

        def run_stride(loop: _LoopState) -> _LoopState:
            shape = StepShape.for_decode(num_seqs, draft_length=length)
            result: _LoopState = lax.fori_loop(
                0, buckets.loop_stride, lambda _, it: run_step(shape, it), loop
            )
            return result

        return lax.while_loop(should_continue, run_stride, loop)

    def run_phases(loop: _LoopState) -> _LoopState:
        prefill = StepShape(num_seqs, num_seqs + min(num_seqs * length, buckets.chunk_sizes[-1]))
        loop = lax.while_loop(
            lambda it: it.state.pending_counts.max() > 1, partial(run_step, prefill), loop
        )
        return run_decode(0, run_decode(draft_length, loop) if draft_length else loop)

    settings = settings.replace(per_row=per_row)
    loop = _LoopState(
        _create_state(model, proposer, tokens, lengths, settings, keys, max_tokens),
        jnp.zeros((num_seqs, max_tokens, 2), jnp.float32),
        jnp.float32(INITIAL_BUDGET),
    )
    loop = varying(loop, varying_axes((model, loop, hooks, proposer)))
    # The phases repeat when speculation resumes, or when LongRoPE forces another prefill.
    state, logprobs, _ = lax.while_loop(lambda it: it.state.pending_counts.any(), run_phases, loop)

    history, columns = state.history, jnp.arange(max_tokens)
    mask = columns < history.generated[:, None]
    output = jnp.take_along_axis(history.tokens, history.prompt_lengths[:, None] + columns, 1)
    logprobs, drawn_logprobs = jnp.unstack(jnp.where(mask[..., None], logprobs, 0), axis=-1)
    return Generation(
        jnp.where(mask, output, NOTHING), mask, state.finish, logprobs, drawn_logprobs
    )


def _create_state(
    model: Model,
    proposer: Proposer | None,
    tokens: Int[Array, "rows length"],
    lengths: Int[Array, " rows"],
    settings: Settings,
    keys: PRNGKeyArray,
    max_tokens: int,
) -> DecodeState:
    (rows, length), config = tokens.shape, model.config
    history = History.of(tokens, lengths, max_tokens)
    unknown = (tokens < 0) | (tokens >= config.vocab_size)
    bad_prompt = (lengths < 1) | (lengths > min(length, config.context_length))
    bad_prompt |= (unknown & (jnp.arange(length) < lengths[:, None])).any(1)
    finish = jnp.select(
        [bad_prompt, ~settings.are_valid()],
        [int(Finish.BAD_PROMPT), int(Finish.BAD_SETTINGS)],
        stop_mask(history, settings, config.context_length).finish,
    )
    limits = {
        name: jnp.minimum(settings[name], max_tokens) for name in ("min_tokens", "max_tokens")
    }
    cache = new_cache(model, rows, length + max_tokens)
    pages = cache.pages + (proposer.create_cache(model, cache.page_table.size) if proposer else ())
    settings = settings.set(**limits)
    return DecodeState(history, settings, keys, finish, cache.lengths, cache.page_table, pages)
