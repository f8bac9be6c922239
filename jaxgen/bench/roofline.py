"""The device's measured bandwidth and matmul rates, and the minimum time that they imply."""

import functools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxgen.bench.random_model import sample_matrix
from jaxgen_kernels.linear import linear
from jaxgen_kernels.pages import PAGE_SIZE
from jaxgen_kernels.weight import Weight
from jaxgen_models.cache import empty_cache
from jaxgen_models.weights import Model

_REPEAT_COUNT = 5
_MATMUL_SIZE, _CPU_MATMUL_TOKENS = 8192, 256
_BANDWIDTH_SHAPE = 32768, 8192
"""Of 32-bit words: 1 GiB, far more than a last-level cache."""


@dataclass(frozen=True)
class DevicePeaks:
    """Measured on one device. A multiply-add is two FLOPs."""

    bytes_per_second: float
    flops_per_second: dict[str, float]
    """By operand type. On CPU, under `"kernel"`, the rate of the model's own matmul kernel."""

    def get_matmul_rate(self, weight: Weight | None = None) -> float:
        """For a matmul with `weight`, or with None for attention."""
        rates = self.flops_per_second
        is_fp8 = weight is not None and weight.is_fp8
        return rates.get("kernel") or rates["fp8" if is_fp8 else "bf16"]


def measure_peaks(model: Model) -> DevicePeaks:
    """Takes the best of several short runs on random data. The first call compiles."""
    if model.kernels.platform == "cpu":
        # XLA's matmul is no upper bound here: jaxgen's kernels multiply in int8.
        weight = jax.tree.map(lambda x: x.addressable_data(0), model.layers[0].feed_forward.gate_up)
        x = sample_matrix(np.uint32(0), (_CPU_MATMUL_TOKENS, weight.shape[1])).astype(jnp.float32)
        seconds = _time_best(functools.partial(linear, x, weight), call_count=4)
        rates = {"kernel": 2 * len(x) * math.prod(weight.shape) / seconds}
    else:
        rates = {"bf16": _measure_matmul_rate(jnp.bfloat16)}
        if model.layers[0].feed_forward.gate_up.is_fp8:
            rates["fp8"] = _measure_matmul_rate(jnp.float8_e4m3fn)
    return DevicePeaks(_measure_bandwidth(), rates)


def compute_min_seconds(
    model: Model, peaks: DevicePeaks, num_requests: int, prompt_length: int, output_length: int
) -> float:
    """The roofline: the sum, over kinds of operation, of the greater of compute and memory time.

    It assumes that all requests fit in one batch, so the weights are read once per output
    position, and that everything but matmuls and attention is free.
    """
    config = model.config

    def bound_seconds(flops: float, byte_count: float, weight: Weight | None) -> float:
        return max(flops / peaks.get_matmul_rate(weight), byte_count / peaks.bytes_per_second)

    layer_weight_count = config.layers * sum(map(math.prod, config.layer_shapes.values()))
    token_count = num_requests * (prompt_length + output_length - 1)
    seconds = bound_seconds(
        2 * layer_weight_count * token_count,
        _count_bytes(model.layers) * output_length,
        model.layers[0].feed_forward.gate_up,
    )
    seconds += bound_seconds(
        2 * config.vocab_size * config.width * num_requests * output_length,
        _count_bytes(model.head) * output_length,
        model.head,
    )

    page = jax.eval_shape(lambda: empty_cache(model.replace(mesh=None), 1)[0])
    bytes_per_key = model.shards * _count_bytes(page) / PAGE_SIZE
    flops_per_key = 4 * config.heads * config.head_dim
    for window in config.windows:
        key_counts = np.arange(1, prompt_length + output_length).clip(
            max=window or config.context_length
        )
        prefill, decode = (
            num_requests * int(x.sum()) for x in np.split(key_counts, [prompt_length])
        )
        seconds += bound_seconds(flops_per_key * prefill, 0, None)
        seconds += bound_seconds(flops_per_key * decode, bytes_per_key * decode, None)
    return seconds / (1 if model.mesh is None else model.mesh.size)


def _count_bytes(tree: Any) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def _measure_matmul_rate(dtype: Any) -> float:
    shape = _MATMUL_SIZE, _MATMUL_SIZE
    a, b = (_rescale(sample_matrix(np.uint32(seed), shape), dtype) for seed in range(2))
    return 2 * _MATMUL_SIZE**3 / _time_best(functools.partial(_multiply, a, b), call_count=8)


def _measure_bandwidth() -> float:
    """The better of a read, and of an in-place update, which counts each byte twice."""
    array: Array = _sample_words(np.uint32(0))

    def update() -> Array:
        nonlocal array
        array = _invert(array)
        return array

    read_seconds = _time_best(functools.partial(_reduce, array), call_count=8)
    return int(array.nbytes) / min(read_seconds, _time_best(update, call_count=8) / 2)


def _time_best(function: Callable[[], Array], call_count: int) -> float:
    """Seconds per call. The calls are queued back to back, which hides their dispatch."""
    function().block_until_ready()
    samples = []
    for _ in range(_REPEAT_COUNT):
        start = time.perf_counter()
        for _ in range(call_count):
            result = function()
        result.block_until_ready()
        samples.append((time.perf_counter() - start) / call_count)
    return min(samples)


@functools.partial(jax.jit, static_argnums=1)
def _rescale(matrix: Array, dtype: Any) -> Array:
    """To unit variance, so that FP8 does not round the values to zero."""
    return (matrix * math.sqrt(matrix.shape[1])).astype(dtype)


@jax.jit
def _multiply(a: Array, b: Array) -> Array:
    return lax.dot_general(a, b, (((1,), (1,)), ((), ())), preferred_element_type=jnp.bfloat16)


@jax.jit
def _sample_words(seed: Any) -> Array:
    row_key, column_key = jax.random.split(jax.random.key(seed))
    row_count, column_count = _BANDWIDTH_SHAPE
    return jax.random.bits(row_key, (row_count, 1)) ^ jax.random.bits(column_key, (column_count,))


@jax.jit
def _reduce(array: Array) -> Array:
    return array.sum(1)


@functools.partial(jax.jit, donate_argnums=0)
def _invert(array: Array) -> Array:
    return ~array
