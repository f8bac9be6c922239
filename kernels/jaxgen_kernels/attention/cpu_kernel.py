"""The CPU's `attention` kernel.

A task takes the queries of a few neighbouring tokens that share a key head, and walks their pages
with a running softmax. Every query meets the same pages in the same order, whatever shares its
task, and a position that it cannot see adds exactly zero. So prefill and decode give equal bits.

Decoding is bound by memory, so its tasks take several KV heads, which are contiguous in a page.
"""

from dataclasses import dataclass, replace

from jaxgen_kernels.attention.cpu_formats import KEYS, VALUES, get_page_format
from jaxgen_kernels.attention.cpu_walk import (
    QUERIES_PER_TASK,
    ROWS_PER_TILE,
    RunningSoftmax,
    Scoring,
    Tokens,
)
from jaxgen_kernels.native.call import Argument
from jaxgen_kernels.native.control import loop, when
from jaxgen_kernels.native.functions import inverse_rms, total
from jaxgen_kernels.native.memory import Buffer, stack
from jaxgen_kernels.native.multiplier import Multiplier
from jaxgen_kernels.native.threads import load_thread_count, parallel
from jaxgen_kernels.native.values import (
    F32,
    Value,
    as_value,
    ceil_div,
    clip,
    constant,
    maximum,
    minimum,
    select,
)
from jaxgen_kernels.pages import PAGE_SIZE

_WRITES_PER_TASK = 32
_MAX_KV_HEADS_PER_TASK = 8


@dataclass(frozen=True)
class Attention(Scoring):
    epsilons: tuple[float, float] | None
    """Of the norms of queries and keys."""
    decoding: bool
    cache_dtype: str

    def emit(self, **arguments: Argument) -> None:
        _Emitter(options=self, **arguments).emit()


