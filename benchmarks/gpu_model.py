"""A model shaped like Llama-3-8B: agreement with the reference path, then small batches timed."""

import argparse
import statistics
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from gpu import wait_for_turn
from random_model import random_lm
from shapes import LLAMA_3_8B
from timing import SAMPLING, rate

from jaxgen.bench.benchmark import Benchmark
from jaxgen.bench.table import format_report
from jaxgen.loading import QUANTIZATIONS

# `jaxgen bench` decodes greedily; these cases sample.
SAMPLED_CASES = {  # sequences, prompt length, output length
    "decode, 1 sequence": (1, 16, 256),
    "decode, 1 sequence at 2,048": (1, 2048, 256),
    "decode, 16 sequences": (16, 16, 128),
}
MAX_LOGPROB_ERROR = 0.1
"""Logits have a standard deviation of about 1, so a faulty kernel shows as 1 or more."""


def measure_logprob_error(quantize: str | None) -> float:
    """Generates from two layers in a mixed batch, and scores the result on the reference path."""
    settings = {**LLAMA_3_8B, "num_hidden_layers": 2}
    lm, reference = (random_lm(settings, quantize, kernels) for kernels in ("strict", "reference"))
    prompts = [np.random.default_rng(n).integers(0, 128000, n) for n in (3, 70, 190)]
    errors = []
    for completion in lm.generate(prompts, SAMPLING, seed=0, max_tokens=60, logprobs=0):
        tokens = completion.prompt_tokens + completion.tokens
        logits = reference.logits(tokens + [0] * (256 - len(tokens)))
        scores = np.asarray(jax.nn.log_softmax(logits))[np.arange(len(tokens) - 1), tokens[1:]]
        errors.append(np.abs(scores[-60:] - [it.logprob for it in completion.logprobs]).max())
    return float(np.max(errors))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quantize", choices=QUANTIZATIONS)
    quantize = parser.parse_args().quantize
    options = {
        "quantize": quantize,
        "kernels": "strict",
        "cache_tokens": 6144,
        "mesh": {"model": 1},
    }
    benchmark = Benchmark(workloads=["decode", "verify", "prefill"], **options)
    with ThreadPoolExecutor() as executor:
        error_future = executor.submit(measure_logprob_error, quantize)
        benchmark.warm_up()
        for case in SAMPLED_CASES.values():
            rate(benchmark.lm, *case)
    logprob_error = error_future.result()
    print(f"largest difference from the reference path in a log-probability: {logprob_error:.3f}")
    wait_for_turn()

    print(format_report(benchmark.run()))
    for name, case in SAMPLED_CASES.items():
        tokens_per_second = statistics.median(rate(benchmark.lm, *case) for _ in range(3))
        print(f"{name + ', sampling':40}{tokens_per_second:8.0f} tokens/s")
    if not logprob_error < MAX_LOGPROB_ERROR:
        raise SystemExit("The kernels disagree with the reference path.")


if __name__ == "__main__":
    main()
