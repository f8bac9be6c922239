"""Chooses the bucket of the next step, trading padding against latency."""

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from jaxgen.pure.buckets import Bucket, BucketConfig, select_bucket

MEMORY_BOUND_TOKENS = 256
"""An accelerator computes about this many tokens in the time that it takes to read the weights."""
_MAX_PADDING_FRACTION = 1 / 4
_MAX_BACKLOG_PADDING_FRACTION = 1 / 32


class ReplicaLoad(NamedTuple):
    num_decoding: int
    prefill_lengths: Sequence[int]
    """The uncomputed tokens of each sequence in prefill, ascending, as the step orders them."""

    @property
    def num_tokens(self) -> int:
        return self.num_decoding + sum(self.prefill_lengths)

    def count_sequences(self, num_tokens: int) -> int:
        """How many sequences advance in a mixed step of `num_tokens` tokens."""
        starts = list(itertools.accumulate(self.prefill_lengths, initial=self.num_decoding))
        return self.num_decoding + bisect.bisect_left(starts, num_tokens, hi=len(starts) - 1)


def select_step_bucket(
    config: BucketConfig,
    loads: Sequence[ReplicaLoad],
    token_budget: int,
    has_backlog: bool,
    may_defer_prefill: bool,
) -> Bucket | None:
    """Returns one bucket for all replicas, or None if no sequence can advance.

    Where padding is computed, a smaller bucket that is full beats a larger one that is not, since
    the remaining prefill tokens fill the next step. With a backlog of waiting requests more will
    follow, so `may_defer_prefill` allows a decode step while they accumulate.
    """
    num_decoding = max(load.num_decoding for load in loads)
    decode_size = select_bucket(config.decode_sizes, num_decoding)
    decode_bucket = Bucket(decode_size, decode_size) if num_decoding else None
    if not any(load.prefill_lengths for load in loads):
        return decode_bucket

    smallest_by_tokens: dict[int, Bucket] = {}
    for bucket in sorted(config.mixed_buckets):
        if bucket.num_tokens not in smallest_by_tokens and all(
            load.num_decoding < bucket.num_tokens
            and load.count_sequences(bucket.num_tokens) <= bucket.num_seqs
            for load in loads
        ):
            smallest_by_tokens[bucket.num_tokens] = bucket
    sizes = sorted(smallest_by_tokens)
    sizes = [size for size in sizes if size <= token_budget] or sizes[:1]
    num_tokens = max(load.num_tokens for load in loads)
    size = select_bucket(sizes, num_tokens)

    padding = size - num_tokens
    max_padding = size * (_MAX_BACKLOG_PADDING_FRACTION if has_backlog else _MAX_PADDING_FRACTION)
    if config.computes_padding and padding > max_padding and size > 2 * MEMORY_BOUND_TOKENS:
        if full_sizes := [it for it in sizes if MEMORY_BOUND_TOKENS < it <= num_tokens]:
            size = full_sizes[-1]
        elif has_backlog and may_defer_prefill and decode_size - num_decoding < padding:
            return decode_bucket or smallest_by_tokens[size]
    return smallest_by_tokens[size]
