"""Calls a kernel from JAX."""

import ctypes
import functools
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

import jax
from jaxtyping import Array

from jaxgen_kernels.native import abi, compiler, threads
from jaxgen_kernels.native.control import function, when
from jaxgen_kernels.native.memory import Buffer, Variable
from jaxgen_kernels.native.program import writing
from jaxgen_kernels.native.targets import Target
from jaxgen_kernels.native.values import (
    BF16,
    BOOL,
    F16,
    F32,
    I8,
    I32,
    I64,
    POINTER,
    Type,
    Value,
    constant,
)
from jaxgen_kernels.padding import widened

_ELEMENTS = {"bfloat16": BF16, "float16": F16, "float32": F32, "int32": I32, "uint8": I8}

Signature = tuple[tuple[str, Type, tuple[int, ...]], ...]
"""The name, element and row shape of each array. First axes are not compiled in."""


@dataclass(frozen=True)
class Argument(Buffer):
    """One of a kernel's operands or results."""

    rows: Value = field(kw_only=True)
    """The length of the first axis."""


class Kernel(Hashable, Protocol):
    """A set of static options, which writes its code in `emit`."""

    @property
    def target(self) -> Target: ...

    @property
    def emit(self) -> Callable[..., None]:
        """Takes an `Argument` for each operand and each result, by name."""


def run(
    kernel: Kernel,
    operands: Mapping[str, Array | None],
    results: Mapping[str, jax.ShapeDtypeStruct],
) -> dict[str, Array]:
    """An operand that is None is left out. A result named like an operand updates it in place."""
    given = {name: array for name, array in operands.items() if array is not None}
    aliases = {list(given).index(name): i for i, name in enumerate(results) if name in given}
    with compiler.lock:
        name = _register(kernel, signature(given), signature(results))
    call = jax.ffi.ffi_call(name, list(results.values()), input_output_aliases=aliases)
    return dict(zip(results, call(*given.values()), strict=True))


def padded(array: Array, multiple: int, axis: int = -1, fill: float = 0) -> Array:
    """Kernels work on whole vectors. For the shapes of most models this does nothing."""
    size = array.shape[axis]
    return widened(array, size + -size % multiple, axis, fill)


def check_shape(name: str, array: Array | None, *shape: int) -> None:
    """Kernels check no bounds, so a wrong shape must not reach them."""
    if array is not None and array.shape != shape:
        raise ValueError(f"{name} must have the shape {shape}, not {array.shape}.")


def element_of(array: Array | jax.ShapeDtypeStruct) -> Type:
    if array.dtype.name not in _ELEMENTS:
        raise ValueError(f"CPU kernels cannot read {array.dtype}. Convert the array to float32.")
    return _ELEMENTS[array.dtype.name]


def signature(arrays: Mapping[str, Array | jax.ShapeDtypeStruct]) -> Signature:
    return tuple((name, element_of(x), x.shape[1:]) for name, x in arrays.items())


@functools.cache
def _register(kernel: Kernel, operands: Signature, results: Signature) -> str:
    return _register_text(type(kernel).__name__, program(kernel, operands, results), kernel.target)


@functools.cache
def _register_text(label: str, text: str, target: Target) -> str:
    """The name follows from the code, so JAX's own cache of programs never goes stale."""
    name = f"jaxgen_{label.lower()}_{compiler.fingerprint(text, target)}"
    address = compiler.load(text, target, [label], threads.symbols())[label]
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(ctypes.c_void_p(address)), platform="cpu")
    return name


def program(kernel: Kernel, operands: Signature, results: Signature) -> str:
    """The kernel as a handler of XLA's call frames."""
    with (
        writing() as text,
        function(type(kernel).__name__, POINTER) as (frame,),
        when(~_answer_version_query(frame)),
    ):
        arguments = _arguments(frame, "args.args", operands)
        kernel.emit(**arguments | _arguments(frame, "rets.rets", results))
    return str(text)


def _answer_version_query(frame: Value) -> Value:
    """Whether XLA only asks which version of the interface the handler speaks."""
    extension = abi.field(frame, abi.CallFrame, "extension_start").load()
    is_extended, is_query = ~extension.to(I64).equals(0), Variable(constant(0, BOOL))
    with when(is_extended):
        kind = abi.field(extension, abi.Metadata_Extension, "extension_base.type").load()
        is_query.set(kind.equals(abi.METADATA_EXTENSION))
    with when(is_query):
        metadata = abi.field(extension, abi.Metadata_Extension, "metadata").load()
        for part, number in zip(("major", "minor"), abi.API_VERSION, strict=True):
            abi.field(metadata, abi.Metadata, f"api_version.{part}_version").store(number)
    return is_query


def _arguments(frame: Value, table: str, arrays: Signature) -> dict[str, Argument]:
    buffers = Buffer(abi.field(frame, abi.CallFrame, table).load(), POINTER)
    arguments = {}
    for index, (name, element, row_shape) in enumerate(arrays):
        data, dims = (abi.field(buffers[index].load(), abi.Buffer, it) for it in ("data", "dims"))
        rows = Buffer(dims.load(), I64).load()
        arguments[name] = Argument(data.load(), element, row_shape, rows=rows)
    return arguments
