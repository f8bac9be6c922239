"""The whole step lowers for accelerators from abstract weights, with the right kernels in it."""

import dataclasses
import math
import re

import abstract
import jax
import pytest

from jaxgen.pure.step import StepShape
from jaxgen_kernels.backend import Backend
from jaxgen_kernels.dispatch import Kernels

DEVICES = {
    "v5e": ("tpu", "TPU v5 lite", Backend("tpu", "TPU v5 lite")),
    "v7x": ("tpu", "TPU7x", Backend("tpu", "TPU7x")),
    "h100": ("cuda", "NVIDIA H100 80GB HBM3", Backend("gpu", "sm90")),
}
"""The platform, the device kind and the back end."""
KERNEL_CALLS = {"tpu": "custom_call @tpu_custom_call", "cuda": "custom_call @mosaic_gpu"}

pytestmark = pytest.mark.skipif(
    jax.default_backend() != "cpu", reason="for machines with no accelerator"
)


def create_mesh(device, **axis_sizes):
    platform, kind, _ = DEVICES[device]
    return jax.sharding.AbstractMesh(
        tuple(axis_sizes.values()),
        tuple(axis_sizes),
        (jax.sharding.AxisType.Auto,) * len(axis_sizes),
        abstract_device=jax.sharding.AbstractDevice(kind, 1, platform),
    )


def lower_step(device, shape, cache_dtype=None, **options):
    platform, _, backend = DEVICES[device]
    if platform == "cuda":
        pytest.importorskip("jax_cuda13_plugin")
    kernels = Kernels.of(backend.name, backend, float32=options.get("dtype") == "float32")
    kernels = dataclasses.replace(kernels, cache_dtype=cache_dtype or kernels.cache_dtype)
    with jax.sharding.use_abstract_mesh(create_mesh(device, x=1)):
        traced = abstract.traced_step(*abstract.model_and_state(kernels, **options), shape)
        return traced.lower(lowering_platforms=(platform,)).as_text()


def find_matmuls(text):
    return re.findall(r"stablehlo\.dot_general.*", text)


@pytest.mark.parametrize(
    "shape", [StepShape(16, 16, 20), StepShape(16, 512, 20)], ids=["decode", "prefill"]
)
@pytest.mark.parametrize("device", ["v5e", "h100"])
def test_an_int4_step_multiplies_only_in_kernels(device, shape):
    text = lower_step(device, shape, bits=4)
    assert find_matmuls(text) == []
    assert text.count(KERNEL_CALLS[DEVICES[device][0]]) >= 6, "five matmuls and attention"
    assert "@jaxgen" not in text, "a CPU kernel"


@pytest.mark.parametrize("device", ["v5e", "h100"])
def test_xla_multiplies_bfloat16_weights(device):
    text = lower_step(device, StepShape(16, 512, 20))
    assert len(find_matmuls(text)) == 5, "four in a layer and the head; none for attention"
    assert KERNEL_CALLS[DEVICES[device][0]] in text


def test_the_largest_fp8_step_lowers_for_v7x_with_fp8_operands():
    options = {"slots": 2048, "bits": 8, "fp8": True}
    text = lower_step("v7x", StepShape(2048, 8192), "float8_e4m3fn", **options)
    assert [line.count("xf8E4M3FN>") for line in find_matmuls(text)] == [2] * 4
    assert text.count(KERNEL_CALLS["tpu"]) == 2, "attention and the int8 head"


@pytest.mark.parametrize("device", ["v5e", "h100"])
def test_float32_means_highest_precision(device):
    matmuls = find_matmuls(lower_step(device, StepShape(16, 512), dtype="float32"))
    assert len(matmuls) >= 7
    assert all("[HIGHEST, HIGHEST]" in line and "bf16" not in line for line in matmuls)


@pytest.mark.parametrize(("data", "model", "gigabytes"), [(2, 8, 5.10), (1, 64, 0.80)])
def test_llama_3_70b_lowers_for_a_tpu_slice(data, model, gigabytes):
    mesh, kernels = create_mesh("v5e", data=data, model=model), Kernels.of("tpu", DEVICES["v5e"][2])
    weights = abstract.sharded_model(abstract.LLAMA_3_70B, kernels, mesh, bits=4)
    with jax.sharding.use_abstract_mesh(mesh):
        traced = abstract.trace_engine_program(weights, StepShape(16, 16, 20))
        text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert find_matmuls(text) == []
    assert KERNEL_CALLS["tpu"] in text
    num_bits = sum(
        math.prod(x.sharding.shard_shape(x.shape)) * jax.dtypes.itemsize_bits(x.dtype)
        for x in jax.tree.leaves(weights)
    )
    assert num_bits / 8e9 == pytest.approx(gigabytes, abs=0.005), "the figure in docs/pods.md"
