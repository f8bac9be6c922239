"""GGUF's quantized blocks as the codes, scales and offsets of a `Weight`.

No code is rounded again. The scales of a K-quant, which are products of two numbers, are rounded
to float16.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, UInt8

from jaxgen_kernels.weight import CODE_TYPES, Weight

Bytes = UInt8[np.ndarray, "blocks bytes"]
Floats = Float[np.ndarray, "blocks groups"]
Decoded = tuple[Bytes, Floats] | tuple[Bytes, Floats, Floats]
"""Codes in two's complement, scales, and perhaps offsets."""

FLOAT_TYPES: dict[str, Any] = {"F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16}

_UNEVEN_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_WEIGHTS_AT_ONCE = 1 << 19
"""So few that each pass over them stays in the processor's cache."""


class _Format(NamedTuple):
    decode: Callable[..., Decoded]
    """Takes each field of the blocks."""
    fields: tuple[int, ...]
    """The bytes of each."""
    bits: int
    group: int
    levels: Sequence[int] = ()
    """The codes that occur, if not all do."""


def decode(kind: str, rows: UInt8[np.ndarray, "rows bytes"], inputs: int) -> Weight | np.ndarray:
    """A `Weight` of host arrays for the types in `QUANTIZED`, and floats for any other."""
    if kind in FLOAT_TYPES:
        return np.asarray(rows.view(FLOAT_TYPES[kind]))
    step = max(1, _WEIGHTS_AT_ONCE // inputs)
    if kind not in QUANTIZED:
        import gguf

        def expand(rows: np.ndarray) -> list[np.ndarray]:
            return [gguf.dequantize(rows, gguf.GGMLQuantizationType[kind])]

        return _in_steps(expand, rows, step, [jnp.bfloat16])[0]

    form = QUANTIZED[kind]
    layout = np.dtype([("", f"V{size}") for size in form.fields])

    def split(rows: np.ndarray) -> Decoded:
        blocks = rows.view(layout).reshape(-1, 1)
        return form.decode(*(blocks[name].copy().view(np.uint8) for name in layout.names or ()))

    codes, *factors = _in_steps(split, rows, step, [np.uint8, np.float16, np.float16])
    # On the host, an int4 has a byte to itself.
    arrays = codes.view(CODE_TYPES[form.bits]), *factors
    fields: dict[str, Any] = dict(zip(("values", "scales", "offsets"), arrays, strict=False))
    fields["levels"] = tuple(form.levels) or None
    return Weight(**fields, shape=(len(rows), inputs), bits=form.bits, group=form.group)


def _in_steps(
    function: Callable[[np.ndarray], Any], rows: np.ndarray, step: int, dtypes: list[Any]
) -> list[np.ndarray]:
    """The results of `function`, which are arrays with a part for each row, in these types."""
    results = [
        np.empty((len(rows), part.size), dtype)
        for part, dtype in zip(function(rows[:1]), dtypes, strict=False)
    ]
    for first in range(0, len(rows), step):
        for result, part in zip(results, function(rows[first : first + step]), strict=True):
            result[first : first + step] = part.reshape(-1, result.shape[1])
    return results


def _bits(field: Bytes, width: int, run: int) -> Bytes:
    """Each run of bytes holds `8 / width` runs of numbers, the first in its lowest bits."""
    runs = np.empty((field.size // run, 8 // width), f"V{run}")  # NumPy moves each as one item
    for index in range(8 // width):
        runs[:, index] = (field >> index * width & 2**width - 1).view(runs.dtype).ravel()
    return runs.view(np.uint8).reshape(len(field), -1)


def _half(field: Bytes) -> Floats:
    return field.view(np.float16)


def _single(field: Bytes) -> Floats:
    return _half(field).astype(np.float32)


def _five_bits(high: Bytes, low: Bytes) -> Bytes:
    codes: Bytes = _bits(low, 4, 16) + 16 * np.unpackbits(high, axis=1, bitorder="little")
    return codes


def _six_bit_factors(scale: Bytes, minimum: Bytes, packed: Bytes) -> tuple[Floats, Floats]:
    """Q4_K's and Q5_K's scales and minimums.

    The first four of each fill the low six bits of a word. The last four have their high bits
    above those, and their low bits in the nibbles of a third word.
    """
    *words, nibbles = packed.view(np.uint32).T

    def factors(unit: Bytes, word: np.ndarray, low: np.ndarray) -> Floats:
        halves = word & 0x3F3F3F3F, word >> 2 & 0x30303030 | low & 0x0F0F0F0F
        products: Floats = _single(unit) * np.stack(halves, 1).view(np.uint8)
        return products

    return factors(scale, words[0], nibbles), factors(minimum, words[1], nibbles >> 4)


def _q4_0(scale: Bytes, codes: Bytes) -> Decoded:
    return _bits(codes, 4, 16) - 8, _half(scale)


def _q4_1(scale: Bytes, minimum: Bytes, codes: Bytes) -> Decoded:
    return _bits(codes, 4, 16) - 8, _half(scale), _single(minimum) + 8 * _single(scale)


def _q5_0(scale: Bytes, high: Bytes, low: Bytes) -> Decoded:
    return _five_bits(high, low) - 16, _half(scale)


def _q5_1(scale: Bytes, minimum: Bytes, high: Bytes, low: Bytes) -> Decoded:
    return _five_bits(high, low), _half(scale), _half(minimum)


def _q8_0(scale: Bytes, codes: Bytes) -> Decoded:
    return codes, _half(scale)


def _q2_k(factors: Bytes, codes: Bytes, scale: Bytes, minimum: Bytes) -> Decoded:
    return _bits(codes, 2, 32), _single(scale) * (factors & 15), -_single(minimum) * (factors >> 4)


def _q3_k(high: Bytes, low: Bytes, low_scales: Bytes, high_scales: Bytes, scale: Bytes) -> Decoded:
    scales = _bits(low_scales, 4, 8) + 16 * _bits(high_scales, 2, 4) - 32
    return _bits(low, 2, 32) + 4 * _bits(high, 1, 32) - 4, _single(scale) * scales.view(np.int8)


def _q4_k(scale: Bytes, minimum: Bytes, factors: Bytes, codes: Bytes) -> Decoded:
    scales, minimums = _six_bit_factors(scale, minimum, factors)
    return _bits(codes, 4, 32) - 8, scales, 8 * scales - minimums


def _q5_k(scale: Bytes, minimum: Bytes, factors: Bytes, high: Bytes, low: Bytes) -> Decoded:
    scales, minimums = _six_bit_factors(scale, minimum, factors)
    return _bits(low, 4, 32) + 16 * _bits(high, 1, 32) - 16, scales, 16 * scales - minimums


def _q6_k(low: Bytes, high: Bytes, scales: Bytes, scale: Bytes) -> Decoded:
    return _bits(low, 4, 64) + 16 * _bits(high, 2, 32) - 32, _single(scale) * scales.view(np.int8)


def _iq4_nl(scale: Bytes, indices: Bytes) -> Decoded:
    return np.array(_UNEVEN_LEVELS).astype(np.uint8).take(_bits(indices, 4, 16)), _half(scale)


def _iq4_xs(scale: Bytes, high_scales: Bytes, low_scales: Bytes, indices: Bytes) -> Decoded:
    scales = _bits(low_scales, 4, 1) + 16 * _bits(high_scales, 2, 1) - 32
    return _iq4_nl(scale, indices)[0], _single(scale) * scales.view(np.int8)


QUANTIZED = {
    "Q4_0": _Format(_q4_0, (2, 16), bits=4, group=32),
    "Q4_1": _Format(_q4_1, (2, 2, 16), bits=4, group=32),
    "Q5_0": _Format(_q5_0, (2, 4, 16), bits=8, group=32, levels=range(-16, 16)),
    "Q5_1": _Format(_q5_1, (2, 2, 4, 16), bits=8, group=32, levels=range(32)),
    "Q8_0": _Format(_q8_0, (2, 32), bits=8, group=32),
    "Q2_K": _Format(_q2_k, (16, 64, 2, 2), bits=4, group=16, levels=range(4)),
    "Q3_K": _Format(_q3_k, (32, 64, 8, 4, 2), bits=4, group=16, levels=range(-4, 4)),
    "Q4_K": _Format(_q4_k, (2, 2, 12, 128), bits=4, group=32),
    "Q5_K": _Format(_q5_k, (2, 2, 12, 32, 128), bits=8, group=32, levels=range(-16, 16)),
    "Q6_K": _Format(_q6_k, (128, 64, 16, 2), bits=8, group=16, levels=range(-32, 32)),
    "IQ4_NL": _Format(_iq4_nl, (2, 16), bits=8, group=32, levels=_UNEVEN_LEVELS),
    "IQ4_XS": _Format(_iq4_xs, (2, 2, 4, 128), bits=8, group=32, levels=_UNEVEN_LEVELS),
}
