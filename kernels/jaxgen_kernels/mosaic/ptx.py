"""Inline PTX in a Pallas kernel. Scalars here may differ from one CUDA thread to the next."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import vector
from jaxtyping import Array, Bool, Int

from jaxgen_kernels.mosaic import mgpu, plgpu, utils

Ref = Any
"""A Pallas reference, or a view of one."""

Register = Any
"""An MLIR value that one CUDA thread holds."""

Fragments = Any
"""In inline code, an array as the registers that one thread holds of it."""

SCALAR = plgpu.Layout.WG_SPLAT(())

READ_ONLY = plgpu.RefType(**({"write": False} if hasattr(plgpu.RefType, "write") else {}))
"""From JAX 0.12 on, inline code may touch a kernel's inputs only if it says it will not write."""

SLAB = 64
"""Matrices in shared memory are cut into slabs of this many 16-bit columns: one swizzle wide."""

SWIZZLED = plgpu.TilingTransform((8, SLAB)), plgpu.SwizzleTransform(128)


def is_ref(operand: Any) -> bool:
    return hasattr(operand, "transforms") or isinstance(operand, jax.Ref)


@dataclass(frozen=True)
class Swizzled:
    """Marks an operand of inline code as a reference with the `SWIZZLED` transforms."""

    ref: Ref


def _type_of(operand: Any) -> Any:
    if isinstance(operand, Swizzled):
        return plgpu.RefType(SWIZZLED)
    return READ_ONLY if is_ref(operand) else SCALAR


def inlined(
    *operand_types: Any, returns: tuple[Any, ...] | None = None
) -> Callable[[Callable[..., Any]], Callable[..., Array]]:
    """Makes an operation of inline code. It `returns` an array of that shape, type and layout."""
    result_type = None if returns is None else plgpu.ShapeDtypeStruct(*returns)
    decorate = plgpu.inline_mgpu(arg_types=operand_types, return_type=result_type)
    return lambda function: decorate(lambda _, *operands: function(*operands))


def inline(function: Callable[..., Any], *operands: Any, returns: DTypeLike | None = None) -> Any:
    """Calls `function` with the launch context, a memref per reference and a register per scalar.

    It must not write to global memory.
    """

    def call(context: Any, *arguments: Any) -> Fragments | None:
        values = (x.registers.item() if hasattr(x, "registers") else x for x in arguments)
        result = function(context, *values)
        if returns is None:
            return None
        return mgpu.FragmentedArray.splat(result, (), is_signed=utils.is_signed(returns))

    result_type = None if returns is None else plgpu.ShapeDtypeStruct((), returns, SCALAR)
    decorate = plgpu.inline_mgpu(arg_types=map(_type_of, operands), return_type=result_type)
    return decorate(call)(*(x.ref if isinstance(x, Swizzled) else x for x in operands))


def ptx(text: str, *operands: Any) -> None:
    """Runs instructions for their effect. `$n` is a scalar, or the address of a reference."""

    def emit(_: Any, *values: Any) -> None:
        is_memref = [hasattr(value.type, "memory_space") for value in values]
        pairs = zip(values, is_memref, strict=True)
        operands = (utils.memref_ptr(x) if flag else x for x, flag in pairs)
        # Unless it is convergent, LLVM may copy a barrier into both arms of a divergent branch.
        utils.inline_ptx(text, *operands, convergent=True)

    inline(emit, *operands)


def split_words(register: Register) -> list[Register]:
    """The 32-bit words of a vector."""
    count, i32 = mgpu.bitwidth(register.type) // 32, ir.IntegerType.get_signless(32)
    words = vector.bitcast(ir.VectorType.get((count,), i32), register)
    return [vector.extract(words, [], [index]) for index in range(count)]


def thread_index() -> Int[Array, ""]:
    """Of this CUDA thread within its block."""
    index: Array = inline(lambda _: mgpu.thread_idx(), returns=jnp.int32)
    return index


def is_first_thread() -> Bool[Array, ""]:
    """True in one thread of each warpgroup, and known to ptxas to be so."""
    is_first: Array = inline(
        lambda _: mgpu.single_thread_predicate(mgpu.ThreadSubset.WARPGROUP), returns=jnp.bool
    )
    return is_first
