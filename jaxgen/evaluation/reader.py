"""Runs the plan's steps, and reduces the logits a block at a time.

It has a cache of its own, so it neither reads nor writes the prefixes that generation keeps.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Int

from jaxgen.evaluation import plan
from jaxgen.hosts import Hosts
from jaxgen.progress import Progress
from jaxgen.pure.buckets import BucketConfig, select_bucket
from jaxgen_kernels.batch import Batch
from jaxgen_kernels.ranking import Logits
from jaxgen_models.cache import Cache, copy_page, empty_cache
from jaxgen_models.decoder import Hidden, decoder, unembed
from jaxgen_models.hooks import NO_HOOKS, Captured, Hooks
from jaxgen_models.sharding.spmd import everywhere, outside_any_mesh
from jaxgen_models.weights import Model

Measure = Callable[[Sequence[Logits], Int[Array, " block"]], tuple[Array, ...]]
"""From each model's logits and the tokens that come next, to arrays with an entry per token."""

_BLOCKS_PER_STEP = 4
_SHORTEST_ROW = 512
"""Texts up to this length share one compiled shape."""


class Passage(NamedTuple):
    tokens: Sequence[int]
    wanted: range
    """The positions whose logits are measured."""


class _Feed(NamedTuple):
    """A step as arrays. Vacant rows advance by nothing."""

    tokens: Int[np.ndarray, " tokens"]
    cached: Int[np.ndarray, " rows"]
    advance: Int[np.ndarray, " rows"]
    whole_lengths: Int[np.ndarray, " rows"]
    page_table: Int[np.ndarray, "rows row_pages"]


@outside_any_mesh()
def read(
    models: Sequence[Model], passages: Sequence[Passage], measure: Measure, hooks: Hooks = NO_HOOKS
) -> list[Any]:
    """Each of `measure`'s arrays, for the wanted positions of all the passages end to end."""
    starts = np.cumsum([0, *(len(passage.wanted) for passage in passages)])
    buckets = BucketConfig.for_model(models[0])
    lengths = [passage.wanted.stop for passage in passages]
    rows = 1 if len(passages) == 1 else buckets.scoring_num_seqs
    num_tokens = select_bucket(buckets.chunk_sizes, sum(lengths))
    size = plan.Size.holding(max(_SHORTEST_ROW, *lengths), rows, num_tokens)
    block, results = size.tokens // _BLOCKS_PER_STEP, list[Any]()
    for spans, hiddens, _ in run(models, passages, size, hooks):
        wanted = np.array(list(_wanted(spans, passages, starts)), np.int32)
        for first in range(0, len(wanted), block):
            picks, targets, places = wanted[first : first + block].T
            operands = hiddens, np.resize(picks, block), np.resize(targets, block), len(picks)
            arrays = jax.device_get(_measure(models, *operands, measure))
            results = results or [np.empty((starts[-1], *x.shape[1:]), x.dtype) for x in arrays]
            for result, array in zip(results, arrays, strict=True):
                result[places] = array[: len(places)]
    return results


def run(
    models: Sequence[Model], passages: Sequence[Passage], size: plan.Size, hooks: Hooks
) -> Iterator[tuple[list[plan.Span], list[Hidden], Captured]]:
    """For each step: its spans, what each model makes of them, and what the hooks captured."""
    Hosts(models[0].mesh).agree("texts", [(list(tokens), wanted) for tokens, wanted in passages])
    limits = [limit for model in models if (limit := model.config.long_after)]
    texts = [
        plan.Text(tokens[: wanted.stop], wanted.start, sum(len(tokens) > it for it in limits))
        for tokens, wanted in passages
    ]
    caches, fed = [empty_cache(model, size.pages) for model in models], 0
    with closing(Progress(len(texts))) as progress:
        for copies, spans in plan.steps(texts, size):
            feed, hiddens = _as_arrays(spans, passages, size), []
            for index, model in enumerate(models):
                for source, target in copies:
                    caches[index] = copy_page(model.mesh, caches[index], source, target)
                hidden, caches[index], captured = _decode(model, caches[index], feed, hooks)
                hiddens.append(hidden)
            yield spans, hiddens, captured
            fed += int(feed.advance.sum())
            progress.update(sum(s.stop == len(texts[s.text].tokens) for s in spans), fed)


def _as_arrays(spans: list[plan.Span], passages: Sequence[Passage], size: plan.Size) -> _Feed:
    tokens = [token for s in spans for token in passages[s.text].tokens[s.start : s.stop]]
    counts = np.zeros((3, size.rows), np.int32)
    page_table = np.zeros((size.rows, size.row_pages), np.int32)
    for row, span in enumerate(spans):
        counts[:, row] = span.start, span.stop - span.start, len(passages[span.text].tokens)
        page_table[row, : len(span.pages)] = span.pages
    padded = np.pad(np.array(tokens, np.int32), (0, size.tokens - len(tokens)))
    return _Feed(padded, counts[0], counts[1], counts[2], page_table)


def _wanted(
    spans: list[plan.Span], passages: Sequence[Passage], starts: Int[np.ndarray, " passages+1"]
) -> Iterator[tuple[int, int, int]]:
    """Of each wanted token: its place in the step, the token after it, its place in the result."""
    offset = 0
    for text, start, stop, _ in spans:
        tokens, wanted = passages[text]
        for position in range(max(start, wanted.start), stop):
            target = tokens[min(position + 1, len(tokens) - 1)]
            yield offset + position - start, target, starts[text] + position - wanted.start
        offset += stop - start


@partial(jax.jit, donate_argnums=1)
def _decode(model: Model, cache: Cache, feed: Any, hooks: Hooks) -> tuple[Hidden, Cache, Captured]:
    batch = Batch.of(feed.cached, feed.advance, feed.page_table, len(feed.tokens))
    return decoder(model, feed.tokens, batch, cache, feed.whole_lengths, hooks)


@partial(jax.jit, static_argnums=5)
def _measure(
    models: Sequence[Model],
    hiddens: Sequence[Hidden],
    picks: Int[Array, " block"],
    targets: Int[Array, " block"],
    live: Int[Array, ""],
    measure: Measure,
) -> tuple[Array, ...]:
    pairs = zip(models, hiddens, strict=True)
    logits = [unembed(model, hidden[picks], live) for model, hidden in pairs]
    return everywhere(models[0].mesh, measure(logits, targets))
