"""The two kinds of asynchronous copy from global to shared memory.

Each is made `in_bulk` by Hopper's copy unit, `by_threads` on other cards, and `plainly` in the
interpreter.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, vector
from jaxtyping import Array

from jaxgen_kernels.backend import Backend
from jaxgen_kernels.mosaic import mgpu, plgpu, utils
from jaxgen_kernels.mosaic.ptx import SLAB, SWIZZLED, Ref, Swizzled, inline, ptx, thread_index


def slabs(*shape: int, dtype: DTypeLike) -> Any:
    """Shared memory for `[..., slabs, rows, SLAB]`, laid out as the matrix units read it."""
    return plgpu.SMEM((*shape, SLAB), dtype, transforms=SWIZZLED)


def size_of(ref: Ref) -> int:
    return int(math.prod(ref.shape) * jnp.dtype(ref.dtype).itemsize)


@dataclass(frozen=True)
class Span:
    """Contiguous bytes, a multiple of 16 of them."""

    source: Ref
    target: Ref

    def plainly(self) -> None:
        self.target[...] = self.source[...]

    def in_bulk(self, barrier: Ref) -> None:
        copy = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
        ptx(f"{copy} [$0], [$1], {size_of(self.target)}, [$2];", self.target, self.source, barrier)

    def by_threads(self, threads: int) -> None:
        for piece, exists in _pieces(self.target, threads):
            ptx(_COPY_PIECE, self.target, piece * 16, self.source, piece * 16, 16, exists)


@dataclass(frozen=True)
class Window:
    """Part of a `[rows, slabs, SLAB]` matrix, into `slabs`. Rows past its end read as zeros."""

    source: Ref
    row: Array | int
    slab: Array | int
    target: Ref

    def plainly(self) -> None:
        count, rows, _ = self.target.shape
        columns = self.source[:, pl.ds(self.slab, count)]
        window = columns.at[self.row + jnp.arange(rows)].get(mode="fill", fill_value=0)
        self.target[...] = window.swapaxes(0, 1)

    def in_bulk(self, barrier: Ref) -> None:
        count, rows, _ = shape = self.target.shape

        def copy(context: Any, source: Any, target: Any, barrier: Any, row: Any, slab: Any) -> None:
            row, slab = (arith.index_cast(ir.IndexType.get(), x) for x in (row, slab))
            first = mgpu.c(0, ir.IntegerType.get_signless(32))
            context.async_copy(
                src_ref=source,
                dst_ref=mgpu.memref_reshape(target, shape),
                gmem_slice=(mgpu.ds(row, rows), mgpu.ds(slab, count)),
                gmem_transform=mgpu.TransposeTransform((1, 0, 2)),
                swizzle=128,
                barrier=mgpu.BarrierRef(utils.memref_ptr(barrier), first, None, 1),
                arrive=False,
                predicate=None,
            )

        inline(copy, self.source, Swizzled(self.target), barrier, self.row, self.slab)

    def by_threads(self, threads: int) -> None:
        rows, (height, width, _) = self.target.shape[1], self.source.shape
        corner = self.source.at[jnp.minimum(self.row, height - 1), self.slab]
        for piece, exists in _pieces(self.target, threads):
            line, part = piece >> 3, piece & 7
            slab, row = lax.div(line, rows), lax.rem(line, rows)
            inside = self.row + row < height
            offset = jnp.where(inside, (row * width + slab) * 128 + part * 16, 0)
            swizzled, size = line * 128 + (part ^ (row & 7)) * 16, jnp.where(inside, 16, 0)
            ptx(_COPY_PIECE, Swizzled(self.target), swizzled, corner, offset, size, exists)


Copy = Span | Window

_COPY_PIECE = """{ .reg .b32 to; .reg .b64 from;
add.s32 to, $0, $1; mad.wide.s32 from, $3, 1, $2;
@$5 cp.async.cg.shared.global [to], [from], 16, $4; }"""


def _pieces(target: Ref, threads: int) -> Iterator[tuple[Array, Array | bool]]:
    """The 16-byte pieces of `target` that fall to this thread, and whether each one exists."""
    # Without the barrier, the compiler keeps more addresses live, and flash spills on sm100.
    count, thread = size_of(target) // 16, lax.optimization_barrier(thread_index())
    for first in range(0, count, threads):
        yield first + thread, first + threads <= count or first + thread < count


def prefetch_span(backend: Backend, ref: Ref, size: Array) -> None:
    """Bring the first `size` bytes of `ref`, a multiple of 16 or negative, into the L2 cache."""
    if not backend.interpret and int(backend.target.removeprefix("sm")) >= 90:
        text = "@$2 cp.async.bulk.prefetch.L2.global [$0], $1;"
        ptx(text, ref, size, (thread_index() == 0) & (size > 0))


def load_words(base: Any, byte_offset: int, result_type: Any, predicate: Any) -> Any:
    """In inline code, a vector of 8 or 16 bytes from global memory, or zeros if not `predicate`."""
    count, i32 = mgpu.bitwidth(result_type) // 32, ir.IntegerType.get_signless(32)
    results = [f"${index}" for index in range(count)]
    text = "".join(f"mov.b32 {result}, 0; " for result in results)
    text += f"@${count + 1} ld.global.L1::no_allocate.v{count}.b32 "
    text += f"{{{', '.join(results)}}}, [${count} + {byte_offset}];"
    words = utils.inline_ptx(
        text, base, predicate, result_types=[i32] * count, has_side_effects=True
    )
    return vector.bitcast(
        result_type, vector.from_elements(ir.VectorType.get((count,), i32), words)
    )
