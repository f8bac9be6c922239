"""`attention` on NVIDIA GPUs: chooses among the append, decode and flash kernels.

Pallas cannot update an array that varies over a mesh, so a `shard_map` around these kernels needs
`check_vma=False`.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxgen_kernels.attention.gpu_append import append, prepare_new_tokens
from jaxgen_kernels.attention.gpu_decode import append_and_decode, count_splits, decode_into
from jaxgen_kernels.attention.gpu_flash import flash
from jaxgen_kernels.attention.gpu_merge import merge_splits
from jaxgen_kernels.attention.gpu_pool import Pool, decode_elements
from jaxgen_kernels.attention.gpu_softmax import ScoreOptions
from jaxgen_kernels.backend import Backend
from jaxgen_kernels.batch import Batch
from jaxgen_kernels.mosaic.ptx import SLAB
from jaxgen_kernels.padding import widened
from jaxgen_kernels.pages import QUANTIZED_MAX, Paged, Pages, dequantize_kv, quantize_kv
from jaxgen_kernels.stages import Norm, Rope


def pack(keys: Paged, values: Paged, backend: Backend, dtype: str) -> Pool:
    if jnp.dtype(dtype).itemsize > 2:
        raise ValueError(
            f"GPU kernels need an 8-bit or 16-bit cache; use the reference for {dtype}."
        )
    blocks, scales = jnp.stack([keys, values]).transpose(1, 3, 0, 2, 4), None
    if dtype in QUANTIZED_MAX:
        blocks, scales = quantize_kv(blocks, dtype)
        blocks = lax.bitcast_convert_type(blocks, jnp.int8)
    return Pool(widened(blocks, -(-blocks.shape[-1] // SLAB) * SLAB), scales, dtype)


def unpack(pages: Pages) -> tuple[Paged, Paged]:
    pool: Pool = pages.arrays
    blocks = pool.blocks[..., : pages.head_dim]
    if pool.scales is not None:
        blocks = dequantize_kv(decode_elements(blocks, pool.dtype), pool.scales)
    keys, values = blocks.transpose(2, 0, 3, 1, 4)
    return keys, values


def attention(
    qkv: Float[Array, "tokens (heads+2*kv_heads)*dim"],
    pages: Pages,
    batch: Batch,
    rope: Rope | None,
    qk_norm: tuple[Norm, Norm] | None,
    *,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> tuple[Float[Array, "tokens heads*dim"], Pages]:
    backend, kv_heads, options = pages.backend, pages.kv_heads, ScoreOptions(scale, window, softcap)
    new = prepare_new_tokens(qkv, pages, batch, rope, qk_norm)
    pool_refs = jax.tree.map(jax.new_ref, pages.arrays.flatten_blocks())
    if batch.decoding and len(qkv) == len(batch.lengths):
        y = append_and_decode(backend, new, pool_refs, batch, kv_heads, options, qkv.dtype)
        pool = jax.tree.map(jax.freeze, pool_refs)
    else:
        queries = append(backend, new, pool_refs, kv_heads)
        pool = jax.tree.map(jax.freeze, pool_refs)
        y = _attend_ragged(backend, queries, pool, batch, options, qkv.dtype)
    pool = jax.tree.map(lambda flat, old: flat.reshape(old.shape), pool, pages.arrays)
    return y[..., : pages.head_dim].reshape(len(qkv), -1), pages.replace(arrays=pool)


def _attend_ragged(
    backend: Backend,
    queries: Float[Array, "kv_heads tokens group width"],
    pool: Pool,
    batch: Batch,
    options: ScoreOptions,
    dtype: jnp.dtype,
) -> Float[Array, "tokens*heads width"]:
    """In a batch with enough rows to fill the GPU, single tokens go to the decode kernel."""
    uses_decode = count_splits(batch, len(queries)) == 1
    outputs, log_sums = flash(backend, queries, pool, batch, options, dtype, uses_decode)
    if uses_decode:
        outputs_ref = jax.new_ref(outputs)
        decode_into(backend, outputs_ref, queries, pool, batch, options)
        outputs = jax.freeze(outputs_ref)
    return merge_splits(backend, outputs, log_sums, dtype)
