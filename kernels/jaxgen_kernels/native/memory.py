"""Arrays in memory, and variables."""

import math
from dataclasses import dataclass

from jaxgen_kernels.native.program import current, define, write
from jaxgen_kernels.native.values import (
    I32,
    I64,
    POINTER,
    Operand,
    Type,
    Value,
    alike,
    as_value,
    constant,
    perform,
    result,
)

CACHE_LINE = 64


@dataclass(frozen=True)
class Buffer:
    """A row-major array. Indexing gives the place where a part begins, and checks no bounds."""

    address: Value
    element: Type
    row_shape: tuple[int, ...] = ()
    """The shape without its first axis."""

    def __getitem__(self, indices: Operand | tuple[Operand, ...]) -> "Buffer":
        part = self
        for index in indices if isinstance(indices, tuple) else (indices,):
            offset = as_value(index) * math.prod(part.row_shape)
            address = result(POINTER, f"getelementptr {part.element}, {part.address}, {offset}")
            part = Buffer(address, part.element, part.row_shape[1:])
        return part

    def skip_rows(self, count: Operand) -> "Buffer":
        """The array from row `count` on, as `array[count:]`."""
        return Buffer(self[count].address, self.element, self.row_shape)

    def view(self, element: Type, *row_shape: int) -> "Buffer":
        return Buffer(self.address, element, row_shape)

    def reshape(self, *row_shape: int) -> "Buffer":
        return self.view(self.element, *row_shape)

    def load(self, lanes: int = 1) -> Value:
        type = self.element * lanes
        return result(type, f"load {type}, {self.address}, align 1")

    def load_index(self) -> Value:
        return self.load().to(I64)

    def store(self, value: Operand) -> None:
        write(f"store {self._typed(value)}, {self.address}, align 1")

    def prefetch(self, elements: int) -> None:
        """Starts to fetch the cache lines. An address outside the array does no harm."""
        read, keep, data = (constant(flag, I32) for flag in (0, 3, 1))
        for start in range(0, elements, 8 * CACHE_LINE // self.element.bits):
            perform("llvm.prefetch.p0", self.reshape()[start].address, read, keep, data)

    def acquire(self) -> Value:
        """An atomic load, which sees all that was written before the matching `release`."""
        return result(self.element, f"load atomic {self.element}, {self.address} acquire, align 8")

    def release(self, value: Operand) -> None:
        write(f"store atomic {self._typed(value)}, {self.address} release, align 8")

    def fetch_add(self, value: Operand) -> Value:
        return result(self.element, f"atomicrmw add {self.address}, {self._typed(value)} acq_rel")

    def try_lock(self) -> Value:
        """Sets a flag atomically, and tells whether it was clear."""
        was = result(self.element, f"atomicrmw xchg {self.address}, {self._typed(1)} acq_rel")
        return was.equals(0)

    def _typed(self, value: Operand) -> Value:
        return value if isinstance(value, Value) else constant(value, self.element)


def stack(element: Type, *shape: int) -> Buffer:
    """Uninitialised memory that belongs to the running task."""
    instruction = f"alloca [{math.prod(shape)} x {element}], align {CACHE_LINE}"
    return Buffer(Value(POINTER, define("ptr", instruction, on_entry=True)), element, shape[1:])


def static(name: str, element: Type, *shape: int) -> Buffer:
    """Memory that starts as zeros and lasts as long as the process."""
    array = f"[{math.prod(shape)} x {element}] zeroinitializer"
    current().globals[name] = f"@{name} = global {array}, align {CACHE_LINE}"
    return Buffer(Value(POINTER, f"@{name}"), element, shape[1:])


class Variable(Value):
    """A value that changes in loops and branches. Each use reads what was last `set`."""

    def __init__(self, initial: Operand) -> None:
        self.type = as_value(initial).type
        if self.lanes.bit_count() != 1:  # LLVM would carry it round a loop as scalars
            raise ValueError(f"A variable's lanes must be a power of two, not {self.lanes}.")
        self._address = define("ptr", f"alloca {self.type}", on_entry=True)
        self.set(initial)

    @property
    def name(self) -> str:
        return define(str(self.type), f"load {self.type}, ptr {self._address}")

    def get(self) -> Value:
        """The present value, which a later `set` leaves alone."""
        return Value(self.type, self.name)

    def set(self, value: Operand) -> None:
        write(f"store {alike(self, value)[1]}, ptr {self._address}")
