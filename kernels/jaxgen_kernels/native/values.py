"""Scalars and vectors whose operators write instructions.

A vector may have any number of lanes: LLVM spreads it over registers. Python numbers and scalars
broadcast. No fast-math flag is ever set, so sums run in exactly the order that is written.
"""

import struct
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from jaxgen_kernels.native.program import current, define, write


@dataclass(frozen=True)
class Type:
    element: str
    bits: int
    lanes: int = 1

    def __mul__(self, lanes: int) -> "Type":
        return replace(self, lanes=lanes)

    def __str__(self) -> str:
        return self.element if self.lanes == 1 else f"<{self.lanes} x {self.element}>"

    @property
    def is_float(self) -> bool:
        return self.element in ("half", "float", "double")

    @property
    def as_integer(self) -> "Type":
        return replace(self, element=f"i{self.bits}")

    @property
    def suffix(self) -> str:
        """As in the name of an overloaded intrinsic."""
        vector = f"v{self.lanes}" if self.lanes > 1 else ""
        return f"{vector}{'f' if self.is_float else 'i'}{self.bits}"


BOOL, I8, I16, I32, I64 = (Type(f"i{bits}", bits) for bits in (1, 8, 16, 32, 64))
BF16, F16 = Type("bfloat", 16), Type("half", 16)
F32, F64 = Type("float", 32), Type("double", 64)
POINTER = Type("ptr", 64)

type Operand = Value | float


def _operator(integer: str, real: str = "") -> Callable[["Value", Operand], "Value"]:
    def apply(left: "Value", right: Operand) -> "Value":
        a, b = alike(left, right)
        opcode = real if a.type.is_float else integer
        return result(BOOL * a.lanes if "cmp" in opcode else a.type, f"{opcode} {a}, {b.name}")

    return apply


