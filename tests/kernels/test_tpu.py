"""The TPU kernels without a TPU: memory arithmetic, lowering, and their own edge cases."""

import dataclasses
import itertools
import re
from functools import partial

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from jaxgen_kernels.attention import attention, tpu_layout
from jaxgen_kernels.attention.tpu_flash import flash_attention
from jaxgen_kernels.attention.tpu_schedule import select_block_config
from jaxgen_kernels.backend import REFERENCE, Backend
from jaxgen_kernels.batch import Batch
from jaxgen_kernels.dispatch import Kernels
from jaxgen_kernels.linear import linear
from jaxgen_kernels.linear.tpu import get_block_config
from jaxgen_kernels.pages import PAGE_SIZE, Pages, empty_pages
from jaxgen_kernels.self_test.attention import AttentionUsage, measure_attention_error
from jaxgen_kernels.self_test.linear import select_token_counts
from jaxgen_kernels.tpu_chips import get_vmem_budget
from jaxgen_kernels.tpu_words import extract_finite_float
from jaxgen_kernels.weight import CODE_TYPES, Weight, quantize

V4, V5E, V7X = (Backend("tpu", kind) for kind in ("TPU v4", "TPU v5 lite", "TPU7x"))
INTERPRETED = dataclasses.replace(V5E, interpret=True)
CHIPS = {
    "TPU v4": (2, 12),
    "TPU v5 lite": (1, 96),
    "TPU v5": (2, 48),
    "TPU v6 lite": (1, 96),
    "TPU7x": (1, 48),
}
"""By device kind: cores per device, and the expected VMEM limit in MiB."""
MODELS = {
    "llama-3-8b": (4096, 14336, 128256, (32, 8, 128)),
    "smollm2-360m": (960, 2560, 49152, (15, 5, 64)),
}
"""Hidden size, intermediate size, vocabulary size, and (heads, KV heads, head size)."""
CACHE_DTYPES = ["bfloat16", "int8", "float8_e4m3fn"]


