"""The sampler as a sequence of operations on whole rows, for CPU, TPU and other devices.

Each operation is a native kernel on CPU, and the `jax.numpy` reference elsewhere.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxgen_kernels.dispatch import native_on_cpu
from jaxgen_kernels.ranking import cpu, reference
from jaxgen_kernels.ranking.edits import apply_edits, preserves_best_token
from jaxgen_kernels.ranking.operands import Filters, LogitEdits, SampledTokens
from jaxgen_kernels.ranking.reference import Logits, Summary


@jax.jit
def summarize(logits: Logits) -> Summary:
    """The first-ranked token, its logit, and the log of the sum of `exp(logits - peak)`."""
    return Summary(*_run_operation("summarize", logits))


def apply_filters(logits: Logits, filters: Filters) -> tuple[Logits, Bool[Array, " rows"]]:
    """The scaled logits with -inf for removed tokens, and whether each row can be sampled."""
    summary, scale = summarize(logits), filters.inverse_temperature
    logits, peak = logits * scale[:, None], summary.peak * scale
    logits = _run_operation("keep_count", logits, filters.top_k)
    logits = _run_operation("keep_mass", logits, filters.top_p)
    min_logit = jnp.minimum(peak + filters.log_min_p, peak)  # Whichever way the sum is rounded.
    logits = jnp.where(logits < min_logit[:, None], -jnp.inf, logits)
    return logits, jnp.isfinite(summary.log_total + peak)


def compute_logprob(
    logits: Logits, summary: Summary, token: Int[Array, " rows"]
) -> Float[Array, " rows"]:
    """NaN if the row holds a NaN or +inf, or only -inf."""
    return jnp.take_along_axis(logits, token[:, None], 1)[:, 0] - summary.peak - summary.log_total


def sample_tokens(
    logits: Logits, edits: LogitEdits, filters: Filters, uniform: Float[Array, " rows"]
) -> SampledTokens:
    summary = summarize(logits)

    def select_best() -> tuple[Array, Array, Array]:
        return summary.best, jnp.zeros_like(summary.peak), jnp.isfinite(summary.peak)

    def run_all_stages() -> tuple[Array, Array, Array]:
        filtered, is_valid = apply_filters(apply_edits(logits, edits), filters)
        token, filtered_logprob = _run_operation("draw", filtered, uniform)
        return token, filtered_logprob, is_valid

    is_decided = (uniform < 0) & preserves_best_token(edits, summary.best)
    token, filtered_logprob, is_valid = lax.cond(is_decided.all(), select_best, run_all_stages)
    logprob = compute_logprob(logits, summary, token)
    return SampledTokens(token, logprob, filtered_logprob, is_valid & ~jnp.isnan(logprob))


def compute_top_logprobs(
    count: int, logits: Logits, is_requested: Bool[Array, " rows"]
) -> tuple[Int[Array, "rows count"], Float[Array, "rows count"]]:
    def compute(logits: Logits) -> tuple[Array, Array]:
        (values, tokens), summary = lax.top_k(logits, count), summarize(logits)
        return tokens, values - summary.peak[:, None] - summary.log_total[:, None]

    def skip(logits: Logits) -> tuple[Array, Array]:
        return jnp.zeros_like(logits[:, :count], jnp.int32), jnp.zeros_like(logits[:, :count])

    return lax.cond(is_requested.any(), compute, skip, logits) if count else skip(logits)


def _run_operation(name: str, *operands: Array) -> Any:
    return native_on_cpu(getattr(cpu, name), getattr(reference, name), *operands)
