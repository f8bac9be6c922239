"""SIMT programming in Pallas: per-thread addresses, atomics, warp shuffles and block reductions.

On a GPU, a per-thread value is a scalar that differs between CUDA threads. In the interpreter, one
Pallas thread simulates the whole block, and a per-thread value is an array over its threads. The
interpreter takes a branch if any thread does, so every memory access has a `where` predicate.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import ArrayLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, vector
from jaxtyping import Array

from jaxgen_kernels.backend import Backend
from jaxgen_kernels.mosaic import mgpu, plgpu, utils
from jaxgen_kernels.mosaic.ptx import READ_ONLY, SCALAR, Fragments, Ref, is_ref, ptx

WARP_SIZE = 32
BLOCK_SIZE = 1024
"""Threads per block. With 32 warps, one warp can reduce the results of all warps."""
WARP_COUNT = BLOCK_SIZE // WARP_SIZE
_WARPGROUP_SIZE = 128

Operator = Callable[[Array, Array], Array]
_ATOMIC_OPERATORS: dict[str, Operator] = {
    "add": lax.add,
    "or": lax.bitwise_or,
    "exch": lambda _, x: x,
}


@dataclass(frozen=True)
class ThreadBlock:
    """The operations of one block. All references are one-dimensional, with 32-bit elements."""

    backend: Backend
    exchange: Ref
    """Shared memory of the type `get_scratch_type()`, for block-wide operations."""

    @staticmethod
    def get_scratch_type() -> Any:
        return plgpu.SMEM((WARP_COUNT,), jnp.int32)

    @staticmethod
    def get_warpgroup_count(backend: Backend) -> int:
        return 1 if backend.interpret else BLOCK_SIZE // _WARPGROUP_SIZE

    @property
    def thread(self) -> Array:
        if self.backend.interpret:
            return jnp.arange(BLOCK_SIZE)
        # A volatile read. Otherwise LLVM hoists all index arithmetic to the start of the kernel,
        # which exceeds the 64 registers that a thread of this block can have.
        return _run_collective("mov.u32 $0, %tid.x;", jnp.int32)

    @property
    def lane(self) -> Array:
        return self.thread & (WARP_SIZE - 1)

    @property
    def warp(self) -> Array:
        return self.thread >> 5

    # Values and control flow

    def to_per_thread(self, value: ArrayLike) -> Array:
        """`value` with the shape of a per-thread value, as a loop carry requires."""
        return jnp.broadcast_to(value, (BLOCK_SIZE,) if self.backend.interpret else ())

    def to_scalar(self, value: Array) -> Array:
        """A per-thread condition or trip count as a scalar: in the interpreter, its maximum."""
        return jnp.max(value) if self.backend.interpret else value

    def when(self, condition: Array) -> Callable[[Callable[[], None]], None]:
        decorator: Callable[[Callable[[], None]], None] = pl.when(self.to_scalar(condition))
        return decorator

    def for_each_index(
        self, start: ArrayLike, stop: ArrayLike, body: Callable[[Array, Array], None]
    ) -> None:
        """Distributes `range(start, stop)` over the threads: calls `body(index, is_in_range)`."""

        @pl.loop(0, lax.div(jnp.int32(stop) - start + (BLOCK_SIZE - 1), BLOCK_SIZE))
        def _(step: Array) -> None:
            index = start + step * BLOCK_SIZE + self.thread
            body(index, index < stop)

    def stack(self, values: Sequence[Array]) -> Array:
        """A per-thread vector, on which one elementwise operation applies to all `values`."""
        if self.backend.interpret:
            return jnp.stack([self.to_per_thread(value) for value in values])
        shape, dtype = (len(values) * _WARPGROUP_SIZE,), values[0].dtype
        layout = plgpu.Layout.WG_STRIDED(shape, vec_size=1)

        def emit(_: Any, *scalars: Fragments) -> Fragments:
            vector_type = ir.VectorType.get((1,), scalars[0].mlir_dtype)
            registers = [vector.broadcast(vector_type, x.registers.item()) for x in scalars]
            return mgpu.FragmentedArray(
                _registers=np.array(registers, object),
                _layout=layout.to_mgpu(),
                _is_signed=utils.is_signed(dtype),
            )

        result_type = plgpu.ShapeDtypeStruct(shape, dtype, layout)
        inline = plgpu.inline_mgpu(arg_types=[SCALAR] * len(values), return_type=result_type)
        stacked: Array = inline(emit)(*values)
        return stacked

    def unstack(self, values: Array) -> list[Array]:
        """The inverse of `stack`."""
        if self.backend.interpret:
            return list(values)

        def emit(_: Any, array: Fragments) -> list[Fragments]:
            scalars = (vector.extract(register, [], [0]) for register in array.registers.flat)
            return [_splat(scalar, values.dtype) for scalar in scalars]

        layout = plgpu.Layout.WG_STRIDED(values.shape, vec_size=1)
        result_types = [_get_scalar_type(values.dtype)] * (len(values) // _WARPGROUP_SIZE)
        return list(plgpu.inline_mgpu(arg_types=[layout], return_type=result_types)(emit)(values))

    # Memory

    def load(self, ref: Ref, index: ArrayLike, where: ArrayLike = True, fill: float = 0) -> Array:
        return self.load_vector(ref, index, 1, where, fill)[0]

    def load_vector(
        self,
        ref: Ref,
        index: ArrayLike,
        count: int,
        where: ArrayLike = True,
        fill: float = 0,
        redirect: tuple[Array, Ref] | None = None,
    ) -> list[Array]:
        """`ref[index : index + count]`, aligned to `count`; `fill` if `where` is False.

        With `redirect=(condition, other)`, threads whose `condition` is True read `other`.
        """
        if self.backend.interpret:
            indices = self.to_per_thread(index) + jnp.arange(count)[:, None]
            values = jnp.take(ref[...], indices)
            if redirect:
                values = jnp.where(redirect[0], jnp.take(redirect[1][...], indices), values)
            return list(jnp.where(where, values, jnp.asarray(fill, ref.dtype)))

        def emit(memref: Any, index: Any, where: Any, *alternative: Any) -> Sequence[Any]:
            address = _get_address(memref, index)
            if alternative:
                address = llvm.select(alternative[0], _get_address(alternative[1], index), address)
            bits = np.array(fill, ref.dtype).view(np.uint32)
            text = "".join(f"mov.b32 ${n}, {bits}; " for n in range(count))
            text += f"@${count + 1} ld.{_get_space(memref)}{_format_vector(count, 0)}, [${count}];"
            types = [memref.type.element_type] * count
            return list(
                utils.inline_ptx(text, address, where, result_types=types, has_side_effects=True)
            )

        operands = ref, jnp.int32(index), jnp.bool(where), *(redirect or ())
        return _inline(emit, operands, [ref.dtype] * count, READ_ONLY)

    def store(self, ref: Ref, index: ArrayLike, value: ArrayLike, where: ArrayLike = True) -> None:
        self.store_vector(ref, index, [value], where)

    def store_vector(
        self, ref: Ref, index: ArrayLike, values: Sequence[ArrayLike], where: ArrayLike = True
    ) -> None:
        """`ref[index : index + len(values)] = values`, aligned to `len(values)`."""
        typed = [jnp.asarray(value, ref.dtype) for value in values]
        if self.backend.interpret:
            indices = self._mask_index(ref, index, where) + jnp.arange(len(values))[:, None]
            ref[...] = ref[...].at[indices].set(self.stack(typed), mode="drop")
            return

        def emit(memref: Any, index: Any, where: Any, *registers: Any) -> Sequence[Any]:
            suffix, sources = _format_vector(len(values), 2).split(" ", 1)
            text = f"@$1 st.{_get_space(memref)}{suffix} [$0], {sources};"
            utils.inline_ptx(text, _get_address(memref, index), where, *registers)
            return []

        _inline(emit, (ref, jnp.int32(index), jnp.bool(where), *typed), [], plgpu.RefType())

    def update_atomically(
        self,
        operation: Literal["add", "or", "exch"],
        ref: Ref,
        index: ArrayLike,
        value: ArrayLike,
        where: ArrayLike,
    ) -> Array:
        """Applies `operation` to the integer `ref[index]`; returns its previous value, or 0."""
        if self.backend.interpret:
            combine = _ATOMIC_OPERATORS[operation]

            def apply(memory: Array, operands: tuple[Array, Array]) -> tuple[Array, Array]:
                target, operand = operands
                previous = memory.at[target].get(mode="fill", fill_value=0)
                return memory.at[target].set(combine(previous, operand), mode="drop"), previous

            operands = self._mask_index(ref, index, where), self.to_per_thread(jnp.int32(value))
            ref[...], previous = _scan_threads(apply, ref[...], operands)
            return previous

        def emit(memref: Any, index: Any, where: Any, value: Any) -> Sequence[Any]:
            instruction = f"{operation}.{'s32' if operation == 'add' else 'b32'}"
            text = f"mov.b32 $0, 0; @$2 atom.{_get_space(memref)}.{instruction} $0, [$1], $3;"
            operands = _get_address(memref, index), where, value
            return [
                utils.inline_ptx(text, *operands, result_types=value.type, has_side_effects=True)
            ]

        arguments = ref, jnp.int32(index), jnp.bool(where), jnp.int32(value)
        return _inline(emit, arguments, [jnp.int32], plgpu.RefType())[0]

    def _mask_index(self, ref: Ref, index: ArrayLike, where: ArrayLike) -> Array:
        return self.to_per_thread(jnp.where(where, index, ref.shape[0]))

    # Collectives. Every thread of the warp, or of the block, must execute them.

    def synchronize(self) -> None:
        """A barrier, which also orders the block's accesses to shared and global memory."""
        if not self.backend.interpret:
            ptx("bar.sync 0;")

    def count_threads(self, condition: Array) -> Array:
        """The number of threads whose `condition` is True. It is a barrier too."""
        if self.backend.interpret:
            return jnp.sum(self.to_per_thread(condition), dtype=jnp.int32)
        return _run_collective("bar.red.popc.u32 $0, 0, $1;", jnp.int32, condition)

    def shuffle(
        self, mode: Literal["idx", "up", "bfly"], value: Array, operand: Array | int
    ) -> Array:
        """The `value` of lane `operand`, `lane - operand` or `lane ^ operand` of this warp.

        It is unspecified if there is no such lane.
        """
        if self.backend.interpret:
            source = {"idx": operand, "up": self.lane - operand, "bfly": self.lane ^ operand}[mode]
            return self.to_per_thread(value)[self.warp * WARP_SIZE + source % WARP_SIZE]
        text = f"shfl.sync.{mode}.b32 $0, $1, $2, {0 if mode == 'up' else WARP_SIZE - 1}, -1;"
        return _run_collective(text, value.dtype, value, jnp.int32(operand))

    def reduce_warp(self, operator: Operator, value: Array) -> Array:
        for distance in 16, 8, 4, 2, 1:
            value = operator(value, self.shuffle("bfly", value, distance))
        return value

    def reduce(self, operator: Operator, value: Array) -> Array:
        partial_results = self._gather_warps(self.reduce_warp(operator, value))
        return self.to_scalar(self.reduce_warp(operator, partial_results))

    def compute_prefix_sum(self, value: Array) -> Array:
        """The sum of `value` over the preceding threads."""
        inclusive = self._scan_warp(value)
        offsets = self.shuffle("idx", self._scan_warp(self._gather_warps(inclusive)), self.warp - 1)
        within_warp = jnp.where(self.lane > 0, self.shuffle("up", inclusive, 1), 0)
        return jnp.where(self.warp > 0, offsets, 0) + within_warp

    def broadcast(self, values: Sequence[Array], is_source: Array) -> list[Array]:
        """The `values` of the one thread whose `is_source` is True."""
        for index, value in enumerate(values):
            self.store(self.exchange, index, lax.bitcast_convert_type(value, jnp.int32), is_source)
        self.synchronize()
        words = [self.to_scalar(self.load(self.exchange, index)) for index in range(len(values))]
        self.synchronize()
        return [lax.bitcast_convert_type(w, x.dtype) for w, x in zip(words, values, strict=True)]

    def _scan_warp(self, value: Array) -> Array:
        for distance in 1, 2, 4, 8, 16:
            preceding = self.shuffle("up", value, distance)
            value = jnp.where(self.lane >= distance, value + preceding, value)
        return value

    def _gather_warps(self, value: Array) -> Array:
        """In lane `i` of every warp, the `value` of the last lane of warp `i`."""
        word = lax.bitcast_convert_type(value, jnp.int32)
        self.store(self.exchange, self.warp, word, self.lane == WARP_SIZE - 1)
        self.synchronize()
        word = self.load(self.exchange, self.lane)
        self.synchronize()
        return lax.bitcast_convert_type(word, value.dtype)


