"""FP8 (e4m3) quantization with one float32 scale per row: a token or an output channel."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

FP8 = jnp.dtype(jnp.float8_e4m3fn)
_MAX_VALUE = float(jnp.finfo(FP8).max)
_MIN_SCALE = 2.0**-100
"""Keeps the scale of an all-zero row, and its reciprocal, finite and normal."""
_MANTISSA_MASK = (1 << 23) - 1


def compute_fp8_scale(max_magnitude: Float[Array, "*rows"]) -> Float[Array, "*rows"]:
    return jnp.maximum(max_magnitude * (1 / _MAX_VALUE), _MIN_SCALE)


def quantize_rows(
    x: Float[Array, "rows columns"], *, power_of_two: bool = False
) -> tuple[Float[Array, "rows columns"], Float[Array, "rows 1"]]:
    """FP8 values and scales whose product approximates `x`.

    With `power_of_two`, scales are rounded up to powers of two. A value then rounds to the same
    number whatever else its row holds, unless it is subnormal in FP8.
    """
    x = x.astype(jnp.float32)
    scales = compute_fp8_scale(jnp.abs(x).max(-1, keepdims=True))
    if power_of_two:
        scale_bits = lax.bitcast_convert_type(scales, jnp.int32) + _MANTISSA_MASK
        scales = lax.bitcast_convert_type(scale_bits & ~_MANTISSA_MASK, jnp.float32)
    # Without the barrier, XLA may cancel this conversion against a later one to a wider type.
    return lax.optimization_barrier((x * (1 / scales)).astype(FP8)), scales
