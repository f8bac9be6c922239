"""Expands an 8-bit block of the KV cache into shared memory, where `wgmma` can read it."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith
from jaxtyping import Array

from jaxgen_kernels.attention.gpu_pool import Pool, decode_elements, decode_pair
from jaxgen_kernels.mosaic import mgpu, utils
from jaxgen_kernels.mosaic.copies import load_words
from jaxgen_kernels.mosaic.ptx import SLAB, Ref, Swizzled, inline, split_words, thread_index
from jaxgen_kernels.pages import PAGE_SIZE

_ROWS_PER_PASS = 32


@dataclass(frozen=True)
class DequantizingCopy:
    """A synchronous copy for a `Ring`. Rows from `live` on become zeros."""

    pool: Pool
    block: Array
    live: Array
    target: Ref
    """`[slabs, page_size, 64]`, swizzled."""

    def plainly(self) -> None:
        values = decode_elements(self.pool.blocks[self.block], self.pool.dtype)
        values *= self.pool.scales[self.block][:, None]
        values = jnp.where(jnp.arange(PAGE_SIZE)[:, None] < self.live, values, 0)
        self.target[...] = values.reshape(PAGE_SIZE, -1, SLAB).swapaxes(0, 1).astype(jnp.bfloat16)

    def through_registers(self) -> None:
        """Four threads share a row, and each takes 16 elements of every slab."""
        thread = thread_index()
        row, quarter = thread >> 2 & 31, thread & 3
        inline(
            self._emit_copy,
            self.pool.blocks.at[self.block],
            self.pool.scales.at[self.block],
            Swizzled(self.target),
            row,
            row * self.pool.width + quarter * 16,
            self.live - row,
            *(row * 128 + ((2 * quarter + half) ^ (row & 7)) * 16 for half in range(2)),
        )

    def _emit_copy(
        self,
        _: Any,
        block: Any,
        scales: Any,
        target: Any,
        row: Any,
        first_element: Any,
        remaining_rows: Any,
        *target_offsets: Any,
    ) -> None:
        i8, i32 = (ir.IntegerType.get_signless(bits) for bits in (8, 32))
        source = utils.getelementptr(utils.memref_ptr(block), [first_element], i8)
        first_scale = utils.getelementptr(utils.memref_ptr(scales), [row], scales.type.element_type)
        targets = [utils.getelementptr(utils.memref_ptr(target), [x], i8) for x in target_offsets]
        loaded = []  # every load is in flight before the first use
        for start in range(0, PAGE_SIZE, _ROWS_PER_PASS):
            is_live = arith.cmpi(arith.CmpIPredicate.sgt, remaining_rows, mgpu.c(start, i32))
            text = _LOAD_SCALE.replace("OFFSET", str(2 * start))
            scale = utils.inline_ptx(
                text, first_scale, is_live, result_types=i32, has_side_effects=True
            )
            for slab in range(self.pool.width // SLAB):
                offset = start * self.pool.width + slab * SLAB
                words = load_words(source, offset, ir.VectorType.get((4,), i32), is_live)
                loaded.append(((slab * PAGE_SIZE + start) * 128, scale, split_words(words)))
        for offset, scale, words in loaded:
            pairs = [decode_pair(self.pool.dtype, words, n, words, n + 1) for n in range(0, 16, 2)]
            scaled = [utils.inline_ptx(_MULTIPLY, pair, scale, result_types=i32) for pair in pairs]
            for half, address in enumerate(targets):
                text = f"st.shared.v4.b32 [$0 + {offset}], {{$1, $2, $3, $4}};"
                utils.inline_ptx(text, address, *scaled[4 * half : 4 * half + 4])


_LOAD_SCALE = """{ .reg .b16 scale; mov.b16 scale, 0;
@$2 ld.global.b16 scale, [$1 + OFFSET]; mov.b32 $0, {scale, scale}; }"""

_MULTIPLY = "{ .reg .b32 zero; mov.b32 zero, 0x80008000; fma.rn.bf16x2 $0, $1, $2, zero; }"
