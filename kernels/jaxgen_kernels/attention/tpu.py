"""`attention` on TPU: XLA writes the new tokens in place, then a flash kernel reads the pages."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxgen_kernels.attention import reference
from jaxgen_kernels.attention.tpu_flash import flash_attention
from jaxgen_kernels.attention.tpu_layout import get_layout, pack, unpack, write_tokens
from jaxgen_kernels.batch import Batch
from jaxgen_kernels.pages import Pages
from jaxgen_kernels.stages import Norm, Rope

__all__ = ["attention", "pack", "unpack"]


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
    queries, keys, values = reference.split_heads(qkv, pages, rope, qk_norm)
    pages = write_tokens(pages, keys, values, *reference.cache_slots(batch, pages))
    layout = get_layout(pages)
    queries = layout.pack_queries(queries.astype(jnp.bfloat16))
    outputs = flash_attention(queries, pages, batch, scale=scale, window=window, softcap=softcap)
    return layout.unpack_outputs(outputs).reshape(len(qkv), -1).astype(qkv.dtype), pages
