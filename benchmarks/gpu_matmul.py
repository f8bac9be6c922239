"""Times the int4 matmul on the shapes of Llama-3-8B, beside bf16 cuBLAS and PyTorch's int4.

    python benchmarks/gpu_matmul.py

Needs an NVIDIA GPU and PyTorch. Each figure comes from a CUDA graph of matmuls that run one after
another, on enough copies of the weights that none is still in the L2 cache when its turn comes.
"""

import itertools
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the card

import jax
import jax.numpy as jnp
import numpy as np
import torch

from jaxgen_kernels.backend import Backend
from jaxgen_kernels.dispatch import backend_for
from jaxgen_kernels.linear import linear
from jaxgen_kernels.weight import Weight

SHAPES = {"qkv": (6144, 4096), "out": (4096, 4096), "gate_up": (28672, 4096), "down": (4096, 14336)}
DECODE, PREFILL = (1, 4, 8, 16), (512, 2048)
GROUP = 32
ROTATED_BYTES = 200 << 20
TURNS = 8
"""Of each copy in one graph, for the few tokens at which a launch would otherwise count."""


def seconds(launch: Callable[[], object], wait: Callable[[], object]) -> float:
    """For one launch. Taking a short run from a long one leaves out the time to start and stop."""

    def run(launches: int) -> float:
        start = time.perf_counter()
        for _ in range(launches):
            launch()
        wait()
        return time.perf_counter() - start

    run(3)
    return statistics.median((run(18) - run(3)) / 15 for _ in range(3))


def copies_for(size: int) -> int:
    return ROTATED_BYTES // size + 1


def time_torch(matmul: Callable[..., object], x: torch.Tensor, *weight: torch.Tensor) -> float:
    count = copies_for(sum(array.nbytes for array in weight))
    copies = [[array.clone() for array in weight] for _ in range(count)]
    calls, graph = copies * (TURNS if len(x) in DECODE else 1), torch.cuda.CUDAGraph()
    matmul(x, *weight)
    with torch.cuda.graph(graph):
        for copy in calls:
            matmul(x, *copy)
    return seconds(graph.replay, torch.cuda.synchronize) / len(calls)


def torch_int4(x: torch.Tensor, codes: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    return torch.ops.aten._weight_int4pack_mm(x, codes, GROUP, factors)


def copy_bandwidth() -> float:
    """Bytes read and written in a second."""
    source, target = torch.randn(2, 1 << 28, device="cuda")
    return 2 * source.nbytes / seconds(partial(target.copy_, source), torch.cuda.synchronize)


@partial(jax.jit, donate_argnums=0)
def decode_graph(y: jax.Array, x: jax.Array, copies: list[Weight]) -> jax.Array:
    """Each result is the next one's residual, which keeps XLA from merging or overlapping them."""
    for weight in copies * TURNS:
        y = linear(x, weight, residual=y, dtype=jnp.bfloat16)
    return y


@partial(jax.jit, donate_argnums=0, keep_unused=True)
def prefill_graph(_: list[jax.Array], x: jax.Array, copies: list[Weight]) -> list[jax.Array]:
    return [linear(x, weight, dtype=jnp.bfloat16) for weight in copies]


def random_copies(shape: tuple[int, int], backend: Backend) -> list[Weight]:
    rng = np.random.default_rng(0)
    codes = rng.integers(-8, 8, shape, np.int8).astype(jnp.int4)
    scales = np.float16(rng.normal(size=(shape[0], shape[1] // GROUP)) / 256)
    weight = Weight(codes, scales, shape=shape, bits=4, group=GROUP).packed(backend)
    return [jax.device_put(weight, may_alias=False) for _ in range(copies_for(size_of(weight)))]


def size_of(weight: Weight) -> int:
    return weight.values.nbytes + weight.scales.nbytes


def jaxgen_timer(copies: list[Weight], tokens: int) -> Callable[[], float]:
    """Compiles now, and times later."""
    outputs, inputs = copies[0].shape
    x = jax.device_put(np.random.default_rng(1).normal(size=(tokens, inputs)).astype(jnp.bfloat16))
    zeros = partial(jax.device_put, np.zeros((tokens, outputs), jnp.bfloat16))
    if tokens in DECODE:
        graph, y, calls = decode_graph, zeros(), len(copies) * TURNS
    else:
        graph, y, calls = prefill_graph, [zeros() for _ in copies], len(copies)
    compiled = graph.lower(y, x, copies).compile()

    def launch() -> None:
        nonlocal y
        y = compiled(y, x, copies)

    return lambda: seconds(launch, lambda: jax.block_until_ready(y)) / calls


def report(name: str, tokens: int, ours: float, share: float) -> None:
    outputs, inputs = SHAPES[name]
    normal = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    x = normal(tokens, inputs)
    bf16 = time_torch(torch.nn.functional.linear, x, normal(outputs, inputs))
    line = f"{name:8} {tokens:6} {ours * 1e6:8.1f} {bf16 * 1e6:8.1f} {bf16 / ours:6.2f}x"
    if tokens in DECODE:
        codes = torch.randint(256, (outputs, inputs // 2), device="cuda", dtype=torch.uint8)
        codes = torch.ops.aten._convert_weight_to_int4pack(codes, 8)
        int4 = time_torch(torch_int4, x, codes, normal(inputs // GROUP, outputs, 2))
        line += f" {int4 * 1e6:11.1f} {int4 / ours:6.2f}x {share:10.0%}"
    print(line, flush=True)


def main() -> None:
    device = jax.devices("gpu")[0]
    cases = list(itertools.product(SHAPES, DECODE + PREFILL))
    with ThreadPoolExecutor(8) as pool:
        make = partial(random_copies, backend=backend_for(device))
        copies = dict(zip(SHAPES, pool.map(make, SHAPES.values()), strict=True))
        timers = list(pool.map(lambda case: jaxgen_timer(copies[case[0]], case[1]), cases))

    bandwidth = copy_bandwidth()
    print(f"{device.device_kind} copies {bandwidth / 1e12:.2f} TB/s. Microseconds, and speed-ups:")
    print("shape    tokens   jaxgen     bf16          torch int4          bandwidth")
    for (name, tokens), timer in zip(cases, timers, strict=True):
        ours = timer()
        report(name, tokens, ours, size_of(copies[name][0]) / ours / bandwidth)


if __name__ == "__main__":
    main()
