"""Proposes the tokens that a smaller model samples with the target's settings and random numbers.

The draft model's KV cache shares the target's page table and is filled lazily, by speculative steps
alone. Each entry is tagged with a hash of the tokens up to its position, so the first tag that
differs from the history shows where to resume. Admission, prefix caching, preemption, rejected
drafts and plain steps thus need no bookkeeping, and a hash collision only lowers acceptance.
"""

from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, Bool, Float, Int

from jaxgen.pure.drafts.cost import CostModel
from jaxgen.pure.drafts.proposer import Draft, DraftRequest, allocate_tokens
from jaxgen.pure.rows import NOTHING, History
from jaxgen.pure.sample import sample
from jaxgen.schema import expect
from jaxgen_kernels.batch import Batch
from jaxgen_kernels.pages import PAGE_SIZE
from jaxgen_kernels.transforms import varying, varying_axes
from jaxgen_models.cache import Cache, empty_cache
from jaxgen_models.decoder import decoder, unembed
from jaxgen_models.sharding.spmd import PAGES, SAME, on_shards
from jaxgen_models.weights import AnyMesh, Model

if TYPE_CHECKING:
    from jaxgen.text import Tokenizer

_MAX_VOCAB_PADDING = 512
"""Models with one tokenizer may pad their output heads differently, as Qwen2.5's do."""
_CHUNK_SIZE = 32
"""Tokens per forward pass of the draft model, which bounds how fast it catches up on a prompt."""

# Fitted to SmolLM2-135M as the draft for SmolLM2-1.7B, on chat.
_ACCEPTANCE_OFFSET = 0.12
"""A draft token is accepted with about its probability under the draft model plus this."""
_MEAN_ACCEPTANCE = 0.65
_EXPECTED_SAVING = 0.3
"""The fraction of the decoding time that speculation saves."""
_BREAK_EVEN_RATE = 1.7
"""The expected tokens per plain step of extra time that make a longer draft worthwhile."""


class _DraftState(NamedTuple):
    num_passes: Int[Array, ""]
    history: History
    """With the draft tokens so far."""
    cache: Cache
    cached_lengths: Int[Array, " seqs"]
    is_drafting: Bool[Array, " seqs"]
    acceptance: Float[Array, " seqs"]
    """The estimated probability that the target accepts all draft tokens so far."""
    cost: Float[Array, ""]


