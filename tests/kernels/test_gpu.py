"""What the shared tests leave out of the GPU matmuls: races, long pipelines, and real sizes."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gpu_testing import (
    assert_rows_close,
    jit_without_autotuning,
    on_each_gpu,
    on_hardware,
    sample_normal,
)

from jaxgen_kernels.linear import gpu, gpu_plans, linear
from jaxgen_kernels.linear.gpu_plans import NarrowPlan, TiledPlan
from jaxgen_kernels.mosaic import launch, plgpu
from jaxgen_kernels.stages import Norm
from jaxgen_kernels.weight import Weight, quantize, quantize_fp8

QUANTIZERS = {
    "int4": partial(quantize, bits=4),
    "int8": partial(quantize, bits=8),
    "fp8": quantize_fp8,
    "bfloat16": lambda weight: weight.replace(values=jnp.asarray(weight.values, jnp.bfloat16)),
}


def create_operands(tokens, outputs, inputs, *, gated=False, kind="int4"):
    """The operands of `linear`, with every stage."""
    weight = Weight.dense(sample_normal(outputs, inputs) / inputs**0.5, gated=gated)
    stages = {
        "norm": Norm(sample_normal(inputs), 1e-5),
        "residual": sample_normal(tokens, outputs // (1 + gated)) / 8,
        "activation": "silu",
    }
    return sample_normal(tokens, inputs), QUANTIZERS[kind](weight), stages


def check_plan(monkeypatch, backend, plan, x, weight, stages, live=None):
    chooser = "narrow_plan" if isinstance(plan, NarrowPlan) else "tiled_plan"
    monkeypatch.setattr(gpu_plans, chooser, lambda *_: plan)
    run = jax.jit(lambda *x: gpu.linear(*x, activation="silu", dtype=jnp.float32))
    y = run(x, weight.packed(backend), stages["norm"], stages["residual"], live)
    assert_rows_close(y[:live], linear(x, weight, **stages)[:live])


@on_each_gpu
@pytest.mark.parametrize(
    ("plan", "shape"),
    [
        (NarrowPlan(strips=4, teams=2, splits=2, slabs=1), (3, 128, 1280)),
        (NarrowPlan(strips=4, teams=2, splits=1, slabs=2), (11, 128, 1024)),
        (TiledPlan(tokens=32, warpgroups=2, tiles=1, splits=1, slabs=2, slots=2), (20, 128, 768)),
    ],
)
def test_warpgroups_do_not_race(monkeypatch, backend, plan, shape):
    """Each case is one block, since to the interpreter every block writes the whole result."""
    operands = create_operands(*shape)
    finds_races = plgpu.InterpretGPUParams(detect_races=True)
    with plgpu.force_gpu_interpret_mode(finds_races if backend.interpret else None):
        check_plan(monkeypatch, backend, plan, *operands)


@on_each_gpu
@pytest.mark.parametrize("splits", [1, 2])
def test_a_block_takes_jobs_in_turn(monkeypatch, backend, splits):
    monkeypatch.setattr(launch, "processors", lambda: 3)
    plan = TiledPlan(tokens=32, warpgroups=2, tiles=1, splits=splits, slabs=2, slots=2)
    check_plan(monkeypatch, backend, plan, *create_operands(100, 512, 256, gated=True), live=40)


@on_hardware
@on_each_gpu
@pytest.mark.parametrize(
    ("outputs", "inputs", "gated", "kind"),
    [
        (6144, 4096, False, "int4"),
        (28672, 4096, True, "int4"),
        (4096, 11008, False, "int4"),
        (50257, 768, False, "int8"),
        (28672, 4096, True, "fp8"),
        (4096, 11008, False, "fp8"),
        (6144, 4096, False, "bfloat16"),
        (50257, 768, False, "bfloat16"),
    ],
)
def test_linear_at_full_size(backend, outputs, inputs, gated, kind):
    x, weight, stages = create_operands(700, outputs, inputs, gated=gated, kind=kind)
    packed, expected = (
        weight.packed(backend),
        jit_without_autotuning(partial(linear, **stages))(x, weight),
    )
    for tokens in 1, 16, 50, 700:
        some = stages | {"residual": stages["residual"][:tokens]}
        first, second = (linear(x[:tokens], packed, **some) for _ in range(2))
        assert_rows_close(first, expected[:tokens])
        np.testing.assert_array_equal(first, second)
