"""Sampling, top logprobs and the softmax normalizer of rows of logits, with no sort.

Tokens rank by descending logit, and by ascending id among equals. A logit of -inf has no mass.
On CPU the sums run in a fixed order, so a row's result never depends on its batch.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jaxtyping import Array, Bool, Float, Int

from jaxgen_kernels.backend import Backend
from jaxgen_kernels.dispatch import get_ranking_backend
from jaxgen_kernels.ranking import edits as plain_edits
from jaxgen_kernels.ranking import stages
from jaxgen_kernels.ranking.operands import (
    Filters,
    LogitBias,
    LogitEdits,
    Penalties,
    SampledTokens,
)
from jaxgen_kernels.ranking.reference import Logits, Summary
from jaxgen_kernels.ranking.stages import apply_filters, compute_logprob, summarize
from jaxgen_kernels.transforms import varying, varying_axes, with_derivative_of

__all__ = [
    "Filters",
    "LogitBias",
    "LogitEdits",
    "Logits",
    "Penalties",
    "SampledTokens",
    "Summary",
    "apply_edits",
    "apply_filters",
    "compute_logprob",
    "compute_top_logprobs",
    "sample_tokens",
    "summarize",
]


@partial(jax.jit, static_argnames="backend")
def sample_tokens(
    logits: Logits,
    edits: LogitEdits,
    filters: Filters,
    uniform: Float[Array, " rows"],
    backend: Backend | None = None,
) -> SampledTokens:
    """Applies `edits` and `filters` to float32 logits, and samples by the inverse CDF.

    The token is the one at which the probabilities, summed in order of id, exceed `uniform`, which
    lies in [0, 1). A negative `uniform` selects the first-ranked token; use neutral filters then.
    """
    sampled: SampledTokens = _dispatch(
        backend, "sample_tokens", (), logits, edits, filters, uniform
    )
    return sampled


@partial(jax.jit, static_argnames=("count", "backend"))
def compute_top_logprobs(
    logits: Logits, count: int, is_requested: Bool[Array, " rows"], backend: Backend | None = None
) -> tuple[Int[Array, "rows count"], Float[Array, "rows count"]]:
    """The first `count` tokens and their logprobs; unspecified where `is_requested` is False."""
    tokens, logprobs = _dispatch(backend, "compute_top_logprobs", (count,), logits, is_requested)
    return tokens, logprobs


def apply_edits(logits: Logits, edits: LogitEdits) -> Logits:
    """The edited logits as an array, for a caller that needs more than `sample_tokens`."""
    is_gpu = get_ranking_backend().name == "gpu"  # There, the host evaluates each conditional.
    logits = varying(logits, varying_axes(edits))
    return plain_edits.apply_edits(logits, edits, use_conditional=not is_gpu)


def _dispatch(
    backend: Backend | None, name: str, static: tuple[int, ...], logits: Logits, *operands: Any
) -> Any:
    """Calls the function `name` of the GPU back end if that applies, and otherwise of `stages`."""
    backend, staged = backend or get_ranking_backend(), partial(getattr(stages, name), *static)
    # In a `shard_map`, all branches must return arrays that vary over the same axes.
    axes = varying_axes((logits, operands))
    arrays = varying((logits, *operands), axes)
    if backend.name != "gpu" or not backend.module("ranking").is_supported(logits, *static):
        return staged(*arrays)
    fused: Callable[..., Any] = partial(getattr(backend.module("ranking"), name), backend, *static)
    kernel = with_derivative_of(staged, lambda *arrays: varying(fused(*arrays), axes))
    if backend.interpret:
        return kernel(*arrays)
    # A machine with a GPU can also run this on arrays that are committed to its CPU.
    return jax.lax.platform_dependent(*arrays, cuda=kernel, default=staged)
