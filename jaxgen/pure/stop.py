"""The stop mask: which rows their newest token has ended, and why."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxgen.finish import Finish
from jaxgen.pure.rows import NO_LIMIT, NOTHING, History, Settings


class Stopped(NamedTuple):
    mask: Bool[Array, " rows"]
    finish: Int[Array, " rows"]
    """A `Finish` code."""


@jax.jit
def stop_mask(history: History, settings: Settings, context_length: int = NO_LIMIT) -> Stopped:
    """Looks at the newest token of each row. A stop outranks a length that is reached with it."""
    settings = settings.for_rows(len(history.lengths))
    may_stop = history.generated > settings["min_tokens"]
    # Clipping, with the bounds checked apart, takes two GPU launches fewer than `mode="fill"`.
    newest = history.tokens.at[history.get_row_indices(), history.lengths - 1].get(mode="clip")
    is_token = (history.lengths <= history.tokens.shape[1]) & (newest >= 0)
    is_stop_token = is_token & (newest[:, None] == settings["stop_tokens"]).any(1)
    reasons = {
        Finish.STOP_TOKEN: may_stop & is_stop_token,
        Finish.STOP_STRING: may_stop & _completes_stop_string(history, settings),
        Finish.LENGTH: (history.generated >= settings["max_tokens"])
        | (history.lengths >= context_length),
    }
    finish = jnp.int32(Finish.RUNNING)
    for code, applies in reversed(reasons.items()):  # `jnp.select` would launch a reduction.
        finish = jnp.where(applies, int(code), finish)
    return Stopped(finish != Finish.RUNNING, finish)


def _completes_stop_string(history: History, settings: Settings) -> Bool[Array, " rows"]:
    """Whether a stop string ends anywhere within the newest token's bytes."""
    if settings.pieces is None:
        return jnp.zeros_like(history.lengths, bool)
    pieces, longest_piece, history = settings.pieces, settings.pieces.longest, history.gather_rows()

    def row(
        tokens: Array, length: Array, prompt_length: Array, strings: Int[Array, "strings bytes"]
    ) -> Bool[Array, ""]:
        positions = jnp.arange(len(tokens))
        in_output = (positions >= prompt_length) & (positions < length)
        piece_ends = pieces.starts[tokens + 1]
        sizes = jnp.where(in_output, piece_ends - pieces.starts[tokens], 0)
        ends = jnp.cumsum(sizes)

        # The last bytes of the output: enough for a string that ends at the newest token's start.
        offsets = ends[-1] + jnp.arange(1 - longest_piece - strings.shape[1], 0)
        owner = jnp.searchsorted(ends, offsets, side="right", method="compare_all")
        tail = pieces.text[piece_ends[owner] - (ends[owner] - offsets)].astype(jnp.int16)
        tail = jnp.where(offsets >= 0, tail, NOTHING)

        windows = tail[jnp.arange(longest_piece)[:, None] + jnp.arange(strings.shape[1])]
        matches = ((windows[:, None] == strings) | (strings == NOTHING)).all(-1)
        in_newest = jnp.arange(longest_piece, 0, -1) <= sizes[length - 1]
        return (matches & in_newest[:, None] & (strings[:, -1] != NOTHING)).any()

    return jax.vmap(row)(history.tokens, history.lengths, history.prompt_lengths, settings["stop"])
