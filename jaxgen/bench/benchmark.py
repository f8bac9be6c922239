"""The workloads, and `Benchmark`, which warms them up and then times them on one model."""

import functools
import statistics
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax
import numpy as np

from jaxgen.bench.device_trace import run_traced
from jaxgen.bench.random_model import LLAMA_3_8B, SMOLLM2_135M, RandomCheckpoint
from jaxgen.bench.roofline import DevicePeaks, compute_min_seconds, measure_peaks
from jaxgen.bench.verification import DRAFT_LENGTH, run_steps
from jaxgen.checkpoints import Checkpoint, Location
from jaxgen.loading import load
from jaxgen.schema import whole_number
from jaxgen.settings import Sampling
from jaxgen_kernels.dispatch import default_device
from jaxgen_kernels.weight import Weight

_REPEAT_COUNT = 3
"""Of the single-sequence workloads, which report the median."""
_VERIFY_STEP_COUNT = 32
_COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"
_GREEDY = Sampling(temperature=0, ignore_eos=True)


@dataclass(frozen=True)
class Workload:
    kind: Literal["offline", "decode", "verify", "prefill"]
    prompt_length: int
    output_length: int
    num_requests: int = 1
    num_cpu_requests: int = 1


WORKLOADS = {
    "offline-128": Workload("offline", 128, 128, num_requests=2048, num_cpu_requests=32),
    "offline-1000": Workload("offline", 1000, 1000, num_requests=512, num_cpu_requests=4),
    "decode": Workload("decode", 16, 257),
    "verify": Workload("verify", 128, 1),
    "prefill": Workload("prefill", 2048, 1),
}


@dataclass(frozen=True)
class Result:
    workload: str
    num_requests: int
    prompt_length: int
    output_length: int
    measured: dict[str, float]
    """Read from a clock or a trace."""
    computed: dict[str, float]
    """Derived from the model's shapes and `DevicePeaks`."""


@dataclass(frozen=True)
class Report:
    setup: dict[str, str | int]
    """The device, the model and its precision."""
    peaks: DevicePeaks
    results: list[Result]


def create_random_checkpoint(num_layers: int | None = None) -> RandomCheckpoint:
    """In Llama-3-8B's shapes, or on CPU in SmolLM2-135M's."""
    settings: dict[str, Any] = SMOLLM2_135M if default_device().platform == "cpu" else LLAMA_3_8B
    if num_layers is not None:
        settings = settings | {"num_hidden_layers": whole_number("num_layers", num_layers, 1)}
    return RandomCheckpoint(settings)


