"""Cuts texts into steps of one size, so that a prefix which several share is computed once.

Sorted, a text shares its longest prefix with the one before it. It borrows that prefix's full
pages, and copies the last, partial one. Texts go in waves that fit a fixed pool of pages, and a
wave keeps only the prefix that it shares with the wave before. No JAX is needed here.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from jaxgen.prefixes import shared_length
from jaxgen_kernels.pages import PAGE_SIZE


class Text(NamedTuple):
    tokens: Sequence[int]
    """Each of them goes through the model."""
    first: int
    """The model's output is wanted from this position on."""
    regime: Hashable = None
    """Texts share a prefix only if these are equal."""


class Size(NamedTuple):
    """What fixes the compiled shape of a step."""

    rows: int
    tokens: int
    row_pages: int

    @classmethod
    def holding(cls, length: int, rows: int, tokens: int) -> "Size":
        """With room in a row for `length` tokens, rounded up to a power of two."""
        return cls(rows, tokens, 1 << (_pages(length) - 1).bit_length())

    @property
    def pages(self) -> int:
        return self.row_pages + self.rows


class Span(NamedTuple):
    """The part of one text that a step takes."""

    text: int
    start: int
    stop: int
    pages: list[int]


class Step(NamedTuple):
    copies: list[tuple[int, int]]
    """Pages to copy first, as (from, to)."""
    spans: list[Span]


def steps(texts: Sequence[Text], size: Size) -> Iterator[Step]:
    for waiting in _waves(texts, size):
        while waiting:
            step, room = Step([], []), size.tokens
            # Readiness is settled first: a page cannot be copied in the step that writes it.
            for row in [row for row in waiting if row.is_ready][: size.rows]:
                if room:
                    room -= row.advance(step, room)
            waiting = [row for row in waiting if row.written < row.length]
            yield step


@dataclass
class _Row:
    text: int
    length: int
    shared: int
    """How many of its tokens it takes from `source`."""
    source: "_Row | None" = None
    pages: list[int] = field(default_factory=list)
    written: int = 0

    @property
    def is_ready(self) -> bool:
        return self.source is None or self.source.written >= self.shared

    def advance(self, step: Step, room: int) -> int:
        """Adds up to `room` more of its tokens to the step, and says how many."""
        page, within = divmod(self.shared, PAGE_SIZE)
        if self.source and within:
            step.copies.append((self.source.pages[page], self.pages[page]))
        start = max(self.written, self.shared)
        self.source, self.written = None, min(self.length, start + room)
        step.spans.append(Span(self.text, start, self.written, self.pages))
        return self.written - start


def _waves(texts: Sequence[Text], size: Size) -> Iterator[list[_Row]]:
    wave: list[_Row] = []
    sources: list[_Row] = []  # the rows that wrote the latest one's prefix, in order
    free = list(range(size.pages))
    for row in _sorted_rows(texts):
        borrowed = row.shared // PAGE_SIZE
        needed = _pages(row.length) - borrowed
        if needed > len(free):
            yield wave
            kept = wave[-1].pages[: _pages(row.shared)]
            wave, sources = [], [wave[-1]]
            free = sorted(set(range(size.pages)).difference(kept))
        while len(sources) > 1 and sources[-1].shared >= row.shared:
            sources.pop()
        if row.shared:
            row.source = sources[-1]
            row.pages = row.source.pages[:borrowed]
        else:
            sources.clear()
        row.pages += [free.pop() for _ in range(needed)]
        wave.append(row)
        sources.append(row)
    yield wave


def _sorted_rows(texts: Sequence[Text]) -> Iterator[_Row]:
    regimes: dict[Hashable, list[int]] = {}
    for index in sorted(range(len(texts)), key=lambda index: tuple(texts[index].tokens)):
        regimes.setdefault(texts[index].regime, []).append(index)
    before = Text((), 0)
    for index in chain.from_iterable(regimes.values()):
        text = texts[index]
        shared = shared_length(before.tokens, text.tokens) if before.regime == text.regime else 0
        yield _Row(index, len(text.tokens), min(shared, text.first))
        before = text


def _pages(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)
