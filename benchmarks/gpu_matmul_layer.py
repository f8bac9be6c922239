"""Times a Llama-3-8B layer without its attention, on each of the GPU's matmul paths.

    python benchmarks/gpu_matmul_layer.py [--formats fp8 bfloat16 int4] [--tokens 1 512 8192]

Needs an NVIDIA GPU. A layer is four matmuls with their norms, SwiGLU, residuals and, for FP8,
activation quantization. Layers run in one CUDA graph, on more weights than the L2 cache holds.
Float weights are timed with cuBLAS, with jaxgen's GEMM on Hopper, and with the reference. The last
column compares the result with the reference's.
"""

import argparse
import itertools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np

from jaxgen_kernels.backend import REFERENCE, Backend
from jaxgen_kernels.dispatch import backend_for
from jaxgen_kernels.linear import gpu_dense, linear
from jaxgen_kernels.mosaic.launch import is_hopper
from jaxgen_kernels.stages import Norm
from jaxgen_kernels.weight import Weight, quantize, quantize_fp8

HIDDEN_SIZE = 4096
SHAPES = {"qkv": (6144, 4096), "out": (4096, 4096), "gate_up": (28672, 4096), "down": (4096, 14336)}
QUANTIZERS = {"fp8": quantize_fp8, "bfloat16": lambda w: w, "int4": partial(quantize, bits=4)}
DISTINCT_LAYERS = 2
COMPILER_OPTIONS = {"xla_gpu_enable_triton_gemm": False}
"""As in the engine."""

type Layer = dict[str, Weight]
type Timer = Callable[[float], float]
"""Runs for about the given duration, and returns seconds per layer."""


@partial(jax.jit, static_argnums=(0, 1))
def create_layer(format_name: str, backend: Backend, seed: int) -> Layer:
    def create_weight(name: str, shape: tuple[int, int]) -> Weight:
        matrix = jax.random.normal(jax.random.key(seed), shape, jnp.bfloat16) / shape[1] ** 0.5
        weight = Weight.dense(matrix, gated=name == "gate_up")
        return QUANTIZERS[format_name](weight).packed(backend)

    return {name: create_weight(name, shape) for name, shape in SHAPES.items()}


def run_layers(count: int, hidden: jax.Array, layers: list[Layer], norm: Norm) -> jax.Array:
    normed_linear = partial(linear, norm=norm, dtype=jnp.bfloat16)
    for layer in itertools.islice(itertools.cycle(layers), count):
        qkv = normed_linear(hidden, layer["qkv"])
        # In place of attention: a prefix of the buffer, which costs one copy.
        heads = qkv.ravel()[: hidden.size].reshape(hidden.shape)
        hidden = linear(jax.lax.optimization_barrier(heads), layer["out"], residual=hidden)
        intermediate = normed_linear(hidden, layer["gate_up"], activation="silu")
        hidden = linear(intermediate, layer["down"], residual=hidden)
    return hidden


def create_timer(layers: list[Layer], num_tokens: int) -> tuple[Timer, np.ndarray]:
    """Compiles now, and also returns the last token's result."""
    count = 8 if num_tokens <= 256 else 4
    norm = Norm(jnp.ones(HIDDEN_SIZE, jnp.bfloat16), 1e-5)
    hidden = jax.random.normal(jax.random.key(0), (num_tokens, HIDDEN_SIZE))
    function = jax.jit(
        partial(run_layers, count), donate_argnums=0, compiler_options=COMPILER_OPTIONS
    )
    compiled = function.lower(hidden, layers, norm).compile()

    def time_launches(launch_count: int) -> float:
        nonlocal hidden
        start = time.perf_counter()
        for _ in range(launch_count):
            hidden = compiled(hidden, layers, norm)
        hidden.block_until_ready()
        return time.perf_counter() - start

    def measure(duration: float) -> float:
        """Subtracting a single launch removes the time to start and to synchronize."""
        launch_count = max(2, int(duration / time_launches(1)))
        return (time_launches(launch_count + 1) - time_launches(1)) / launch_count / count

    time_launches(1)
    return measure, np.array(hidden[-1])


def format_result(layer: Layer, num_tokens: int, seconds: float) -> str:
    flops = 2 * num_tokens * sum(outputs * inputs for outputs, inputs in SHAPES.values())
    size = sum(array.nbytes for array in jax.tree.leaves(layer))
    return (
        f"{seconds * 1e6:9.1f} us {seconds * 1e6 / num_tokens:8.3f} us/token "
        f"{flops / seconds / 1e12:6.0f} TFLOP/s {size / seconds / 1e12:5.2f} TB/s"
    )


def report_format(
    format_name: str, backend: Backend, token_counts: list[int], duration: float
) -> None:
    paths = ["reference", "kernels"] if format_name == "int4" else ["reference", "cuBLAS"]
    paths += ["GEMM"] * (format_name != "int4" and is_hopper(backend))
    expected: dict[int, np.ndarray] = {}
    for path in paths:
        own_backend = REFERENCE if path == "reference" else backend
        layers = [create_layer(format_name, own_backend, seed) for seed in range(DISTINCT_LAYERS)]
        gemm_dtypes = (layers[0]["qkv"].values.dtype,) if path == "GEMM" else ()
        linear.clear_cache()  # its traces depend on GEMM_KERNEL_DTYPES
        with (
            patch.object(gpu_dense, "GEMM_KERNEL_DTYPES", gemm_dtypes),
            ThreadPoolExecutor(4) as pool,
        ):
            timers = list(pool.map(partial(create_timer, layers), token_counts))
        for num_tokens, (measure, actual) in zip(token_counts, timers, strict=True):
            result = format_result(layers[0], num_tokens, measure(duration))
            error = np.linalg.norm(actual - expected.setdefault(num_tokens, actual))
            label = f"{format_name:9}{path:10}{num_tokens:5} tokens"
            print(f"{label} {result} {error / np.linalg.norm(actual):7.4f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=QUANTIZERS, default=list(QUANTIZERS))
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 8, 128, 512, 2048, 8192])
    parser.add_argument("--seconds", type=float, default=0.5, help="the duration of each timing")
    options = parser.parse_args()
    device = jax.devices("gpu")[0]
    print(device.device_kind)
    for format_name in options.formats:
        report_format(format_name, backend_for(device), options.tokens, options.seconds)


if __name__ == "__main__":
    main()
