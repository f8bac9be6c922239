"""The time of one sequence's decode step, with and without draft tokens to verify."""

import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgen.finish import Finish
from jaxgen.lm import LM
from jaxgen.pure.drafts.ngram import NgramProposer
from jaxgen.pure.forward import new_cache
from jaxgen.pure.rows import History, Settings
from jaxgen.pure.step import DecodeState, StepOutput, StepShape, step
from jaxgen_models.cache import Cache
from jaxgen_models.weights import Model

DRAFT_LENGTH = 7
_HISTORY_PERIOD = 16
"""The history repeats with this period, so the n-gram proposer always has a full draft."""


def run_steps(
    lm: LM, context_length: int, draft_length: int, step_count: int
) -> tuple[float, StepOutput]:
    """Returns the seconds per greedy step (proposal, forward pass, sampling) and the outputs."""
    tokens = np.arange(context_length, dtype=np.int32)[None] % _HISTORY_PERIOD
    settings = lm.settings(temperature=0, ignore_eos=True)
    state = jax.block_until_ready(_create_state(lm.model, tokens, settings))
    shape = StepShape.for_decode(1, 0, draft_length)
    start = time.perf_counter()
    _, outputs = jax.block_until_ready(_repeat_step(lm.model, state, shape, step_count))
    return (time.perf_counter() - start) / step_count, outputs


@jax.jit
def _create_state(model: Model, tokens: jax.Array, settings: Settings) -> DecodeState:
    """One pending token. The context's pages stay empty, which spares compiling a prefill."""
    length, capacity = tokens.shape[1], tokens.shape[1] + 1 + DRAFT_LENGTH
    lengths, row_cache = jnp.full(1, length, jnp.int32), new_cache(model, 1, capacity)
    history = History.of(tokens, lengths, capacity - length)
    keys, finish = jax.random.split(jax.random.key(0), 1), jnp.full(1, int(Finish.RUNNING))
    return DecodeState(
        history,
        settings.for_rows(1),
        keys,
        finish,
        lengths - 1,
        row_cache.page_table,
        row_cache.pages,
    )


@functools.partial(jax.jit, static_argnums=(2, 3))
def _repeat_step(
    model: Model, state: DecodeState, shape: StepShape, step_count: int
) -> tuple[Cache, StepOutput]:
    """Every step starts from the same history, so each verifies the same number of tokens."""

    def run_step(cache: Cache, _: None) -> tuple[Cache, StepOutput]:
        # The barrier keeps XLA from hoisting the work that does not depend on the cache.
        initial = lax.optimization_barrier(state.replace(cache=cache))
        stepped, output = step(model, initial, shape, proposer=NgramProposer())
        return stepped.cache, output

    return lax.scan(run_step, state.cache, length=step_count)