def _scan_threads(apply: Callable[..., Any], memory: Array, operands: Any) -> tuple[Array, Array]:
    """Runs `apply` for each thread in turn. The interpreter does not look inside a `jit`."""
    memory, results = jax.jit(lambda *xs: lax.scan(apply, *xs))(memory, operands)
    return memory, results


def _inline(
    emit: Callable[..., Sequence[Any]], operands: Sequence[Any], dtypes: list[Any], ref_type: Any
) -> list[Array]:
    """Calls `emit` with a memref per reference and a register per scalar."""

    def call(_: Any, *arguments: Any) -> list[Fragments] | None:
        results = emit(*(x.registers.item() if hasattr(x, "registers") else x for x in arguments))
        return [_splat(x, dtype) for x, dtype in zip(results, dtypes, strict=True)] or None

    inline = plgpu.inline_mgpu(
        arg_types=[ref_type if is_ref(operand) else SCALAR for operand in operands],
        return_type=[_get_scalar_type(dtype) for dtype in dtypes] or None,
    )
    return inline(call)(*operands) or []


def _run_collective(text: str, dtype: Any, *operands: Array) -> Array:
    def emit(*registers: Any) -> Sequence[Any]:
        options = {"has_side_effects": True, "convergent": True}
        result_type = utils.dtype_to_ir_type(dtype)
        return [utils.inline_ptx(text, *registers, result_types=result_type, **options)]

    return _inline(emit, operands, [dtype], READ_ONLY)[0]


def _get_scalar_type(dtype: Any) -> Any:
    return plgpu.ShapeDtypeStruct((), dtype, SCALAR)


def _splat(register: Any, dtype: Any) -> Fragments:
    return mgpu.FragmentedArray.splat(register, (), is_signed=utils.is_signed(dtype))


def _get_address(memref: Any, index: Any) -> Any:
    return utils.getelementptr(utils.memref_ptr(memref), [index], memref.type.element_type)


def _get_space(memref: Any) -> str:
    return "shared" if utils.is_smem_ref(memref) else "global"


def _format_vector(count: int, first_operand: int) -> str:
    """The type suffix and register list of a vector access, such as `.v2.b32 {$0, $1}`."""
    registers = ", ".join(f"${first_operand + n}" for n in range(count))
    return f"{f'.v{count}' if count > 1 else ''}.b32 {{{registers}}}"
