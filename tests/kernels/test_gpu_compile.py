"""The GPU kernels compile through ptxas at the shapes of Llama-3-8B, and spill no registers.

This needs JAX's CUDA plugin and ptxas, but no GPU. The plugin keeps to the first architecture it
meets, so each gets its own process, which runs this file.
"""

import importlib.util
import itertools
import os
import re
import subprocess
import sys
from functools import partial
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import topologies

from jaxgen_kernels import ranking
from jaxgen_kernels.attention import attention
from jaxgen_kernels.backend import Backend
from jaxgen_kernels.batch import Batch
from jaxgen_kernels.fp8 import FP8
from jaxgen_kernels.linear import gpu_dense, linear
from jaxgen_kernels.pages import empty_pages
from jaxgen_kernels.stages import Norm, Rope
from jaxgen_kernels.weight import CODE_TYPES, Weight, quantize_fp8

DEVICE = """
platform_name: "CUDA"
dnn_version_info {{ major: 9 minor: 10 }}
gpu_device_info {{
  cuda_compute_capability {{ major: {major} feature_extension: {extension} }}
  driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.5
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 166912
  shared_memory_per_core: 167936 l2_cache_size: 41943040
  device_memory_size: 80000000000 memory_bandwidth: 2000000000000
}}
"""
CASES = (  # rows, tokens and the type of the KV cache
    (1, 1, "bfloat16"),
    (16, 16, "int8"),
    (64, 64, "float8_e4m3fn"),
    (4, 2048, "bfloat16"),
    (64, 2048, "float8_e4m3fn"),
)
FLOAT_TOKEN_COUNTS = 1, 128, 4096
PAGES = 4096


