"""The sampler as lowered for CUDA: kernels, and no control flow that the host must evaluate."""

import re

import jax
import jax.numpy as jnp
import pytest

import jaxgen
from jaxgen_kernels import ranking

ROW_COUNT, VOCAB_SIZE, CAPACITY = 2048, 262144, 8192


def create_operands(row_count):
    def create():
        lengths = jnp.ones(row_count, jnp.int32)
        settings = jaxgen.Settings.of(jaxgen.Sampling(), vocab_size=VOCAB_SIZE - 100)
        history = jaxgen.History(jnp.zeros((row_count, CAPACITY), jnp.int32), lengths, lengths)
        keys = jax.random.split(jax.random.key(0), row_count)
        return jnp.zeros((row_count, VOCAB_SIZE)), settings.for_rows(row_count), history, keys

    return jax.eval_shape(create)


def lower_for_cuda(function, operands, device_count=1):
    pytest.importorskip("jax_cuda13_plugin")
    device = jax.sharding.AbstractDevice("NVIDIA H100 80GB HBM3", 1, "cuda")
    axis_types = (jax.sharding.AxisType.Auto,)
    mesh = jax.sharding.AbstractMesh((device_count,), ("data",), axis_types, abstract_device=device)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.jit(function).trace(*operands).lower(lowering_platforms=("cuda",)).as_text()


def assert_is_fused(text):
    # With `sample`: `summarize` for few rows, or `top_logprobs`.
    assert text.count("custom_call @mosaic_gpu") == 2
    assert not re.search(r"stablehlo\.(while|if|sort)\b", text)
    # `platform_dependent` leaves a case with one branch, which XLA inlines.
    assert not re.search(r"^\s*}, {$", text, re.MULTILINE), "a case with several branches"


def test_a_step_samples_without_control_flow_or_a_copy_of_the_logits():
    def sample_and_stop(logits, settings, history, keys):
        sampled = jaxgen.sample(logits, settings, history, keys)
        top = ranking.compute_top_logprobs(logits, 20, settings["logprobs"] > 0)
        return sampled, top, jaxgen.stop_mask(history.append(sampled.token), settings)

    text = lower_for_cuda(sample_and_stop, create_operands(ROW_COUNT))
    assert_is_fused(text)
    assert not re.search(rf"(: |-> )tensor<{ROW_COUNT}x{VOCAB_SIZE}x\w+>$", text, re.MULTILINE)


def test_a_mask_and_a_processor_add_no_control_flow():
    def sample(logits, *operands):
        mask = jnp.arange(VOCAB_SIZE) % 2 == 0
        return jaxgen.sample(logits, *operands, mask=mask, processor=lambda x, _: 2 * x)

    assert_is_fused(lower_for_cuda(sample, create_operands(4)))


def test_the_kernel_lowers_under_vmap():
    operands = jax.tree.map(lambda x: x.update(shape=(3, *x.shape)), create_operands(4))
    assert_is_fused(lower_for_cuda(jax.vmap(jaxgen.sample), operands))


def test_the_kernel_lowers_under_shard_map():
    def sample(*operands):
        rows = jax.P("data")
        return jax.shard_map(jaxgen.sample, in_specs=rows, out_specs=rows)(*operands)

    assert_is_fused(lower_for_cuda(sample, create_operands(8), device_count=4))
