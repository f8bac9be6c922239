"""The one step: forward, sample, stop mask. Every way of generating repeats it.

On a GPU it holds no conditional and no data-dependent loop, since the host would have to
read each condition. Only speculative steps, which have few sequences, gather rows of the history.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxgen.pure.drafts.cost import CostModel
from jaxgen.pure.drafts.proposer import DraftRequest, Proposer, allocate_tokens
from jaxgen.pure.rows import NO_LIMIT, NOTHING
from jaxgen.pure.sample import Processor
from jaxgen.pure.state import DecodeState, StepOutput, StepShape, TokenMasks
from jaxgen.pure.verify import verify_positions, verify_sequentially
from jaxgen_kernels.batch import Batch
from jaxgen_models.config import Config
from jaxgen_models.decoder import Hidden, decoder, unembed
from jaxgen_models.hooks import NO_HOOKS, Hooks
from jaxgen_models.weights import Model

__all__ = ["DecodeState", "StepOutput", "StepShape", "TokenMasks", "step"]


def step(
    model: Model,
    state: DecodeState,
    shape: StepShape,
    processor: Processor | None = None,
    hooks: Hooks = NO_HOOKS,
    proposer: Proposer | None = None,
) -> tuple[DecodeState, StepOutput]:
    """Runs pending tokens through the model, and samples for each sequence that has none left.

    With a `shape.draft_length`, it also verifies the draft tokens of `proposer`.
    """
    slots, counts = _select_slots(state.pending_counts, shape)
    is_ready = (counts > 0) & (counts == state.pending_counts[slots])
    if shape.draft_length:
        if proposer is None:
            raise ValueError(f"shape.draft_length is {shape.draft_length}, but proposer is None.")
        return _run_speculative_step(
            model, state, shape, processor, hooks, proposer, slots, is_ready
        )
    state, batch, hidden = _run_model(model, state, shape, hooks, slots, counts)
    hidden = hidden if batch.decoding else hidden[batch.starts[1:] - 1]
    logits = unembed(model, hidden, is_ready.sum())
    no_draft = jnp.full((1, shape.num_seqs), NOTHING)
    return verify_positions(model, shape, processor, slots, state, logits, is_ready, no_draft)[:2]


def _run_speculative_step(
    model: Model,
    state: DecodeState,
    shape: StepShape,
    processor: Processor | None,
    hooks: Hooks,
    proposer: Proposer,
    slots: Int[Array, " seqs"],
    is_ready: Bool[Array, " seqs"],
) -> tuple[DecodeState, StepOutput]:
    cost, num_layers = CostModel.from_model(model), len(model.layers)
    request = _create_draft_request(model.config, state, shape, processor, cost, slots, is_ready)
    draft, proposer_cache = proposer.propose(request, state.cache[num_layers:])
    is_draft = draft.tokens != NOTHING
    columns = request.history.lengths[:, None] + jnp.arange(shape.draft_length)
    state = state.write_tokens(slots[:, None], columns, draft.tokens, is_draft)
    state = state.replace(cache=state.cache[:num_layers] + proposer_cache)
    counts = is_ready + is_draft.sum(1, dtype=jnp.int32)
    state, batch, hidden = _run_model(model, state, shape, hooks, slots, counts)

    draft_tokens = jnp.pad(draft.tokens.T, ((0, 1), (0, 0)), constant_values=NOTHING)
    indices = batch.starts[:-1] + jnp.arange(1 + shape.draft_length)[:, None]
    operands, num_seqs = (model, shape, processor, slots, state), request.num_running
    if cost.skips_padding:
        step_cost = cost.estimate_relative_cost(num_seqs, batch.live, draft.cost)
        logits = unembed(model, hidden, batch.live)
        state, output = verify_sequentially(*operands, logits, indices, is_ready, draft_tokens)
    else:
        step_cost = cost.estimate_relative_cost(shape.num_seqs, shape.num_tokens, draft.cost)
        logits = unembed(model, hidden[indices.ravel()])
        state, output, _ = verify_positions(*operands, logits, is_ready, draft_tokens)
    gain = jnp.where(num_seqs > 0, output.is_valid.sum() / jnp.maximum(num_seqs, 1) - step_cost, 0)
    return state, output._replace(gain=output.gain.at[0].set(gain.astype(jnp.float32)))


def _select_slots(
    pending_counts: Int[Array, " slots"], shape: StepShape
) -> tuple[Int[Array, " seqs"], Int[Array, " seqs"]]:
    """The slots to advance and their token counts, shortest first and unused rows last."""
    if shape.is_prefill:
        order = jnp.argsort(jnp.where(pending_counts > 0, pending_counts, NO_LIMIT))
        slots = order[: shape.num_seqs].astype(jnp.int32)
        return slots, allocate_tokens(pending_counts[slots], shape.num_tokens)
    is_decoding = pending_counts == 1
    if shape.num_seqs == 1:  # one reduction, where the general case takes several kernels
        slots = is_decoding.argmax(keepdims=True).astype(jnp.int32)
        return slots, is_decoding[slots].astype(jnp.int32)
    ranks = jnp.cumsum(is_decoding, dtype=jnp.int32)
    rows = jnp.arange(shape.num_seqs, dtype=jnp.int32)
    slot_rows = jnp.where(is_decoding, ranks - 1, len(rows))
    all_slots = jnp.arange(len(ranks), dtype=jnp.int32)
    slots = jnp.zeros_like(rows).at[slot_rows].set(all_slots, mode="drop")
    return slots, (rows < ranks[-1]).astype(jnp.int32)


def _run_model(
    model: Model,
    state: DecodeState,
    shape: StepShape,
    hooks: Hooks,
    slots: Int[Array, " seqs"],
    counts: Int[Array, " seqs"],
) -> tuple[DecodeState, Batch, Hidden]:
    """Runs the next `counts` uncached tokens of each of `slots` through the decoder."""
    cached_lengths, page_table = state.cached_lengths[slots], state.page_table[slots]
    decoding, num_layers = shape.num_tokens == shape.num_seqs, len(model.layers)
    batch = Batch.of(cached_lengths, counts, page_table, shape.num_tokens, decoding=decoding)
    tokens = state.history.tokens[slots[batch.rows], batch.positions]
    lengths = state.history.lengths[slots]
    hidden, cache, _ = decoder(model, tokens, batch, state.cache[:num_layers], lengths, hooks)
    state = state.replace(cache=cache + state.cache[num_layers:])
    if shape.is_prefill:  # the verifier sets this for the sequences that sample
        state = state.replace(cached_lengths=state.cached_lengths.at[slots].add(counts))
    return state, batch, hidden


def _create_draft_request(
    config: Config,
    state: DecodeState,
    shape: StepShape,
    processor: Processor | None,
    cost: CostModel,
    slots: Int[Array, " seqs"],
    is_ready: Bool[Array, " seqs"],
) -> DraftRequest:
    history = jax.tree.map(lambda array: array[slots], state.history)
    settings = state.settings.map(lambda array: array[slots])
    max_length = min(config.context_length, history.tokens.shape[1])
    remaining = jnp.minimum(
        settings["max_tokens"] - history.generated, max_length - history.lengths
    )
    can_draft = is_ready if state.masks is None else is_ready & ~state.masks.is_enabled[slots]
    return DraftRequest(
        history=history,
        settings=settings,
        keys=state.keys[slots],
        page_table=state.page_table[slots],
        max_counts=jnp.where(can_draft, jnp.clip(remaining - 1, 0, shape.draft_length), 0),
        num_running=is_ready.sum(dtype=jnp.int32),
        draft_length=shape.draft_length,
        processor=processor,
        target_cost=cost,
    )
