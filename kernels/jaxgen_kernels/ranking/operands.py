"""The operands and results of `sample_tokens`, shared by its back ends."""

from typing import NamedTuple

from jaxtyping import Array, Bool, Float, Int


class LogitBias(NamedTuple):
    tokens: Int[Array, "rows listed"]
    """Distinct within a row. Ids outside the vocabulary are ignored."""
    values: Float[Array, "rows listed"]


class Penalties(NamedTuple):
    """Row `i` counts `tokens[row_indices[i], starts[i] : stops[i]]`."""

    tokens: Int[Array, "buffer_rows capacity"]
    row_indices: Int[Array, " rows"]
    starts: Int[Array, " rows"]
    stops: Int[Array, " rows"]
    """0 for a row without penalties, which then costs nothing."""
    prompt_lengths: Int[Array, " rows"]
    repetition: Float[Array, " rows"]
    frequency: Float[Array, " rows"]
    presence: Float[Array, " rows"]


class LogitEdits(NamedTuple):
    """Changes to individual logits, in the order of application. A banned token gets -inf."""

    mask: Bool[Array, "#rows vocab"] | None = None
    """Bans the tokens that are False."""
    bias: LogitBias | None = None
    penalties: Penalties | None = None
    banned_tokens: Int[Array, "rows listed"] | None = None
    """Ids outside the vocabulary are ignored."""
    padding_tokens: Int[Array, " padding"] | None = None
    """Banned in every row."""


class Filters(NamedTuple):
    """In the order of application. Each sees the probabilities renormalized after the previous."""

    inverse_temperature: Float[Array, " rows"]
    top_k: Int[Array, " rows"]
    """Disabled if less than 1."""
    top_p: Float[Array, " rows"]
    """Disabled if 1 or more."""
    log_min_p: Float[Array, " rows"]
    """Disabled if -inf."""


class SampledTokens(NamedTuple):
    token: Int[Array, " rows"]
    logprob: Float[Array, " rows"]
    """Under the unedited logits."""
    filtered_logprob: Float[Array, " rows"]
    """Under the distribution that was sampled: 0 for a greedy row."""
    is_valid: Bool[Array, " rows"]
    """False if the logits hold NaN or +inf, or all tokens are banned."""