class DraftModelProposer(struct.PyTreeNode):
    model: Model
    """On a mesh, every device runs all of it."""
    target_vocab_size: int = struct.field(pytree_node=False)

    @classmethod
    def create(cls, target: Model, model: Model) -> "DraftModelProposer":
        expect("draft_model", model, Model, "Pass the .model of what jaxgen.load returns.")
        size, target_size = model.config.vocab_size, target.config.vocab_size
        if abs(size - target_size) > _MAX_VOCAB_PADDING:
            raise ValueError(
                f"draft_model has vocab_size {size}, but the model has {target_size}. "
                "Both must use the same tokenizer."
            )
        if model.shards > 1:
            raise ValueError(
                f"draft_model is split into {model.shards} shards, but it must be whole. "
                'Load it with mesh={"model": 1}.'
            )
        model = model.replace(mesh=None)
        if isinstance(target.mesh, Mesh):
            model = jax.tree.map(partial(_replicate_array, target.mesh), model)
        return cls(model, target_size)

    def create_cache(self, model: Model, num_pages: int) -> Cache:
        """A pool for each layer, and one for the tags."""
        layers = empty_cache(self.model.replace(mesh=model.mesh), num_pages)
        return *layers, layers[0].replace(arrays=_create_tags(model.mesh, num_pages))

    def estimate_token_cost(self, num_seqs: int) -> float:
        cost = CostModel.from_model(self.model)
        return float(cost.estimate_forward(num_seqs if cost.skips_padding else _CHUNK_SIZE))

    def propose(self, request: DraftRequest, cache: Cache) -> tuple[Draft, Cache]:
        history, tags, page_table = request.history, cache[-1].arrays, request.page_table
        max_counts = jnp.minimum(
            request.max_counts, self.model.config.context_length - history.lengths
        )
        stored_tags = tags[page_table].reshape(len(page_table), -1)
        is_stale = stored_tags != self._hash_prefixes(history, stored_tags.shape[1])
        first_stale = jnp.where(is_stale, jnp.arange(stored_tags.shape[1]), stored_tags.shape[1])
        # The last token is always computed, since its logits are needed.
        cached_lengths = jnp.minimum(first_stale.min(1), history.lengths - 1).astype(jnp.int32)

        is_drafting = (max_counts > 0) & self._repays_catch_up(request, cached_lengths)
        acceptance, zero = jnp.ones(len(page_table), jnp.float32), jnp.float32(0)
        state = _DraftState(
            jnp.int32(0), history, cache[:-1], cached_lengths, is_drafting, acceptance, zero
        )
        state = varying(state, varying_axes((self, state)))
        extend = partial(self._extend_drafts, request._replace(max_counts=max_counts))
        if request.target_cost.skips_padding:
            state = lax.while_loop(
                lambda s: s.is_drafting.any() & (s.num_passes < request.draft_length), extend, state
            )
        else:
            state = lax.fori_loop(0, request.draft_length, lambda _, s: extend(s), state)

        positions = jnp.arange(stored_tags.shape[1])
        is_new = (positions >= cached_lengths[:, None]) & (
            positions < state.cached_lengths[:, None]
        )
        hashes = self._hash_prefixes(state.history.replace(lengths=history.lengths), len(positions))
        page_shape = *page_table.shape, PAGE_SIZE
        changed_pages = jnp.where(is_new.reshape(page_shape).any(2), page_table, len(tags))
        new_tags = jnp.where(is_new, hashes, stored_tags).reshape(page_shape)
        tags = tags.at[changed_pages].set(new_tags, mode="drop")

        columns = history.lengths[:, None] + jnp.arange(request.draft_length)
        tokens = jnp.take_along_axis(state.history.tokens, columns, 1)
        tokens = jnp.where(columns < state.history.lengths[:, None], tokens, NOTHING)
        return Draft(tokens, state.cost), (*state.cache, cache[-1].replace(arrays=tags))

    def _repays_catch_up(
        self, request: DraftRequest, cached_lengths: Int[Array, " seqs"]
    ) -> Bool[Array, " seqs"]:
        """Whether `max_tokens` leaves enough tokens to gain the time of reading the history."""
        history = request.history
        num_chunks = (history.lengths - cached_lengths) // _CHUNK_SIZE
        chunk_cost = float(CostModel.from_model(self.model).estimate_forward(_CHUNK_SIZE))
        saving_per_token = _EXPECTED_SAVING * float(request.target_cost.estimate_forward(1))
        remaining = request.settings["max_tokens"] - history.generated
        return num_chunks * chunk_cost <= remaining * saving_per_token

    def _extend_drafts(self, request: DraftRequest, state: _DraftState) -> _DraftState:
        """One forward pass, and a draft token for each sequence that it brings up to date."""
        history, num_seqs = state.history, len(state.is_drafting)
        num_tokens = max(_CHUNK_SIZE, 2 * num_seqs)
        pending = jnp.where(state.is_drafting, history.lengths - state.cached_lengths, 0)
        # One token each comes first, so that a long prompt does not hold up the other sequences.
        counts = jnp.minimum(pending, 1)
        counts += allocate_tokens(pending - counts, num_tokens - counts.sum(dtype=jnp.int32))
        is_ready = state.is_drafting & (counts == pending)

        batch = Batch.of(state.cached_lengths, counts, request.page_table, num_tokens)
        tokens = history.tokens[batch.rows, batch.positions]
        hidden, cache, _ = decoder(self.model, tokens, batch, state.cache, request.history.lengths)
        num_live = jnp.where(is_ready, jnp.arange(1, num_seqs + 1), 0).max()
        logits = unembed(self.model, hidden[batch.starts[1:] - 1], num_live)
        padding = self.target_vocab_size - logits.shape[1]
        logits = lax.pad(logits, jnp.float32(-jnp.inf), [(0, 0, 0), (0, padding, 0)])
        temperature = jnp.where(is_ready, request.settings["temperature"], 0)
        settings = request.settings.set(temperature=temperature)
        sampled = sample(logits, settings, history, request.keys, processor=request.processor)

        draft_counts = history.lengths - request.history.lengths + 1
        probability = jnp.minimum(jnp.exp(sampled.logprob) + _ACCEPTANCE_OFFSET, 1)
        acceptance = jnp.where(is_ready, state.acceptance * probability, state.acceptance)
        is_kept = is_ready & (sampled.error == 0)
        should_continue = draft_counts < request.max_counts
        cost = CostModel.from_model(self.model)
        if cost.skips_padding:
            next_cost = cost.estimate_forward(request.num_running)
            is_kept &= _is_worthwhile(request, acceptance, draft_counts, 0)
            next_acceptance = acceptance * _MEAN_ACCEPTANCE
            should_continue &= _is_worthwhile(request, next_acceptance, draft_counts + 1, next_cost)

        cached_lengths = state.cached_lengths + counts
        # Reading a prompt is paid once, like the target's prefill, and says nothing of acceptance.
        is_prefill = jnp.any((counts > 1) & (cached_lengths <= history.prompt_lengths))
        pass_cost = cost.estimate_forward(batch.live if cost.skips_padding else num_tokens)
        return _DraftState(
            num_passes=state.num_passes + 1,
            history=history.append(sampled.token, is_kept),
            cache=cache,
            cached_lengths=cached_lengths,
            is_drafting=jnp.where(is_ready, is_kept & should_continue, state.is_drafting),
            acceptance=acceptance,
            cost=state.cost + jnp.where(is_prefill, 0, pass_cost).astype(jnp.float32),
        )

    def _hash_prefixes(self, history: History, width: int) -> Int[Array, "seqs width"]:
        """For each position, a nonzero hash of all that the keys and values there depend on."""
        padding = width - history.tokens.shape[1]
        tokens = lax.pad(history.tokens, jnp.int32(0), [(0, 0, 0), (0, padding, 0)])
        if (long_after := self.model.config.long_after) is not None:
            tokens = jnp.where((history.lengths > long_after)[:, None], ~tokens, tokens)
        positions = jnp.arange(1, width + 1, dtype=jnp.uint32)
        mixed = tokens.astype(jnp.uint32) * jnp.uint32(0x9E3779B1) + positions
        for multiplier in 0x85EBCA6B, 0xC2B2AE35:  # the finalizer of MurmurHash3
            mixed = (mixed ^ mixed >> 15) * jnp.uint32(multiplier)
        return jnp.cumsum((mixed ^ mixed >> 16).view(jnp.int32), axis=1, dtype=jnp.int32) | 1


