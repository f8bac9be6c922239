"""The CPU's kernel for the derivative of attention, which never holds more than a tile of weights.

With weights `p`, a score's gradient is `p * (dy . value - dy . y)`. One pass over the queries sums
it into their gradients, and notes each softmax's peak and mass. A second, over the pages, sums it
into those of the keys and values. So no two tasks write one place, even where rows share a page.
"""

from dataclasses import dataclass

from jaxgen_kernels.attention.cpu_walk import (
    QUERIES_PER_TASK,
    ROWS_PER_TILE,
    RunningSoftmax,
    Scoring,
    Tokens,
)
from jaxgen_kernels.native.call import Argument
from jaxgen_kernels.native.control import loop, when
from jaxgen_kernels.native.functions import LOG2_E, exp2, total
from jaxgen_kernels.native.memory import Buffer, stack
from jaxgen_kernels.native.multiplier import Multiplier
from jaxgen_kernels.native.threads import parallel
from jaxgen_kernels.native.values import F32, Value, ceil_div, constant, maximum, minimum, select
from jaxgen_kernels.pages import PAGE_SIZE

NOTES = _PEAK, _INVERSE_MASS, _BASELINE = range(3)
"""What the first pass leaves for each query. The baseline is `dy . y`."""


@dataclass(frozen=True)
class AttentionDerivative(Scoring):
    def emit(self, **arguments: Argument) -> None:
        emitter = _Emitter(options=self, **arguments)
        emitter.to_queries()
        emitter.to_pages()


