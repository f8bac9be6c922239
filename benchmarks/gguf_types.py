"""Each GGUF type in jaxgen and in a native llama.cpp, on the same file.

    python benchmarks/gguf_types.py TEXT --llama-cpp CHECKOUT [--types ...] [--measure ...]

Missing files are made by llama.cpp's converter and quantizer. The width of the model must be a
multiple of 256, or the quantizer puts other types in the place of the K-quants.
"""

import argparse
import re
import statistics
import subprocess
import sys
from collections import Counter
from pathlib import Path

import gguf
import jax
import llama_cpp_tools
import numpy as np
from cpu import Work, jaxgen_rates, llama_cpp_rates
from llama_cpp_tools import LlamaCpp
from timing import THREADS

import jaxgen
from jaxgen_kernels.weight import Weight
from jaxgen_models.formats.gguf.blocks import decode
from jaxgen_models.formats.gguf.header import read_header

TYPES = ["Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q4_0", "IQ4_XS", "Q3_K_M", "Q2_K"]
WORK = Work(rows=1, prompt=128, decoded=48)
LOAD = """
import sys, time, jaxgen
start = time.perf_counter()
jaxgen.load(sys.argv[1])
print(time.perf_counter() - start)
"""


def weights(peer: LlamaCpp, kind: str, options: argparse.Namespace) -> str:
    """The largest error in every 64th row of each matrix, as a share of that row's peak."""
    worst, counts = 0.0, Counter[str]()
    for stored in read_header(peer.gguf(kind)).tensors.values():
        rows = stored.mapped()[::64].copy()
        if isinstance(weight := decode(stored.type, rows, stored.shape[-1]), Weight):
            exact = gguf.dequantize(rows, gguf.GGMLQuantizationType[stored.type])
            errors = np.abs(jax.jit(Weight.matrix)(weight) - exact).max(1)
            worst = max(worst, (errors / np.abs(exact).max(1)).max())
            counts[stored.type] += 1
    return f"at most {worst:.1e} from the gguf package's, in {dict(counts)}"


def load(peer: LlamaCpp, kind: str, options: argparse.Namespace) -> str:
    """Each in a fresh process, after one that warms the disk and the caches of compiled code."""
    command = [sys.executable, "-c", LOAD, str(peer.gguf(kind))]
    _, *seconds = (float(subprocess.check_output(command)) for _ in range(1 + options.rounds))
    return f"{statistics.median(seconds):.2f} s, from {min(seconds):.2f} to {max(seconds):.2f}"


def perplexity(peer: LlamaCpp, kind: str, options: argparse.Namespace) -> str:
    lm = jaxgen.load(peer.gguf(kind), kernels="strict")
    ours = jaxgen.perplexity(lm, options.text.read_text("utf-8"), chunks=options.chunks).perplexity
    del lm
    scoring = "-f", options.text, "-c", 512, "-b", 512, "--chunks", options.chunks, "-t", THREADS
    theirs = float(re.search(r"PPL = ([\d.]+)", peer.run("llama-perplexity", kind, *scoring))[1])
    return f"{ours:.4f} against {theirs:.4f}: {ours / theirs - 1:+.2%}"


def speed(peer: LlamaCpp, kind: str, options: argparse.Namespace) -> str:
    lm = jaxgen.load(path := peer.gguf(kind), kernels="strict", speculate=False)
    held = sum(array.nbytes for array in jax.tree.leaves(lm.model))
    lines = [f"{held / 1e6:,.0f} MB of weights from a file of {path.stat().st_size / 1e6:,.0f}"]
    jaxgen_rates(lm, WORK)  # compiles
    rounds = [
        (jaxgen_rates(lm, WORK), llama_cpp_rates(peer, kind, WORK)) for _ in range(options.rounds)
    ]
    for name, (ours, theirs) in zip(("prefill", "decode"), np.median(rounds, 0).T, strict=True):
        lines.append(f"{name} {ours:.1f} tokens/s against {theirs:.1f}: {ours / theirs:.2f}")
    return "\n    ".join(lines)


def main() -> None:
    measures = {measure.__name__: measure for measure in (weights, load, perplexity, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    llama_cpp_tools.add_arguments(parser)
    parser.set_defaults(model="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--types", nargs="+", default=TYPES)
    parser.add_argument("--measure", nargs="+", choices=measures, default=list(measures))
    parser.add_argument("--chunks", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    peer = LlamaCpp(options)
    for kind in options.types:
        for name in options.measure:
            print(f"{kind} {name}: {measures[name](peer, kind, options)}", flush=True)


if __name__ == "__main__":
    main()