def create_abstract_weight(backend, outputs, inputs, bits=4, group=32, offsets=False):
    values = jax.ShapeDtypeStruct((outputs, inputs), CODE_TYPES[bits])
    scales = jax.ShapeDtypeStruct((outputs, -(-inputs // group)), jnp.float16)
    weight = Weight(
        values, scales, scales if offsets else None, shape=values.shape, bits=bits, group=group
    )
    return jax.eval_shape(lambda weight: weight.packed(backend), weight)


def create_abstract_operands(backend, heads, tokens, dtype="bfloat16", seqs=16, seq_pages=128):
    num_heads, num_kv_heads, head_dim = heads
    counts = jax.ShapeDtypeStruct((seqs,), jnp.int32)
    table = jax.ShapeDtypeStruct((seqs, seq_pages), jnp.int32)
    create_batch = partial(Batch.of, tokens=tokens, decoding=tokens == seqs)
    return (
        jax.ShapeDtypeStruct((tokens, (num_heads + 2 * num_kv_heads) * head_dim), jnp.bfloat16),
        jax.eval_shape(lambda: empty_pages(256, num_kv_heads, head_dim, dtype, backend)),
        jax.eval_shape(create_batch, counts, counts, table),
    )


def create_mesh(backend, num_devices=1):
    device = jax.sharding.AbstractDevice(backend.target, CHIPS[backend.target][0], "tpu")
    axis_types = (jax.sharding.AxisType.Auto,)
    return jax.sharding.AbstractMesh((num_devices,), ("model",), axis_types, abstract_device=device)


def lower_to_text(mesh, function, *operands):
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.jit(function).trace(*operands).lower(lowering_platforms=("tpu",)).as_text()


def find_equations(jaxpr, name):
    for equation in jaxpr.eqns:
        if equation.primitive.name == name:
            yield equation
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from find_equations(inner, name)


def count_bytes(arrays):
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(arrays))


def count_declared_bytes(function, *operands):
    """The VMEM and SMEM that the traced kernel declares. The pipeline keeps two of each block."""
    (call,) = find_equations(jax.make_jaxpr(function)(*operands).jaxpr, "pallas_call")
    grid, vmem_bytes, smem_bytes = call.params["grid_mapping"], 0, 0
    for index, variable in enumerate(call.params["jaxpr"].invars, -grid.num_index_operands):
        ref = variable.aval
        if index < 0 or str(ref.memory_space) == "smem":
            smem_bytes += ref.size * ref.dtype.itemsize
        elif str(ref.memory_space) in ("None", "default", "vmem"):
            *leading, sublanes, lanes = ref.shape
            column_bytes = sublanes * ref.dtype.itemsize
            size = np.prod(leading) * (lanes + -lanes % 128) * (column_bytes + -column_bytes % 32)
            vmem_bytes += size * (1 + (index < len(grid.block_mappings)))
    return vmem_bytes, smem_bytes


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.float8_e4m3fn])
def test_every_finite_float_decodes_exactly(dtype):
    size = np.dtype(dtype).itemsize
    values = np.arange(256**size).astype(f"u{size}").view(dtype).reshape(-1, 4 // size)
    for index, expected in enumerate(np.float32(values).T):
        actual = np.asarray(
            extract_finite_float(jnp.asarray(values.view("i4")[:, 0]), index, dtype)
        )
        assert np.isfinite(actual).all()
        np.testing.assert_array_equal(
            actual[np.isfinite(expected)], expected[np.isfinite(expected)]
        )


@pytest.mark.parametrize(("group", "expected"), [(16, 5), (32, 4.5), (64, 4.25), (128, 4.125)])
def test_bits_per_int4_weight(group, expected):
    weight = create_abstract_weight(V5E, 4096, 11008, group=group)
    assert 8 * count_bytes(weight) / (4096 * 11008) == expected


@pytest.mark.parametrize(
    ("heads", "expected"),
    [
        ((8, 128), [4096, 2112]),
        ((8, 64), [2048, 1088]),
        ((5, 64), [2048, 1088]),
        ((12, 96), [8192, 4224]),
        ((1, 128), [512, 520]),
    ],
)
def test_cache_bytes_per_token(heads, expected):
    """The table in docs/tpu.md."""
    pools = [empty_pages.eval_shape(1, *heads, dtype, V5E) for dtype in ("bfloat16", "int8")]
    assert [count_bytes(pool) / PAGE_SIZE for pool in pools] == expected


@pytest.mark.parametrize("backend", [V4, V5E, V7X], ids=str)
@pytest.mark.parametrize(("bits", "group"), [(4, 32), (8, 16), (8, 128)])
def test_matmul_blocks_fit_vmem(backend, bits, group):
    for shape in [(1, 1), (960, 960), (151936, 896), (8192, 28672)]:
        weight = create_abstract_weight(backend, *shape, bits, group, offsets=True)
        for tokens in (1, 17, 513, 8192):
            config = get_block_config(tokens, weight)
            assert config.estimate_vmem_bytes(weight) <= get_vmem_budget(backend)
            assert config.num_tokens % 16 == config.num_outputs % 128 == 0
    estimate = config.estimate_vmem_bytes(weight)
    x = jax.ShapeDtypeStruct((tokens, shape[1]), jnp.bfloat16)
    assert estimate / 4 < count_declared_bytes(linear, x, weight)[0] < estimate


@pytest.mark.parametrize(("backend", "dtype"), [(V4, "bfloat16"), (V7X, "int8")], ids=["v4", "v7x"])
@pytest.mark.parametrize("heads", [(15, 5, 64), (32, 32, 96), (128, 8, 128), (16, 8, 256)])
def test_attention_fits_vmem_and_smem_in_the_largest_step(backend, dtype, heads):
    """2,048 sequences of 131,072 tokens have a page table of 16 MiB, and SMEM has 1 MiB."""
    qkv, pages, batch = create_abstract_operands(backend, heads, 8192, dtype, 2048, 2048)
    layout, budget = tpu_layout.get_layout(pages), get_vmem_budget(backend)
    group = heads[0] // heads[1] * layout.heads_per_pack
    estimate = select_block_config(layout, group, batch, budget).estimate_vmem_bytes(layout)
    vmem_bytes, smem_bytes = count_declared_bytes(partial(attention, scale=1.0), qkv, pages, batch)
    assert estimate / 4 < vmem_bytes < estimate <= budget
    assert 3 * 4 * 2048 < smem_bytes < 40 << 10


def test_the_self_test_covers_every_matmul_block_config():
    weight = create_abstract_weight(V7X, 28672, 4096)
    tested = [get_block_config(count, weight) for count in select_token_counts(weight)]
    assert len(tested) == len(set(tested))
    assert set(tested) == {get_block_config(2**exponent, weight) for exponent in range(14)}


@pytest.mark.parametrize(
    ("kind", "model", "dtype"),
    [(kind, "llama-3-8b", "bfloat16") for kind in CHIPS]
    + list(itertools.product(["TPU v5 lite", "TPU7x"], ["smollm2-360m"], CACHE_DTYPES[1:])),
)
def test_a_model_lowers(kind, model, dtype):
    backend, (hidden, intermediate, vocabulary, heads) = Backend("tpu", kind), MODELS[model]
    weights = [
        create_abstract_weight(backend, 2 * intermediate, hidden),
        create_abstract_weight(backend, hidden, intermediate, group=128, offsets=True),
        create_abstract_weight(backend, vocabulary, hidden, bits=8, group=64),
    ]

    def run_step(weights, qkv, pages, batch):
        x, pages = attention(qkv, pages, batch, scale=0.1)
        x = linear(linear(x, weights[0])[:, :intermediate], weights[1])
        return linear(x, weights[2]), pages

    for tokens, seqs in ((16, 16), (8192, 2048)):
        operands = create_abstract_operands(backend, heads, tokens, dtype, seqs)
        text = lower_to_text(create_mesh(backend), run_step, weights, *operands)
        assert text.count('kernel_name = "dequant_matmul"') == 3
        assert text.count('kernel_name = "paged_flash_attention"') == 1
        limits = re.findall(r"scoped_memory_configs.*?size\\22: ?(\d+)", text)
        assert limits == [str(CHIPS[kind][1] << 20)] * 4


def test_the_kernels_lower_inside_shard_map():
    mesh = create_mesh(V5E, num_devices=4)
    qkv, pages, batch = create_abstract_operands(V5E, (8, 2, 128), 16, "int8")
    shards = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((4, *x.shape), x.dtype),
        (qkv, pages, create_abstract_weight(V5E, 4096, 1024)),
    )

    @partial(jax.shard_map, mesh=mesh, in_specs=(jax.P("model"), jax.P()), out_specs=jax.P())
    def run_step(shards, batch):
        qkv, pages, weight = jax.tree.map(lambda x: x[0], shards)
        y, _ = attention(qkv, pages, batch, scale=0.1, window=100, softcap=30.0)
        return linear(y, weight, sum_over="model")

    assert lower_to_text(mesh, run_step, shards, batch).count("@tpu_custom_call") == 2