@dataclass
class _Emitter(Tokens):
    options: AttentionDerivative
    q: Argument
    y: Buffer
    dy: Buffer
    """These three and `dq` are `[tokens, heads, dim]`."""
    keys: Argument
    """`[pages, kv_heads, slots, dim]`"""
    keys_by_dim: Buffer
    values_by_dim: Buffer
    """`[pages, kv_heads, dim, slots]`"""
    dq: Buffer
    dkeys: Buffer
    dvalues: Buffer
    """`[pages, slots, kv_heads, dim]`"""
    notes: Buffer

    def __post_init__(self) -> None:
        self.target = self.options.target
        self.heads, self.dim = self.q.row_shape
        self.kv_heads = self.keys.row_shape[0]
        self.group = self.heads // self.kv_heads
        self.span = max(1, QUERIES_PER_TASK // self.group)
        self.multiply = Multiplier(self.target, (ROWS_PER_TILE, 4, 1))
        self.zeros = constant(0, F32 * self.dim)

    def to_queries(self) -> None:
        with loop(self.q.rows, start=self.live()) as token, loop(self.heads) as head:
            self.dq[token, head].store(self.zeros)

        with self.spans(self.span, self.kv_heads) as (token, tokens, kv_head):
            span = _Span(self, token, tokens, kv_head)
            sums, softmax = stack(F32, span.most, self.dim), RunningSoftmax(self.target, span.most)
            with loop(span.count) as query:
                place = span.place(query)
                baseline = total(self.y[place].load(self.dim) * self.dy[place].load(self.dim))
                self.notes[place][_BASELINE].store(baseline)
                sums[query].store(self.zeros)
                softmax.start(query)

            begin, end = self.options.first_seen(span.position), span.position + tokens
            with loop(ceil_div(end, PAGE_SIZE), start=begin // PAGE_SIZE) as number:
                page, base = self.page_of(self.row_of(token), number, self.keys), number * PAGE_SIZE
                span.meet(page)
                with loop(span.count) as query:
                    scores = span.visible(query, base)
                    softmax.add(query, scores)
                    span.differentiate(query, scores, softmax.weights[query].load(PAGE_SIZE))
                slots = maximum(0, begin - base), minimum(PAGE_SIZE, end - base)
                keys = self.keys[page, kv_head].reshape(self.dim)
                self.multiply(sums, span.gradients, span.count, keys, slots, softmax.decay)

            with loop(span.count) as query:
                place, inverse_mass = span.place(query), 1 / softmax.mass(query)
                self.dq[place].store(sums[query].load(self.dim) * inverse_mass * self.options.scale)
                self.notes[place][_PEAK].store(softmax.peaks[query].load())
                self.notes[place][_INVERSE_MASS].store(inverse_mass)

    def to_pages(self) -> None:
        with parallel(self.keys.rows * self.kv_heads) as task:
            page, kv_head = task % self.keys.rows, task // self.keys.rows
            dkeys, dvalues = (stack(F32, PAGE_SIZE, self.dim) for _ in range(2))
            with loop(PAGE_SIZE) as slot:
                dkeys[slot].store(self.zeros)
                dvalues[slot].store(self.zeros)

            with loop(self.page_table.rows) as row:
                start, end = self.start_of(row), self.start_of(row + 1)
                with when(start < end):
                    origin = start - self.position_of(start)  # where position 0 would be
                    with (
                        loop(ceil_div(end - origin, PAGE_SIZE)) as number,
                        when(self.page_of(row, number, self.keys).equals(page)),
                    ):
                        base, window = number * PAGE_SIZE, self.options.window
                        stop = minimum(end, origin + base + PAGE_SIZE + window) if window else end
                        first = maximum(start, origin + base)
                        with loop(stop, start=first, step=self.span) as token:
                            span = _Span(self, token, minimum(self.span, stop - token), kv_head)
                            self.add_to_page(span, page, base, dkeys, dvalues)

            with loop(PAGE_SIZE) as slot:
                # The queries came multiplied by `query_factor`, of which only the scale belongs.
                self.dkeys[page, slot, kv_head].store(dkeys[slot].load(self.dim) * (1 / LOG2_E))
                self.dvalues[page, slot, kv_head].store(dvalues[slot].load(self.dim))

    def add_to_page(
        self, span: "_Span", page: Value, base: Value, dkeys: Buffer, dvalues: Buffer
    ) -> None:
        span.meet(page)
        weights = stack(F32, span.most, PAGE_SIZE)
        with loop(span.count) as query:
            notes, scores = self.notes[span.place(query)], span.visible(query, base)
            own = exp2(self.target, scores - notes[_PEAK].load()) * notes[_INVERSE_MASS].load()
            weights[query].store(own)
            span.differentiate(query, scores, own)
        slots = minimum(PAGE_SIZE, span.position + span.count // self.group - base)
        for out, left, right in (dkeys, span.gradients, span.queries), (dvalues, weights, span.dy):
            self.multiply(out, left, slots, right, (0, span.count), lambda _: 1, transposed=True)


class _Span:
    """The queries of a few neighbouring tokens that share a key head, against a page at a time."""

    def __init__(self, kernel: _Emitter, token: Value, tokens: Value, kv_head: Value) -> None:
        self._kernel, self._token, self._kv_head = kernel, token, kv_head
        self.count, self.most = tokens * kernel.group, kernel.span * kernel.group
        self.position = kernel.position_of(token)
        self.queries, self.dy = (stack(F32, self.most, kernel.dim) for _ in range(2))
        self._scores, self.gradients = (stack(F32, self.most, PAGE_SIZE) for _ in range(2))
        with loop(self.count) as query:
            place, dim = self.place(query), kernel.dim
            self.queries[query].store(kernel.q[place].load(dim) * kernel.options.query_factor)
            self.dy[query].store(kernel.dy[place].load(dim))

    def place(self, query: Value) -> tuple[Value, Value]:
        group = self._kernel.group
        return self._token + query // group, self._kv_head * group + query % group

    def meet(self, page: Value) -> None:
        """Computes the scores, and in `gradients` those of the weights."""
        kernel = self._kernel
        for out, left, right in (
            (self._scores, self.queries, kernel.keys_by_dim),
            (self.gradients, self.dy, kernel.values_by_dim),
        ):
            of_head = right[page, self._kv_head].reshape(PAGE_SIZE)
            kernel.multiply(out, left, self.count, of_head, (0, kernel.dim))

    def visible(self, query: Value, base: Value) -> Value:
        newest = self.position + query // self._kernel.group - base
        return self._kernel.options.visible(self._scores[query].load(PAGE_SIZE), newest)

    def differentiate(self, query: Value, scores: Value, weights: Value) -> None:
        """Turns a query's `gradients` into those of its scores, before any cap."""
        baseline = self._kernel.notes[self.place(query)][_BASELINE].load()
        gradients = weights * (self.gradients[query].load(PAGE_SIZE) - baseline)
        if (softcap := self._kernel.options.softcap) is not None:
            tanh = scores * (1 / (softcap * LOG2_E))
            gradients *= 1 - tanh * tanh
        # A slot that the query cannot see may hold NaN, which a weight of zero would not hide.
        self.gradients[query].store(select(weights.equals(0), 0, gradients))
