"""Decodes narrow values from int32 words with 32-bit operations, which every TPU generation has."""

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float32, Int32

Words = Int32[Array, "*shape"]


def extract_integer(words: Words, index: int, bits: int) -> Words:
    """Signed field `index` of each word. Field 0 is the least significant."""
    return (words << (32 - bits * (index + 1))) >> (32 - bits)


def extract_bfloat16(words: Words, index: int) -> Float32[Array, "*shape"]:
    return lax.bitcast_convert_type(words & -(1 << 16) if index else words << 16, jnp.float32)


def extract_finite_float(words: Words, index: int, dtype: DTypeLike) -> Float32[Array, "*shape"]:
    """Field `index` as a float16 or FP8 value, exactly. No bit pattern decodes to Inf or NaN."""
    info = jnp.finfo(dtype)
    field = extract_integer(words, index, info.bits)
    magnitude = field & ((1 << (info.bits - 1)) - 1)
    rebiased = (magnitude << (23 - info.nmant)) + ((126 + info.minexp) << 23)
    # A TPU flushes float32 subnormals to zero, so these cannot be rebiased by a multiplication.
    subnormal = magnitude.astype(jnp.float32) * 2.0 ** (info.minexp - info.nmant)
    is_normal = magnitude >= 1 << info.nmant
    value = jnp.where(is_normal, lax.bitcast_convert_type(rebiased, jnp.float32), subnormal)
    return jnp.where(field < 0, -value, value)