def test_a_product_with_partial_blocks_on_every_axis():
    rng, backend = np.random.default_rng(0), dataclasses.replace(V4, interpret=True)
    weight = quantize(Weight.dense(jnp.float32(rng.normal(size=(1100, 1150)))), 4, 64)
    x, packed = jnp.float32(rng.normal(size=(520, 1150))), weight.packed(backend)
    assert get_block_config(len(x), packed) == (272, 640, 3)
    expected = np.float64(x) @ np.float64(weight.matrix()).T
    np.testing.assert_allclose(linear(x, packed), expected, atol=0.02 * expected.std())


@pytest.mark.parametrize(("kind", "is_exact"), [("TPU v5 lite", True), ("TPU v6 lite", False)])
def test_scales_follow_the_product_if_a_group_fills_the_mxu(kind, is_exact):
    """The weights are then never rounded to bfloat16."""
    rng = np.random.default_rng(0)
    weight = quantize(Weight.dense(jnp.float32(rng.normal(size=(128, 512)))), 4, 128)
    weight = weight.replace(offsets=jnp.float16(rng.normal(size=weight.scales.shape)))
    x = jnp.bfloat16(rng.normal(size=(16, 512)))
    expected = np.float64(x) @ np.float64(weight.matrix()).T
    actual = linear(x, weight.packed(Backend("tpu", kind, interpret=True)))
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    assert error < 1e-6 if is_exact else 1e-4 < error < 1e-2


