"""Decides which requests run, in which slots and pages. Nothing here touches the device.

The scheduler runs ahead of the results: `schedule` may be called again before earlier steps are
passed to `finish_step`. The device plans each step from its own state, so the predictions here only
choose the bucket, and a wrong one costs padding or a delay but never a wrong token.

A sequence in steady decoding costs nothing here. Only tracked sequences are visited at each step:
those in prefill, those with a constraint, and those about to reach `max_tokens`.
"""

import enum
import heapq
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from jaxgen.engine.bucket_selection import MEMORY_BOUND_TOKENS, ReplicaLoad, select_step_bucket
from jaxgen.engine.pages import PageAllocation, PagePool, Tokens
from jaxgen.engine.request import Request
from jaxgen.engine.sequence import ScheduledStep, SequenceState, SlotUpdates
from jaxgen.pure.buckets import BucketConfig, select_bucket

_CAPACITY_GROWTH = 4
_MAX_DEFERRED_STEPS = 8
"""Consecutive decode steps for which a prefill may wait until a mixed bucket can be filled."""
_MAX_SKIPPED_REQUESTS = 128
"""Per step: waiting requests passed over because their prefix is being computed."""
_MAX_RESERVED_POOL_FRACTION = 1 / 32
_MIN_BUCKET_FILL = 0.75
_MIN_PURGE_LENGTH = 64


class _Admission(enum.Enum):
    ADMITTED = enum.auto()
    PREFIX_PENDING = enum.auto()
    NO_CAPACITY = enum.auto()


@dataclass(frozen=True)
class SchedulerConfig:
    buckets: BucketConfig
    select_pool_size: Callable[[int], int]
    """The pool size to have for some number of pages, or else the largest."""
    max_pool_tokens: int
    """An estimate of the largest pool, per replica."""
    page_size: int
    context_length: int
    lookahead: int
    """The most tokens that all dispatches in flight can add to one sequence."""
    long_rope_threshold: int | None = None
    num_replicas: int = 1


class _Replica:
    """The slots and pages of one data-parallel replica."""

    def __init__(self, index: int, config: SchedulerConfig) -> None:
        self.index, num_slots = index, config.buckets.max_num_seqs
        self.pool = PagePool(config.select_pool_size(1), config.page_size)
        self.free_slots = list(range(index * num_slots, (index + 1) * num_slots))  # a heap
        self.running: dict[int, SequenceState] = {}
        """By slot, oldest first."""
        self.pending_counts: dict[SequenceState, int] = {}
        """For each tracked sequence, its uncomputed tokens once the steps in flight have run."""
        self.partly_allocated: set[SequenceState] = set()
        """Sequences whose pages do not yet cover their `max_tokens`."""
        self.token_budget = 0
        """During admission: what remains of the next step's."""
        self.pending_pages: set[tuple[bytes, Tokens]] = set()
        """During admission: the page that each sequence in prefill computes next."""


