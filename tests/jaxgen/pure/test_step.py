"""What the compiled step must not contain: copies of the history, and conditions for the host."""

import re

import abstract
import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType

from jaxgen import History, Sampling
from jaxgen.pure.drafts import create_cache, create_proposer
from jaxgen.pure.step import DecodeState, StepShape, TokenMasks, step
from jaxgen_kernels.backend import Backend
from jaxgen_kernels.dispatch import Kernels

NUM_SLOTS, CAPACITY = 2048, 8192


def trace_step(lm, model, shape, proposer):
    def create_state():
        counts = jnp.zeros(NUM_SLOTS, jnp.int32)
        return DecodeState(
            History(jnp.zeros((NUM_SLOTS, CAPACITY), jnp.int32), counts, counts),
            lm.settings(Sampling()).for_rows(NUM_SLOTS),
            jax.random.split(jax.random.key(0), NUM_SLOTS),
            counts,
            counts,
            jnp.zeros((NUM_SLOTS, CAPACITY // 64), jnp.int32),
            create_cache(model, proposer, 8),
            TokenMasks(
                counts > 0, jnp.zeros((NUM_SLOTS, -(-model.config.vocab_size // 8)), "uint8")
            ),
        )

    jitted = jax.jit(step, static_argnums=2, donate_argnums=1)
    return jitted.trace(model, jax.eval_shape(create_state), shape, proposer=proposer)


@pytest.mark.parametrize(
    "shape",
    [
        StepShape.for_decode(NUM_SLOTS),
        pytest.param(StepShape.for_decode(4, draft_length=7), marks=pytest.mark.slow),
    ],
    ids=["plain", "speculative"],
)
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="reads the HLO of XLA's CPU compiler")
def test_the_history_is_updated_in_place(tiny, shape):
    proposer = create_proposer(tiny.model, True, tiny.model)
    text = trace_step(tiny, tiny.model, shape, proposer).lower().compile().as_text()
    # The entry computation omits the branch for penalties, which does read the history.
    results = re.findall(rf"= \w+\[{NUM_SLOTS},{CAPACITY}\]\S* (.*)", text.partition("\nENTRY")[2])
    is_allowed = re.compile(r"parameter|get-tuple-element|fusion.*scatter").match
    assert results
    assert [result for result in results if not is_allowed(result)] == []


def test_invalid_shape_is_refused(tiny):
    with pytest.raises(ValueError, match=r"shape\.draft_length is 3, but proposer is None"):
        trace_step(tiny, tiny.model, StepShape.for_decode(1, draft_length=3), None)


@pytest.mark.simulated
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="for machines with no accelerator")
@pytest.mark.parametrize(
    ("platform", "device_kind", "backend"),
    [
        ("tpu", "TPU v5 lite", Backend("tpu", "TPU v5 lite")),
        ("cuda", "NVIDIA H100 80GB HBM3", Backend("gpu", "sm90")),
    ],
    ids=["v5e", "h100"],
)
def test_a_draft_model_lowers_with_no_condition_for_the_host(platform, device_kind, backend):
    if platform == "cuda":
        pytest.importorskip("jax_cuda13_plugin")
    device = jax.sharding.AbstractDevice(device_kind, 1, platform)
    mesh = jax.sharding.AbstractMesh((1,), ("x",), (AxisType.Auto,), abstract_device=device)
    with jax.sharding.use_abstract_mesh(mesh):
        model, state = abstract.model_and_state(Kernels.of(backend.name, backend), bits=4)
        proposer = create_proposer(model, True, model)
        state = state.replace(cache=jax.eval_shape(lambda: create_cache(model, proposer, 64)))
        shape = StepShape.for_decode(4, num_top_logprobs=20, draft_length=3)
        traced = jax.jit(step, static_argnums=2).trace(model, state, shape, proposer=proposer)
        text = traced.lower(lowering_platforms=(platform,)).as_text()

    assert "custom_call @" in text
    if platform == "tpu":  # which evaluates the sampler's conditionals itself
        return
    # `lax.platform_dependent` lowers to a `case` on a constant, which XLA removes.
    assert all(re.fullmatch(r"%c(_\d+)?", it) for it in re.findall(r'case"\((.*?)\)', text))
    assert '"stablehlo.if"' not in text
    conditions = re.findall(r"stablehlo\.while.*\n *cond \{\n((?:.*\n)*?) *\} do", text)
    assert conditions, "the loop over the draft model's forward passes"
    for condition in conditions:
        assert re.findall(r"stablehlo\.(\w+)", condition) == ["constant", "compare", "return"]
