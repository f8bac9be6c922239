"""`attention` on CPU: the layout of pages, and the calls of the kernels.

The page pool is one array, `[pages, kv_heads, 2, block size]`: a block of keys and a block of
values, laid out as `cpu_formats.py` describes. With an 8-bit dtype the array is uint8.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxgen_kernels.attention.cpu_derivative import NOTES, AttentionDerivative
from jaxgen_kernels.attention.cpu_formats import KEYS, SCALE_BYTES, VALUES, get_page_format
from jaxgen_kernels.attention.cpu_kernel import Attention
from jaxgen_kernels.attention.cpu_weights import AttentionWeights
from jaxgen_kernels.attention.reference import Heads, split_heads
from jaxgen_kernels.backend import Backend
from jaxgen_kernels.batch import Batch
from jaxgen_kernels.native.call import check_shape, padded, run
from jaxgen_kernels.native.targets import target_named
from jaxgen_kernels.pages import PAGE_SIZE, QUANTIZED_MAX, Paged, Pages, dequantize_kv, quantize_kv
from jaxgen_kernels.stages import Norm, Rope


def pack(keys: Paged, values: Paged, backend: Backend, dtype: str) -> Array:
    lanes, interleave = target_named(backend.target).lanes, get_page_format(dtype).interleave

    def pack_block(x: Paged, is_keys: bool) -> Array:
        x, scales = padded(x, lanes).swapaxes(1, 2), None
        if dtype in QUANTIZED_MAX:
            x, scales = quantize_kv(x, dtype)
        matrix = x.swapaxes(2, 3) if is_keys else x
        groups = matrix.reshape(*x.shape[:2], -1, interleave, matrix.shape[3])
        block = groups.swapaxes(3, 4).reshape(*x.shape[:2], -1)
        if scales is None:
            return block
        return jnp.concatenate([scales.view(jnp.uint8), block.view(jnp.uint8)], axis=2)

    return jnp.stack([pack_block(keys, True), pack_block(values, False)], axis=2)


def unpack(pages: Pages) -> tuple[Paged, Paged]:
    leading_shape = pages.count, pages.kv_heads
    interleave = get_page_format(pages.dtype).interleave

    def unpack_block(index: int) -> Paged:
        block, scales = pages.arrays[:, :, index], None
        if pages.is_quantized:
            scales = block[..., :SCALE_BYTES].view(jnp.bfloat16)
            block = block[..., SCALE_BYTES:].view(pages.dtype)
        width = PAGE_SIZE if index == KEYS else block.shape[2] // PAGE_SIZE
        groups = block.reshape(*leading_shape, -1, width, interleave)
        matrix = groups.swapaxes(3, 4).reshape(*leading_shape, -1, width)
        x = (matrix.swapaxes(2, 3) if index == KEYS else matrix)[..., : pages.head_dim]
        return (x if scales is None else dequantize_kv(x, scales)).swapaxes(1, 2)

    return unpack_block(KEYS), unpack_block(VALUES)


def attention(
    qkv: Float[Array, "tokens all_heads*dim"],
    pages: Pages,
    batch: Batch,
    rope: Rope | None,
    qk_norm: tuple[Norm, Norm] | None,
    *,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> tuple[Float[Array, "tokens heads*dim"], Pages]:
    tokens, dim = len(batch.positions), pages.head_dim
    group = max(1, qkv.shape[1] // (pages.kv_heads * dim) - 2)
    check_shape("qkv", qkv, tokens, (group + 2) * pages.kv_heads * dim)
    floats = {"qkv": qkv.reshape(tokens, -1, dim)}
    if rope is not None:
        floats |= {"cos": rope.cos, "sin": rope.sin}
        for table in rope.cos, rope.sin:
            check_shape("A RoPE table", table, tokens, min(rope.cos.shape[-1], dim // 2))
    if qk_norm is not None:
        floats |= {"query_norm": qk_norm[0].scale, "key_norm": qk_norm[1].scale}
        for norm in qk_norm:
            check_shape("The scale of qk_norm", norm.scale, dim)
    operands = {name: array.astype(jnp.float32) for name, array in floats.items()} | _indices(batch)
    results = {
        "y": jax.ShapeDtypeStruct((tokens, group * pages.kv_heads, dim), jnp.float32),
        "cache": jax.ShapeDtypeStruct(pages.arrays.shape, pages.arrays.dtype),
    }
    epsilons = qk_norm and (qk_norm[0].epsilon, qk_norm[1].epsilon)
    target = target_named(pages.backend.target)
    kernel = Attention(target, scale, window, softcap, epsilons, batch.decoding, pages.dtype)
    y, cache = run(kernel, operands | {"cache": pages.arrays}, results).values()
    return y.reshape(tokens, -1).astype(qkv.dtype), pages.replace(arrays=cache)


def attention_weights(
    qkv: Float[Array, "tokens all_heads*dim"],
    pages: Pages,
    batch: Batch,
    rope: Rope | None,
    qk_norm: tuple[Norm, Norm] | None,
    *,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> Float[Array, "tokens heads positions"]:
    q, _, _ = split_heads(qkv, pages, rope, qk_norm)
    shape = len(batch.positions), q.shape[1], batch.page_table.shape[1], PAGE_SIZE
    check_shape("The queries", q, *shape[:2], pages.head_dim)
    target = target_named(pages.backend.target)
    kernel = AttentionWeights(target, scale, window, softcap, pages.dtype)
    operands = {"q": q, "cache": pages.arrays} | _indices(batch)
    results = {"weights": jax.ShapeDtypeStruct(shape, jnp.float32)}
    return run(kernel, operands, results)["weights"].reshape(*shape[:2], -1)


def gradients(
    backend: Backend,
    q: Heads,
    keys: Paged,
    values: Paged,
    batch: Batch,
    y: Float[Array, "tokens heads*dim"],
    dy: Float[Array, "tokens heads*dim"],
    *,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> tuple[Heads, Paged, Paged]:
    """Of `q`, `keys` and `values`, given `y = reference.attend(...)` and its cotangent."""
    target, dim = target_named(backend.target), q.shape[-1]
    floats = q, keys, values, y.reshape(q.shape), dy.reshape(q.shape)
    q, keys, values, y, dy = (padded(x.astype(jnp.float32), target.lanes) for x in floats)
    operands = {"q": q, "y": y, "dy": dy, "keys": keys.swapaxes(1, 2)} | _indices(batch)
    operands["keys_by_dim"], operands["values_by_dim"] = (
        x.transpose(0, 2, 3, 1) for x in (keys, values)
    )
    shapes = {"dq": q.shape, "dkeys": keys.shape, "dvalues": values.shape}
    shapes["notes"] = *q.shape[:2], len(NOTES)
    results = {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}
    kernel = AttentionDerivative(target, scale, window, softcap)
    dq, dkeys, dvalues, _ = run(kernel, operands, results).values()
    return dq[..., :dim], dkeys[..., :dim], dvalues[..., :dim]


def _indices(batch: Batch) -> dict[str, Array]:
    check_shape("The row starts", batch.starts, len(batch.page_table) + 1)
    check_shape("The tokens' rows", batch.rows, len(batch.positions))
    names = "starts", "rows", "positions", "page_table"
    return {name: getattr(batch, name).astype(jnp.int32) for name in names}
