"""From process start to the first token of `jaxgen chat`, and peak memory while loading.

    python benchmarks/startup.py [--model ID] [--saved DIRECTORY]
    python benchmarks/startup.py --random-8b [--runs N]

`--random-8b` first writes 16 GB of random weights in Llama-3-8B's shapes to a temporary directory.
The first run of each case has empty jaxgen caches; the page cache is left as it is.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from random_checkpoint import write_random_checkpoint
from shapes import LLAMA_3_8B

LOAD = """
import sys, jax, jaxgen
lm = jaxgen.load(sys.argv[1], quantize=sys.argv[2] or None)
weights = sum(array.nbytes for array in jax.tree.leaves(lm.model))
peak = next(1024 * int(it.split()[1]) for it in open("/proc/self/status") if "VmHWM" in it)
print(f"weights {weights / 1e6:,.0f} MB, peak host memory {peak / 1e6:,.0f} MB")
"""


def time_first_token(model: str, quantize: str) -> float:
    command = [sys.executable, "-m", "jaxgen", "chat", "Name a color.", "--max-tokens", "8"]
    command += ["--model", model, *(["--quantize", quantize] if quantize else [])]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout.read(1), f"{command} printed nothing"
        seconds = time.perf_counter() - start
        process.communicate()
    return seconds


def measure_case(name: str, model: str, quantize: str, run_count: int) -> None:
    with tempfile.TemporaryDirectory() as os.environ["JAXGEN_CACHE"]:
        cold, *warm = (time_first_token(model, quantize) for _ in range(1 + run_count))
        print(f"{name}: cold {cold:.1f} s, warm {statistics.median(warm):.2f} s", flush=True)
        subprocess.run([sys.executable, "-c", LOAD, model, quantize], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--random-8b", action="store_true", help="in place of --model")
    parser.add_argument("--saved", help="the directory of a saved model, to time as well")
    parser.add_argument("--runs", type=int, default=5, help="warm runs, whose median is reported")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        if options.random_8b:
            write_random_checkpoint(Path(directory), LLAMA_3_8B)
        model = directory if options.random_8b else options.model
        measure_case("as stored", model, "", options.runs)
        measure_case("rounded to int4", model, "int4", options.runs)
    if options.saved:
        measure_case("saved", options.saved, "", options.runs)


if __name__ == "__main__":
    main()
