"""Prompt lookup: proposes what followed the longest earlier match of a sequence's suffix."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxgen.pure.drafts.proposer import Draft, DraftRequest
from jaxgen.pure.rows import NOTHING
from jaxgen_models.cache import Cache
from jaxgen_models.weights import Model

_IGNORED_MATCH_LENGTH = 2
"""Where draft tokens cost time, a sequence gets one per matching token beyond this many."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class NgramProposer:
    def create_cache(self, model: Model, num_pages: int) -> Cache:
        return ()

    def estimate_token_cost(self, num_seqs: int) -> float:
        return 0.0

    def propose(self, request: DraftRequest, cache: Cache) -> tuple[Draft, Cache]:
        tokens, lengths = request.history.tokens, request.history.lengths
        max_match_length = _IGNORED_MATCH_LENGTH + request.draft_length
        match_lengths, sources = _find_longest_match(tokens, lengths, max_match_length)
        if request.target_cost.skips_padding:
            counts = jnp.minimum(match_lengths - _IGNORED_MATCH_LENGTH, request.max_counts)
        else:
            counts = jnp.where(match_lengths > 0, request.max_counts, 0)
        # A continuation that reaches the end of the sequence repeats with this period.
        periods, columns = jnp.maximum(lengths - sources, 1), jnp.arange(request.draft_length)
        draft = jnp.take_along_axis(tokens, sources[:, None] + columns % periods[:, None], 1)
        return Draft(jnp.where(columns < counts[:, None], draft, NOTHING), 0.0), cache


def _find_longest_match(
    tokens: Int[Array, "seqs capacity"], lengths: Int[Array, " seqs"], max_length: int
) -> tuple[Int[Array, " seqs"], Int[Array, " seqs"]]:
    """The length of the longest suffix that occurs earlier, and the index after its last match."""
    capacity = tokens.shape[1]
    padded = jnp.pad(tokens, ((0, 0), (max_length, 0)), constant_values=NOTHING)
    suffixes = jnp.take_along_axis(padded, lengths[:, None] + jnp.arange(max_length), 1)
    positions = jnp.arange(capacity)
    is_match, match_lengths = positions < lengths[:, None], jnp.zeros_like(tokens)
    for index in reversed(range(max_length)):
        is_match &= padded[:, index : index + capacity] == suffixes[:, index, None]
        match_lengths += is_match
    return jnp.divmod((match_lengths * capacity + positions).max(1), capacity)
