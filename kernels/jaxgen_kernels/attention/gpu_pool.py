"""The KV page pool in GPU memory, and the conversion of its 8-bit elements inside a kernel."""

from typing import Any

import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Float, Int8

from jaxgen_kernels.mosaic import utils
from jaxgen_kernels.mosaic.ptx import Register
from jaxgen_kernels.pages import PAGE_SIZE

KEYS, VALUES = range(2)


class Pool(struct.PyTreeNode):
    """Arrays outside a kernel, and references inside one.

    A block is the keys or the values of one KV head on one page. It is contiguous, and its rows
    are padded to a multiple of 64 elements.
    """

    blocks: Any
    """`[pages, kv_heads, 2, page_size, width]`. Both 8-bit types are stored as int8."""
    scales: Any
    """`[pages, kv_heads, 2, page_size]` in bfloat16, or None for a 16-bit cache."""
    dtype: str = struct.field(pytree_node=False)

    @property
    def width(self) -> int:
        return int(self.blocks.shape[-1])

    @property
    def compute_dtype(self) -> Any:
        """The type in which the tensor cores multiply."""
        return jnp.dtype(self.dtype if self.scales is None else jnp.bfloat16)

    def flatten_blocks(self) -> "Pool":
        """With one leading axis, which `get_block_index` indexes."""
        scales = None if self.scales is None else self.scales.reshape(-1, PAGE_SIZE)
        return self.replace(blocks=self.blocks.reshape(-1, PAGE_SIZE, self.width), scales=scales)


def get_block_index(page: Array, kv_heads: int, kv_head: Array, part: Array | int) -> Array:
    return (page * kv_heads + kv_head) * 2 + part


def encode_elements(x: Float[Array, "*shape"], dtype: str) -> Int8[Array, "*shape"]:
    """Round `x`, which is within the range of `dtype`, to nearest even, and return its bytes."""
    if dtype == "int8":
        return _round_to_int(x).astype(jnp.int8)
    # Integer arithmetic, because cards before sm89 have no conversion to e4m3.
    magnitude = jnp.abs(x)
    bits = lax.bitcast_convert_type(magnitude, jnp.int32)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
    code = jnp.where(magnitude < 2**-6, _round_to_int(magnitude * 2**9), normal)
    return jnp.where(x < 0, code | 0x80, code).astype(jnp.int8)


def _round_to_int(x: Float[Array, "*shape"]) -> Array:
    return lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN).astype(jnp.int32)


def decode_elements(stored: Array, dtype: str) -> Float[Array, "*shape"]:
    """The unscaled float32 values of stored elements. Kernels use `decode_pair` instead."""
    return lax.bitcast_convert_type(stored, jnp.dtype(dtype)).astype(jnp.float32)


def decode_pair(
    dtype: str, low: list[Register], low_index: int, high: list[Register], high_index: int
) -> Register:
    """One element of each list of words, as an unscaled pair in the compute type."""
    per_word = 4 // jnp.dtype(dtype).itemsize
    (low_word, i), (high_word, j) = divmod(low_index, per_word), divmod(high_index, per_word)
    if per_word == 2:
        if low is high and (low_index % 2, high_index) == (0, low_index + 1):
            return low[low_word]
        text = f"prmt.b32 $0, $1, $2, {0x10 + 0x22 * i + 0x5400 + 0x2200 * j};"
    else:
        # A selector with bit 3 set replicates the byte's sign: each half is sign-extended.
        selector = 0x80 + 0x11 * i + 0xC400 + 0x1100 * j
        text = f"{{ .reg .b32 x, y; prmt.b32 x, $1, $2, {selector}; {_TO_BFLOAT16[dtype]} }}"
    return utils.inline_ptx(text, low[low_word], high[high_word], result_types=low[0].type)


_TO_BFLOAT16 = {
    # 128 plus the low seven bits, less 128, or less 256 if the sign bit is set.
    "int8": """lop3.b32 y, x, 0x00800080, 0xc300c300, 0xea;
        lop3.b32 x, x, 0x007f007f, 0x43004300, 0xea;
        { .reg .b32 one; mov.b32 one, 0x3f803f80; fma.rn.bf16x2 $0, x, one, y; }""",
    # The exponent and mantissa move into place, and a factor of 2**120 corrects the bias.
    "float8_e4m3fn": """shl.b32 x, x, 4; and.b32 x, x, 0x87f087f0; mov.b32 y, 0x7b807b80;
        { .reg .b32 zero; mov.b32 zero, 0x80008000; fma.rn.bf16x2 $0, x, y, zero; }""",
}
