"""Sizes the KV page pool, and the default `max_num_seqs`, from the device's memory."""

import abc
import contextlib
import dataclasses
import math
import sys
import threading
import weakref
from pathlib import Path
from typing import Any

import jax
import psutil

from jaxgen.engine.request import Request
from jaxgen.engine.timing import limit_decode_steps
from jaxgen.hosts import Hosts
from jaxgen.pure.buckets import BucketConfig, select_bucket
from jaxgen.pure.drafts import Proposer, create_cache
from jaxgen_kernels.pages import PAGE_SIZE
from jaxgen_models.weights import Model

_INITIAL_TOKENS = 1 << 16
_GROWTH = 4

_INITIAL_HOST_BYTES = 384 << 20
_USABLE_HOST_FRACTION = 0.7
_RESERVED_HOST_FRACTION = 0.25
_RESERVED_TOKENS = 1 << 18

_INITIAL_DEVICE_FRACTION = 1 / 8
_FRAGMENTATION_FRACTION = 0.05
_MAX_WORKSPACE_FRACTION = 0.5
_MAX_LOGITS_FRACTION = 0.15
_LOGITS_COPIES = 3
_MAX_REFERENCE_NUM_SEQS = 64
"""The reference attention gathers the whole page table of every sequence in a step."""


class MemoryPlan(abc.ABC):
    """Every size of the cache arrays is compiled for, so sizes are few and stable between runs."""

    is_dedicated: bool
    """Whether the memory is an accelerator's, which JAX has already claimed."""
    buckets: BucketConfig
    max_pages: int

    def __init__(self, model: Model, proposer: Proposer | None, cache_tokens: int | None) -> None:
        cache = jax.eval_shape(lambda: create_cache(model.replace(mesh=None), proposer, 1))
        self._page_bytes, self._is_lazy = _count_bytes(cache), cache[0].is_lazy
        self._hosts = Hosts(model.mesh)
        self._requested_pages = None if cache_tokens is None else -(-cache_tokens // PAGE_SIZE)
        self.allocated_pages = 0
        """The size of the engine's cache arrays, which the engine keeps up to date."""
        self.is_fixed = False
        """Whether `fix_size` has been called."""

    @property
    def is_reclaimable(self) -> bool:
        """Whether the cache has grown unasked, and must yield its memory to other work."""
        return False

    def track_request(self, request: Request) -> None:  # noqa: B027
        """Keeps `max_pages` large enough for an accepted request, until it finishes."""

    @abc.abstractmethod
    def select_pool_size(self, num_pages: int) -> int:
        """The first pool size that holds `num_pages`, or else the largest."""

    def get_array_size(self, pool_size: int) -> int:
        return pool_size

    @abc.abstractmethod
    def fix_size(self, *, for_serving: bool) -> int:
        """Gives the cache arrays their final size, in pages, and returns it."""

    def _count_pages(self, budget_bytes: float, bits: int, max_pages: int | None) -> int:
        """The pages that fit in every host's budget, rounded down to their leading `bits` bits."""
        num_pages = int(self._hosts.gathered(int(budget_bytes) // self._page_bytes).min())
        dropped = max(num_pages.bit_length() - bits, 0)
        rounded = max(num_pages >> dropped << dropped, 1)
        return rounded if max_pages is None else min(rounded, max_pages)


class HostMemoryPlan(MemoryPlan):
    """With the CPU kernels a page takes no memory until it is written.

    The arrays are then large from the start, and only the scheduler's pool within them grows.
    """

    is_dedicated = False

    def __init__(
        self,
        model: Model,
        proposer: Proposer | None,
        cache_tokens: int | None,
        max_num_seqs: int | None,
    ) -> None:
        super().__init__(model, proposer, cache_tokens)
        self._page_bytes *= len(model.norm.scale.addressable_shards)  # CPU devices share one memory
        buckets, (total, free) = BucketConfig.for_model(model), _get_host_bytes()
        self.buckets = buckets.limit_sequences(max_num_seqs or buckets.default_num_seqs)
        self.max_pages = self._count_pages(_USABLE_HOST_FRACTION * free, 2, self._requested_pages)
        self._initial_pages = self._count_pages(
            _INITIAL_HOST_BYTES, 1, _INITIAL_TOKENS // PAGE_SIZE
        )
        reserved = self._count_pages(
            _RESERVED_HOST_FRACTION * total, 1, _RESERVED_TOKENS // PAGE_SIZE
        )
        self._reserved_pages = min(self.max_pages, reserved) if self._is_lazy else 0
        self._final_pages = self.max_pages
        if cache_tokens is None:  # other processes need host memory too
            self._final_pages = min(self.max_pages, _GROWTH * self._initial_pages)

    def select_pool_size(self, num_pages: int) -> int:
        size = self._initial_pages
        while size < num_pages:
            size *= _GROWTH
        is_reserved = num_pages <= self._reserved_pages
        return min(size, self._reserved_pages if is_reserved else self.max_pages)

    def get_array_size(self, pool_size: int) -> int:
        return max(pool_size, self._reserved_pages)

    def fix_size(self, *, for_serving: bool) -> int:
        self._initial_pages = self._final_pages
        self._reserved_pages = self.max_pages = max(self._reserved_pages, self._final_pages)
        return self.max_pages


class DeviceMemoryPlan(MemoryPlan):
    """Has three sizes: one for interactive use, four times that, and all the free memory."""

    is_dedicated = True

    def __init__(
        self,
        model: Model,
        proposer: Proposer | None,
        cache_tokens: int | None,
        max_num_seqs: int | None,
        device: Any,
    ) -> None:
        super().__init__(model, proposer, cache_tokens)
        self.device, buckets = device, BucketConfig.for_model(model)
        limit = device.memory_stats()["bytes_limit"]
        self._weight_bytes = _count_bytes(model) // model.shards + _count_bytes(proposer)
        num_seqs = max_num_seqs or _select_num_seqs(model, buckets, limit - self._weight_bytes)
        if max_num_seqs is None and self._requested_pages:  # each sequence needs a page of its own
            num_seqs = min(num_seqs, select_bucket(buckets.decode_sizes, self._requested_pages))
        self.buckets = buckets.limit_sequences(int(self._hosts.gathered(num_seqs).min()))
        max_decode_steps = limit_decode_steps(model, self.buckets.max_decode_steps, limit)
        max_decode_steps = int(self._hosts.gathered(max_decode_steps).min())
        self.buckets = dataclasses.replace(self.buckets, max_decode_steps=max_decode_steps)
        self._workspace_bytes = _estimate_workspace(model, self.buckets)
        self._workspace_bytes += _FRAGMENTATION_FRACTION * limit
        self._is_pinned = cache_tokens is not None
        self._measured_at_pages: int | None = None
        """`allocated_pages` when `max_pages` was last measured for a growth."""
        self._requests, self._requests_lock = weakref.WeakSet[Request](), threading.Lock()
        self.max_pages = self._measure_free_pages()
        initial_bytes = _INITIAL_DEVICE_FRACTION * limit
        self._initial_pages = self._count_pages(initial_bytes, 1, _INITIAL_TOKENS // PAGE_SIZE)
        _device_plans.add(self)

    @property
    def is_reclaimable(self) -> bool:
        return not self._is_pinned and self.allocated_pages > self._initial_pages

    def track_request(self, request: Request) -> None:
        with self._requests_lock:
            self._requests.add(request)

    def select_pool_size(self, num_pages: int) -> int:
        if self.is_fixed or self.allocated_pages == self.max_pages > self._initial_pages:
            return self.max_pages
        num_pages = max(num_pages, self.allocated_pages)
        if num_pages <= self._initial_pages:
            self._measured_at_pages = None
            return min(self._initial_pages, self.max_pages)
        # Other arrays may have been allocated since the model loaded.
        if self._measured_at_pages != self.allocated_pages:
            self._measured_at_pages = self.allocated_pages
            required_pages = max(self.allocated_pages, self._count_longest_request_pages())
            self.max_pages = max(self._measure_free_pages(), required_pages)
        medium_pages = min(_GROWTH * self._initial_pages, self.max_pages)
        return medium_pages if num_pages <= medium_pages else self.max_pages

    def fix_size(self, *, for_serving: bool) -> int:
        num_pages = self.select_pool_size(sys.maxsize)
        self.is_fixed, self._is_pinned = True, self._is_pinned or for_serving
        return num_pages

    def _count_longest_request_pages(self) -> int:
        with self._requests_lock:
            length = max((it.max_length for it in self._requests if not it.is_finished), default=0)
        return -(-int(self._hosts.gathered(length).max()) // PAGE_SIZE)

    def _measure_free_pages(self) -> int:
        stats = self.device.memory_stats()
        reusable_bytes = sum(
            plan.allocated_pages * plan._page_bytes
            for plan in list(_device_plans)
            if plan is self or (plan.device == self.device and plan.is_reclaimable)
        )
        free = stats["bytes_limit"] - max(
            self._weight_bytes, stats["bytes_in_use"] - reusable_bytes
        )
        budget = free - min(self._workspace_bytes, _MAX_WORKSPACE_FRACTION * free)
        return self._count_pages(budget, 5, self._requested_pages)


_device_plans: weakref.WeakSet[DeviceMemoryPlan] = weakref.WeakSet()


def create_memory_plan(
    model: Model,
    proposer: Proposer | None,
    device: Any,
    cache_tokens: int | None,
    max_num_seqs: int | None,
) -> MemoryPlan:
    if device.memory_stats():
        return DeviceMemoryPlan(model, proposer, cache_tokens, max_num_seqs, device)
    return HostMemoryPlan(model, proposer, cache_tokens, max_num_seqs)


def _count_bytes(arrays: Any) -> int:
    leaves = jax.tree.leaves(arrays)
    return sum(math.prod(it.shape) * jax.dtypes.itemsize_bits(it.dtype) for it in leaves) // 8


def _count_sequence_bytes(model: Model) -> int:
    """Of one sequence's float32 logits in the sampler, and of its slot at full capacity."""
    return 4 * (_LOGITS_COPIES * model.config.vocab_size + model.config.context_length)


def _select_num_seqs(model: Model, buckets: BucketConfig, free_bytes: int) -> int:
    limit = min(
        buckets.default_num_seqs, _MAX_LOGITS_FRACTION * free_bytes / _count_sequence_bytes(model)
    )
    if model.kernels.attention.name == "reference":
        limit = min(limit, _MAX_REFERENCE_NUM_SEQS)
    return max((size for size in buckets.decode_sizes if size <= limit), default=1)


def _estimate_workspace(model: Model, buckets: BucketConfig) -> float:
    """Bytes that the largest step needs besides the weights and the cache."""
    config, num_tokens = model.config, max(it.num_tokens for it in buckets.mixed_buckets)
    token_bytes = 4 * (6 * config.width + 3 * config.hidden_width / model.shards)
    return buckets.max_num_seqs * _count_sequence_bytes(model) + num_tokens * token_bytes


def _get_host_bytes() -> tuple[int, int]:
    """The total and the free memory, within a container's limit and that of `ulimit -v`."""
    memory, process = psutil.virtual_memory(), psutil.Process()
    used, limits = process.memory_info(), [(memory.total, memory.available)]
    with contextlib.suppress(OSError, ValueError):  # no container, or no limit on it
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        limits.append((limit, limit - used.rss))
    if psutil.LINUX and (limit := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
        limits.append((limit - used.vms,) * 2)  # reserved address space counts too
    total, free = map(min, zip(*limits, strict=True))
    return max(total, 0), max(free, 0)
