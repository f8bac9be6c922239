"""An `LM` with random weights, whose kernels must pass their self-tests."""

import jaxgen
from jaxgen.bench.random_model import RandomCheckpoint


def random_lm(
    settings: dict, quantize: str | None, kernels: str = "strict", **options
) -> jaxgen.LM:
    options = {"cache_tokens": 6144, "mesh": {"model": 1}} | options
    return jaxgen.load(RandomCheckpoint(settings), quantize=quantize, kernels=kernels, **options)
