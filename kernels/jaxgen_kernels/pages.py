"""One layer's pool of cached keys and values."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import DTypeLike
from jaxtyping import Array, BFloat16, Float, Float32, Shaped

from jaxgen_kernels.backend import REFERENCE, Backend
from jaxgen_kernels.native.extension import extended
from jaxgen_kernels.padding import widened

PAGE_SIZE = 64
"""Tokens per page: one tile of a GPU's matrix unit, and a whole number of CPU vectors."""

KV_CACHE_DTYPES = {"int8": "int8", "fp8": "float8_e4m3fn"}
"""The choices of `load(kv_cache_dtype=)`, and the `Kernels.cache_dtype` of each."""

QUANTIZED_MAX = {"int8": 127.0, "float8_e4m3fn": 448.0}
"""The 8-bit cache dtypes, and the value that a vector's largest magnitude is mapped to."""

Paged = Float[Array, "pages page_size kv_heads dim"]


def quantize_kv(
    x: Float[Array, "*vectors dim"], dtype: str
) -> tuple[Shaped[Array, "*vectors dim"], BFloat16[Array, " *vectors"]]:
    """Symmetric quantization with one scale per vector, that is, per token and KV head.

    A vector of zeros gets the scale 0. One that is not finite gets a scale that is not finite.
    """
    x, limit = x.astype(jnp.float32), QUANTIZED_MAX[dtype]
    # XLA may drop a conversion to bfloat16 and back, but never a `reduce_precision`.
    scales = jax.lax.reduce_precision(jnp.abs(x).max(-1) * (1 / limit), 8, 7)
    scaled = jnp.clip(x / jnp.where(scales > 0, scales, 1)[..., None], -limit, limit)
    values = jnp.round(scaled) if dtype == "int8" else scaled
    return values.astype(dtype), scales.astype(jnp.bfloat16)


def dequantize_kv(
    values: Shaped[Array, "*vectors dim"], scales: Float[Array, " *vectors"]
) -> Float32[Array, "*vectors dim"]:
    """The product of `values` and `scales`, which is exact in float32."""
    return values.astype(jnp.float32) * scales.astype(jnp.float32)[..., None]


class Pages(struct.PyTreeNode):
    arrays: Any
    """In the back end's layout. Each array has the pages as its first axis."""
    kv_heads: int = struct.field(pytree_node=False)
    head_dim: int = struct.field(pytree_node=False)
    dtype: str = struct.field(pytree_node=False)
    """The storage type of keys and values. Those in `QUANTIZED_MAX` are stored with scales."""
    backend: Backend = struct.field(pytree_node=False, default=REFERENCE)

    @classmethod
    def of(
        cls,
        keys: Paged,
        values: Paged,
        backend: Backend = REFERENCE,
        dtype: DTypeLike | None = None,
    ) -> "Pages":
        """Stores floating-point `keys` and `values` as `dtype`, by default that of `keys`."""
        *_, kv_heads, head_dim = keys.shape
        dtype = jnp.dtype(keys.dtype if dtype is None else dtype).name
        if dtype not in QUANTIZED_MAX:
            keys, values = keys.astype(dtype), values.astype(dtype)
        arrays = backend.module("attention").pack(keys, values, backend, dtype)
        return cls(arrays, kv_heads, head_dim, dtype, backend)

    @property
    def is_quantized(self) -> bool:
        return self.dtype in QUANTIZED_MAX

    def unpacked(self) -> tuple[Paged, Paged]:
        """The keys and values; if the pool `is_quantized`, in float32 and with no gradient."""
        pages = jax.lax.stop_gradient(self) if self.is_quantized else self
        keys, values = self.backend.module("attention").unpack(pages)
        return keys, values

    @property
    def count(self) -> int:
        return len(jax.tree.leaves(self.arrays)[0])

    @property
    def is_lazy(self) -> bool:
        """Whether the pages that `grown` adds take no memory until they are written."""
        return self.backend.name == "cpu"

    def grown(self, count: int) -> "Pages":
        """These pages and then more, which may hold anything, up to `count`."""
        grow = extended if self.is_lazy else partial(widened, axis=0)
        return self.replace(arrays=jax.tree.map(lambda array: grow(array, count), self.arrays))


@partial(jax.jit, static_argnums=range(5))
def empty_pages(
    count: int, kv_heads: int, head_dim: int, dtype: DTypeLike, backend: Backend
) -> Pages:
    paged = jax.ShapeDtypeStruct((count, PAGE_SIZE, kv_heads, head_dim), jnp.float32)
    abstract = jax.eval_shape(partial(Pages.of, backend=backend, dtype=dtype), paged, paged)
    pages: Pages = jax.tree.map(jnp.zeros_like, abstract)  # in every layout, zero bits mean 0.0
    return pages
