"""jaxgen's public API beside llama.cpp and ONNX Runtime GenAI, in alternating runs.

    python benchmarks/cpu.py --llama-cpp CHECKOUT [--onnx] [--model ID] [--work NAME ...]

CHECKOUT is llama.cpp, built in CHECKOUT/build with -DGGML_NATIVE=ON. jaxgen samples (temperature
0.8, top_p 0.95) and makes text; the peers do neither, which favours them.
"""

import argparse
import json
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import jax
import llama_cpp_tools
import numpy as np
from timing import THREADS, decoding_rate, fresh_prompts, seconds

import jaxgen


class Work(NamedTuple):
    rows: int
    prompt: int
    decoded: int
    """Each peer times the prompts, and then this many more tokens in each row, in one run."""
    prefill: str | None = None
    decode: str | None = None


WORK = {
    "1": Work(1, 16, 48, None, "decode, 1 row"),
    "4": Work(4, 16, 32, None, "decode, 4 rows"),
    "16": Work(16, 16, 24, None, "decode, 16 rows"),
    "512": Work(1, 512, 1, "prefill of 512", None),
    "2048": Work(1, 2048, 32, "prefill of 2,048", "decode at 2,048"),
}
PRECISIONS = {"int4": "int4", "int8": "int8", "bf16": None}

Rates = tuple[float, float]
"""Tokens per second in prefill, and in decoding."""


def jaxgen_rates(lm: jaxgen.LM, work: Work) -> Rates:
    prompts = fresh_prompts(lm, work.rows, work.prompt)
    prefill = work.rows * work.prompt / seconds(lm, prompts, 1)
    return prefill, decoding_rate(lm, prompts, work.decoded)


def llama_cpp_rates(peer: llama_cpp_tools.LlamaCpp, quantize: str | None, work: Work) -> Rates:
    context = work.rows * (work.prompt + work.decoded + 256)
    output = peer.run(
        "llama-batched-bench",
        quantize,
        *("-t", THREADS, "-tb", THREADS, "-c", context, "--output-format", "jsonl"),
        *("-npl", work.rows, "-npp", work.prompt, "-ntg", work.decoded or 1),
    )
    result = json.loads(next(line for line in output.splitlines() if line.startswith("{")))
    return result["speed_pp"], result["speed_tg"]


def onnx_rates(peer, work: Work) -> Rates:
    prompts = np.random.default_rng().integers(1000, 20000, (work.rows, work.prompt))
    prefill, decoding = peer.seconds(prompts, work.decoded)
    return prompts.size / prefill, work.rows * work.decoded / decoding


def bandwidth(memory: np.ndarray) -> float:
    """Bytes per second that the threads read."""
    with ThreadPoolExecutor(THREADS) as pool:
        start = time.perf_counter()
        list(pool.map(np.max, [*np.array_split(memory, THREADS)] * 4))
        return 4 * memory.nbytes / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    llama_cpp_tools.add_arguments(parser)
    parser.add_argument("--onnx", action="store_true", help="it has no bf16 on CPU")
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=["int4"])
    parser.add_argument("--work", nargs="+", choices=WORK, default=list(WORK))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    llama_cpp, memory = llama_cpp_tools.LlamaCpp(options), np.ones(1 << 27, np.int64)
    print(f"{options.model}, {THREADS} threads, tokens/s")
    print("| work | jaxgen | llama.cpp | ONNX Runtime | ratio | of the bandwidth |")

    for precision in options.precisions:
        quantize = PRECISIONS[precision]
        lm = jaxgen.load(options.model, quantize=quantize, kernels="strict", speculate=False)
        engines = [partial(jaxgen_rates, lm), partial(llama_cpp_rates, llama_cpp, quantize)]
        if options.onnx and quantize:
            from onnx_tools import Onnx

            engines.append(partial(onnx_rates, Onnx(options.model, quantize, THREADS)))
        weight_bytes = sum(array.nbytes for array in jax.tree.leaves(lm.model))
        for work in map(WORK.get, options.work):
            jaxgen_rates(lm, work._replace(decoded=2))  # compiles
            rates, reads, is_bound_by_weights = [], [], work in (WORK["1"], WORK["4"])
            for _ in range(options.rounds):
                reads.append(bandwidth(memory))  # it varies from minute to minute
                rates.append([run(work) for run in engines])
            for name, (ours, *theirs) in zip(work[-2:], np.median(rates, 0).T, strict=True):
                peers = " | ".join([*(f"{rate:,.1f}" for rate in theirs), ""][:2])
                peak = np.median(reads)
                share = f"{ours / work.rows * weight_bytes / peak:.0%} of {peak / 1e9:.0f} GB/s"
                cells = f"{ours:,.1f} | {peers} | {ours / max(theirs):.2f}"
                if name:
                    print(
                        f"| {precision} {name} | {cells} | {share * is_bound_by_weights} |",
                        flush=True,
                    )


if __name__ == "__main__":
    main()
