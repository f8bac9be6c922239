"""Milliseconds to score a text and to capture activations, beside transformers.

    python benchmarks/scoring.py [--model ID] [--lengths 24 1024] [--dtype bfloat16]

It needs PyTorch and transformers. Both sides hold their weights in the same type.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import numpy as np
import torch
from transformers import AutoModelForCausalLM

import jaxgen


def tasks(lm: jaxgen.LM, model: torch.nn.Module, tokens: list[int]) -> dict[str, tuple]:
    ids = torch.tensor([tokens])

    def run(module: torch.nn.Module, attention: str = "sdpa", **options: bool) -> object:
        model.set_attn_implementation(attention)
        return module(ids, use_cache=False, **options)

    def score() -> object:
        logits = run(model).logits[0, :-1].float()
        return torch.nn.functional.cross_entropy(logits, ids[0, 1:], reduction="none")

    return {
        "score": (lambda: lm.score(tokens[:1], tokens[1:]), score),
        "logits": (lambda: lm.logits(tokens), lambda: run(model).logits.float()),
        "residual stream": (
            lambda: lm.activations(tokens, "layers.*.residual"),
            lambda: run(model.base_model, output_hidden_states=True),
        ),
        "attention weights": (
            lambda: lm.activations(tokens, "layers.*.attention_weights"),
            lambda: run(model.base_model, "eager", output_attentions=True),
        ),
    }


def milliseconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return 1000 * (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--lengths", type=int, nargs="+", default=[24, 1024])
    parser.add_argument("--dtype", default="bfloat16")
    options = parser.parse_args()
    lm = jaxgen.load(options.model, dtype=options.dtype)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype)

    print(f"{'':18}{'tokens':>7}{'jaxgen':>9}{'transformers':>14}{'ratio':>7}")
    for length in options.lengths:
        tokens = np.random.default_rng(0).integers(1000, 20000, length).tolist()
        for name, pair in tasks(lm, model, tokens).items():
            rounds = [list(map(milliseconds, pair)) for _ in range(6 if length > 256 else 10)]
            ours, theirs = map(statistics.median, zip(*rounds[1:], strict=True))
            print(f"{name:18}{length:7}{ours:9.0f}{theirs:14.0f}{theirs / ours:7.2f}", flush=True)


if __name__ == "__main__":
    with torch.inference_mode():
        main()
