"""Speculative decoding: the proposers of draft tokens, and the choice of the draft length.

The verifier is part of the step. It samples every token from the target model with that position's
random number, so a proposer affects the speed and never the output.
"""

from jaxgen.pure.drafts.draft_model import DraftModelProposer, check_draft_tokenizer
from jaxgen.pure.drafts.ngram import NgramProposer
from jaxgen.pure.drafts.policy import DraftLengthPolicy
from jaxgen.pure.drafts.proposer import Proposer
from jaxgen_models.cache import Cache, empty_cache
from jaxgen_models.weights import Model

__all__ = [
    "DraftLengthPolicy",
    "Proposer",
    "check_draft_tokenizer",
    "create_cache",
    "create_proposer",
]


def create_proposer(
    model: Model, speculate: bool, draft_model: Model | None = None
) -> Proposer | None:
    """The draft model's proposer if there is one, else the n-gram proposer if `speculate`."""
    if draft_model is None:
        return NgramProposer() if speculate else None
    if not speculate:
        raise ValueError("draft_model needs speculate=True, but speculate is False.")
    return DraftModelProposer.create(model, draft_model)


def create_cache(model: Model, proposer: Proposer | None, num_pages: int) -> Cache:
    """The KV cache of `model`, followed by the entries of `proposer`. All share one page table."""
    proposer_cache = () if proposer is None else proposer.create_cache(model, num_pages)
    return empty_cache(model, num_pages) + proposer_cache