@dataclass
class _Emitter(Tokens):
    options: Attention
    qkv: Argument
    cache: Argument
    y: Buffer
    cos: Buffer | None = None
    sin: Buffer | None = None
    query_norm: Buffer | None = None
    key_norm: Buffer | None = None

    def __post_init__(self) -> None:
        self.target = self.options.target
        self.heads, self.dim = self.y.row_shape
        self.kv_heads = self.cache.row_shape[0]
        self.group = self.heads // self.kv_heads
        self.span = 1 if self.options.decoding else max(1, QUERIES_PER_TASK // self.group)
        """The most tokens in a task."""
        self.max_kv_heads = (
            min(self.kv_heads, _MAX_KV_HEADS_PER_TASK) if self.options.decoding else 1
        )
        """The most KV heads in a task."""
        sizes = {min(self.span * self.group, ROWS_PER_TILE), self.group % ROWS_PER_TILE}
        if not self.options.decoding:
            sizes.add(1)
        multiply = Multiplier(self.target, tuple(sorted(sizes - {0}, reverse=True)))
        page_format = get_page_format(self.options.cache_dtype)
        self.format = page_format(self.target, self.dim, self.span * self.group, multiply)

    def emit(self) -> None:
        live = self.live()
        with loop(self.qkv.rows, start=live) as token, loop(self.heads) as head:
            self.y[token, head].store(constant(0, F32 * self.dim))

        if self.options.decoding:
            self.decode(live)
        else:
            self.extend(live)

    def decode(self, live: Value) -> None:
        """No task reads what another one writes, so each writes its own key and value."""
        # Even a single sequence has a task for every thread, if it has that many KV heads.
        heads_per_task = clip(as_value(self.kv_heads) // load_thread_count(), 1, self.max_kv_heads)
        tasks_per_token = ceil_div(as_value(self.kv_heads), heads_per_task)

        def locate_task(task: Value) -> tuple[Value, Value]:
            return task // tasks_per_token, task % tasks_per_token * heads_per_task

        with parallel(live * tasks_per_token) as task:
            token, first_head = locate_task(task)
            next_token, next_head = locate_task(minimum(live * tasks_per_token - 1, task + 1))
            num_heads = minimum(heads_per_task, self.kv_heads - first_head)
            next_task_page = self.page(next_token, as_value(0), next_head)
            self.attend(token, as_value(1), first_head, num_heads, next_task_page)

    def extend(self, live: Value) -> None:
        runs = ceil_div(live, _WRITES_PER_TASK)
        with parallel(self.kv_heads * runs) as task:
            first = task % runs * _WRITES_PER_TASK
            with loop(minimum(live, first + _WRITES_PER_TASK), start=first) as token:
                self.write(token, task // runs)

        with self.spans(self.span, self.kv_heads) as (token, tokens, kv_head):
            next_task_page = self.page(minimum(live - 1, token + tokens), as_value(0), kv_head)
            self.attend(token, tokens, kv_head, as_value(1), next_task_page)

    def page(self, token: Value, number: Value, kv_head: Value) -> Buffer:
        """A head's part of a page of the token's row."""
        return self.cache[self.page_of(self.row_of(token), number, self.cache), kv_head]

    def rotated(self, token: Value, head: Value, *, is_key: bool) -> Buffer:
        """A query or a key after its norm and RoPE."""
        x, out = self.qkv[token, head].load(self.dim), stack(F32, self.dim)
        norm = self.key_norm if is_key else self.query_norm
        if norm is not None and self.options.epsilons is not None:
            factor = inverse_rms(total(x * x), self.dim, self.options.epsilons[is_key])
            x = x * factor * norm.load(self.dim)
        out.store(x)
        if self.cos is not None and self.sin is not None and (pairs := self.cos.row_shape[0]):
            cos, sin = self.cos[token].load(pairs), self.sin[token].load(pairs)
            first, second = x[:pairs], x[pairs : 2 * pairs]
            out.store(first * cos - second * sin)
            out[pairs].store(second * cos + first * sin)
        return out

    def write(self, token: Value, kv_head: Value) -> None:
        position = self.position_of(token)
        page, slot = self.page(token, position // PAGE_SIZE, kv_head), position % PAGE_SIZE
        value = self.qkv[token, self.heads + self.kv_heads + kv_head].load(self.dim)
        self.format.write_value(page[VALUES], slot, value)
        key = self.rotated(token, self.heads + kv_head, is_key=True)
        self.format.write_key(page[KEYS], slot, key.load(self.dim))

    def attend(
        self,
        token: Value,
        tokens: Value,
        first_head: Value,
        num_heads: Value,
        next_task_page: Buffer,
    ) -> None:
        """Computes `y` for a span of tokens and `num_heads` KV heads.

        `next_task_page` is the page that this thread will probably read after this task.
        """
        count, page_format, padded_dim = tokens * self.group, self.format, self.format.padded_dim
        capacity = self.max_kv_heads * page_format.max_queries
        queries, outputs = page_format.allocate_queries(capacity), stack(F32, capacity, padded_dim)
        softmax = RunningSoftmax(self.target, capacity)

        def locate_query(query: Value) -> tuple[Value, Value]:
            """Its token and query head. Either `tokens` or `num_heads` is 1."""
            if self.options.decoding:
                return token, first_head * self.group + query
            return token + query // self.group, first_head * self.group + query % self.group

        with loop(num_heads * count) as query:
            rotated = self.rotated(*locate_query(query), is_key=False).load(self.dim)
            page_format.store_query(queries[query], rotated * self.options.query_factor)
            outputs[query].store(constant(0, F32 * padded_dim))
            softmax.start(query)

        position = self.position_of(token)
        begin, end = self.options.first_seen(position), position + tokens
        with (
            loop(ceil_div(end, PAGE_SIZE), start=begin // PAGE_SIZE) as number,
            loop(num_heads) as head,
        ):
            kv_head, first_query, base = first_head + head, head * count, number * PAGE_SIZE
            page, weights = (
                self.page(token, number, kv_head),
                softmax.weights.skip_rows(first_query),
            )
            # Slots that no query sees may hold NaN, which a weight of zero would not hide.
            slots = maximum(0, begin - base), minimum(PAGE_SIZE, end - base)
            is_last = base + PAGE_SIZE >= end
            if self.options.decoding:
                with when(is_last):  # by now the page has been fetched
                    self.write(token, kv_head)

            prefetch = page_format.start_prefetch(page[VALUES], slots[1], PAGE_SIZE)
            head_queries = queries.skip_rows(first_query)
            page_format.compute_scores(weights, head_queries, count, page[KEYS], prefetch)
            with loop(count) as query:
                newest = position + query // self.group - base
                scores = self.options.visible(weights[query].load(PAGE_SIZE), newest)
                softmax.add(first_query + query, scores)

            address = self.page(token, number + 1, first_head).address
            address = select(is_last, next_task_page.address, address)
            address = select(
                head + 1 < num_heads, self.page(token, number, kv_head + 1).address, address
            )
            next_keys = replace(page, address=address)[KEYS]
            page_format.accumulate_values(
                outputs.skip_rows(first_query),
                lambda query: softmax.decay(first_query + query),
                weights,
                count,
                page[VALUES],
                slots,
                page_format.start_prefetch(next_keys, PAGE_SIZE, slots[1]),
            )

        with loop(num_heads * count) as query:
            output = outputs[query].load(self.dim) * (1 / softmax.mass(query))
            self.y[locate_query(query)].store(output)