def check_draft_tokenizer(tokenizer: "Tokenizer", draft_tokenizer: "Tokenizer", name: Any) -> None:
    """Refuses the draft model `name` unless each token id has the same string for both models."""
    size, draft_size = tokenizer.size, draft_tokenizer.size
    prefix = f"draft_model {str(name)!r} must have the model's vocabulary, but"
    if abs(size - draft_size) > _MAX_VOCAB_PADDING:
        raise ValueError(f"{prefix} it has {draft_size} tokens where the model has {size}.")
    for token in range(min(size, draft_size)):
        # Control tokens have no bytes, so fine-tunes that only rename them are accepted.
        expected, actual = tokenizer.piece(token), draft_tokenizer.piece(token)
        if actual != expected and actual and expected:
            raise ValueError(f"{prefix} its token {token} is {actual!r} instead of {expected!r}.")


def _is_worthwhile(
    request: DraftRequest,
    acceptance: Float[Array, " seqs"],
    draft_counts: Int[Array, " seqs"],
    draft_cost: Float[Array, ""] | float,
) -> Bool[Array, " seqs"]:
    """Whether the last of `draft_counts` tokens repays its time, if all sequences draft alike."""
    estimate, num_seqs = request.target_cost.estimate_forward, request.num_running
    verify_cost = estimate(num_seqs * (draft_counts + 1)) - estimate(num_seqs * draft_counts)
    is_worthwhile: Array = acceptance * estimate(num_seqs) >= _BREAK_EVEN_RATE * (
        verify_cost + draft_cost
    )
    return is_worthwhile


def _replicate_array(mesh: Mesh, array: Any) -> Any:
    sharding = NamedSharding(mesh, SAME)
    if isinstance(array, jax.core.Tracer) or array.sharding == sharding:
        return array
    # Unlike `device_put`, this does not compare the array between hosts.
    return jax.make_array_from_callback(array.shape, sharding, lambda _: array)


@partial(jax.jit, static_argnums=(0, 1))
def _create_tags(mesh: AnyMesh | None, num_pages: int) -> Int[Array, "pages page_size"]:
    return on_shards(mesh, lambda: jnp.zeros((num_pages, PAGE_SIZE), jnp.int32), (), PAGES)()
