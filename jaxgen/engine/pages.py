"""Reference-counted KV page pool with prefix caching and LRU eviction."""

import hashlib
import itertools
from array import array
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from jaxgen.prefixes import shared_length

_MIN_COPIED_TOKENS = 16
"""A shorter partial match is recomputed faster than its page is copied."""
_MAX_PARTIAL_CANDIDATES = 32

Tokens = tuple[int, ...]


@dataclass(slots=True)
class PageAllocation:
    """One sequence's pages."""

    prefix_hash: bytes
    """Identifies the tokens of the first `num_full_pages` pages."""
    pages: list[int] = field(default_factory=list)
    num_full_pages: int = 0
    num_cached_tokens: int = 0
    copy_source: int | None = None
    """A page to copy into the one after the full pages, since it starts with the same tokens."""


class PagePool:
    """Full pages are shared. An unreferenced page keeps its content until it is reallocated."""

    def __init__(self, num_pages: int, page_size: int) -> None:
        self.page_size = page_size
        self._reference_counts: list[int] = []
        self._free_pages: OrderedDict[int, None] = OrderedDict()  # in eviction order
        self._pages_by_prefix: dict[bytes, dict[Tokens, int]] = {}
        self._page_contents: dict[int, tuple[bytes, Tokens]] = {}
        self.grow(num_pages)

    @property
    def num_pages(self) -> int:
        return len(self._reference_counts)

    @property
    def num_free_pages(self) -> int:
        return len(self._free_pages)

    def count_pages(self, num_tokens: int) -> int:
        return -(-num_tokens // self.page_size)

    def count_missing_pages(self, allocation: PageAllocation, num_tokens: int) -> int:
        return max(0, self.count_pages(num_tokens) - len(allocation.pages))

    def grow(self, num_pages: int) -> None:
        new_pages = range(self.num_pages, num_pages)
        self._reference_counts += [0] * len(new_pages)
        for page in reversed(new_pages):
            self._mark_free(page)

    def match_prefix(self, tokens: Sequence[int], salt: bytes) -> PageAllocation:
        """References the cached pages that hold a prefix of `tokens` under the same `salt`."""
        allocation, size = PageAllocation(salt), self.page_size
        while True:
            start = allocation.num_cached_tokens
            chunk = tuple(tokens[start : start + size])
            candidates = self._pages_by_prefix.get(allocation.prefix_hash, {})
            if len(chunk) < size or chunk not in candidates:
                break
            self._add_reference(allocation, candidates[chunk])
            _append_full_page(allocation, chunk)
            allocation.num_cached_tokens += size
        latest = itertools.islice(reversed(candidates.items()), _MAX_PARTIAL_CANDIDATES)
        head = chunk[:_MIN_COPIED_TOKENS]
        matches = ((shared_length(chunk, c), page) for c, page in latest if c[: len(head)] == head)
        length, page = max(matches, default=(0, 0))
        if length >= _MIN_COPIED_TOKENS:
            allocation.num_cached_tokens += length
            allocation.copy_source = page
        return allocation

    def allocate_pages(self, allocation: PageAllocation, num_tokens: int) -> None:
        """Extends `allocation` to hold `num_tokens` tokens. Enough pages must be free."""
        for _ in range(self.count_missing_pages(allocation, num_tokens)):
            page = next(iter(self._free_pages))
            self._evict_page(page)
            self._add_reference(allocation, page)

    def cache_prefix(self, allocation: PageAllocation, tokens: Sequence[int]) -> None:
        """Makes the first `allocation.num_cached_tokens` of `tokens` visible to `match_prefix`."""
        size = self.page_size
        while True:
            start = allocation.num_full_pages * size
            chunk = tuple(tokens[start : min(start + size, allocation.num_cached_tokens)])
            if not chunk:
                return
            page = allocation.pages[allocation.num_full_pages]
            self._evict_page(page)
            candidates = self._pages_by_prefix.setdefault(allocation.prefix_hash, {})
            if candidates.setdefault(chunk, page) == page:
                self._page_contents[page] = allocation.prefix_hash, chunk
            if len(chunk) < size:
                return
            _append_full_page(allocation, chunk)

    def free_pages(self, allocation: PageAllocation) -> None:
        for page in reversed(allocation.pages):  # so that a prefix is evicted after its suffix
            self._reference_counts[page] -= 1
            if not self._reference_counts[page]:
                self._mark_free(page)
        allocation.pages.clear()

    def _add_reference(self, allocation: PageAllocation, page: int) -> None:
        self._free_pages.pop(page, None)
        self._reference_counts[page] += 1
        allocation.pages.append(page)

    def _mark_free(self, page: int) -> None:
        self._free_pages[page] = None
        self._free_pages.move_to_end(page, last=page in self._page_contents)

    def _evict_page(self, page: int) -> None:
        if page in self._page_contents:
            prefix_hash, chunk = self._page_contents.pop(page)
            del self._pages_by_prefix[prefix_hash][chunk]
            if not self._pages_by_prefix[prefix_hash]:
                del self._pages_by_prefix[prefix_hash]


def _append_full_page(allocation: PageAllocation, chunk: Tokens) -> None:
    content = allocation.prefix_hash + array("i", chunk).tobytes()
    allocation.prefix_hash = hashlib.sha256(content).digest()
    allocation.num_full_pages += 1
