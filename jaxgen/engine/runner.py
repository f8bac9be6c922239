"""Compiles scheduled steps, and runs them on the device without waiting for their results."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgen.engine.device_state import DeviceState, SettingsFactory
from jaxgen.engine.programs import (
    DeviceOutput,
    Logprobs,
    ProgramSpec,
    StepOperands,
    get_jitted_steps,
)
from jaxgen.engine.sequence import ScheduledStep
from jaxgen.engine.timing import StepTimer
from jaxgen.executables import compile_cached
from jaxgen.pure.buckets import Bucket, BucketConfig
from jaxgen.pure.drafts import DraftLengthPolicy, Proposer
from jaxgen.pure.sample import Processor
from jaxgen.pure.step import DecodeState, StepShape
from jaxgen.settings import MOST_LOGPROBS
from jaxgen_models.hooks import NO_HOOKS, Hooks
from jaxgen_models.sharding.spmd import outside_any_mesh, replicas
from jaxgen_models.weights import Model

_NOTICE_SECONDS = 1
_MAX_COMPILE_THREADS = 16
_MIN_LOOKAHEAD_THREADS = 4
_MIN_LARGE_JOB_REQUESTS = 32

log = logging.getLogger("jaxgen")


_Executable = Callable[[DecodeState, StepOperands], tuple[DecodeState, DeviceOutput]]


class PendingOutput(NamedTuple):
    step: ScheduledStep
    shape: StepShape
    arrays: DeviceOutput
    dispatch_time: float


class ModelRunnerOutput(NamedTuple):
    """One entry per sampled token. The tokens of one slot are in order."""

    slots: list[int]
    tokens: list[int]
    finish_codes: list[int]
    logprobs: Logprobs | None
    cached_lengths: list[int] | None
    """By slot; None after a decode step."""


class ModelRunner:
    def __init__(
        self,
        model: Model,
        proposer: Proposer | None,
        buckets: BucketConfig,
        create_settings: SettingsFactory,
        device: Any,
        timer: StepTimer,
    ) -> None:
        self._model, self._proposer, self._buckets = model, proposer, buckets
        self._device, self._timer, self._policy = device, timer, DraftLengthPolicy(model, proposer)
        self.device_state = DeviceState(model, proposer, buckets, create_settings, device)
        # Tracing generates and registers the CPU kernels, which is not thread-safe.
        num_cores = 1 if device.platform == "cpu" else os.cpu_count() or 1
        self._num_compile_threads = min(num_cores, _MAX_COMPILE_THREADS)
        self._executables: dict[tuple[Any, ...], _Executable] = {}
        self._scalars: dict[int, jax.Array] = {}
        self._last_collect_time = 0.0
        self.combines_features = False
        """Whether masks and logprobs share one program per bucket, in place of three."""

    def select_program(self, step: ScheduledStep) -> ProgramSpec:
        bucket = step.bucket
        # Constrained sequences never draft, which costs nothing where padding is skipped.
        is_wasted = step.is_fully_constrained and self._buckets.computes_padding
        can_draft = not bucket.is_mixed and not is_wasted
        draft_length = self._policy.select_draft_length(bucket.num_seqs) if can_draft else 0
        features = step.has_constraints, step.has_logprobs
        return self._create_spec(bucket, draft_length, *features, step.request.processor)

    def is_compiled(self, spec: ProgramSpec, step: ScheduledStep) -> bool:
        return self._get_key(spec, step.request.hooks) in self._executables

    def dispatch(self, spec: ProgramSpec, step: ScheduledStep) -> PendingOutput:
        """Queues `step` on the device and returns at once. `spec` must have been compiled."""
        num_tokens = self._timer.select_num_tokens(spec.shape, spec.max_steps, step.is_streaming)
        start_time = time.perf_counter()
        arrays = self._execute(spec, step.request.hooks, num_tokens)
        if not step.has_logprobs:
            arrays = arrays._replace(logprobs=None)
        for array in jax.tree.leaves(arrays):
            array.copy_to_host_async()
        return PendingOutput(step, spec.shape, arrays, start_time)

    def collect(self, pending: PendingOutput) -> ModelRunnerOutput:
        """Blocks until the oldest dispatch has run, and returns its sampled tokens."""
        shape, output = pending.shape, jax.tree.map(np.asarray, pending.arrays)
        num_replicas, is_valid = replicas(self._model.mesh), output.samples[:, 0] >= 0
        num_steps = is_valid.reshape(num_replicas, -1, shape.num_outputs).any((0, 2)).sum()
        start_time = max(self._last_collect_time, pending.dispatch_time)
        self._last_collect_time = time.perf_counter()
        self._timer.record_step(shape, (self._last_collect_time - start_time) / max(num_steps, 1))
        if not shape.is_prefill:
            gain = 0.0 if output.speculation_gain is None else float(output.speculation_gain.sum())
            self._policy.record_output(shape, is_valid, gain)

        (indices,) = is_valid.nonzero()
        local_slots, tokens, finish_codes = output.samples[indices].T
        offsets = indices // (len(is_valid) // num_replicas) * self._buckets.max_num_seqs
        return ModelRunnerOutput(
            (offsets + local_slots).tolist(),
            tokens.tolist(),
            finish_codes.tolist(),
            jax.tree.map(lambda array: array[indices], output.logprobs),
            None if output.cached_lengths is None else output.cached_lengths.tolist(),
        )

    def compile_for_load(self, spec: ProgramSpec, step: ScheduledStep, num_requests: int) -> None:
        """Compiles `spec`, and in parallel with it the other buckets that a large job will use.

        The first step is exempt: more requests are being tokenized, and may yet enlarge the cache.
        """
        specs = [spec]
        is_large_job = self._last_collect_time and num_requests >= _MIN_LARGE_JOB_REQUESTS
        if is_large_job and self._num_compile_threads >= _MIN_LOOKAHEAD_THREADS:
            features = step.has_constraints, step.has_logprobs, spec.processor
            buckets = self._buckets.list_buckets(num_requests)
            specs += [self._create_spec(bucket, 0, *features) for bucket in buckets]
        self._compile_missing(specs, step.request.hooks)

    def warmup(self) -> None:
        """Vacates all slots, then compiles every bucket in parallel and runs it once."""
        self.device_state.reset_slots()
        specs = dict.fromkeys(
            self._create_spec(bucket, draft_length, has_features, has_features)
            for bucket in self._buckets.list_buckets(self._buckets.max_num_seqs)
            for draft_length in (
                (0,) if bucket.is_mixed else self._policy.get_draft_lengths(bucket.num_seqs)
            )
            for has_features in (False, self.combines_features)
        )
        self._compile_missing(specs, None)
        jax.block_until_ready([self._execute(spec, None, 1) for spec in specs])

    def precompile(self, buckets: Sequence[Bucket], num_pages: int, capacity: int) -> None:
        """Fills the executable cache for `buckets`. The model's arrays may be abstract."""
        specs = [
            self._create_spec(
                it, 0 if it.is_mixed else self._policy.select_draft_length(it.num_seqs)
            )
            for it in buckets
        ]
        self._compile_programs(specs, self.device_state.create_abstract(num_pages, capacity), None)

    def _create_spec(
        self,
        bucket: Bucket,
        draft_length: int,
        has_masks: bool = False,
        has_logprobs: bool = False,
        processor: Processor | None = None,
    ) -> ProgramSpec:
        buckets = self._buckets
        if buckets.has_cheap_branches or (self.combines_features and (has_masks or has_logprobs)):
            has_masks = has_logprobs = True
        num_top_logprobs = min(MOST_LOGPROBS, self._model.config.vocab_size) if has_logprobs else 0
        if bucket.is_mixed:
            return ProgramSpec(StepShape(*bucket, num_top_logprobs), 1, has_masks, processor)
        shape = StepShape.for_decode(bucket.num_seqs, num_top_logprobs, draft_length)
        max_steps = buckets.count_fixed_steps(bucket, has_masks or has_logprobs)
        max_steps = buckets.max_decode_steps if buckets.has_cheap_branches else max_steps
        return ProgramSpec(shape, max_steps, has_masks, processor)

    def _get_operands(
        self, spec: ProgramSpec, hooks: Hooks | None, num_tokens: int
    ) -> StepOperands:
        can_exit_early = spec.max_steps > 1 and self._buckets.has_cheap_branches
        if can_exit_early and num_tokens not in self._scalars:
            self._scalars[num_tokens] = self.device_state.replicate(np.array(num_tokens, np.int32))
        return StepOperands(
            self._model,
            self._proposer if spec.shape.draft_length else None,
            hooks or NO_HOOKS,
            self.device_state.get_masks() if spec.has_masks else None,
            self._scalars[num_tokens] if can_exit_early else None,
        )

    def _get_key(self, spec: ProgramSpec, hooks: Hooks | None) -> tuple[Any, ...]:
        return spec, self.device_state.layout, _describe_hooks(hooks)

    def _execute(self, spec: ProgramSpec, hooks: Hooks | None, num_tokens: int) -> DeviceOutput:
        executable, state = self._executables[self._get_key(spec, hooks)], self.device_state
        state.arrays, output = executable(state.arrays, self._get_operands(spec, hooks, num_tokens))
        return output

    def _compile_missing(self, specs: Iterable[ProgramSpec], hooks: Hooks | None) -> None:
        by_key = {self._get_key(spec, hooks): spec for spec in specs}
        missing = {key: spec for key, spec in by_key.items() if key not in self._executables}
        with self._log_slow_compilation():
            compiled = self._compile_programs(
                list(missing.values()), self.device_state.arrays, hooks
            )
        self._executables.update(zip(missing, compiled, strict=True))

    def _compile_programs(
        self, specs: Sequence[ProgramSpec], state: DecodeState, hooks: Hooks | None
    ) -> list[Any]:
        jitted = get_jitted_steps(self._device.platform)

        def compile_program(spec: ProgramSpec, operands: StepOperands) -> Any:
            with isolate_jax_config(self._device):
                return compile_cached(jitted, spec, state, operands)

        operands = [self._get_operands(spec, hooks, 1) for spec in specs]
        if len(specs) == 1 or self._num_compile_threads == 1:
            return list(map(compile_program, specs, operands))
        executor = ThreadPoolExecutor(self._num_compile_threads)
        try:
            return list(executor.map(compile_program, specs, operands))
        finally:
            executor.shutdown(wait=False, cancel_futures=True)  # so that Ctrl-C returns at once

    @contextlib.contextmanager
    def _log_slow_compilation(self) -> Iterator[None]:
        """Logs only before the first step, since later a reply may be streaming to the terminal."""
        notice = threading.Timer(_NOTICE_SECONDS, log.info, ["Compiling the model's step."])
        if not self._last_collect_time:
            notice.start()
        try:
            yield
        finally:
            notice.cancel()


@contextlib.contextmanager
def isolate_jax_config(device: Any) -> Iterator[None]:
    """Overrides the caller's mesh and device, and JAX's NaN checks.

    Those would read the whole pool, whose unused pages may hold anything.
    """
    with (
        outside_any_mesh(),
        jax.default_device(device),
        jax.debug_nans(False),
        jax.debug_infs(False),
    ):
        yield


def _describe_hooks(hooks: Hooks | None) -> Any:
    """A hashable value that is equal for hooks that can share an executable."""
    if hooks is None:
        return None
    leaves, structure = jax.tree.flatten(hooks)
    return structure, tuple((jax.typeof(it), getattr(it, "sharding", None)) for it in leaves)
