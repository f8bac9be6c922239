"""The cost of sampling: `sample` and `stop_mask` alone on any device, and within decoding."""

import argparse
import statistics
import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from timing import GREEDY, rate

import jaxgen
from jaxgen import History, Settings

HISTORY_LENGTH, HISTORY_CAPACITY, MODEL_ROW_COUNT = 500, 8192, 16
TEMPERATURE = GREEDY.replace(temperature=0.8)
TOP_P = TEMPERATURE.replace(top_p=0.95)
PENALTIES = TOP_P.replace(repetition_penalty=1.1, frequency_penalty=0.1, presence_penalty=0.1)
CASES = {
    "greedy": (GREEDY, 4.0),
    "temperature": (TEMPERATURE, 4.0),
    "top_p": (TOP_P, 4.0),
    "top_k, top_p": (TOP_P.replace(top_k=50), 4.0),
    "top_p, penalties": (PENALTIES, 4.0),
    "the same, flat": (PENALTIES, 1.0),
}
"""Settings, and the standard deviation of the logits. At 1, `top_p` keeps 65% of the tokens."""


@partial(jax.jit, static_argnums=0)
def run_steps(step_count: int, logits: jax.Array, settings: Settings, history: History):
    """Each step depends on the previous token, so steps neither overlap nor share work."""

    def run_step(_, carry):
        logits, lengths = jax.lax.optimization_barrier(carry)
        current = history.replace(lengths=lengths)
        token = jaxgen.sample(logits, settings, current, jax.random.key(0)).token
        current = current.replace(lengths=lengths + (token >= 0))
        return logits, current.lengths - jaxgen.stop_mask(current, settings).mask

    return jax.lax.fori_loop(0, step_count, run_step, (logits, history.lengths), unroll=True)[1]


def prepare_cases(row_count: int, vocab_size: int) -> dict[str, partial]:
    """For each case, a function that takes a step count. All cases share one executable."""
    rng = np.random.default_rng(0)
    tokens = rng.integers(vocab_size, size=(row_count, HISTORY_CAPACITY), dtype=np.int32)
    lengths = np.full(row_count, HISTORY_LENGTH, np.int32)
    history = jax.device_put(History(tokens, lengths, lengths // 5))
    noise = jax.random.normal(jax.random.key(0), (row_count, vocab_size), jnp.float32)
    logits = {1.0: noise, 4.0: 4 * noise}
    cases = {}
    for name, (sampling, scale) in CASES.items():
        settings = jax.device_put(Settings.of([sampling] * row_count))
        cases[name] = partial(run_steps, logits=logits[scale], settings=settings, history=history)
    return cases


def measure_microseconds(run: partial, repeat_count: int) -> float:
    """For one step. On an accelerator, the difference of two step counts removes the dispatch."""

    def measure_seconds(step_count: int) -> float:
        timings = []
        for _ in range(1 + repeat_count):
            start = time.perf_counter()
            jax.block_until_ready(run(step_count))
            timings.append(time.perf_counter() - start)
        return statistics.median(timings[1:])

    if jax.default_backend() == "cpu":
        return 1e6 * measure_seconds(1)
    return 1e6 * (measure_seconds(9) - measure_seconds(1)) / 8


def print_step_times(row_counts: list[int], vocab_size: int, repeat_count: int) -> None:
    print(f"\n{jax.devices()[0].device_kind}, {vocab_size:,} tokens: microseconds per step")
    print(f"{'rows':>6}" + "".join(f"{name:>18}" for name in CASES))
    for row_count in row_counts:
        cases = prepare_cases(row_count, vocab_size).values()
        times = [measure_microseconds(run, repeat_count) for run in cases]
        print(f"{row_count:6}" + "".join(f"{value:18.0f}" for value in times), flush=True)


def print_decoding_cost(model: str, repeat_count: int) -> None:
    lm = jaxgen.load(model, quantize="int4", speculate=False)
    rounds = [
        [rate(lm, MODEL_ROW_COUNT, 16, 48, sampling) for sampling in (GREEDY, PENALTIES)]
        for _ in range(1 + repeat_count)
    ]
    greedy, sampled = np.median(rounds[1:], axis=0)
    print(f"\n{MODEL_ROW_COUNT} rows: greedy {greedy:.0f} tokens/s; with temperature, top_p and")
    print(f"three penalties {sampled:.0f} tokens/s, which is {1 - sampled / greedy:.1%} less")


def main() -> None:
    row_counts = [1, 16] if jax.default_backend() == "cpu" else [1, 8, 256, 2048]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=row_counts)
    parser.add_argument("--vocab-sizes", type=int, nargs="+", default=[49152, 128256, 262144])
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--model", help="also measure the cost within this model's decoding")
    options = parser.parse_args()
    for vocab_size in options.vocab_sizes:
        print_step_times(options.rows, vocab_size, options.repeats)
    if options.model:
        print_decoding_cost(options.model, options.repeats)


if __name__ == "__main__":
    main()