class Scheduler:
    """First come, first served. When pages run out, the youngest sequence is preempted."""

    def __init__(self, config: SchedulerConfig, sequence_capacity: int) -> None:
        self._config = config
        self.sequence_capacity = min(sequence_capacity, config.context_length)
        """Tokens per slot. It grows when a sequence needs more."""
        self.waiting: deque[Request] = deque()
        """Any thread may append to it."""
        self.running: dict[int, SequenceState] = {}
        """By slot, oldest first."""
        self._next_step_index, self._num_deferred_steps = 0, 0
        self._purge_length = _MIN_PURGE_LENGTH
        self._feature_counts: Counter[str] = Counter()
        self._in_flight: deque[ScheduledStep] = deque()
        self._growing: dict[SequenceState, None] = {}
        self._updates = SlotUpdates()
        self._replicas = [_Replica(index, config) for index in range(config.num_replicas)]

    @property
    def pools(self) -> list[PagePool]:
        return [replica.pool for replica in self._replicas]

    def has_requests(self) -> bool:
        return bool(self.running or self._peek_waiting())

    def schedule(
        self, streaming_token_budget: int | None = None
    ) -> tuple[SlotUpdates, ScheduledStep | None]:
        """Returns the updates to apply now, and the step to dispatch if any sequence can advance.

        `streaming_token_budget` limits a mixed step while a streaming request may be decoding.
        """
        self._predict_pending_counts()
        while self._growing:
            self._extend_sequence(next(iter(self._growing)))
        self._purge_waiting()
        token_budget = self._select_token_budget(streaming_token_budget)
        has_backlog = self._admit_requests(token_budget)
        updates, self._updates = self._updates, SlotUpdates()
        updates.resumed = list(filter(self._is_running, updates.resumed))
        updates.extended = list(filter(self._is_running, updates.extended))
        return updates, self._create_step(token_budget, has_backlog)

    def finish_step(
        self, changed: Iterable[SequenceState], cached_lengths: Sequence[int] | None
    ) -> None:
        """Takes the result of the oldest step in flight, after the output processor.

        `changed` holds the sequences that finished or passed their `check_length`.
        `cached_lengths` is by slot, and None after a decode step.
        """
        step = self._in_flight.popleft()
        if cached_lengths is not None:
            for replica in self._replicas:
                for sequence in replica.pending_counts:
                    self._record_prefill(step, sequence, cached_lengths[sequence.slot])
        for sequence in filter(self._is_running, dict.fromkeys(changed)):
            request = sequence.request
            if request.is_finished:
                self._release_sequence(sequence)
            elif sequence.uses_long_rope != self._uses_long_rope(request):
                self._preempt_sequence(sequence)  # recomputed, and not in pages that others share
            else:
                self._review_sequence(sequence)

    def preempt_all(self) -> None:
        """The results of the steps in flight are then discarded."""
        for sequence in reversed(list(self.running.values())):
            self._preempt_sequence(sequence)
        self._in_flight.clear()

    def reset_pools(self) -> None:
        """Preempts every sequence and forgets all cached pages, after the cache was lost."""
        self.preempt_all()
        config = self._config
        self._replicas = [_Replica(index, config) for index in range(config.num_replicas)]
        self._updates = SlotUpdates()

    def _is_running(self, sequence: SequenceState) -> bool:
        return self.running.get(sequence.slot) is sequence

    def _uses_long_rope(self, request: Request) -> bool:
        threshold = self._config.long_rope_threshold
        return threshold is not None and len(request.tokens) > threshold

    def _predict_pending_counts(self) -> None:
        for replica in self._replicas:
            for sequence in list(replica.pending_counts):
                request, position = sequence.request, sequence.allocation.num_cached_tokens
                if request.is_cancelled:
                    self._release_sequence(sequence)
                    continue
                for step in self._in_flight:
                    if step.index >= sequence.first_step:
                        position += step.token_counts.get(sequence, step.num_steps)
                pending = len(request.tokens) - position
                if pending <= 0:  # a step in flight samples its next token
                    pending = int(not request.constraint and position + 1 < request.max_length)
                replica.pending_counts[sequence] = pending

    def _get_loads(self) -> list[ReplicaLoad]:
        loads = []
        for replica in self._replicas:
            counts = list(replica.pending_counts.values())
            num_decoding = len(replica.running) - len(counts) + counts.count(1)
            loads.append(ReplicaLoad(num_decoding, sorted(it for it in counts if it > 1)))
        return loads

    def _select_token_budget(self, streaming_token_budget: int | None) -> int:
        buckets = self._config.buckets
        max_budget = max(bucket.num_tokens for bucket in buckets.mixed_buckets)
        if streaming_token_budget is None or not self._feature_counts["streaming"]:
            return max_budget
        if not (num_decoding := max(load.num_decoding for load in self._get_loads())):
            return max_budget
        num_seqs = min(num_decoding + 1, buckets.max_num_seqs)
        min_budget = min(it.num_tokens for it in buckets.mixed_buckets if it.num_seqs >= num_seqs)
        return max(min_budget, min(streaming_token_budget, max_budget))

    def _create_step(self, token_budget: int, has_backlog: bool) -> ScheduledStep | None:
        loads, may_defer = self._get_loads(), self._num_deferred_steps < _MAX_DEFERRED_STEPS
        bucket = select_step_bucket(
            self._config.buckets, loads, token_budget, has_backlog, may_defer
        )
        if bucket is None:
            return None
        is_deferred = not bucket.is_mixed and any(load.prefill_lengths for load in loads)
        self._num_deferred_steps = self._num_deferred_steps + 1 if is_deferred else 0
        has_constraints, has_logprobs = (
            self._feature_counts[it] > 0 for it in ("constraint", "logprobs")
        )
        num_steps = self._config.buckets.count_fixed_steps(bucket, has_constraints or has_logprobs)
        token_counts = {}
        for replica, load in zip(self._replicas, loads, strict=True):
            remaining = bucket.num_tokens - load.num_decoding if bucket.is_mixed else 0
            tracked = sorted(replica.pending_counts.items(), key=lambda it: (it[1], it[0].slot))
            for sequence, pending in tracked:
                token_counts[sequence] = (
                    pending * num_steps if pending <= 1 else min(pending, remaining)
                )
                remaining -= token_counts[sequence] if pending > 1 else 0
        step = ScheduledStep(
            self._next_step_index,
            bucket,
            num_steps,
            token_counts,
            next(iter(self.running.values())).request,
            has_constraints=has_constraints,
            is_fully_constrained=self._feature_counts["constraint"] == len(self.running),
            has_logprobs=has_logprobs,
            is_streaming=self._feature_counts["streaming"] > 0,
        )
        self._next_step_index += 1
        self._in_flight.append(step)
        return step

    def _record_prefill(self, step: ScheduledStep, sequence: SequenceState, cached: int) -> None:
        if step.index >= sequence.first_step:
            allocation = sequence.allocation
            # A sequence that has finished on the device may have more than the host kept.
            cached = min(cached, len(sequence.request.tokens) - 1)
            allocation.num_cached_tokens = max(allocation.num_cached_tokens, cached)
            if not sequence.check_length:  # it had sampled no token before this step
                self._cache_prefix(sequence)

    def _review_sequence(self, sequence: SequenceState) -> None:
        """Handles a sequence that has sampled a token and passed its `check_length`."""
        request, config = sequence.request, self._config
        length, tracked = len(request.tokens), self._replicas[sequence.replica].pending_counts
        final_length = request.max_length - config.buckets.max_steps_in_flight - 1
        if request.constraint:
            sequence.first_step = self._next_step_index
            self._updates.resumed.append(sequence)
        elif length > final_length:
            tracked.setdefault(sequence, 1)
        else:
            tracked.pop(sequence, None)
        covered = min(len(sequence.allocation.pages) * config.page_size, self.sequence_capacity - 1)
        limits = [final_length]
        if covered < request.max_length - 1:
            limits.append(covered + 1 - config.lookahead)
            if length > limits[-1]:
                self._growing[sequence] = None
        if config.long_rope_threshold is not None and not sequence.uses_long_rope:
            limits.append(config.long_rope_threshold)
        sequence.check_length = 0 if request.constraint else min(limits)

    def _count_required_tokens(self, request: Request) -> int:
        """KV positions that the dispatches in flight may write before the host sees a result."""
        return min(len(request.tokens) + self._config.lookahead, request.max_length) - 1

    def _count_reserved_tokens(self, request: Request) -> int:
        """KV positions to allocate if pages are free, so that page tables rarely change."""
        config, required = self._config, self._count_required_tokens(request)
        max_ahead = _MAX_RESERVED_POOL_FRACTION * config.max_pool_tokens
        ahead = min(config.buckets.reserved_tokens, max_ahead)
        reserved = min(required + int(ahead), request.max_length - 1, self.sequence_capacity - 1)
        return max(required, reserved)

    def _ensure_free_pages(self, pool: PagePool, num_pages: int) -> bool:
        """Grows the pools if necessary and possible; returns whether `num_pages` are then free."""
        if num_pages > pool.num_free_pages:
            size = self._config.select_pool_size(pool.num_pages - pool.num_free_pages + num_pages)
            for replica in self._replicas:
                replica.pool.grow(size)
        return num_pages <= pool.num_free_pages

    def _allocate_pages(self, sequence: SequenceState, num_tokens: int) -> None:
        replica = self._replicas[sequence.replica]
        replica.pool.allocate_pages(sequence.allocation, num_tokens)
        if len(sequence.allocation.pages) < replica.pool.count_pages(
            sequence.request.max_length - 1
        ):
            replica.partly_allocated.add(sequence)
        else:
            replica.partly_allocated.discard(sequence)
        while self.sequence_capacity <= num_tokens:
            grown = _CAPACITY_GROWTH * self.sequence_capacity
            self.sequence_capacity = min(grown, self._config.context_length)

    def _extend_sequence(self, sequence: SequenceState) -> None:
        del self._growing[sequence]
        request, replica = sequence.request, self._replicas[sequence.replica]
        pool, allocation = replica.pool, sequence.allocation
        num_tokens = self._count_reserved_tokens(request)
        if (
            pool.count_missing_pages(allocation, num_tokens) + len(self._growing)
            > pool.num_free_pages
        ):
            num_tokens = self._count_required_tokens(request)
        while not self._ensure_free_pages(pool, pool.count_missing_pages(allocation, num_tokens)):
            youngest = next(reversed(replica.running.values()))
            self._preempt_sequence(youngest)
            if youngest is sequence:
                return
        self._allocate_pages(sequence, num_tokens)
        self._updates.extended.append(sequence)  # its next token recomputes `check_length`

    def _preempt_sequence(self, sequence: SequenceState) -> None:
        self._release_sequence(sequence)
        if not sequence.request.is_finished:
            self.waiting.appendleft(sequence.request)

    def _release_sequence(self, sequence: SequenceState) -> None:
        """Steps in flight may still write to its pages, but before any step of their next owner."""
        replica = self._replicas[sequence.replica]
        del self.running[sequence.slot], replica.running[sequence.slot]
        replica.pending_counts.pop(sequence, None)
        replica.partly_allocated.discard(sequence)
        self._growing.pop(sequence, None)
        self._cache_prefix(sequence)
        replica.pool.free_pages(sequence.allocation)
        heapq.heappush(replica.free_slots, sequence.slot)
        self._feature_counts.subtract(_list_features(sequence.request))
        self._updates.vacated_slots.append(sequence.slot)

    def _cache_prefix(self, sequence: SequenceState) -> None:
        if sequence.request.hooks is None:  # hooks change the cached keys and values
            pool = self._replicas[sequence.replica].pool
            pool.cache_prefix(sequence.allocation, sequence.request.tokens)

    def _peek_waiting(self) -> Request | None:
        while self.waiting and self.waiting[0].is_finished:
            self.waiting.popleft()
        return self.waiting[0] if self.waiting else None

    def _purge_waiting(self) -> None:
        """Drops cancelled requests whenever the queue has doubled, in amortized constant time."""
        if len(self.waiting) > self._purge_length:
            requests = [self.waiting.popleft() for _ in range(len(self.waiting))]
            self.waiting.extendleft(it for it in reversed(requests) if not it.is_cancelled)
            self._purge_length = max(2 * len(self.waiting), _MIN_PURGE_LENGTH)

    def _admit_requests(self, token_budget: int) -> bool:
        """Fills free slots in order of arrival. Returns whether requests are left waiting."""
        if self._peek_waiting() is None:
            return False
        for replica, load in zip(self._replicas, self._get_loads(), strict=True):
            replica.token_budget = token_budget - load.num_tokens
            replica.pending_pages = {
                self._get_next_page(sequence.allocation, sequence.request.tokens)
                for sequence in replica.pending_counts
                if len(sequence.request.tokens) - sequence.allocation.num_cached_tokens > 1
            }
        skipped: list[Request] = []
        while len(skipped) < _MAX_SKIPPED_REQUESTS and (request := self._peek_waiting()):
            result = self._admit_request(request)
            if result is _Admission.NO_CAPACITY:
                break
            self.waiting.popleft()
            if result is _Admission.PREFIX_PENDING:
                skipped.append(request)
        self.waiting.extendleft(reversed(skipped))
        return bool(self.waiting)

    def _admit_request(self, request: Request) -> _Admission:
        """Into the replica with the fewest sequences that has capacity for it."""
        other = next(iter(self.running.values())).request if self.running else request
        if other.processor != request.processor or other.hooks is not request.hooks:
            return _Admission.NO_CAPACITY  # both are compiled into the step
        result = _Admission.NO_CAPACITY
        uses_long_rope = self._uses_long_rope(request)
        # The last token is never taken from the cache, since its logits are needed.
        reusable = request.tokens[:-1] if request.hooks is None else []
        for replica in sorted(self._replicas, key=lambda replica: len(replica.running)):
            if not replica.free_slots or replica.token_budget <= 0:
                continue
            allocation = replica.pool.match_prefix(reusable, bytes([uses_long_rope]))
            next_page = self._get_next_page(allocation, reusable)
            if len(next_page[1]) == self._config.page_size and next_page in replica.pending_pages:
                result = _Admission.PREFIX_PENDING
            elif self._has_pages_for(replica, request, allocation):
                slot = heapq.heappop(replica.free_slots)
                self._start_sequence(
                    SequenceState(
                        request,
                        replica.index,
                        slot,
                        allocation,
                        uses_long_rope,
                        self._next_step_index,
                    )
                )
                return _Admission.ADMITTED
            replica.pool.free_pages(allocation)
        return result

    def _get_next_page(
        self, allocation: PageAllocation, tokens: Sequence[int]
    ) -> tuple[bytes, Tokens]:
        """The prefix hash and the tokens of the first page that is not fully cached."""
        start = allocation.num_full_pages * self._config.page_size
        return allocation.prefix_hash, tuple(tokens[start : start + self._config.page_size])

    def _has_pages_for(
        self, replica: _Replica, request: Request, allocation: PageAllocation
    ) -> bool:
        buckets, num_running = self._config.buckets, len(replica.running)
        num_tokens = self._count_reserved_tokens(request)
        num_pages = replica.pool.count_missing_pages(allocation, num_tokens)
        if buckets.computes_padding:
            # Every pool size is compiled for, so grow before the first steps of a large job.
            num_requests = min(len(self.waiting), len(replica.free_slots))
            self._ensure_free_pages(replica.pool, num_requests * num_pages)
            if num_running >= MEMORY_BOUND_TOKENS and num_running in buckets.decode_sizes:
                # The next bucket is worth its padding only if most of it can be filled.
                gap = select_bucket(buckets.decode_sizes, num_running + 1) - num_running
                num_pages *= max(1, round(_MIN_BUCKET_FILL * gap))
        # A spare page for each sequence that will grow avoids preempting the new one at once.
        return self._ensure_free_pages(replica.pool, num_pages + len(replica.partly_allocated))

    def _start_sequence(self, sequence: SequenceState) -> None:
        request, allocation = sequence.request, sequence.allocation
        replica = self._replicas[sequence.replica]
        self.running[sequence.slot] = replica.running[sequence.slot] = sequence
        self._allocate_pages(sequence, self._count_reserved_tokens(request))
        if allocation.copy_source is not None:
            target = allocation.pages[allocation.num_full_pages]
            self._updates.page_copies.append((replica.index, allocation.copy_source, target))
        replica.pending_counts[sequence] = len(request.tokens) - allocation.num_cached_tokens
        replica.token_budget -= replica.pending_counts[sequence]
        replica.pending_pages.add(self._get_next_page(allocation, request.tokens))
        self._feature_counts.update(_list_features(request))
        self._updates.admitted.append(sequence)


def _list_features(request: Request) -> list[str]:
    features = {
        "constraint": request.sampling.constraint is not None,
        "logprobs": request.sampling.logprobs is not None,
        "streaming": request.is_streaming,
    }
    return [name for name, is_used in features.items() if is_used]
