"""The program that one dispatch runs on the device."""

from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxgen.finish import Finish
from jaxgen.pure.drafts import Proposer
from jaxgen.pure.sample import Processor
from jaxgen.pure.step import DecodeState, StepOutput, StepShape, TokenMasks, step
from jaxgen_models.hooks import Hooks
from jaxgen_models.sharding.spmd import PAGES, ROWS, SAME, everywhere, with_shards
from jaxgen_models.weights import Model

_PAUSED = -1
"""A finish code that keeps a slot out of the steps in flight until the host rewrites it."""

# Triton GEMMs are autotuned for every shape, which takes longer than the rest of compilation.
_COMPILER_OPTIONS = {"gpu": {"xla_gpu_enable_triton_gemm": False}}

_Carry = tuple[Int[Array, ""], DecodeState, StepOutput]


@dataclass(frozen=True)
class ProgramSpec:
    """The static arguments of `run_steps`."""

    shape: StepShape
    max_steps: int = 1
    has_masks: bool = False
    processor: Processor | None = None


class StepOperands(NamedTuple):
    """The arguments of `run_steps` that it only reads. Those that it does not need are None."""

    model: Model
    proposer: Proposer | None
    hooks: Hooks
    masks: TokenMasks | None
    max_new_tokens: Int[Array, ""] | None


class Logprobs(NamedTuple):
    sampled: Float[Any, " outputs"]
    top_tokens: Int[Any, "outputs top"]
    top_values: Float[Any, "outputs top"]


class DeviceOutput(NamedTuple):
    """Outputs are ordered by replica, step, draft position and sequence."""

    samples: Int[Any, "outputs 3"]
    """The slot within its replica (-1 if nothing was sampled), the token and the `Finish` code."""
    cached_lengths: Int[Any, " slots"] | None
    speculation_gain: Float[Any, " replicas"] | None
    logprobs: Logprobs | None


@cache
def get_jitted_steps(platform: str) -> Any:
    options = _COMPILER_OPTIONS.get(platform)
    return jax.jit(run_steps, static_argnums=0, donate_argnums=1, compiler_options=options)


def run_steps(
    spec: ProgramSpec, state: DecodeState, operands: StepOperands
) -> tuple[DecodeState, DeviceOutput]:
    """Runs one step, or with `spec.max_steps` above 1 a loop of decode steps.

    With `max_new_tokens`, the loop exits when a sequence has that many new tokens, finishes or is
    paused. Without it the trip count is static, so a GPU never waits for the host.
    On a mesh, each replica runs its own slots.
    """
    model, proposer, hooks, masks, max_new_tokens = operands
    in_specs, out_specs = (ROWS, PAGES, ROWS, SAME, SAME, SAME), (ROWS, PAGES, ROWS)
    sharded = with_shards(model, partial(_run_replica, spec), in_specs, out_specs)
    slots, kv_cache, output = sharded(
        state.replace(cache=()), state.cache, masks, proposer, hooks, max_new_tokens
    )
    return slots.replace(cache=kv_cache), everywhere(model.mesh, output)


def _run_replica(
    spec: ProgramSpec,
    model: Model,
    slots: DecodeState,
    kv_cache: Any,
    masks: TokenMasks | None,
    proposer: Proposer | None,
    hooks: Hooks,
    max_new_tokens: Int[Array, ""] | None,
) -> tuple[DecodeState, Any, DeviceOutput]:
    # Every sequence that samples at random has a seed, which is its key.
    keys = jax.random.wrap_key_data(slots.settings["seed"], impl="threefry2x32")
    first, shape = slots.replace(keys=keys, cache=kv_cache, masks=masks), spec.shape

    def run_step(state: DecodeState) -> tuple[DecodeState, StepOutput]:
        next_state, output = step(model, state, shape, spec.processor, hooks, proposer)
        return _pause_sequences(model, state, next_state), output

    def should_continue(carry: _Carry) -> Array:
        count, state, _ = carry
        assert max_new_tokens is not None
        has_room = state.history.lengths - first.history.lengths < max_new_tokens
        is_steady = jnp.all(has_room & (state.pending_counts == first.pending_counts))
        return is_steady & first.pending_counts.any() & (count < spec.max_steps)

    def append_step(carry: _Carry) -> _Carry:
        count, state, outputs = carry
        state, output = run_step(state)
        return count + 1, state, outputs.write_output(count, output)

    if spec.max_steps == 1:
        state, output = run_step(first)
    else:
        buffer = StepOutput.create_buffer(spec.max_steps, shape.num_outputs, shape.num_top_logprobs)
        carry = jnp.int32(0), first, buffer
        if max_new_tokens is None:
            _, state, buffer = lax.fori_loop(0, spec.max_steps, lambda _, c: append_step(c), carry)
        else:
            _, state, buffer = lax.while_loop(should_continue, append_step, carry)
        output = buffer.flatten_steps()
    slots = state.replace(keys=None, cache=(), masks=None)
    return slots, state.cache, _pack_output(shape, state, output)


def _pause_sequences(model: Model, before: DecodeState, after: DecodeState) -> DecodeState:
    """Pauses the sequences that need the host before their next step.

    A constrained one needs its next mask. One that crossed LongRoPE's threshold is recomputed,
    which must not overwrite the pages that it shares.
    """
    if after.masks is None and model.config.long_after is None:
        return after
    old_lengths, lengths = before.history.lengths, after.history.lengths
    needs_host = model.config.outdates_cache(old_lengths, lengths)
    if after.masks is not None:
        needs_host |= after.masks.is_enabled & (lengths > old_lengths)
    is_paused = needs_host & (after.finish == Finish.RUNNING)
    paused: DecodeState = after.replace(finish=jnp.where(is_paused, _PAUSED, after.finish))
    return paused


def _pack_output(shape: StepShape, state: DecodeState, output: StepOutput) -> DeviceOutput:
    columns = jnp.where(output.is_valid, output.slot, -1), output.sample.token, output.finish
    logprobs = Logprobs(output.sample.logprob, output.top_tokens, output.top_logprobs)
    return DeviceOutput(
        samples=jnp.stack([column.astype(jnp.int32) for column in columns], axis=1),
        cached_lengths=state.cached_lengths if shape.is_prefill else None,
        speculation_gain=output.gain.sum(keepdims=True) if shape.draft_length else None,
        logprobs=logprobs if shape.num_top_logprobs else None,
    )
