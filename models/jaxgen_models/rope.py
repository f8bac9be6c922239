"""Rotary position embeddings, and the ways of stretching them to a longer context."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxgen_kernels.stages import Rope

Frequencies = Float[np.ndarray, " pairs"]


@dataclass(frozen=True)
class Rotation:
    frequencies: tuple[float, ...]
    """Radians per position, for each pair of a head's dimensions."""
    attention_factor: float = 1.0
    long_frequencies: tuple[float, ...] = ()
    long_after: int | None = None
    """A row longer than this turns by `long_frequencies` at all of its positions."""

    def at(self, positions: Int[Array, " tokens"], row_lengths: Int[Array, " tokens"]) -> Rope:
        frequencies = jnp.array(self.frequencies, jnp.float32)
        if self.long_after is not None:
            long = jnp.array(self.long_frequencies, jnp.float32)
            frequencies = jnp.where(row_lengths[:, None] > self.long_after, long, frequencies)
        angles = positions[:, None].astype(jnp.float32) * frequencies
        return Rope(
            self.attention_factor * jnp.cos(angles), self.attention_factor * jnp.sin(angles)
        )


# Each kind below takes its settings under the names that `config.json` gives them.


def default(dim: int, theta: float) -> Rotation:
    return Rotation(_frozen(_unscaled(dim, theta)))


def linear(dim: int, theta: float, *, factor: float) -> Rotation:
    return Rotation(_frozen(_unscaled(dim, theta) / factor))


def llama3(
    dim: int,
    theta: float,
    *,
    factor: float,
    low_freq_factor: float,
    high_freq_factor: float,
    original_max_position_embeddings: int,
) -> Rotation:
    """Slows the pairs that turn only a few times over the original context."""
    frequencies = _unscaled(dim, theta)
    turns = frequencies * original_max_position_embeddings / math.tau
    speed = np.interp(turns, [low_freq_factor, high_freq_factor], [1 / factor, 1])
    return Rotation(_frozen(frequencies * speed))


def yarn(
    dim: int,
    theta: float,
    *,
    factor: float,
    original_max_position_embeddings: int,
    attention_factor: float | None = None,
    beta_fast: float = 32,
    beta_slow: float = 1,
    mscale: float = 0,
    mscale_all_dim: float = 0,
    truncate: bool = True,
) -> Rotation:
    """Like `llama3`, with a ramp over the pair's index, and sharper attention."""

    def pair_with(turns: float) -> float:
        return dim / 2 * math.log(original_max_position_embeddings / (turns * math.tau), theta)

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first, last = pair_with(beta_fast), pair_with(beta_slow)
    if truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, dim - 1)
    speed = np.interp(np.arange(dim // 2), [first, max(last, first + 1e-3)], [1, 1 / factor])
    if attention_factor is None:
        weighted = mscale and mscale_all_dim
        attention_factor = gain(mscale) / gain(mscale_all_dim) if weighted else gain(1)
    return Rotation(_frozen(_unscaled(dim, theta) * speed), attention_factor)


def longrope(
    dim: int,
    theta: float,
    *,
    factor: float,
    short_factor: Sequence[float],
    long_factor: Sequence[float],
    original_max_position_embeddings: int,
    attention_factor: float | None = None,
) -> Rotation:
    """A factor per pair: one set within the original context, and another beyond it."""
    if not len(short_factor) == len(long_factor) == dim // 2:
        raise ValueError(f"short_factor and long_factor must each hold {dim // 2} numbers")
    original = original_max_position_embeddings
    if attention_factor is None:
        attention_factor = math.sqrt(1 + math.log(max(factor, 1), original))
    short, long = _unscaled(dim, theta) / np.array([short_factor, long_factor])
    return Rotation(_frozen(short), attention_factor, _frozen(long), original)


def _unscaled(dim: int, theta: float) -> Frequencies:
    return float(theta) ** (-2 * np.arange(dim // 2) / dim)


def _frozen(frequencies: Frequencies) -> tuple[float, ...]:
    return tuple(frequencies.tolist())
