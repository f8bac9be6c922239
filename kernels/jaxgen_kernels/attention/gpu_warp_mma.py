"""The decode kernel's loads and products, in which each warp takes 16 tokens of a page.

Keys and values go from global memory straight to the left operand of `mma.m16n8k16`, and the few
queries make up its narrow right operand. A sum does not depend on the order of its terms, so each
thread loads 16 contiguous bytes and uses them in place of the columns that `mma` assigns it.
Below, a thread is lane `4 g + t` of its warp.
"""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, vector
from jaxtyping import Array, Float

from jaxgen_kernels.attention.gpu_pool import (
    Pool,
    decode_elements,
    decode_pair,
)
from jaxgen_kernels.backend import Backend
from jaxgen_kernels.mosaic import mgpu, plgpu, utils
from jaxgen_kernels.mosaic.copies import load_words
from jaxgen_kernels.mosaic.layouts import Layout, assembled, tiled
from jaxgen_kernels.mosaic.ptx import (
    READ_ONLY,
    SCALAR,
    Fragments,
    Register,
    inlined,
    split_words,
    thread_index,
)

WARPS, WARP_TOKENS = 4, 16

SCORES = tiled(((WARPS, 8, 8), (2,), (1,)), warps=-5, lanes=(-4, -3))
"""For `[warp, token, query]`: a thread holds tokens `g` and `g + 8`, and queries `2 t` and next."""


