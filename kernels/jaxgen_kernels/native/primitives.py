"""All that differs between instruction sets."""

from collections.abc import Iterable, Sequence

from jaxgen_kernels.native.targets import Target
from jaxgen_kernels.native.values import (
    BF16,
    F16,
    F32,
    I8,
    I16,
    I32,
    POINTER,
    Operand,
    Type,
    Value,
    alike,
    call,
    clip,
    constant,
    join,
    perform,
    select,
)

TABLE_SIZE = 16
E4M3_DECODE_FACTOR = 256.0
"""`decode_e4m3` returns values divided by this."""
_LARGEST_HALF = 65504.0


def fma(target: Target, a: Operand, b: Operand, c: Operand) -> Value:
    """`a * b + c`, rounded once where the processor can."""
    a, b, c = alike(a, b, c)
    if target.is_arm or target.has("fma"):
        return call(a.type, f"llvm.fma.{a.type.suffix}", a, b, c)
    return a * b + c


def code_excess(target: Target) -> int:
    """What `dot_codes` wants added to codes that fill a signed byte."""
    return 128 if target.has_vnni else 0


def can_look_up(target: Target) -> bool:
    return target.is_arm or target.has("avx2")


def look_up(target: Target, table: Sequence[int], indices: Value) -> Value:
    """Each byte of `indices`, which is below `TABLE_SIZE`, becomes that entry of the table."""
    entries = [*table, *[0] * (TABLE_SIZE - len(table))] * (4 * indices.lanes // TABLE_SIZE)
    tables = Value(I8 * len(entries), f"<{', '.join(f'i8 {entry}' for entry in entries)}>")
    name = "llvm.aarch64.neon.tbl1.v16i8"
    if not target.is_arm:
        name = "llvm.x86.avx512.pshuf.b.512" if target.has("avx512bw") else "llvm.x86.avx2.pshuf.b"
    return _by_register(target, I8, name, tables, indices.view(I8)).view(I32)


def dot_codes(
    target: Target, bits: int, totals: list[Value], steps: Iterable[tuple[Value, list[Value]]]
) -> list[Value]:
    """In up to eight steps, adds to each lane of each total four products of bytes.

    A step is a vector of codes, and a word of inputs for each total. Inputs lie within ±127.
    Codes lie below 16 if `bits` is 4. Otherwise they lie below 128, or have their `code_excess`.
    """
    if bits == 8 or target.has_vnni or target.has("dotprod"):
        for w, inputs in steps:
            totals = [_dot_bytes(target, t, w, x) for t, x in zip(totals, inputs, strict=True)]
        return totals
    # 16 bits hold sixteen products of a nibble and a byte, so widen only at the end.
    sums = [constant(0, I16 * (2 * total.lanes)) for total in totals]
    for w, inputs in steps:
        sums = [
            _pin(target, s + _dot_byte_pairs(target, 4, w, x))
            for s, x in zip(sums, inputs, strict=True)
        ]
    return [t + _add_neighbours(target, s) for t, s in zip(totals, sums, strict=True)]


def _dot_bytes(target: Target, total: Value, w: Value, x: Value) -> Value:
    x = x.spread(w.lanes)
    if target.has_vnni:
        return _by_register(
            target, I32, f"llvm.x86.avx512.vpdpbusd.{32 * target.lanes}", total, w, x
        )
    if target.has("dotprod"):
        name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
        return _by_register(target, I32, name, total, w.view(I8), x.view(I8))
    return _pin(target, total + _add_neighbours(target, _dot_byte_pairs(target, 8, w, x)))


def _dot_byte_pairs(target: Target, bits: int, w: Value, x: Value) -> Value:
    x = x.spread(w.lanes)
    if not target.has("avx2"):
        w, x = w.view(I16), x.view(I16)
        return (w << 8 >> 8) * (x << 8 >> 8) + (w >> 8) * (x >> 8)
    w, x = w.view(I8), x.view(I8)
    if bits == 8:  # One factor must be unsigned, and an excess of 128 would saturate the sum.
        w, x = select(w < 0, 0 - w, w), _by_register(target, I8, "llvm.x86.avx2.psign.b", x, w)
    return _by_register(target, I16, "llvm.x86.avx2.pmadd.ub.sw", w, x)


def _pin(target: Target, x: Value) -> Value:
    """`x` through empty assembly. Otherwise LLVM regroups integer sums, and spills their terms."""
    if not target.has("avx2"):
        return x
    return _by_register(target, x.type * 1, Value(POINTER, 'asm sideeffect "", "=x,0"'), x)


def _add_neighbours(target: Target, x: Value) -> Value:
    if target.has("avx2"):
        return _by_register(target, I32, "llvm.x86.avx2.pmadd.wd", x, constant(1, x.type))
    words = x.view(I32)
    return (words << 16 >> 16) + (words >> 16)


def dot_int16_pairs(target: Target, total: Value, pairs: Value, pair: Value) -> Value:
    """Adds to each int32 lane of `total` the dot product of its int16 `pairs` with one `pair`."""
    left, right = pairs.view(I16), pair.spread(total.lanes).view(I16)
    if target.has("avx2"):  # with VNNI, LLVM fuses the addition into `vpdpwssd`
        name = "avx512.pmaddw.d.512" if target.has("avx512bw") else "avx2.pmadd.wd"
        return total + _by_register(target, I32, f"llvm.x86.{name}", left, right)
    products = left.to(I32) * right.to(I32)
    return total + (products[::2] + products[1::2])


def dot_bfloat_pairs(target: Target, total: Value, w: Value, x: Value) -> Value:
    """Adds to each lane the products of its two bfloat16 numbers. Needs `avx512bf16`."""
    name = "llvm.x86.avx512bf16.dpbf16ps.512"
    return _by_register(target, F32, name, total, w.view(BF16), x.spread(w.lanes).view(BF16))


def _by_register(target: Target, element: Type, intrinsic: str | Value, *operands: Value) -> Value:
    """Applies an intrinsic that takes single registers to wider vectors."""
    bits = 32 * target.lanes
    registers = zip(*(x.split(bits // x.type.bits) for x in operands), strict=True)
    return join(call(element * (bits // element.bits), intrinsic, *part) for part in registers)


def widen(target: Target, x: Value) -> Value:
    """Any float as float32."""
    if x.type.element == BF16.element:
        return (x.view(I16).to(I32) << 16).view(F32)
    if x.type.element == F32.element or _converts_halves(target):
        return x.to(F32)
    bits = x.view(I16).to(I32)
    size = bits & 0x7FFF
    normal = (size << 13) + select(size >= 0x7C00, constant(224 << 23, I32), 112 << 23)
    subnormal = (size.to(F32) * 2.0**-24).view(I32)
    return (select(size < 0x400, subnormal, normal) | bits & -(2**31)).view(F32)


def narrow(target: Target, x: Value, element: Type) -> Value:
    """Rounds float32 to nearest even. What is too large for float16 saturates."""
    if element == F32:
        return x
    if element == BF16:
        bits = x.view(I32)
        rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        return select(x.equals(x), rounded, 0x7FC0).to(I16).view(BF16)
    x = clip(x, -_LARGEST_HALF, _LARGEST_HALF)
    if _converts_halves(target):
        return x.to(F16)
    bits = x.view(I32)
    size = bits & 0x7FFFFFFF
    normal = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13
    subnormal = (size.view(F32) + 0.5).view(I32) & 0x7FF  # the sum's last bit is worth 2**-24
    rounded = select(size < 113 << 23, subnormal, normal) | bits >> 16 & 0x8000
    return select(x.equals(x), rounded, 0x7E00).to(I16).view(F16)


def decode_e4m3(target: Target, x: Value) -> Value:
    """FP8 E4M3 bytes as float32, divided by `E4M3_DECODE_FACTOR`. NaN decodes to a finite value.

    The exponent and mantissa move into a float16, whose exponent bias is larger by 8.
    """
    return widen(target, (x.to(I16) << 7 & ~0x4000).view(F16))


def encode_e4m3(x: Value) -> Value:
    """Rounds float32 within ±448 to FP8 E4M3 bytes, to nearest even."""
    bits = x.view(I32)
    magnitude = bits & 0x7FFFFFFF
    normal = (magnitude - (120 << 23) + 0x7FFFF + (magnitude >> 20 & 1)) >> 20
    subnormal = (magnitude.view(F32) + 2.0**14).view(I32) & 0xF  # the sum's last bit is 2**-9
    return (select(magnitude < 121 << 23, subnormal, normal) | bits >> 24 & 0x80).to(I8)


def _converts_halves(target: Target) -> bool:
    return target.is_arm or target.has("f16c")


def pause(target: Target) -> None:
    """Tells the core that this thread is waiting."""
    if target.is_arm:
        perform("llvm.aarch64.hint", constant(1, I32))
    else:
        perform("llvm.x86.sse2.pause")