@pytest.mark.parametrize("major", [8, 9, 10], ids=lambda major: f"sm{major}0")
def test_kernels_compile_without_spills(major):
    if not importlib.util.find_spec("jax_cuda13_plugin"):
        pytest.skip("needs JAX's CUDA plugin")
    environment = {
        **os.environ,
        "JAX_PLATFORMS": "cpu",
        "JAX_ENABLE_COMPILATION_CACHE": "false",
        "MOSAIC_GPU_DUMP_PTXAS": "1",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    command = [sys.executable, __file__, str(major)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr

    pattern = r"function '(\w+)_mosaic_gpu_kernel' for 'sm_(\d+).*?(\d+) bytes spill stores"
    reports = set(re.findall(pattern, result.stdout + result.stderr, re.DOTALL))
    names = ["int4_narrow", "int4_tiled", "int8_narrow", "int8_tiled"]
    names += ["append", "decode", "flash", "merge", "prologue"]
    names += ["sample", "summarize", "top_logprobs"]
    names += ["bfloat16_gemm", "float8_e4m3fn_gemm"] * (major == 9)
    assert reports == {(name, f"{major}0", "0") for name in names}


def create_operands(backend, row_count, tokens, cache_dtype):
    def weight(outputs, inputs, bits=4, gated=False):
        codes = jnp.zeros((outputs, inputs), CODE_TYPES[bits])
        scales = jnp.zeros((outputs, inputs // 32), jnp.float16)
        return Weight(codes, scales, shape=codes.shape, bits=bits, gated=gated).packed(backend)

    weights = weight(6144, 4096), weight(4096, 4096), weight(28672, 4096, gated=True)
    weights += weight(4096, 14336), weight(128256, 4096, bits=8)
    rows = jnp.ones(row_count, jnp.int32)
    batch = Batch.of(rows, rows, jnp.tile(rows[:, None], 128), tokens, decoding=tokens == row_count)
    stages = Norm(jnp.ones(4096), 1e-5), Rope(*jnp.ones((2, tokens, 64)))
    pages = empty_pages(PAGES, 8, 128, cache_dtype, backend)
    return pages, jnp.ones((tokens, 4096)), weights, batch, *stages


def layer_and_head(pages, x, weights, batch, norm, rope):
    qkv, out, gate_up, down, head = weights
    narrow = {"norm": norm, "live": batch.live, "dtype": jnp.bfloat16}
    y, pages = attention(linear(x, qkv, **narrow), pages, batch, rope=rope, scale=0.1)
    x = linear(y, out, residual=x, live=batch.live)
    x = linear(linear(x, gate_up, activation="silu", **narrow), down, residual=x, live=batch.live)
    return pages, linear(x[: len(batch.lengths)], head, norm=norm)


def create_mlp_operands(backend, tokens, is_fp8):
    def create_weight(outputs, inputs, gated=False):
        weight = Weight.dense(jnp.zeros((outputs, inputs), jnp.bfloat16), gated=gated)
        return (quantize_fp8(weight) if is_fp8 else weight).packed(backend)

    weights = create_weight(28672, 4096, gated=True), create_weight(4096, 14336)
    return jnp.ones((tokens, 4096)), *weights, Norm(jnp.ones(4096), 1e-5), jnp.int32(tokens)


def run_mlp(x, gate_up, down, norm, live):
    intermediate = linear(x, gate_up, norm=norm, activation="silu", live=live, dtype=jnp.bfloat16)
    return linear(intermediate, down, residual=x, live=live)


def sample_with_every_rule(backend, logits, tokens):
    integers, floats, lists = tokens[:, 0], logits[:, 0], tokens[:, :512]
    penalties = ranking.Penalties(tokens, *[integers] * 4, *[floats] * 3)
    bias = ranking.LogitBias(lists, logits[:, :512])
    edits = ranking.LogitEdits(logits > 0, bias, penalties, lists, lists[0])
    filters = ranking.Filters(floats, integers, floats, floats)
    sampled = ranking.sample_tokens(logits, edits, filters, floats, backend)
    return sampled, ranking.compute_top_logprobs(logits, 20, integers > 0, backend)


def compile_all(major):
    device = DEVICE.format(major=major, extension="ACCELERATED_FEATURES" if major > 8 else "NONE")
    topology = topologies.get_topology_desc(platform="cuda", target_config=device, topology="1x1x1")
    mesh = jax.sharding.Mesh(np.array(topology.devices), ("x",))
    placed = jax.NamedSharding(mesh, jax.P())
    backend = Backend("gpu", f"sm{major}0")

    def measure_temporary_bytes(function, create, *case):
        shapes = jax.eval_shape(partial(create, backend, *case))
        shapes = jax.tree.map(lambda x: x.update(sharding=placed), shapes)
        options = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            lowered = jax.jit(function, donate_argnums=0, compiler_options=options).lower(*shapes)
            return lowered.compile().memory_analysis().temp_size_in_bytes

    # With no card to ask, Mosaic takes every architecture for Hopper.
    with patch("jax.experimental.mosaic.gpu.utils._infer_arch", lambda: (major, 0)):
        # The limits are too small for a copy of the cache, or of any weight in bfloat16.
        for rows, tokens, cache_dtype in CASES:
            size = measure_temporary_bytes(
                layer_and_head, create_operands, rows, tokens, cache_dtype
            )
            assert size < max(30e6, tokens * 80e3)
        cases = itertools.product([(), (FP8, jnp.bfloat16)], FLOAT_TOKEN_COUNTS, {False, major > 8})
        for gemm_dtypes, tokens, is_fp8 in cases:
            if gemm_dtypes and major != 9:
                continue
            jax.clear_caches()
            with patch.object(gpu_dense, "GEMM_KERNEL_DTYPES", gemm_dtypes):
                size = measure_temporary_bytes(run_mlp, create_mlp_operands, tokens, is_fp8)
            assert size < 80e6 + tokens * 100e3  # with cuBLAS's workspace
        for row_count in 1, 2048:
            logits = jax.ShapeDtypeStruct((row_count, 128256), jnp.float32, sharding=placed)
            tokens = jax.ShapeDtypeStruct((row_count, 8192), jnp.int32, sharding=placed)
            sample = partial(sample_with_every_rule, Backend("gpu", f"sm{major}0"))
            with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
                compiled = jax.jit(sample).lower(logits, tokens).compile()
            # Too little for a copy of the logits.
            assert compiled.memory_analysis().temp_size_in_bytes < 2e6 + row_count * 128256


if __name__ == "__main__":
    compile_all(int(sys.argv[1]))