@dataclass(frozen=True)
class WarpMma:
    backend: Backend
    pool: Pool

    @property
    def key_run(self) -> int:
        """How many contiguous elements of a key one thread loads at a time."""
        return int(16 // self.pool.blocks.dtype.itemsize)

    @property
    def value_run(self) -> int:
        return self.key_run if self.pool.width % (8 * self.key_run) == 0 else 8

    @property
    def query_layout(self) -> Layout:
        """For `[query, width]`."""
        tiles = (8, 4 * self.key_run), (self.key_run,), (8,)
        return tiled(tiles, warps=plgpu.Replicated(WARPS), lanes=(-4, -3))

    @property
    def output_layout(self) -> Layout:
        """For `[warp, width, query]`."""
        tiles = (WARPS, 8 * self.value_run, 8), (self.value_run, 2), (1,)
        return tiled(tiles, warps=-6, lanes=(-5, -4))

    @property
    def _key_layout(self) -> Layout:
        return tiled(((WARPS, 8, 4 * self.key_run), (self.key_run,)), warps=-4, lanes=(-3, -2))

    @property
    def _value_layout(self) -> Layout:
        tiles = (WARPS, 8, 8 * self.value_run), (2, self.value_run)
        return tiled(tiles, warps=-5, lanes=(-3, -4))

    def load_keys(self, block: Array, live: Array) -> Array:
        """`[warp, token, width]` as stored, with zeros from token `live` of the page on."""
        thread, run = _get_thread_index(self.backend), self.key_run
        offsets = [(h, c) for h in (0, 8) for c in range(0, self.pool.width, 4 * run)]
        origin = (thread >> 5 & 3) * WARP_TOKENS + (thread >> 2 & 7), (thread & 3) * run
        return self._load_block(block, live, self._key_layout, origin, offsets)

    def load_values(self, block: Array, live: Array) -> Array:
        thread, run = _get_thread_index(self.backend), self.value_run
        columns = range(0, self.pool.width, 8 * run)
        offsets = [(h + r, c) for h in (0, 8) for c in columns for r in (0, 1)]
        origin = (thread >> 5 & 3) * WARP_TOKENS + (thread & 3) * 2, (thread >> 2 & 7) * run
        return self._load_block(block, live, self._value_layout, origin, offsets)

    def _load_block(
        self,
        block: Array,
        live: Array,
        layout: Layout,
        origin: tuple[Array, Array],
        offsets: list[tuple[int, int]],
    ) -> Array:
        """`origin` is this thread's first token and column, and `offsets` are from there."""
        ref, width = self.pool.blocks.at[block], self.pool.width
        shape = WARPS, WARP_TOKENS, width
        if self.backend.interpret:
            return jnp.where(jnp.arange(ref.shape[0])[:, None] < live, ref[...], 0).reshape(shape)

        @inlined(READ_ONLY, SCALAR, SCALAR, returns=(shape, ref.dtype, layout))
        def load(memref: Any, first: Fragments, remaining: Fragments) -> Fragments:
            element, size = memref.type.element_type, ref.dtype.itemsize
            base = utils.getelementptr(utils.memref_ptr(memref), [first.registers.item()], element)
            run = layout.to_mgpu().registers_element_type(element)
            registers = [
                load_words(
                    base, (row * width + column) * size, run, (remaining > row).registers.item()
                )
                for row, column in offsets
            ]
            return assembled(registers, shape, layout, utils.is_signed(ref.dtype))

        return load(ref, origin[0] * width + origin[1], live - origin[0])

    def multiply_keys(
        self, keys: Array, queries: Float[Array, "queries width"]
    ) -> Float[Array, "warps tokens queries"]:
        dtype, shape = self.pool.dtype, (WARPS, WARP_TOKENS, len(queries))
        if self.backend.interpret:
            return decode_elements(keys, dtype) @ jnp.float32(queries).T

        @inlined(self._key_layout, self.query_layout, returns=(shape, jnp.float32, SCORES))
        def multiply(keys: Fragments, queries: Fragments) -> Fragments:
            halves = [_join_words(half) for half in keys.registers.reshape(2, -1)]
            rights = [_join_words(tile) for tile in queries.registers.reshape(shape[2] // 8, -1)]
            # Two chains of dependent products halve the latency.
            sums = [[[mgpu.c(0, ir.F32Type.get())] * 4 for _ in rights] for _ in range(2)]
            for step in range(self.pool.width // 16):
                columns = 4 * step, 4 * step + 2
                left = [decode_pair(dtype, x, n, x, n + 1) for n in columns for x in halves]
                for tile, right in enumerate(rights):
                    chain = sums[step % 2]
                    chain[tile] = self._emit_mma(chain[tile], left, right[2 * step : 2 * step + 2])
            totals = np.frompyfunc(arith.addf, 2, 1)(*map(_to_objects, sums))
            registers = totals.reshape(-1, 2, 2).swapaxes(0, 1).flat
            return assembled(list(map(_to_vector, registers)), shape, SCORES)

        return multiply(keys, queries)

    def accumulate_values(
        self,
        outputs: Float[Array, "warps width queries"],
        values: Array,
        weights: Float[Array, "warps tokens queries"],
    ) -> Float[Array, "warps width queries"]:
        dtype, layout, run = self.pool.dtype, self.output_layout, self.value_run
        if self.backend.interpret:
            rounded = jnp.float32(weights.astype(self.pool.compute_dtype))
            return outputs + decode_elements(values, dtype).mT @ rounded
        shape, tiles = outputs.shape, outputs.shape[2] // 8

        @inlined(layout, self._value_layout, SCORES, returns=(shape, jnp.float32, layout))
        def accumulate(outputs: Fragments, values: Fragments, weights: Fragments) -> Fragments:
            i32 = ir.IntegerType.get_signless(32)
            text = _TRANSPOSE.replace("TYPE", self._ptx_type)
            rights = [
                [
                    utils.inline_ptx(text, *map(_to_scalar, x), result_types=i32, convergent=True)
                    for x in tile
                ]
                for tile in weights.registers.reshape(2, tiles, 2).swapaxes(0, 1)
            ]
            sums = outputs.registers.reshape(-1, tiles, run // 2, 4).copy()
            for chunk, rows in enumerate(values.registers.reshape(2, -1, 2).swapaxes(0, 1)):
                halves = [list(map(split_words, half)) for half in rows]
                for pair in range(run // 2):
                    columns = 2 * pair, 2 * pair + 1
                    left = [decode_pair(dtype, x, n, y, n) for x, y in halves for n in columns]
                    for tile, right in enumerate(rights):
                        old = list(map(_to_scalar, sums[chunk, tile, pair]))
                        for n, new in enumerate(self._emit_mma(old, left, right)):
                            sums[chunk, tile, pair, n] = _to_vector(new)
            return assembled(sums, shape, layout)

        return accumulate(outputs, values, weights)

    @property
    def _ptx_type(self) -> str:
        return "f16" if self.pool.compute_dtype == jnp.float16 else "bf16"

    def _emit_mma(
        self, sums: list[Register], left: list[Register], right: list[Register]
    ) -> list[Register]:
        text = _MMA.replace("TYPE", self._ptx_type)
        types = [ir.F32Type.get()] * 4
        return list(
            utils.inline_ptx(text, *left, *right, *sums, result_types=types, convergent=True)
        )


_MMA = """mma.sync.aligned.m16n8k16.row.col.f32.TYPE.TYPE.f32
{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"""

_TRANSPOSE = """{ .reg .b32 pair; cvt.rn.TYPEx2.f32 pair, $2, $1;
movmatrix.sync.aligned.m8n8.trans.b16 $0, pair; }"""
"""From a thread's two queries of one token, to two tokens of one query."""


def _get_thread_index(backend: Backend) -> Array:
    """The interpreter has no CUDA threads."""
    return jnp.int32(0) if backend.interpret else thread_index()


def _to_objects(registers: Any) -> np.ndarray:
    return np.array(registers, object)


def _join_words(registers: Any) -> list[Register]:
    return [word for register in registers for word in split_words(register)]


def _to_scalar(register: Register) -> Register:
    return vector.extract(register, [], [0])


def _to_vector(scalar: Register) -> Register:
    return vector.broadcast(ir.VectorType.get((1,), scalar.type), scalar)
