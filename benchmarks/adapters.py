"""What LoRA adapters of rank 8 cost in generation, and what a change of their values costs.

python benchmarks/adapters.py [--model ID]
"""

import argparse
import statistics
import time

import jax
import timing

import jaxgen

WORK = {"decoding 1 row": (1, 16, 64), "decoding 16 rows": (16, 16, 32), "prefill": (1, 512, 0)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    base = jaxgen.load(parser.parse_args().model, quantize="int4", speculate=False)
    adapters = jaxgen.new_adapters(base.model, jax.random.key(0))
    tuned = base.with_adapters(adapters)
    for name, work in WORK.items():
        _, *rounds = ([timing.rate(lm, *work) for lm in (base, tuned)] for _ in range(4))
        plain, adapted = map(statistics.median, zip(*rounds, strict=True))
        print(f"{name:18}{plain:7.0f} tokens/s, with adapters {adapted:.0f}: {adapted / plain:.2f}")

    def first_token(change: bool) -> float:
        start = time.perf_counter()
        lm = base.with_adapters(adapters) if change else tuned
        lm.generate(timing.fresh_prompts(base, 1, 16), max_tokens=1)
        return 1000 * (time.perf_counter() - start)

    same, new = (statistics.median(first_token(it) for _ in range(5)) for it in (False, True))
    print(f"First token: {same:.0f} ms, or {new:.0f} ms with `with_adapters` before it")


if __name__ == "__main__":
    main()
