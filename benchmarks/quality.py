"""Mean KL divergence from float32, for each precision, beside the peers' on the same text.

    python benchmarks/quality.py TEXT... [--llama-cpp CHECKOUT] [--onnx] [--saved FOLDER]...

As llama-perplexity does, it scores the second half of each of the first 512-token chunks.
"""

import argparse
import re
import tempfile
from pathlib import Path

import jax
import llama_cpp_tools
import numpy as np
from timing import THREADS

import jaxgen

PRECISIONS = {"default": None, "int8": "int8", "int4": "int4", "fp8": "fp8"}
QUANTIZED = {"int8", "int4"}


def llama_cpp_kl(options: argparse.Namespace, text: Path) -> dict[str, float]:
    peer, found = llama_cpp_tools.LlamaCpp(options), {}
    with tempfile.TemporaryDirectory() as folder:
        scoring = "-c", 512, "--chunks", options.chunks, "--kl-divergence-base", f"{folder}/base"
        peer.run("llama-perplexity", None, "-f", text, *scoring)  # its base is bfloat16
        for name in QUANTIZED & set(options.precisions):
            report = peer.run("llama-perplexity", name, *scoring, "--kl-divergence")
            found[name] = float(re.search(r"Mean +KLD: +([0-9.]+)", report)[1])
    return found


def onnx_kl(options: argparse.Namespace, text: Path, exact: jaxgen.LM) -> dict[str, float]:
    from onnx_tools import Onnx

    peers = {it: Onnx(options.model, it, THREADS) for it in QUANTIZED & set(options.precisions)}
    tokens = exact.tokenizer.encode(text.read_text(), control=False)[: 512 * options.chunks]
    found = dict.fromkeys(peers, 0.0)
    for chunk in np.reshape(tokens, (-1, 512)).tolist():
        p = jax.nn.log_softmax(exact.logits(chunk)[256:-1])
        for name, peer in peers.items():
            q = jax.nn.log_softmax(peer.logits(chunk)[256:-1])
            found[name] += float((np.exp(p) * (p - q)).sum(1).mean()) / options.chunks
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path, nargs="+")
    parser.add_argument("--chunks", type=int, default=8)
    parser.add_argument("--precisions", nargs="*", choices=PRECISIONS, default=list(PRECISIONS))
    parser.add_argument("--saved", action="append", default=[], help="from jaxgen quantize")
    parser.add_argument("--onnx", action="store_true")
    llama_cpp_tools.add_arguments(parser, required=False)
    options = parser.parse_args()
    exact = jaxgen.load(options.model, dtype="float32")
    sources = {name: (options.model, PRECISIONS[name]) for name in options.precisions}
    sources |= {folder: (folder, None) for folder in options.saved}

    for text in options.texts:
        peers = (
            llama_cpp_kl(options, text) if options.llama_cpp else {},
            onnx_kl(options, text, exact) if options.onnx else {},
        )
        print(f"{text.name:24}{'jaxgen':>8}{'+/-':>9}{'top-1':>8}{'llama.cpp':>11}{'ONNX':>11}")
        for name, (source, quantize) in sources.items():
            lm = jaxgen.load(source, quantize=quantize)
            ours = jaxgen.perplexity(lm, text.read_text(), reference=exact, chunks=options.chunks)
            peer = "".join(f"{it[name]:11.5f}" if name in it else " " * 11 for it in peers)
            print(f"{name:24}{ours.kl:8.5f}{ours.kl_error:9.5f}{ours.top1:8.1%}{peer}", flush=True)


if __name__ == "__main__":
    main()
