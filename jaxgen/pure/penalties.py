"""Translates the settings that change individual logits into `LogitEdits`."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jaxgen.pure.rows import NOTHING, History, Settings
from jaxgen_kernels.padding import widened
from jaxgen_kernels.ranking import LogitBias, LogitEdits, Logits, Penalties


def build_edits(
    logits: Logits, settings: Settings, history: History, mask: Bool[Array, "*rows tokens"] | None
) -> LogitEdits:
    """The mask, `logit_bias`, the penalties, `min_tokens`, and the ban on padding tokens."""
    is_too_early = history.generated < settings["min_tokens"]
    return LogitEdits(
        mask=None if mask is None else _resize_mask(mask, logits.shape, settings),
        bias=LogitBias(settings["bias_tokens"], settings["bias"]),
        penalties=_build_penalties(settings, history),
        banned_tokens=jnp.where(is_too_early[:, None], settings["stop_tokens"], NOTHING),
        padding_tokens=_list_padding_tokens(logits.shape[1], settings),
    )


def _build_penalties(settings: Settings, history: History) -> Penalties | None:
    if history.tokens.size == 0:
        return None
    repetition, frequency, presence = (
        settings[f"{name}_penalty"] for name in ("repetition", "frequency", "presence")
    )
    has_penalty = (repetition != 1) | (frequency != 0) | (presence != 0)
    window = settings["penalty_window"]
    return Penalties(
        jnp.asarray(history.tokens, jnp.int32),
        history.get_row_indices(),
        starts=jnp.where(window > 0, history.lengths - window, 0),
        stops=jnp.where(has_penalty, history.lengths, 0),
        prompt_lengths=history.prompt_lengths,
        repetition=repetition,
        frequency=frequency,
        presence=presence,
    )


def _resize_mask(
    mask: Bool[Array, "*rows tokens"], shape: tuple[int, ...], settings: Settings
) -> Bool[Array, "#rows vocab"]:
    (row_count, width), mask = shape, jnp.atleast_2d(mask)
    min_width = min(settings.vocab_size or width, width)
    has_valid_rows = mask.ndim == 2 and len(mask) in (1, row_count)
    if mask.dtype != bool or not has_valid_rows or mask.shape[1] < min_width:
        raise ValueError(
            f"mask must be booleans of the shape {shape}, not {mask.dtype} {mask.shape}."
        )
    return widened(mask[:, :width], width, axis=1)


def _list_padding_tokens(width: int, settings: Settings) -> Array | None:
    ranges = *settings.gaps, range(settings.vocab_size or width, width)
    tokens = np.concatenate([np.arange(it.start, min(it.stop, width)) for it in ranges])
    return jnp.asarray(tokens, jnp.int32) if len(tokens) else None
