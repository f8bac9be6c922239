"""Seconds for one LoRA training step, beside transformers with PEFT.

    python benchmarks/tuning.py [--model ID] [--shapes 8x64 1x2048] [--weights int4] [--remat on]

It needs PyTorch, transformers and peft. Both sides train adapters of rank 8 on every matrix of the
layers, with AdamW and a loss on every token. The peer keeps everything in bfloat16, adapters too,
and computes no layer twice, which is its fastest.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import numpy as np
import optax
import peft
import torch
from transformers import AutoModelForCausalLM

import jaxgen

Step = Callable[[], object]


def ours(lm: jaxgen.LM, tokens: np.ndarray, remat: bool) -> Step:
    examples = [jaxgen.Example(row, [True] * len(row)) for row in tokens.tolist()]
    trainer = jaxgen.Trainer(lm, examples, optax.adamw(1e-4), batch_tokens=tokens.size, remat=remat)
    return lambda: trainer.train(len(trainer.losses) + 1)


def theirs(name: str, tokens: np.ndarray) -> Step:
    base = AutoModelForCausalLM.from_pretrained(name, dtype="bfloat16")
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    model = peft.get_peft_model(base, config, autocast_adapter_dtype=False)
    trained = [it for it in model.parameters() if it.requires_grad]
    optimizer, ids = torch.optim.AdamW(trained, 1e-4, fused=True), torch.tensor(tokens)

    def step() -> None:
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def seconds(step: Step) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--shapes", nargs="+", default=["8x64", "1x2048"], metavar="ROWSxLENGTH")
    parser.add_argument("--weights", nargs="+", default=["int4", "bfloat16"])
    parser.add_argument("--remat", nargs="+", choices=["on", "off"], default=["on", "off"])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    models = {
        kind: jaxgen.load(options.model, **{"quantize" if "int" in kind else "dtype": kind})
        for kind in options.weights
    }
    for shape in options.shapes:
        tokens = np.random.default_rng(0).integers(1000, 20000, tuple(map(int, shape.split("x"))))
        steps = {
            f"jaxgen {kind}, remat {remat}": ours(lm, tokens, remat == "on")
            for kind, lm in models.items()
            for remat in options.remat
        }
        steps["PEFT bfloat16"] = theirs(options.model, tokens)
        first, *rounds = ([*map(seconds, steps.values())] for _ in range(1 + options.rounds))
        medians = list(map(statistics.median, zip(*rounds, strict=True)))
        for name, once, median in zip(steps, first, medians, strict=True):
            ratio = medians[-1] / median
            print(f"{shape:8}{name:28}{median:6.2f} s, ratio {ratio:.2f}; first {once:.1f} s")


if __name__ == "__main__":
    main()
