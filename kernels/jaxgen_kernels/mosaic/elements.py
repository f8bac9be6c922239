"""Reads and writes of single elements, for edges, transposes and lookups.

Where a layout puts two elements in one register, they must be an aligned pair in memory too.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector
from jaxtyping import Array

from jaxgen_kernels.backend import Backend
from jaxgen_kernels.mosaic import mgpu, plgpu, utils
from jaxgen_kernels.mosaic.layouts import Layout, assembled
from jaxgen_kernels.mosaic.ptx import READ_ONLY, Fragments, Ref, inlined


def gather(backend: Backend, ref: Ref, at: tuple[Array, ...], layout: Layout) -> Array:
    """`ref[at]` as float32, with zeros where an index is out of range."""
    if backend.interpret:
        found = ref[...].at[at].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        return jnp.asarray(found, jnp.float32)

    @inlined(READ_ONLY, *[layout] * len(at), returns=(at[0].shape, ref.dtype, layout))
    def load(memref: Any, *indices: Fragments) -> Fragments:
        dtype = layout.to_mgpu().registers_element_type(memref.type.element_type)
        bits = _bits_of(dtype)
        text = f"mov.b{bits.width} $0, 0; @$2 ld.{_space(memref)}.b{bits.width} $0, [$1];"
        loaded = (
            utils.inline_ptx(text, *place, result_types=bits, has_side_effects=True)
            for place in _places(memref, indices)
        )
        return assembled([llvm.bitcast(dtype, x) for x in loaded], at[0].shape, layout)

    return jnp.asarray(load(ref, *at), jnp.float32)


def scatter(backend: Backend, ref: Ref, at: tuple[Array, ...], x: Array, layout: Layout) -> None:
    """`ref[at] = x`, except where an index is out of range.

    The interpreter rewrites all of `ref`, so warpgroups need separate views, or to take turns.
    """
    x = x.astype(ref.dtype)
    if backend.interpret:
        ref[...] = ref[...].at[at].set(x, mode="drop", wrap_negative_indices=False)
        return

    @inlined(plgpu.RefType(), layout, *[layout] * len(at))
    def store(memref: Any, x: Fragments, *indices: Fragments) -> None:
        for place, register in zip(_places(memref, indices), x.registers.flat, strict=True):
            bits = _bits_of(register.type)
            text = f"@$1 st.{_space(memref)}.b{bits.width} [$0], $2;"
            utils.inline_ptx(text, *place, llvm.bitcast(bits, register))

    store(ref, x, *at)


def prefetch(backend: Backend, ref: Ref, at: tuple[Array, ...], layout: Layout) -> None:
    """Brings the sectors of global memory that hold `ref[at]` into the L2 cache."""

    @inlined(READ_ONLY, *[layout] * len(at))
    def touch(memref: Any, *indices: Fragments) -> None:
        for place in _places(memref, indices):
            utils.inline_ptx("@$1 prefetch.global.L2 [$0];", *place)

    if not backend.interpret:
        touch(ref, *at)


def read_once(backend: Backend, ref: Ref, layout: Layout) -> Array:
    """`ref[...]`. From global memory, it is marked as the first thing for the caches to drop."""
    if backend.interpret:
        return jnp.asarray(ref[...])

    def stream(dtype: Any, address: Any) -> Any:
        count, i32 = mgpu.bitwidth(dtype) // 32, ir.IntegerType.get_signless(32)
        width, results = f".v{count}" if count > 1 else "", ", ".join(f"${n}" for n in range(count))
        text = f"ld.global.cs{width}.b32 {{{results}}}, [${count}];"
        words = utils.inline_ptx(text, address, result_types=[i32] * count, has_side_effects=True)
        return vector.bitcast(dtype, vector.from_elements(ir.VectorType.get((count,), i32), words))

    @inlined(READ_ONLY, returns=(ref.shape, ref.dtype, layout))
    def load(memref: Any) -> Fragments:
        return mgpu.FragmentedArray.load_tiled(
            mgpu.memref_reshape(memref, (1,) * len(ref.shape) + ref.shape),
            swizzle=16,
            is_signed=utils.is_signed(ref.dtype),
            layout=layout.to_mgpu(),
            optimized=False,
            _load_fun=llvm.load if utils.is_smem_ref(memref) else stream,
        )

    return load(ref)


def _space(memref: Any) -> str:
    return "shared" if utils.is_smem_ref(memref) else "global"


def _bits_of(dtype: Any) -> ir.IntegerType:
    return ir.IntegerType.get_signless(mgpu.bitwidth(dtype))


def _places(memref: Any, indices: Sequence[mgpu.FragmentedArray]) -> list[tuple[Any, Any]]:
    """The address of each of this thread's registers, and whether it is in range."""
    (strides, _), dtype = memref.type.get_strides_and_offset(), memref.type.element_type
    base, i64 = utils.memref_ptr(memref), ir.IntegerType.get_signless(64)

    def place(*registers: Any) -> tuple[Any, Any]:
        offset, in_range = mgpu.c(0, i64), mgpu.c(1, ir.IntegerType.get_signless(1))
        for register, size, stride in zip(registers, memref.type.shape, strides, strict=True):
            n = vector.extract(register, [], [0])
            offset = arith.addi(offset, arith.muli(arith.extui(i64, n), mgpu.c(stride, i64)))
            is_below = arith.cmpi(arith.CmpIPredicate.ult, n, mgpu.c(size, n.type))
            in_range = arith.andi(in_range, is_below)
        return utils.getelementptr(base, [offset], dtype), in_range

    return list(map(place, *(array.registers.flat for array in indices)))
