"""How long a saved model takes to load, and the memory that a 7B checkpoint takes to run as int4.

    python benchmarks/loading.py saved [--model ID] [--quantize int4]
    python benchmarks/loading.py large

`large` writes 14.5 GB of random weights in Mistral-7B's shapes to the temporary folder.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from random_checkpoint import write_random_checkpoint

import jaxgen
from jaxgen.bench.random_model import LLAMA_3_8B

MISTRAL_7B = {**LLAMA_3_8B, "model_type": "mistral", "vocab_size": 32000}

LOAD = """
import json, sys, time, jax, jaxgen
start = time.perf_counter()
lm = jaxgen.load(sys.argv[1], quantize=sys.argv[2] or None)
seconds = time.perf_counter() - start
if tokens := int(sys.argv[3]):
    reply = lm.generate(list(range(100, 164)), max_tokens=tokens, ignore_eos=True)
    assert len(reply.tokens) == tokens
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
weights = sum(array.nbytes for array in jax.tree.leaves(lm.model))
print(json.dumps([seconds, weights / 1e6, int(peak.split()[1]) * 1024 / 1e6]))
"""


def in_new_process(folder: Path, quantize: str = "", tokens: int = 0) -> list[float]:
    """Seconds to load, MB of weights, and the process's peak MB once it has made `tokens`."""
    command = sys.executable, "-c", LOAD, folder, quantize, str(tokens)
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def saved(folder: Path, options: argparse.Namespace) -> None:
    lm = jaxgen.load(options.model, quantize=options.quantize)
    start = time.perf_counter()
    lm.save(folder)
    print(f"saved in {time.perf_counter() - start:.1f} s")
    del lm
    _, *warm = (in_new_process(folder) for _ in range(4))
    report(*map(statistics.median, zip(*warm, strict=True)))


def large(folder: Path, options: argparse.Namespace) -> None:
    write_random_checkpoint(folder, MISTRAL_7B)
    report(*in_new_process(folder, "int4", tokens=16))


def report(seconds: float, weights: float, peak: float) -> None:
    print(f"loaded in {seconds:.2f} s: weights {weights:,.0f} MB, peak {peak:,.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=["saved", "large"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--quantize")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        {"saved": saved, "large": large}[options.case](Path(folder), options)


if __name__ == "__main__":
    main()
