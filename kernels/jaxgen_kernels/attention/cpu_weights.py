"""The CPU's kernel for `attention_weights`, which writes each weight straight to its place."""

from dataclasses import dataclass

from jaxgen_kernels.attention.cpu_formats import KEYS, get_page_format
from jaxgen_kernels.attention.cpu_walk import (
    QUERIES_PER_TASK,
    ROWS_PER_TILE,
    RunningSoftmax,
    Scoring,
    Tokens,
)
from jaxgen_kernels.native.call import Argument
from jaxgen_kernels.native.control import loop
from jaxgen_kernels.native.functions import exp2
from jaxgen_kernels.native.memory import Buffer
from jaxgen_kernels.native.multiplier import Multiplier
from jaxgen_kernels.native.values import F32, Operand, Value, ceil_div, constant, minimum
from jaxgen_kernels.pages import PAGE_SIZE


@dataclass(frozen=True)
class AttentionWeights(Scoring):
    cache_dtype: str

    def emit(self, q: Argument, cache: Argument, weights: Buffer, **indices: Argument) -> None:
        """`q` is normalised and rotated. `weights` are `[tokens, heads, row_pages, PAGE_SIZE]`."""
        batch, (heads, dim), kv_heads = Tokens(**indices), q.row_shape, cache.row_shape[0]
        group, row_pages = heads // kv_heads, weights.row_shape[1]
        span = max(1, QUERIES_PER_TASK // group)
        multiply = Multiplier(self.target, (ROWS_PER_TILE, 1))
        page_format = get_page_format(self.cache_dtype)(self.target, dim, span * group, multiply)

        def clear(pages: Buffer, start: Operand, stop: Operand) -> None:
            with loop(stop, start=start) as number:
                pages[number].store(constant(0, F32 * PAGE_SIZE))

        with loop(q.rows, start=batch.live()) as token:
            clear(weights[token].reshape(PAGE_SIZE), 0, heads * row_pages)

        with batch.spans(span, kv_heads) as (token, tokens, kv_head):
            count, queries = tokens * group, page_format.allocate_queries(span * group)
            softmax, position = RunningSoftmax(self.target, span * group), batch.position_of(token)
            first = self.first_seen(position) // PAGE_SIZE
            end = minimum(row_pages, ceil_div(position + tokens, PAGE_SIZE))

            def place(query: Value) -> tuple[Value, Value]:
                return token + query // group, kv_head * group + query % group

            with loop(count) as query:
                scaled_query = q[place(query)].load(dim) * self.query_factor
                page_format.store_query(queries[query], scaled_query)
                softmax.start(query)

            with loop(end, start=first) as number:
                page = cache[batch.page_of(batch.row_of(token), number, cache), kv_head]
                page_format.compute_scores(softmax.weights, queries, count, page[KEYS], None)
                with loop(count) as query:
                    newest = position + query // group - number * PAGE_SIZE
                    scores = self.visible(softmax.weights[query].load(PAGE_SIZE), newest)
                    weights[place(query)][number].store(scores)
                    softmax.add(query, scores)

            with loop(count) as query:  # now that the peak and the mass are known
                pages, peak = weights[place(query)], softmax.peaks[query].load()
                share = 1 / softmax.mass(query)
                clear(pages, 0, first)
                with loop(end, start=first) as number:
                    scores = pages[number].load(PAGE_SIZE)
                    pages[number].store(exp2(self.target, scores - peak) * share)
                clear(pages, end, row_pages)
