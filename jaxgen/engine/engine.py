"""The engine loop: requests join and leave a running batch, from any thread."""

import atexit
import contextlib
import threading
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from queue import SimpleQueue
from typing import Any

from jaxgen.engine.bucket_selection import MEMORY_BOUND_TOKENS
from jaxgen.engine.device_state import SettingsFactory
from jaxgen.engine.memory import create_memory_plan
from jaxgen.engine.output_processor import OutputProcessor
from jaxgen.engine.request import Request
from jaxgen.engine.runner import ModelRunner, PendingOutput, isolate_jax_config
from jaxgen.engine.scheduler import Scheduler, SchedulerConfig
from jaxgen.engine.sequence import ScheduledStep
from jaxgen.engine.timing import StepTimer
from jaxgen.hosts import Hosts
from jaxgen.pure.buckets import Bucket, BucketConfig
from jaxgen.pure.drafts import DraftLengthPolicy, Proposer
from jaxgen.schema import whole_number
from jaxgen_kernels.pages import PAGE_SIZE
from jaxgen_models.sharding.spmd import outside_any_mesh, replicas
from jaxgen_models.weights import Model

_INITIAL_CAPACITY = 4096
"""Tokens per slot, until a sequence needs more."""


class Engine:
    """Runs on its own thread, which Ctrl-C cannot interrupt, and which exits when idle.

    On several hosts it runs only inside `wait_for_output`, since no thread's timing may decide
    its steps.
    """

    @outside_any_mesh()
    def __init__(
        self,
        model: Model,
        create_settings: SettingsFactory,
        *,
        cache_tokens: int | None = None,
        max_num_seqs: int | None = None,
        proposer: Proposer | None = None,
        device: Any = None,
    ) -> None:
        """`max_num_seqs` and `cache_tokens` are per replica. `device` is for an abstract model."""
        if max_num_seqs is not None:
            max_num_seqs = whole_number("max_num_seqs", max_num_seqs, 1)
        self._model, self._proposer, self._create_settings = model, proposer, create_settings
        self.hosts = Hosts(model.mesh)
        self.hosts.agree("cache_tokens or speculate", (cache_tokens, type(proposer).__name__))
        self.hosts.agree("max_num_seqs", max_num_seqs)
        self._device = device or model.norm.scale.addressable_shards[0].device
        self._memory = create_memory_plan(model, proposer, self._device, cache_tokens, max_num_seqs)
        self._buckets = buckets = self._memory.buckets
        self.num_slots = buckets.max_num_seqs * replicas(model.mesh)
        max_draft_length = DraftLengthPolicy(model, proposer).max_draft_length
        config = SchedulerConfig(
            buckets,
            self._memory.select_pool_size,
            self._memory.max_pages * PAGE_SIZE,
            PAGE_SIZE,
            model.config.context_length,
            lookahead=_count_lookahead(buckets, max_draft_length),
            long_rope_threshold=model.config.long_after,
            num_replicas=replicas(model.mesh),
        )
        self._scheduler = Scheduler(config, _INITIAL_CAPACITY)
        self._output_processor = OutputProcessor(self._scheduler.running)
        self._timer = StepTimer(model.config.parameters / model.shards, not self.hosts.are_several)
        self._runner: ModelRunner | None = None
        self._in_flight: deque[PendingOutput] = deque()
        self._is_serving = False
        self._loop_lock, self._standby_lock = threading.Lock(), threading.Lock()
        _engines.add(self)

    def validate_request(self, request: Request) -> None:
        """Refuses a request that can never fit, and sets `max_tokens` for one that can."""
        context_length, prompt_length = self._model.config.context_length, request.prompt_length
        requested, cache_tokens = request.sampling.max_tokens, self._memory.max_pages * PAGE_SIZE
        # A server's clients send generous limits and cannot resize its cache, so theirs are cut.
        guaranteed = requested if requested and not self._is_serving else 1
        if min(prompt_length + guaranteed, context_length) > cache_tokens:
            raise ValueError(
                f"prompt_length ({prompt_length}) + max_tokens ({guaranteed}) exceeds cache_tokens "
                f"({cache_tokens}). Shorten the request, free some memory, or raise cache_tokens."
            )
        max_tokens = min(
            requested or context_length, min(context_length, cache_tokens) - prompt_length
        )
        if max_tokens == 0:
            request.finish("length")
        else:
            min_tokens = min(request.sampling.min_tokens or 0, max_tokens)
            request.rules = request.rules.replace(max_tokens=max_tokens, min_tokens=min_tokens)
            self._memory.track_request(request)

    def submit(self, requests: Sequence[Request]) -> None:
        """Queues validated requests. Each one's `output_queue` gets an item when it advances."""
        self._scheduler.waiting.extend(requests)
        if not self.hosts.are_several:
            threading.Thread(target=self._run_loop, name="jaxgen", daemon=True).start()

    def wait_for_output(self, output_queue: SimpleQueue[list[Request]]) -> list[Request]:
        """Blocks until `output_queue`, which some unfinished request has, holds an item."""
        if self.hosts.are_several:
            with isolate_jax_config(self._device):
                while output_queue.empty() and self._has_work():
                    self._run_iteration()
        return output_queue.get()

    def warmup(self, *, fills_memory: bool = False, for_serving: bool = False) -> None:
        """Compiles every bucket for the cache's present size.

        With `fills_memory`, an accelerator's cache first takes its final size.
        `for_serving` fixes the sizes of the cache and the slots on every device, and includes the
        programs for constraints and logprobs, so that no request compiles. It must precede all
        requests, since the cache may then be smaller than it could have grown.
        """
        with self._loop_lock, isolate_jax_config(self._device):
            try:
                if for_serving or (fills_memory and self._memory.is_dedicated):
                    num_pages = self._memory.fix_size(for_serving=for_serving)
                    if for_serving or num_pages != self._memory.allocated_pages:
                        self._drop_cache()
                if for_serving:
                    self._is_serving = True
                    capacity = min(num_pages * PAGE_SIZE, self._model.config.context_length)
                    self._scheduler.sequence_capacity = capacity
                self._in_flight.clear()
                self._scheduler.preempt_all()
                self._get_runner().warmup()
            except BaseException:
                self._drop_cache()
                raise

    def precompile(self) -> None:
        """Compiles the steps of one short request into the executable cache, allocating nothing.

        The model may be abstract. An engine with the real weights and the same options reuses them.
        """
        if self._memory.is_dedicated and self._model.mesh is None:
            num_pages = self._memory.get_array_size(self._memory.select_pool_size(1))
            buckets = min(self._buckets.mixed_buckets), Bucket(1, 1)
            with isolate_jax_config(self._device):
                runner = self._create_runner()
                runner.precompile(buckets, num_pages, self._scheduler.sequence_capacity)

    def _has_work(self) -> bool:
        return bool(self._in_flight) or self._scheduler.has_requests()

    def _run_loop(self) -> None:
        # One thread runs, and one stands by for requests that arrive just as the first exits.
        if not self._standby_lock.acquire(blocking=False):
            return
        with self._loop_lock, isolate_jax_config(self._device):
            self._standby_lock.release()
            while not _is_exiting.is_set() and self._has_work():
                self._run_iteration()

    def _run_iteration(self) -> None:
        """Dispatches the next step, then processes outputs until the pipeline has room again."""
        scheduler = self._scheduler
        try:
            updates, step = scheduler.schedule(self._timer.streaming_token_budget)
            runner = self._get_runner()
            runner.device_state.apply_updates(updates, len(scheduler.running))
            if step is None:
                self._collect_outputs(runner, max_in_flight=len(self._in_flight) - 1)
                return
            spec = runner.select_program(step)
            if not runner.is_compiled(spec, step):  # finished tokens must not wait for the compiler
                self._collect_outputs(runner, max_in_flight=0)
                runner.compile_for_load(spec, step, len(scheduler.running) + len(scheduler.waiting))
            self._in_flight.append(runner.dispatch(spec, step))
            self._collect_outputs(runner, self._get_pipeline_depth(step) - 1)
        except Exception as error:  # such as a faulty processor, which all running sequences share
            requests = [sequence.request for sequence in scheduler.running.values()]
            self._output_processor.fail_requests(requests or list(scheduler.waiting), error)
            self._drop_cache()
            self._output_processor.notify_queues()

    def _get_pipeline_depth(self, step: ScheduledStep) -> int:
        """A constrained sequence sits out the steps that were queued before its mask was known.

        In a compute-bound batch two groups then alternate, and one's masks are computed during the
        other's step. In a small batch that would halve the rate, so the device waits instead.
        """
        if step.num_steps > 1:  # more would only delay new requests
            return min(self._buckets.pipeline_depth, 2)
        if not step.has_constraints:
            return self._buckets.pipeline_depth
        is_large = step.bucket.num_tokens >= MEMORY_BOUND_TOKENS
        return min(self._buckets.pipeline_depth, 2 if is_large else 1)

    def _collect_outputs(self, runner: ModelRunner, max_in_flight: int) -> None:
        while len(self._in_flight) > max(max_in_flight, 0):
            pending = self._in_flight.popleft()
            output = runner.collect(pending)
            changed = self._output_processor.process_output(pending.step, output)
            self._scheduler.finish_step(changed, output.cached_lengths)
            self._output_processor.notify_queues()

    def _create_runner(self) -> ModelRunner:
        runner = ModelRunner(
            self._model,
            self._proposer,
            self._buckets,
            self._create_settings,
            self._device,
            self._timer,
        )
        runner.combines_features = self._is_serving
        return runner

    def _get_runner(self) -> ModelRunner:
        """Returns the runner, with arrays as large as the scheduler now assumes."""
        self._runner = self._runner or self._create_runner()
        num_pages = self._memory.get_array_size(self._scheduler.pools[0].num_pages)
        allocates = self._memory.is_dedicated and num_pages != self._memory.allocated_pages
        with self._claim_device_memory() if allocates else contextlib.nullcontext():
            self._runner.device_state.resize(num_pages, self._scheduler.sequence_capacity)
            self._memory.allocated_pages = num_pages
        return self._runner

    @contextlib.contextmanager
    def _claim_device_memory(self) -> Iterator[None]:
        """While it is held, no other engine has a reclaimable cache on this device or allocates.

        So at most one engine has such a cache. That one never waits here, which rules out deadlock.
        """
        while True:
            reclaim_caches(self._device, keep=self)
            with _allocation_lock:
                if not _list_reclaimable_engines(self._device, keep=self):
                    yield
                    return

    def _drop_cache(self) -> None:
        """Frees the device state, which a step that failed may already have consumed."""
        if self._runner is not None:
            self._runner.device_state.delete()
        self._runner, self._memory.allocated_pages = None, 0
        self._in_flight.clear()
        self._scheduler.reset_pools()


def _count_lookahead(buckets: BucketConfig, max_draft_length: int) -> int:
    if buckets.has_cheap_branches:  # the loop exits once a sequence has that many new tokens
        return buckets.pipeline_depth * (buckets.max_decode_steps + max_draft_length)
    return buckets.max_steps_in_flight * (1 + max_draft_length)


_engines: weakref.WeakSet[Engine] = weakref.WeakSet()
_allocation_lock = threading.Lock()
_is_exiting = threading.Event()


def reclaim_caches(device: Any, keep: Engine | None = None) -> None:
    """Frees each KV cache that has grown unasked on an accelerator, once its engine is idle."""
    for engine in _list_reclaimable_engines(device, keep):
        with engine._loop_lock:
            engine._memory.is_fixed = False  # other arrays will take its memory
            engine._drop_cache()


def _list_reclaimable_engines(device: Any, keep: Engine | None) -> list[Engine]:
    others = (engine for engine in list(_engines) if engine is not keep)
    return [it for it in others if it._device == device and it._memory.is_reclaimable]


@atexit.register
def _join_engines() -> None:
    """Python aborts if it shuts down while a thread is inside XLA."""
    _is_exiting.set()
    for engine in list(_engines):
        with engine._loop_lock:
            pass
