"""The sampler: a pure function of logits, settings, history and keys."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxgen.finish import Finish
from jaxgen.pure.penalties import build_edits
from jaxgen.pure.rows import NOTHING, History, Settings
from jaxgen_kernels import ranking
from jaxgen_kernels.ranking import Filters, LogitEdits, Logits

Processor = Callable[[Logits, History], Logits]
"""A caller's own pure rule. It runs after the penalties and before the temperature."""

RULES = (
    "mask",
    "logit_bias",
    "repetition_penalty",
    "frequency_penalty",
    "presence_penalty",
    "min_tokens",
    "processor",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
)
"""In the order in which `adjust` applies them."""

_THRESHOLD_TOLERANCE = 1e-6
"""A probability this close to `top_p` or `min_p` has reached it, whatever the rounding."""

_MIN_TEMPERATURE, _MAX_TEMPERATURE = 1e-20, 1e20
"""Beyond these, float32 overflows, and sampling is greedy or uniform in any case."""


class Sample(NamedTuple):
    token: Int[Array, " rows"]
    """-1 where there is an error."""
    logprob: Float[Array, " rows"]
    """Under the model, before any rule."""
    drawn_logprob: Float[Array, " rows"]
    """Under the distribution that the token was sampled from."""
    error: Int[Array, " rows"]
    """0, `Finish.BAD_SETTINGS` or `Finish.BAD_LOGITS`."""


@partial(jax.jit, static_argnames="processor")
def sample(
    logits: Logits,
    settings: Settings,
    history: History,
    key: PRNGKeyArray,
    *,
    mask: Bool[Array, "*rows tokens"] | None = None,
    processor: Processor | None = None,
) -> Sample:
    """Samples each row's next token.

    Pass the same `key` at every step: a row's random number depends on its key and on its position
    in the output. It is one key, or one per row. A row with a `seed` uses that instead.

    Only tokens that are True in `mask`, which has a row each or one for all, can be sampled. It
    may be as wide as the logits, or as the tokenizer's vocabulary.
    """
    logits, settings = logits.astype(jnp.float32), settings.for_rows(len(logits))
    uniform = generate_uniform(row_keys(settings, key), history.generated)
    uniform = jnp.where(_is_greedy(settings), -1, uniform)
    processed, edits = _run_processor(logits, settings, history, mask, processor)
    token, logprob, filtered_logprob, is_valid = ranking.sample_tokens(
        processed, edits, _build_filters(settings), uniform
    )
    if processor is not None:
        logprob = ranking.compute_logprob(logits, ranking.summarize(logits), token)
        is_valid &= ~jnp.isnan(logprob)
    error = jnp.where(is_valid, 0, jnp.int32(Finish.BAD_LOGITS))
    error = jnp.where(settings.are_valid(), error, int(Finish.BAD_SETTINGS))
    return Sample(jnp.where(error == 0, token, NOTHING), logprob, filtered_logprob, error)


def adjust(
    logits: Logits,
    settings: Settings,
    history: History,
    mask: Bool[Array, "*rows tokens"] | None = None,
    processor: Processor | None = None,
) -> tuple[Logits, Bool[Array, " rows"]]:
    """The logits after all the `RULES`, and whether a token can be sampled from them."""
    edited = ranking.apply_edits(*_run_processor(logits, settings, history, mask, processor))
    return ranking.apply_filters(edited, _build_filters(settings))


def row_keys(settings: Settings, key: PRNGKeyArray) -> PRNGKeyArray:
    """A key for each row: from its seed if it has one, and otherwise from `key`."""
    rows = len(settings["seeded"])
    if not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.wrap_key_data(key)
    if key.shape not in ((), (rows,)):
        raise ValueError(f"key must be one key or {rows} of them, not of shape {key.shape}.")
    if key.shape == ():
        key = jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(rows))
    # The last two words are the whole of a key of the default kind.
    words = jnp.where(
        settings["seeded"][:, None], settings["seed"], jax.random.key_data(key)[:, -2:]
    )
    keys: PRNGKeyArray = jax.random.wrap_key_data(words, impl="threefry2x32")
    return keys


def generate_uniform(keys: PRNGKeyArray, positions: Int[Array, " rows"]) -> Float[Array, " rows"]:
    """Each row's random number in [0, 1) for this position of its output."""

    def generate_one(key: PRNGKeyArray, position: Int[Array, ""]) -> Float[Array, ""]:
        return jax.random.uniform(jax.random.fold_in(key, position), dtype=jnp.float32)

    return jax.vmap(generate_one)(keys, positions)


def _is_greedy(settings: Settings) -> Bool[Array, " rows"]:
    return settings["temperature"] < _MIN_TEMPERATURE


def _build_filters(settings: Settings) -> Filters:
    is_greedy, top_p = _is_greedy(settings), settings["top_p"]
    temperature = jnp.minimum(settings["temperature"], _MAX_TEMPERATURE)
    return Filters(
        inverse_temperature=1 / jnp.where(is_greedy, 1, temperature),
        top_k=jnp.where(is_greedy, 0, settings["top_k"]),
        top_p=jnp.where(~is_greedy & (top_p < 1), top_p - _THRESHOLD_TOLERANCE, 1),
        log_min_p=jnp.log(jnp.where(is_greedy, 0, settings["min_p"])) - _THRESHOLD_TOLERANCE,
    )


def _run_processor(
    logits: Logits,
    settings: Settings,
    history: History,
    mask: Bool[Array, "*rows tokens"] | None,
    processor: Processor | None,
) -> tuple[Logits, LogitEdits]:
    """The logits that `processor` returns, if there is one, and the edits that remain to apply."""
    edits = build_edits(logits, settings, history, mask)
    if processor is None:
        return logits, edits
    edited = ranking.apply_edits(logits, edits._replace(padding_tokens=None))
    processed = processor(edited, history.gather_rows()).astype(jnp.float32)
    if processed.shape != logits.shape:
        raise ValueError(f"The processor must return {logits.shape} logits, not {processed.shape}.")
    # The mask applies again, so that a processor cannot override it.
    return processed, LogitEdits(mask=edits.mask, padding_tokens=edits.padding_tokens)
