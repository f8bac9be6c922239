"""jaxgen alone, over many sizes and through each interface, to find what is slow.

    python benchmarks/survey.py sizes [--models ...] [--rows ...] [--contexts ...]
    python benchmarks/survey.py interfaces

Every figure is tokens per second, with sampling on.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from random_model import random_lm
from shapes import PHI_3_MINI, QWEN3_0_6B
from timing import SAMPLING, decoding_rate, fresh_prompts, rate, seconds

import jaxgen
from jaxgen import cli

RANDOM = {"Qwen3-0.6B": QWEN3_0_6B, "Phi-3-mini": PHI_3_MINI}
MODELS = ["135M", "360M", "1.7B", *RANDOM]
TOKENS = 48
_LONGEST_REPEATED = 512
"""A longer prefill runs once, so its time includes any compiling for longer rows."""


def load(name: str, precision: str) -> jaxgen.LM:
    quantize = None if precision == "bf16" else precision
    if name in RANDOM:
        lm = random_lm(RANDOM[name], quantize)
    else:
        lm = jaxgen.load(f"HuggingFaceTB/SmolLM2-{name}-Instruct", quantize=quantize)
    return jaxgen.LM(lm.model, lm.tokenizer, speculate=False)


def sizes(options: argparse.Namespace) -> None:
    """Rows decode from short prompts. A context is one row: its prefill, then decoding."""
    print(
        "| model |", *(f"{n} rows |" for n in options.rows), *(f"{n:,} |" for n in options.contexts)
    )
    for name in options.models:
        for precision in options.precisions:
            lm, cells = load(name, precision), []
            for rows in options.rows:
                rate(lm, rows, 16, 2)  # compiles
                cells.append(f"{statistics.median(rate(lm, rows, 16, 16) for _ in range(3)):,.0f}")
            for context in options.contexts:
                prompts = fresh_prompts(lm, 1, min(context, lm.model.config.context_length) - 33)
                if context <= _LONGEST_REPEATED:
                    seconds(lm, fresh_prompts(lm, 1, len(prompts[0])), 1)
                prefill = len(prompts[0]) / seconds(lm, prompts, 1)
                seconds(lm, prompts, 2)
                cells.append(f"{prefill:,.0f}, {decoding_rate(lm, prompts, 32):,.0f}")
            print(f"| {name} {precision} |", *(f"{cell} |" for cell in cells), flush=True)


def interfaces(options: argparse.Namespace) -> None:
    """From call to result, for prompts of 32 tokens and `TOKENS` more in each row."""
    lm, sampling = (
        load(options.models[0], options.precisions[0]),
        SAMPLING.replace(max_tokens=TOKENS),
    )

    def chat(prompts: list) -> None:
        """The template's own tokens are cached."""
        lm.chat(
            [[{"role": "user", "content": lm.tokenizer.decode(it[-24:])}] for it in prompts],
            sampling,
        )

    def pure(prompts: list) -> None:
        rows = (
            np.array(prompts),
            np.full(len(prompts), 32),
            lm.settings(sampling),
            jax.random.key(0),
        )
        jax.block_until_ready(jaxgen.generate(lm.model, *rows, max_tokens=TOKENS))

    def batch(prompts: list) -> None:
        """The command, but for loading."""
        with (
            tempfile.TemporaryDirectory() as folder,
            mock.patch("jaxgen.cli.commands.batch.load_model", return_value=lm),
        ):
            lines = (json.dumps({"prompt": it, **sampling.given()}) + "\n" for it in prompts)
            Path(folder, "in").write_text("".join(lines))
            assert cli.main(["batch", f"{folder}/in", "-o", f"{folder}/out"]) == 0

    ways: dict[str, Callable[[list], object]] = {
        "generate": lambda prompts: lm.generate(prompts, sampling),
        "chat": chat,
        "stream": lambda prompts: list(lm.stream(prompts[0], sampling)),
        "the pure loop": pure,
        "batch": batch,
        "score": lambda prompts: lm.score(prompts, fresh_prompts(lm, len(prompts), TOKENS)),
    }
    for rows in options.rows:
        timings: dict[str, list[float]] = {
            name: [] for name in ways if name != "stream" or rows == 1
        }
        for _ in range(4):  # the first compiles
            for name, times in timings.items():
                prompts, start = fresh_prompts(lm, rows, 32), time.perf_counter()
                ways[name](prompts)
                times.append(time.perf_counter() - start)
        rates = (
            f"{name} {rows * TOKENS / statistics.median(it[1:]):,.0f}"
            for name, it in timings.items()
        )
        print(f"{rows} rows: {', '.join(rates)}", flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (sizes, interfaces)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["360M"])
    parser.add_argument(
        "--precisions", nargs="+", choices=["int4", "int8", "bf16"], default=["int4"]
    )
    parser.add_argument("--rows", nargs="*", type=int, default=[1, 4, 16, 64])
    parser.add_argument("--contexts", nargs="*", type=int, default=[128, 2048, 8192])
    options = parser.parse_args()
    parts[options.part](options)
