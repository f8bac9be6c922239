"""Runs the engine on CPU as it runs on an accelerator, with fewer and smaller buckets."""

import dataclasses

from jaxgen.pure import buckets

PIPELINED_BUCKETS = dataclasses.replace(
    buckets.ACCELERATOR_BUCKETS,
    decode_sizes=(2, 8),
    mixed_buckets=(buckets.Bucket(8, 128),),
    default_num_seqs=8,
)


def use_pipelined_buckets(monkeypatch):
    """Applies to engines that are created afterwards."""
    monkeypatch.setattr(buckets, "CPU_BUCKETS", PIPELINED_BUCKETS)