class Benchmark:
    """Loads a model. Call `warm_up`, and then `run` while nothing else uses the device.

    Args:
        source: What `load` takes. By default, `create_random_checkpoint()`.
        workloads: Keys of `WORKLOADS`.
        num_requests: For the offline workloads, in place of their own.
        load_options: Those of `load`. `speculate` is off by default: random prompts and weights
            give repetitive output, on which n-gram drafts would inflate the rates.
    """

    def __init__(
        self,
        source: Location | Checkpoint | None = None,
        workloads: Iterable[str] = tuple(WORKLOADS),
        num_requests: int | None = None,
        **load_options: Any,
    ) -> None:
        self.workloads = {name: _resolve_workload(name, num_requests) for name in workloads}
        load_options = {"speculate": load_options.get("draft_model") is not None} | load_options
        source = source or create_random_checkpoint()
        self._model_name = "random weights" if isinstance(source, RandomCheckpoint) else str(source)
        self.lm = load(source, **load_options)
        context_length = self.lm.model.config.context_length
        for name, workload in self.workloads.items():
            if (length := workload.prompt_length + workload.output_length) > context_length:
                raise ValueError(
                    f"The workload {name} needs {length} tokens, which exceeds the model's "
                    f"context_length ({context_length})."
                )
        self._rng = np.random.default_rng(0)

    def warm_up(self) -> None:
        """Compiles, in parallel, all that `run` executes."""
        measure_peaks(self.lm.model)  # first, so that its arrays do not shrink the KV cache
        with ThreadPoolExecutor() as executor:
            futures = [
                executor.submit(self._time_step, workload, draft_length)
                for workload in self.workloads.values()
                if workload.kind == "verify"
                for draft_length in (0, DRAFT_LENGTH)
            ]
            self._warm_up_engine()
        for future in futures:
            future.result()

    def run(self, *, trace: bool = True) -> Report:
        """With `trace`, the offline workloads run under the profiler, to measure idle time."""
        peaks = measure_peaks(self.lm.model)
        trace = trace and self.lm.model.kernels.platform != "cpu"
        results = [self._run_workload(name, peaks, trace) for name in self.workloads]
        return Report(self._describe_setup(), peaks, results)

    def _describe_setup(self) -> dict[str, str | int]:
        model = self.lm.model
        weight = model.layers[0].feed_forward.gate_up
        return {
            "device": default_device().device_kind,
            "device_count": 1 if model.mesh is None else model.mesh.size,
            "jax_version": jax.__version__,
            "model": self._model_name,
            "parameter_count": model.config.parameters,
            "num_layers": model.config.layers,
            "weights": jax.eval_shape(Weight.unpacked, weight).values.dtype.name,
            "kv_cache_dtype": model.kernels.cache_dtype,
        }

    def _warm_up_engine(self) -> None:
        if any(workload.kind == "offline" for workload in self.workloads.values()):
            self.lm.engine.warmup(fills_memory=True)
        else:
            self.lm.engine.precompile()
        for workload in self.workloads.values():
            if workload.kind != "verify":
                self._time_generate(replace(workload, num_requests=1, output_length=2))

    def _run_workload(self, name: str, peaks: DevicePeaks, trace: bool) -> Result:
        workload, compilations = self.workloads[name], []

        def record_compilation(event: str, duration_secs: float, **kwargs: str | int) -> None:
            if event == _COMPILE_EVENT:
                compilations.append(duration_secs)

        jax.monitoring.register_event_duration_secs_listener(record_compilation)
        try:
            measured = self._measure(workload, trace)
        finally:
            jax.monitoring.unregister_event_duration_listener(record_compilation)
        measured["compilation_count"] = len(compilations)
        computed = {}
        if workload.kind != "verify":
            min_seconds = self._compute_min_seconds(workload, peaks)
            computed["roofline_tokens_per_second"] = _count_tokens(workload) / min_seconds
            computed["roofline_fraction"] = min_seconds / measured["seconds"]
        sizes = workload.num_requests, workload.prompt_length, workload.output_length
        return Result(name, *sizes, measured, computed)

    def _measure(self, workload: Workload, trace: bool) -> dict[str, float]:
        measured = {}
        if workload.kind == "verify":
            plain, verifying = (
                _compute_median(functools.partial(self._time_step, workload, draft_length))
                for draft_length in (0, DRAFT_LENGTH)
            )
            return {"seconds": verifying, "plain_seconds": plain, "ratio": verifying / plain}
        time_workload = functools.partial(self._time_generate, workload)
        if workload.kind == "offline":
            seconds, busy_seconds = run_traced(time_workload) if trace else (time_workload(), None)
            if busy_seconds is not None:
                measured["idle_fraction"] = 1 - busy_seconds / seconds
        else:
            seconds = _compute_median(time_workload)
        if workload.kind == "decode":
            first_token = replace(workload, output_length=1)
            seconds -= _compute_median(functools.partial(self._time_generate, first_token))
        return {
            "seconds": seconds,
            "tokens_per_second": _count_tokens(workload) / seconds,
        } | measured

    def _compute_min_seconds(self, workload: Workload, peaks: DevicePeaks) -> float:
        sizes = workload.num_requests, workload.prompt_length
        compute = functools.partial(compute_min_seconds, self.lm.model, peaks, *sizes)
        return compute(workload.output_length) - (compute(1) if workload.kind == "decode" else 0)

    def _time_generate(self, workload: Workload) -> float:
        """The prompts are new each time, so prefix caching saves nothing."""
        vocab_size = min(self.lm.tokenizer.size, self.lm.model.config.vocab_size)
        shape = workload.num_requests, workload.prompt_length
        prompts = self._rng.integers(vocab_size, size=shape).tolist()
        start = time.perf_counter()
        completions = self.lm.generate(prompts, _GREEDY, max_tokens=workload.output_length)
        seconds = time.perf_counter() - start
        if lengths := {len(it.tokens) for it in completions} - {workload.output_length}:
            raise RuntimeError(
                f"A request gave {min(lengths)} tokens, not {workload.output_length}."
            )
        return seconds

    def _time_step(self, workload: Workload, draft_length: int) -> float:
        return run_steps(self.lm, workload.prompt_length, draft_length, _VERIFY_STEP_COUNT)[0]


def _resolve_workload(name: str, num_requests: int | None) -> Workload:
    if name not in WORKLOADS:
        raise ValueError(f"workloads must be among {', '.join(WORKLOADS)}, not {name!r}.")
    workload = WORKLOADS[name]
    if num_requests is not None and workload.kind == "offline":
        return replace(workload, num_requests=whole_number("num_requests", num_requests, 1))
    if default_device().platform == "cpu":
        return replace(workload, num_requests=workload.num_cpu_requests)
    return workload


def _count_tokens(workload: Workload) -> int:
    """Those that the rate counts: the prompt, the output, or the output after the first token."""
    if workload.kind == "prefill":
        return workload.prompt_length
    return workload.num_requests * (workload.output_length - (workload.kind == "decode"))


def _compute_median(time_once: Callable[[], float]) -> float:
    return statistics.median(time_once() for _ in range(_REPEAT_COUNT))