class Value:
    """Integers are signed. Division rounds toward zero."""

    def __init__(self, type: Type, name: str) -> None:
        self.type, self._name = type, name

    @property
    def name(self) -> str:
        return self._name

    @property
    def lanes(self) -> int:
        return self.type.lanes

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("This value is known only when the kernel runs: use `when` or `select`.")

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__ = _operator("sub", "fsub")
    __truediv__ = __floordiv__ = _operator("sdiv", "fdiv")
    __mod__ = _operator("srem")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("ashr")
    __lt__, __le__ = _operator("icmp slt", "fcmp olt"), _operator("icmp sle", "fcmp ole")
    __gt__, __ge__ = _operator("icmp sgt", "fcmp ogt"), _operator("icmp sge", "fcmp oge")
    equals = _operator("icmp eq", "fcmp oeq")

    def __rsub__(self, other: float) -> "Value":
        return constant(other, self.type) - self

    def __rtruediv__(self, other: float) -> "Value":
        return constant(other, self.type) / self

    def __invert__(self) -> "Value":
        return self ^ -1

    def to(self, element: Type) -> "Value":
        """The same numbers in another type."""
        old, new = self.type, element * self.lanes
        if old == new:
            return self
        if POINTER in (old, new):
            opcode = "inttoptr" if new == POINTER else "ptrtoint"
        elif old.is_float != new.is_float:
            opcode = "sitofp" if new.is_float else "fptosi"
        elif new.bits < old.bits:
            opcode = "fptrunc" if new.is_float else "trunc"
        else:
            opcode = "fpext" if new.is_float else "zext" if old.bits == 1 else "sext"
        return result(new, f"{opcode} {self} to {new}")

    def view(self, element: Type) -> "Value":
        """The same bits as lanes of another type."""
        new = element * (self.lanes * self.type.bits // element.bits)
        return result(new, f"bitcast {self} to {new}")

    def spread(self, lanes: int) -> "Value":
        """A scalar in every lane."""
        if self.lanes == lanes:
            return self
        vector = self.type * lanes
        first = result(vector, f"insertelement {vector} poison, {self}, i32 0")
        return shuffle(first, first, [0] * lanes)

    def __getitem__(self, lanes: slice) -> "Value":
        return shuffle(self, self, range(self.lanes)[lanes])

    def split(self, lanes: int) -> list["Value"]:
        return [self[start : start + lanes] for start in range(0, self.lanes, lanes)]


def result(type: Type, instruction: str) -> Value:
    return Value(type, define(str(type), instruction))


def constant(number: float, type: Type) -> Value:
    text = str(number)
    if type.is_float:  # LLVM wants the bits of a double that the narrower type holds exactly
        (rounded,) = struct.unpack("f", struct.pack("f", number))
        text = "0x" + struct.pack(">d", rounded).hex()
    return Value(type, text if type.lanes == 1 else f"splat ({type.element} {text})")


def as_value(operand: Operand) -> Value:
    """A Python integer becomes an index, and a float a float32."""
    if isinstance(operand, Value):
        return operand
    return constant(operand, I64 if isinstance(operand, int) else F32)


def alike(*operands: Operand) -> list[Value]:
    """The operands in one type, with numbers and scalars broadcast."""
    values = [x for x in operands if isinstance(x, Value)] or [as_value(operands[0])]
    type = values[0].type * max(value.lanes for value in values)
    return [x.spread(type.lanes) if isinstance(x, Value) else constant(x, type) for x in operands]


def _lane_numbers(numbers: Sequence[int]) -> Value:
    return Value(I32 * len(numbers), f"<{', '.join(f'i32 {number}' for number in numbers)}>")


def iota(lanes: int) -> Value:
    return _lane_numbers(range(lanes))


def shuffle(first: Value, second: Value, lanes: Sequence[int]) -> Value:
    """The chosen lanes of two vectors laid end to end. A single lane must be of the first."""
    if len(lanes) == 1:
        return result(first.type * 1, f"extractelement {first}, i32 {lanes[0]}")
    type = first.type * len(lanes)
    return result(type, f"shufflevector {first}, {second}, {_lane_numbers(lanes)}")


def join(parts: Iterable[Value]) -> Value:
    """Vectors of one type, a power of two of them, end to end."""
    parts = list(parts)
    if len(parts) == 1:
        return parts[0]
    first, second = join(parts[: len(parts) // 2]), join(parts[len(parts) // 2 :])
    return shuffle(first, second, range(2 * first.lanes))


def select(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    a, b = alike(if_true, if_false)
    lanes = max(a.lanes, condition.lanes)
    return result(a.type * lanes, f"select {condition}, {a.spread(lanes)}, {b.spread(lanes)}")


def maximum(bound: Operand, x: Operand) -> Value:
    """One instruction, so a NaN survives in `x` but not in `bound`."""
    bound, x = alike(bound, x)
    return select(bound > x, bound, x)


def minimum(bound: Operand, x: Operand) -> Value:
    bound, x = alike(bound, x)
    return select(bound < x, bound, x)


def clip(x: Value, low: Operand, high: Operand) -> Value:
    return minimum(high, maximum(low, x))


def ceil_div(count: Value, size: Operand) -> Value:
    return (count + size - 1) // size


def _call(returns: str, callee: str | Value, arguments: Sequence[Value]) -> str:
    if isinstance(callee, str):
        types = ", ".join(str(argument.type) for argument in arguments)
        current().globals.setdefault(callee, f"declare {returns} @{callee}({types})")
    address = f"@{callee}" if isinstance(callee, str) else callee.name
    return f"call {returns} {address}({', '.join(map(str, arguments))})"


def call(returns: Type, callee: str | Value, *arguments: Value) -> Value:
    """Calls an intrinsic or a function by name, or a function by its address."""
    return result(returns, _call(str(returns), callee, arguments))


def perform(callee: str | Value, *arguments: Value) -> None:
    """`call` for what returns nothing."""
    write(_call("void", callee, arguments))
