"""Reductions and elementary functions. Each lane's result depends on that lane alone."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import add

from jaxgen_kernels.native.control import repeat
from jaxgen_kernels.native.memory import Variable
from jaxgen_kernels.native.primitives import fma
from jaxgen_kernels.native.targets import Target
from jaxgen_kernels.native.values import (
    BOOL,
    F32,
    I32,
    I64,
    Type,
    Value,
    call,
    constant,
    maximum,
    minimum,
)

LOG2_E = math.log2(math.e)

_ROUNDER = 1.5 * 2**23
"""Adding this leaves the nearest integer in the low bits of a float32."""

_EXP2_SERIES = (0.0013264727, 0.009671513, 0.055507336, 0.24022242, 0.693147, 1.0)
"""A minimax fit of `2**x` on [-1/2, 1/2] that is exact at 0, highest power first."""


def fold(combine: Callable[[Value, Value], Value], x: Value, lanes: int = 1) -> Value:
    """Reduces a vector to fewer lanes, in a tree."""
    if x.lanes == lanes:
        return x
    if x.lanes % 2:
        return combine(fold(combine, x[:-1]), x[-1:])
    return fold(combine, combine(*x.split(x.lanes // 2)), lanes)


def total(x: Value) -> Value:
    return fold(add, x)


def compute_absmax(x: Value) -> Value:
    """The largest magnitude in a float32 vector, or NaN if it has one."""
    return fold(maximum, x.view(I32) & 0x7FFFFFFF).view(F32)  # as integers, NaN is largest


def _lane_bits(mask: Value) -> Value:
    return mask.view(Type(f"i{mask.lanes}", mask.lanes)).to(I64) & (1 << mask.lanes) - 1


def count_lanes(mask: Value) -> Value:
    """In how many lanes a comparison holds."""
    return call(I64, "llvm.ctpop.i64", _lane_bits(mask))


@contextmanager
def each_lane(mask: Value) -> Iterator[Value]:
    """A loop over the lanes in which a comparison holds."""
    bits = Variable(_lane_bits(mask))
    with repeat() as leave_if:
        leave_if(bits.equals(0))
        yield call(I64, "llvm.cttz.i64", bits, constant(1, BOOL))
        bits.set(bits & bits - 1)


def nearest_integer(x: Value) -> Value:
    return (x + _ROUNDER).view(I32) << 10 >> 10


def inverse_rms(sum_of_squares: Value, count: int, epsilon: float) -> Value:
    return 1 / call(F32, "llvm.sqrt.f32", sum_of_squares / count + epsilon)


def log(x: Value) -> Value:
    return call(F32, "logf", x)


def exp2(target: Target, x: Value) -> Value:
    """For `x` up to 127, within 3e-7. Exactly 1 at 0, and 0 from -127 down."""
    x = maximum(-127.0, x)
    shifted = x + (_ROUNDER + 127)
    fraction = x - (shifted - (_ROUNDER + 127))
    series = fma(target, fraction, *_EXP2_SERIES[:2])
    for coefficient in _EXP2_SERIES[2:]:
        series = fma(target, series, fraction, coefficient)
    return series * (shifted.view(I32) << 23).view(F32)


def sigmoid(target: Target, x: Value) -> Value:
    return 1 / (1 + exp2(target, minimum(126.0, x * -LOG2_E)))


def tanh(target: Target, x: Value) -> Value:
    return 2 * sigmoid(target, 2 * x) - 1


def silu(target: Target, x: Value) -> Value:
    return x * sigmoid(target, x)


def gelu_tanh(target: Target, x: Value) -> Value:
    return x * sigmoid(target, math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))
