"""The interface between the step and a source of draft tokens."""

from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxgen.pure.drafts.cost import CostModel
from jaxgen.pure.rows import History, Settings
from jaxgen.pure.sample import Processor
from jaxgen_models.cache import Cache
from jaxgen_models.weights import Model


class DraftRequest(NamedTuple):
    """The sequences of one decode step, with a row each."""

    history: History
    settings: Settings
    keys: PRNGKeyArray
    page_table: Int[Array, "seqs pages"]
    max_counts: Int[Array, " seqs"]
    """The most draft tokens for each sequence, at most `draft_length`; 0 for an unused row."""
    num_running: Int[Array, ""]
    draft_length: int
    processor: Processor | None
    target_cost: CostModel


class Draft(NamedTuple):
    tokens: Int[Array, "seqs draft_length"]
    """Padded on the right with -1."""
    cost: Float[Array, ""] | float
    """Of proposing them, in the unit of `CostModel`."""


class Proposer(Protocol):
    """A pytree that predicts the next tokens of each sequence."""

    def create_cache(self, model: Model, num_pages: int) -> Cache:
        """The proposer's paged state, which is indexed by the page table of the target `model`."""

    def estimate_token_cost(self, num_seqs: int) -> float:
        """The cost of one more draft token for each sequence, in the unit of `CostModel`."""

    def propose(self, request: DraftRequest, cache: Cache) -> tuple[Draft, Cache]:
        """The draft, and the updated `cache`."""


def allocate_tokens(requested: Int[Array, " seqs"], budget: int | Array) -> Int[Array, " seqs"]:
    """Grants the `requested` token counts in order until `budget` is used up."""
    granted_before = jnp.cumsum(requested, dtype=jnp.int32) - requested
    return jnp.clip(budget - granted_before, 0, requested)
