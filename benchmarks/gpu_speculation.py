"""Times a step that verifies draft tokens against a plain step, with Llama-3-8B's shapes.

The weights are random, so this measures the cost of a step and says nothing about acceptance.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
from random_model import random_lm
from shapes import LLAMA_3_8B

from jaxgen import Finish, History, Sampling, Settings
from jaxgen.pure.drafts import Proposer, create_cache, create_proposer
from jaxgen.pure.drafts.cost import CostModel
from jaxgen.pure.drafts.ngram import NgramProposer
from jaxgen.pure.step import DecodeState, StepShape, step
from jaxgen_kernels.pages import PAGE_SIZE
from jaxgen_models.weights import Model

LLAMA_3_1B = LLAMA_3_8B | {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "tie_word_embeddings": True,
}
NUM_SLOTS, CAPACITY, PROMPT_LENGTH, NUM_STEPS = 2048, 8192, 512, 16
PAGES_PER_SEQUENCE = 16


@jax.tree_util.register_static
class FullNgramProposer(NgramProposer):
    """Replaces missing n-gram draft tokens by token 0, so that every position is verified."""

    def propose(self, request, cache):
        draft, cache = super().propose(request, cache)
        return draft._replace(tokens=jnp.maximum(draft.tokens, 0)), cache


def create_state(model: Model, proposer: Proposer | None, num_seqs: int) -> DecodeState:
    """`num_seqs` running sequences, with random keys and values in place of a prefill."""
    key, slots = jax.random.key(0), jnp.arange(NUM_SLOTS)
    tokens = jax.random.randint(key, (NUM_SLOTS, CAPACITY), 0, model.config.vocab_size)
    lengths = jnp.full(NUM_SLOTS, PROMPT_LENGTH)
    pages = slots[:, None] % num_seqs * PAGES_PER_SEQUENCE
    pages += jnp.arange(CAPACITY // PAGE_SIZE) % PAGES_PER_SEQUENCE
    cache = create_cache(model, proposer, num_seqs * PAGES_PER_SEQUENCE)
    num_layers = len(model.layers)
    filled = jax.tree.map(lambda x: jax.random.normal(key, x.shape, x.dtype), cache[:num_layers])
    return DecodeState(
        History(tokens, lengths, lengths + 0),
        Settings.of(Sampling(temperature=0.8, top_p=0.95)).for_rows(NUM_SLOTS),
        jax.random.split(key, NUM_SLOTS),
        jnp.where(slots < num_seqs, 0, int(Finish.LENGTH)).astype(jnp.int32),
        lengths - 1,
        pages,
        filled + cache[num_layers:],
    )


def compile_steps(
    model: Model, proposer: Proposer | None, num_seqs: int, draft_length: int
) -> Callable[[], float]:
    """Returns a function that runs `NUM_STEPS` steps, and gives the seconds per step."""
    shape = StepShape.for_decode(num_seqs, draft_length=draft_length)

    @jax.jit(donate_argnums=1, compiler_options={"xla_gpu_enable_triton_gemm": False})
    def run_steps(model, state, proposer):
        def run_step(_, state):
            return step(model, state, shape, proposer=proposer)[0]

        return jax.lax.fori_loop(0, NUM_STEPS, run_step, state)

    state = jax.block_until_ready(
        run_steps(model, create_state(model, proposer, num_seqs), proposer)
    )

    def time_steps() -> float:
        nonlocal state
        start = time.perf_counter()
        # The host's share of the first call is small beside the device time of all three.
        for _ in range(3):
            state = run_steps(model, state, proposer)
        assert (state.finish[:num_seqs] == Finish.RUNNING).all()
        return (time.perf_counter() - start) / (3 * NUM_STEPS)

    return time_steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quantize", choices=["int4", "int8", "fp8"])
    parser.add_argument("--num-seqs", type=int, default=1)
    options = parser.parse_args()
    model, num_seqs = random_lm(LLAMA_3_8B, options.quantize).model, options.num_seqs
    draft_proposer = create_proposer(model, True, random_lm(LLAMA_3_1B, options.quantize).model)
    cases = {
        "plain": (None, 0),
        "7 n-gram draft tokens": (FullNgramProposer(), 7),
        "3 tokens from a 1B draft model": (draft_proposer, 3),
    }
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}")
    cost, seconds = CostModel.from_model(model), {}
    for name, (proposer, length) in cases.items():
        time_steps = compile_steps(model, proposer, num_seqs, length)
        seconds[name] = statistics.median(time_steps() for _ in range(3))
        line = f"{name:32}{1e3 * seconds[name]:7.2f} ms{seconds[name] / seconds['plain']:6.2f}x"
        if proposer:
            draft_cost = length * proposer.estimate_token_cost(num_seqs)
            estimate = cost.estimate_relative_cost(num_seqs, num_seqs * (1 + length), draft_cost)
            line += f" (cost model: {estimate:.2f}x)"
        print(line)


if __name__ == "__main__":
    main()