def create_ragged_case(token_counts, num_kv_heads, head_dim, seq_pages):
    """Four sequences, two with more than one KV block. Unused table entries point at NaN."""
    rng = np.random.default_rng(1)
    pool = rng.normal(size=(2, 41, PAGE_SIZE, num_kv_heads, head_dim))
    pool[:, 40] = np.nan
    table = np.full((4, seq_pages), 40, np.int32)
    table[:, :10] = rng.permutation(40).reshape(4, 10)
    qkv = jnp.float32(rng.normal(size=(300, 5 * num_kv_heads * head_dim)))
    cached = jnp.array([9, 600, 70, 370])
    return qkv, jnp.bfloat16(pool), Batch.of(cached, jnp.array(token_counts), table, len(qkv))


@pytest.mark.parametrize(
    ("backend", "dtype"), [(V5E, "bfloat16"), (V7X, "float8_e4m3fn")], ids=["v5e", "v7x"]
)
def test_several_query_blocks_idle_sequences_and_large_heads(backend, dtype):
    backends = dataclasses.replace(backend, interpret=True), REFERENCE
    for token_counts in ([3, 1, 0, 270], [0, 0, 0, 0]):
        qkv, pool, batch = create_ragged_case(token_counts, 3, 160, seq_pages=11)
        (actual, pages), (expected, expected_pages) = (
            attention(qkv, Pages.of(*pool, backend, dtype), batch, scale=0.1)
            for backend in backends
        )
        np.testing.assert_allclose(actual, expected, atol=0.02)
        np.testing.assert_array_equal(
            *map(np.float32, (pages.unpacked(), expected_pages.unpacked()))
        )


@pytest.mark.parametrize("window", [None, 70])
def test_the_dma_pipeline_on_two_cores(window):
    """Only the TPU interpreter models semaphores, races and out-of-bounds reads.

    It cannot bitcast a reference, so the pool is passed as words. The table spans three chunks.
    """
    qkv, pool, batch = create_ragged_case([3, 1, 0, 270], 2, 64, seq_pages=700)
    options = {"scale": 0.1, "window": window, "softcap": None}
    expected, pages = attention(qkv, Pages.of(*pool, INTERPRETED, "int8"), batch, **options)
    vectors = pages.arrays.vectors
    words = jax.lax.bitcast_convert_type(vectors.reshape(41, -1, 4, 128).swapaxes(2, 3), jnp.int32)
    pages, layout = (
        pages.replace(arrays=pages.arrays._replace(vectors=words)),
        tpu_layout.get_layout(pages),
    )
    queries = layout.pack_queries(jnp.bfloat16(qkv.reshape(len(qkv), -1, 64)[:, :6]))
    params = pltpu.InterpretParams(detect_races=True, num_cores_or_threads=2, random_seed=0)
    with pltpu.force_tpu_interpret_mode(params):
        outputs = jax.jit(partial(flash_attention, **options))(queries, pages, batch)
    actual = np.float32(layout.unpack_outputs(outputs)).reshape(expected.shape)
    np.testing.assert_allclose(actual, expected, atol=0.01)


def test_a_nan_stays_in_its_own_sequence():
    qkv, pool, batch = create_ragged_case([1, 1, 1, 1], 1, 128, seq_pages=10)
    actual, _ = attention(qkv.at[1].set(np.nan), Pages.of(*pool, INTERPRETED), batch, scale=0.1)
    assert np.isnan(actual).any(1).nonzero()[0].tolist() == [1]


@pytest.mark.slow
def test_the_attention_self_test_passes_at_the_largest_step():
    kernels = dataclasses.replace(Kernels.of("tpu", INTERPRETED), cache_dtype="int8")
    assert measure_attention_error(kernels, AttentionUsage(2, 1, 64, qk_norm=True)) < 0.02


def test_an_unsupported_cache_dtype_is_rejected():
    with pytest.raises(ValueError, match="bfloat16, int8 or FP8 cache, not float16"):
        empty_pages(4, 1, 64, jnp.float16, INTERPRETED)
