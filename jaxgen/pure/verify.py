"""The second half of the step: samples, verifies draft tokens and applies the stop mask.

A plain step is the case of one position and no draft token.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxgen.finish import Finish
from jaxgen.pure.rows import NOTHING, History
from jaxgen.pure.sample import Processor, sample
from jaxgen.pure.state import DecodeState, StepOutput, StepShape, TokenMasks
from jaxgen.pure.stop import stop_mask
from jaxgen_kernels import ranking
from jaxgen_kernels.transforms import varying, varying_axes
from jaxgen_models.weights import Model

_Carry = tuple[Array, Array, DecodeState, StepOutput]


def verify_positions(
    model: Model,
    shape: StepShape,
    processor: Processor | None,
    slots: Int[Array, " seqs"],
    state: DecodeState,
    logits: Float[Array, "positions*seqs vocab"],
    is_ready: Bool[Array, " seqs"],
    draft_tokens: Int[Array, "positions seqs"],
) -> tuple[DecodeState, StepOutput, Bool[Array, " seqs"]]:
    """Samples consecutive positions at once, and appends the valid tokens.

    A position is valid if each earlier one sampled its draft token, which the history already
    holds, and did not end the sequence. Plain decoding would therefore sample the same token.
    Also returns which sequences accepted every one of `draft_tokens`.
    """
    grid, lengths = draft_tokens.shape, state.history.lengths[slots]
    row_slots = jnp.tile(slots, grid[0])
    row_lengths = (lengths + jnp.arange(grid[0], dtype=jnp.int32)[:, None]).ravel()

    def propagate_validity(is_accepted: Bool[Array, " rows"]) -> Bool[Array, " rows"]:
        conditions = jnp.concatenate([is_ready[None], is_accepted.reshape(grid)[:-1]])
        is_later = jnp.arange(grid[0])[:, None] < jnp.arange(grid[0])
        return (conditions | is_later[..., None]).all(1).ravel()

    has_logits = propagate_validity(draft_tokens.ravel() != NOTHING)
    settings = state.settings.map(lambda array: array[row_slots])
    # Greedy sampling is the cheapest for the rows whose result is discarded.
    settings = settings.set(temperature=jnp.where(has_logits, settings["temperature"], 0))
    mask = _unpack_masks(model, state.masks, row_slots)
    history = _select_history(state, row_slots, row_lengths)
    keys = state.keys[row_slots]
    sampled = sample(logits, settings, history, keys, mask=mask, processor=processor)

    is_sampled = sampled.error == 0
    is_accepted = is_sampled & (sampled.token == draft_tokens.ravel())
    is_written = propagate_validity(is_accepted) & is_sampled
    state = state.write_tokens(row_slots, row_lengths, sampled.token, is_written)
    new_lengths = row_lengths + is_sampled
    history = _select_history(state, row_slots, new_lengths)
    stopped = stop_mask(history, settings, model.config.context_length)
    finish = jnp.where(is_sampled, stopped.finish, sampled.error)
    is_outdated = model.config.outdates_cache(row_lengths, new_lengths)
    is_accepted &= (finish == Finish.RUNNING) & ~is_outdated
    is_valid = propagate_validity(is_accepted)

    last_positions = jnp.maximum(is_valid.reshape(grid).sum(0) - 1, 0)
    last_rows = last_positions * grid[1] + jnp.arange(grid[1])
    changed_slots = jnp.where(is_ready, slots, len(state.finish))

    def update_slots(array: Int[Array, " slots"], values: Int[Array, " rows"]) -> Array:
        return array.at[changed_slots].set(values[last_rows], mode="drop")

    state = state.replace(
        history=state.history.replace(lengths=update_slots(state.history.lengths, new_lengths)),
        finish=update_slots(state.finish, finish),
        cached_lengths=update_slots(state.cached_lengths, jnp.where(is_outdated, 0, row_lengths)),
    )
    has_top = is_valid & (settings["logprobs"] > 0)
    top_tokens, top_logprobs = ranking.compute_top_logprobs(logits, shape.num_top_logprobs, has_top)
    gain = jnp.zeros(len(logits), jnp.float32)
    output = StepOutput(is_valid, row_slots, sampled, finish, top_tokens, top_logprobs, gain)
    return state, output, (is_valid & is_accepted).reshape(grid)[-1]


def verify_sequentially(
    model: Model,
    shape: StepShape,
    processor: Processor | None,
    slots: Int[Array, " seqs"],
    state: DecodeState,
    logits: Float[Array, "tokens vocab"],
    indices: Int[Array, "positions seqs"],
    is_ready: Bool[Array, " seqs"],
    draft_tokens: Int[Array, "positions seqs"],
) -> tuple[DecodeState, StepOutput]:
    """Samples a position at a time, so that a CPU spends nothing on those after a rejection."""

    def verify_position(carry: _Carry) -> _Carry:
        position, is_ready, state, outputs = carry
        operands = logits[indices[position]], is_ready, draft_tokens[position][None]
        state, output, is_ready = verify_positions(model, shape, processor, slots, state, *operands)
        return position + 1, is_ready, state, outputs.write_output(position, output)

    outputs = StepOutput.create_buffer(len(indices), shape.num_seqs, shape.num_top_logprobs)
    carry = jnp.int32(0), is_ready, state.replace(cache=()), outputs
    carry = varying(carry, varying_axes((carry, logits)))
    *_, verified, outputs = lax.while_loop(lambda carry: carry[1].any(), verify_position, carry)
    return verified.replace(cache=state.cache), outputs.flatten_steps()


def _select_history(
    state: DecodeState, slots: Int[Array, " rows"], lengths: Int[Array, " rows"]
) -> History:
    return History(state.history.tokens, lengths, state.history.prompt_lengths[slots], slots)


def _unpack_masks(
    model: Model, masks: TokenMasks | None, slots: Int[Array, " rows"]
) -> Bool[Array, "rows vocab"] | None:
    if masks is None:
        return None
    if model.kernels.platform != "cpu":
        return masks.unpack_rows(slots)
    mask: Array = lax.cond(
        masks.is_enabled.any(),
        lambda: masks.unpack_rows(slots),
        lambda: jnp.ones((len(slots), 8 * masks.bits.shape[1]), bool),
    )
    return mask
