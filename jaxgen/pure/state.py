"""The state, the static shape and the output of the step."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, UInt8

from jaxgen.finish import Finish
from jaxgen.pure.rows import History, Settings
from jaxgen.pure.sample import Sample
from jaxgen_models.cache import Cache


class TokenMasks(NamedTuple):
    """The tokens that each slot may sample next. An enabled mask holds for that one token."""

    is_enabled: Bool[Array, " slots"]
    bits: UInt8[Array, "slots vocab/8"]
    """Lowest bit first; all are set where the mask is not enabled."""

    def unpack_rows(self, slots: Int[Array, " rows"]) -> Bool[Array, "rows vocab"]:
        return jnp.unpackbits(self.bits[slots], axis=1, bitorder="little").astype(bool)


class DecodeState(struct.PyTreeNode):
    """A fixed number of slots, each holding a running sequence, a finished one, or none."""

    history: History
    settings: Settings
    keys: PRNGKeyArray
    finish: Int[Array, " slots"]
    cached_lengths: Int[Array, " slots"]
    """How many tokens of each sequence have their keys and values in the cache."""
    page_table: Int[Array, "slots pages"]
    cache: Cache
    """An entry for each layer of the model, followed by the proposer's entries."""
    masks: TokenMasks | None = None

    @property
    def pending_counts(self) -> Int[Array, " slots"]:
        """Tokens that the model has yet to read: the rest of a prompt, or the last sampled one."""
        is_running = self.finish == Finish.RUNNING
        return jnp.where(is_running, self.history.lengths - self.cached_lengths, 0)

    def write_tokens(
        self, slots: Array, positions: Array, tokens: Array, is_written: Array
    ) -> "DecodeState":
        """Writes to the history's buffer without changing its lengths. The arrays broadcast."""
        buffer = self.history.tokens
        positions = jnp.where(is_written, positions, buffer.shape[1])
        buffer = buffer.at[slots, positions].set(tokens, mode="drop")
        updated: DecodeState = self.replace(history=self.history.replace(tokens=buffer))
        return updated


@dataclass(frozen=True)
class StepShape:
    """The size of a compiled step: up to `num_seqs` sequences and `num_tokens` tokens in all."""

    num_seqs: int
    num_tokens: int
    num_top_logprobs: int = 0
    draft_length: int = 0
    """The most draft tokens per sequence. Only decode steps have any."""

    @classmethod
    def for_decode(
        cls, num_seqs: int, num_top_logprobs: int = 0, draft_length: int = 0
    ) -> "StepShape":
        return cls(num_seqs, num_seqs * (1 + draft_length), num_top_logprobs, draft_length)

    @property
    def is_prefill(self) -> bool:
        return self.num_tokens > self.num_outputs

    @property
    def num_outputs(self) -> int:
        return self.num_seqs * (1 + self.draft_length)


class StepOutput(NamedTuple):
    """An entry for each token that the step could sample, ordered by position, then by sequence."""

    is_valid: Bool[Array, " outputs"]
    slot: Int[Array, " outputs"]
    sample: Sample
    finish: Int[Array, " outputs"]
    top_tokens: Int[Array, "outputs top"]
    top_logprobs: Float[Array, "outputs top"]
    gain: Float[Array, " outputs"]
    """Its sum is the estimated time that speculation saved, in plain steps. It may be negative."""

    @staticmethod
    def create_buffer(num_steps: int, num_outputs: int, num_top_logprobs: int) -> "StepOutput":
        """Invalid outputs for `num_steps` steps, stacked along a leading axis."""
        shape, dtypes = (num_steps, num_outputs), (jnp.int32, jnp.float32)
        integers, floats = (jnp.zeros(shape, dtype) for dtype in dtypes)
        top_tokens, top_logprobs = (jnp.zeros((*shape, num_top_logprobs), it) for it in dtypes)
        sample = Sample(integers, floats, floats, integers)
        return StepOutput(
            integers > 0, integers, sample, integers, top_tokens, top_logprobs, floats
        )

    def write_output(self, index: Int[Array, ""] | int, output: "StepOutput") -> "StepOutput":
        def write_array(stacked: Array, array: Array) -> Array:
            return stacked.at[index].set(array.astype(stacked.dtype))

        buffer: StepOutput = jax.tree.map(write_array, self, output)
        return buffer

    def flatten_steps(self) -> "StepOutput":
        flat: StepOutput = jax.tree.map(lambda array: lax.collapse(array, 0, 2), self)
        return flat
