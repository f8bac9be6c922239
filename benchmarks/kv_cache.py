"""The 8-bit KV caches beside the default one: KL divergence, and decoding at long context.

python benchmarks/kv_cache.py quality TEXT [--model ID] [--chunks N]
python benchmarks/kv_cache.py speed [--model ID] [--context N]
"""

import argparse
import dataclasses
import statistics
import time
from pathlib import Path

import jax
import jax.numpy as jnp

import jaxgen
from jaxgen.pure.step import DecodeState, StepShape, step
from jaxgen_kernels.pages import KV_CACHE_DTYPES, PAGE_SIZE, Pages
from jaxgen_models.weights import Model

STEPS_PER_ROUND = 16


def create_variants(model: Model) -> dict[str, Model]:
    """The model with each KV cache dtype. They share the weights."""
    dtypes = {model.kernels.cache_dtype: model.kernels.cache_dtype, **KV_CACHE_DTYPES}
    return {
        name: model.replace(kernels=dataclasses.replace(model.kernels, cache_dtype=dtype))
        for name, dtype in dtypes.items()
    }


def measure_quality(options: argparse.Namespace) -> None:
    """Scores the second half of each chunk against the same weights with the default cache."""
    reference, text = jaxgen.load(options.model), options.text.read_text()
    variants = create_variants(reference.model)
    print(f"{'cache':10}{'KL':>9}{'+/-':>9}{'top-1':>8}")
    for name in KV_CACHE_DTYPES:
        lm = reference.with_model(variants[name])
        result = jaxgen.perplexity(lm, text, reference=reference, chunks=options.chunks)
        print(f"{name:10}{result.kl:9.5f}{result.kl_error:9.5f}{result.top1:8.1%}", flush=True)


def create_state(lm: jaxgen.LM, model: Model, context: int) -> DecodeState:
    """One sequence, `STEPS_PER_ROUND` tokens short of `context`, over random keys and values.

    The time of a step does not depend on them, so no prefill is needed.
    """
    config, kernels, length = model.config, model.kernels, context - STEPS_PER_ROUND
    num_pages, key = -(-context // PAGE_SIZE), jax.random.key(0)
    shape = 2, num_pages, PAGE_SIZE, config.kv_heads, config.head_dim
    pack = jax.jit(lambda kv: Pages.of(*kv, kernels.attention, kernels.cache_dtype))
    pages = pack(jax.random.normal(key, shape))
    tokens = jax.random.randint(key, (1, length), 0, config.vocab_size)
    lengths = jnp.full(1, length, jnp.int32)
    state = DecodeState(
        history=jaxgen.History.of(tokens, lengths, STEPS_PER_ROUND),
        settings=lm.settings(temperature=0, ignore_eos=True).for_rows(1),
        keys=key[None],
        finish=jnp.full(1, int(jaxgen.Finish.RUNNING)),
        cached_lengths=lengths - 1,
        page_table=jnp.arange(num_pages)[None],
        cache=(pages,) * len(model.layers),
    )
    return jax.tree.map(jnp.copy, state)  # each layer needs its own buffer


@jax.jit(donate_argnums=1)
def decode_round(model: Model, state: DecodeState) -> tuple[DecodeState, jax.Array]:
    """Decodes `STEPS_PER_ROUND` tokens. Returns the rewound state, and the number decoded."""

    def run_step(state: DecodeState, _: None) -> tuple[DecodeState, jax.Array]:
        state, output = step(model, state, StepShape.for_decode(1, 0, 0))
        return state, output.is_valid

    final_state, is_valid = jax.lax.scan(run_step, state, length=STEPS_PER_ROUND)
    return state.replace(cache=final_state.cache), is_valid.sum()


def measure_speed(options: argparse.Namespace) -> None:
    """Medians of rounds that alternate between the caches, with int4 weights."""
    lm = jaxgen.load(options.model, quantize="int4")
    variants = create_variants(lm.model)
    states = {name: create_state(lm, model, options.context) for name, model in variants.items()}
    rates: dict[str, list[float]] = {name: [] for name in variants}
    for round_index in range(1 + options.rounds):
        for name, model in variants.items():
            start = time.perf_counter()
            states[name], token_count = jax.block_until_ready(decode_round(model, states[name]))
            if token_count != STEPS_PER_ROUND:
                raise RuntimeError(f"Decoded {token_count} tokens, expected {STEPS_PER_ROUND}.")
            if round_index:  # the first round compiles
                rates[name].append(STEPS_PER_ROUND / (time.perf_counter() - start))

    print(f"{'cache':10}{'MB':>7}{'tokens/s':>10}{'speedup':>9}{'min':>7}{'max':>7}")
    baseline_rates = rates[lm.model.kernels.cache_dtype]
    for name, state in states.items():
        megabytes = sum(array.nbytes for array in jax.tree.leaves(state.cache)) / 1e6
        ratios = [rate / base for rate, base in zip(rates[name], baseline_rates, strict=True)]
        print(
            f"{name:10}{megabytes:7.0f}{statistics.median(rates[name]):10.2f}"
            f"{statistics.median(ratios):9.3f}{min(ratios):7.2f}{max(ratios):7.2f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    quality = commands.add_parser("quality")
    quality.add_argument("text", type=Path)
    quality.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    quality.add_argument("--chunks", type=int, default=8)
    quality.set_defaults(measure=measure_quality)
    speed = commands.add_parser("speed")
    speed.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    speed.add_argument("--context", type=int, default=8192)
    speed.add_argument("--rounds", type=int, default=9)
    speed.set_defaults(measure=measure_speed)
    options = parser.parse_args()
    options.measure(options)


if __name__ == "__main__":
    main()
