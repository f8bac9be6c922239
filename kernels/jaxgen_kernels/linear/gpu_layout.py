"""How quantized weights lie in GPU memory, and how a kernel turns them into bfloat16.

The matrix is cut into tiles of 64 outputs, and a tile into slabs of 64 inputs. A slab is stored as
the matrix units want it: 16 bytes for each of 128 threads, holding just the codes that the thread
supplies. An 8-bit code is two 4-bit planes, so that both widths share one layout.

    output 16 w + 2 g + h, input 32 c + 8 j + 2 t + e
    codes:  warp w, lane 4 g + t, word 2 c + h, bit 16 e + 4 j
    scales: warp w, quad g, then the group within the slab, then h

Every array is `[part, tile, slab, ...]`. A gated weight has two parts, and any other has one.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, vector
from jaxtyping import Array, Float, Int

from jaxgen_kernels.backend import Backend
from jaxgen_kernels.mosaic import mgpu, plgpu, utils
from jaxgen_kernels.mosaic.elements import read_once
from jaxgen_kernels.mosaic.layouts import MATRIX, Layout, assembled, tiled
from jaxgen_kernels.mosaic.ptx import SLAB, Fragments, Ref, inlined, split_words
from jaxgen_kernels.padding import widened
from jaxgen_kernels.weight import CODE_TYPES, Weight

TILE = 64
STRIP = 16
"""The outputs of a tile that one warp takes."""

_WORDS = tiled(((4, 32, 4),), warps=-3, lanes=(-2,))

PRODUCTS = tiled(((8, TILE), (8, STRIP), (2, 2)), warps=-5, lanes=(-3, -4))
"""For `[token, output]`. A thread has neighbouring outputs, so that a warp writes whole sectors."""


def pack(weight: Weight, backend: Backend) -> Weight:
    assert weight.bits is not None
    parts, count = 1 + weight.gated, 4 * -(-weight.shape[1] // (4 * SLAB))

    def cut(array: Array, per_slab: int) -> Array:
        """As `[part, tile, w, g, h, slab, per_slab]`, padded to 2 tiles and 4 slabs at a time."""
        array = array.reshape(parts, -1, array.shape[1])
        rows, columns = -array.shape[1] % (2 * TILE), count * per_slab - array.shape[2]
        array = jnp.pad(array, ((0, 0), (0, rows), (0, columns)))
        return array.reshape(parts, -1, 4, 8, 2, count, per_slab)

    def per_group(array: Array) -> Array:
        array = jnp.repeat(array, max(1, weight.group // SLAB), axis=1)
        array = cut(array, max(1, SLAB // weight.group)).transpose(0, 1, 5, 2, 3, 6, 4)
        return array.reshape(parts, -1, count, 4, 8, 2 * array.shape[-2])

    codes = cut(weight.values.astype(jnp.int8), SLAB)
    codes = codes.reshape(*codes.shape[:-1], 2, 4, 4, 2).astype(jnp.int32)
    planes = [((codes >> bit & 15) << _shifts()).sum((-3, -1)) for bit in range(0, weight.bits, 4)]
    words = jnp.stack(planes).transpose(1, 2, 6, 3, 0, 4, 8, 7, 5)
    scales, offsets = jax.tree.map(per_group, (weight.scales, weight.offsets))
    values = words.reshape(*words.shape[:5], 32, 4)
    return weight.replace(values=values, scales=scales, offsets=offsets, backend=backend)


def unpack(weight: Weight, rows: Int[Array, " rows"] | None) -> Weight:
    assert weight.bits is not None
    (outputs, inputs), parts = weight.shape, 1 + weight.gated
    part, row = divmod(jnp.arange(outputs) if rows is None else rows, outputs // parts)
    tile = part * weight.values.shape[1] + row // TILE

    def per_group(array: Array) -> Array:
        groups = _groups(jax.lax.collapse(array, 0, 2), tile, row % TILE)
        return groups[:, :: max(1, weight.group // SLAB)][:, : -(-inputs // weight.group)]

    codes = _codes(jax.lax.collapse(weight.values, 0, 2), tile, row % TILE)[:, :inputs]
    scales, offsets = jax.tree.map(per_group, (weight.scales, weight.offsets))
    bias = weight.bias if weight.bias is None or rows is None else weight.bias[rows]
    values = codes.astype(CODE_TYPES[weight.bits])
    return weight.replace(values=values, scales=scales, offsets=offsets, bias=bias)


def ungated(weight: Weight) -> tuple[Weight, int]:
    run = weight.values.shape[1] * TILE
    values, scales, offsets = jax.tree.map(
        lambda array: jax.lax.collapse(array, 0, 2)[None],
        (weight.values, weight.scales, weight.offsets),
    )
    bias = None if weight.bias is None else widened(weight.bias.reshape(2, -1), run).ravel()
    plain = weight.replace(values=values, scales=scales, offsets=offsets, bias=bias)
    return plain.replace(shape=(2 * run, weight.shape[1]), gated=False), run


def _shifts() -> Int[Array, "j 1 e"]:
    """The bit at which each code of a word starts."""
    return 4 * jnp.arange(4)[:, None, None] + 16 * jnp.arange(2)


def _codes(words: Array, tile: Array, row: Array) -> Int[Array, "rows inputs"]:
    """Some rows of `[tile, slab, warp, plane, lane, word]`."""
    words = words.reshape(*words.shape[:4], 8, 4, 2, 2)
    words = words[tile, :, row // 16, :, row // 2 % 8, :, :, row % 2].swapaxes(-1, -2)
    nibbles = words[..., None, :, None] >> _shifts() & 15
    codes = (nibbles[:, :, -1] ^ 8) - 8
    if nibbles.shape[2] == 2:
        codes = 16 * codes + nibbles[:, :, 0]
    return codes.reshape(len(row), -1).astype(jnp.int8)


def _groups(scales: Array, tile: Array, row: Array) -> Float[Array, "rows groups"]:
    """Some rows of `[tile, slab, warp, quad, n]`."""
    scales = scales.reshape(*scales.shape[:2], 4, 8, -1, 2)
    return scales[tile, :, row // 16, row // 2 % 8, :, row % 2].reshape(len(row), -1)


def load_slab(backend: Backend, words: Ref, *factors: Ref) -> tuple[list[Array], list[Array]]:
    """Each plane of `[warp, plane, lane, word]`, and the `[warp, quad, n]` scales and offsets."""
    planes = [read_once(backend, words.at[:, n], _WORDS) for n in range(words.shape[1])]
    return planes, [read_once(backend, ref, _per_quad(ref.shape[-1])) for ref in factors]


def _per_quad(count: int) -> Layout:
    return tiled(((4, 8, count),), warps=-3, lanes=(-2, plgpu.Replicated(4)))


def dequantize(
    backend: Backend, planes: list[Array], factors: list[Array]
) -> Float[Array, "64 64"]:
    """From what `load_slab` gave. Each warp's 16 rows depend only on its own words and factors.

    Row `16 w + 8 h + g` is that of output `16 w + 2 g + h`, an order that `by_token` undoes.
    """
    if backend.interpret:
        rows = jnp.zeros(TILE, int), jnp.arange(TILE).reshape(4, 8, 2).mT.ravel()
        groups = (_groups(x[None, None], *rows).astype(jnp.bfloat16) for x in factors)
        scales, *offsets = (x.repeat(SLAB // x.shape[1], 1).astype(jnp.float32) for x in groups)
        codes = _codes(jnp.stack(planes, 1)[None, None], *rows)
        return (codes * scales + sum(offsets)).astype(jnp.bfloat16)

    @inlined(
        [_WORDS] * len(planes),
        [_per_quad(x.shape[-1]) for x in factors],
        returns=((TILE, SLAB), jnp.bfloat16, MATRIX),
    )
    def in_registers(planes: list[Any], factors: list[Any]) -> Fragments:
        pairs = _dequantize_thread(list(map(_words, planes)), list(map(_words, factors)))
        return assembled(pairs, (TILE, SLAB), MATRIX)

    return in_registers(planes, factors)


def by_token(backend: Backend, product: Float[Array, "64 tokens"]) -> Float[Array, "tokens 64"]:
    """Transposes a product of what `dequantize` gave. Nothing moves between threads."""
    shape = product.shape[::-1]
    if backend.interpret:
        return product.T.reshape(-1, 4, 2, 8).mT.reshape(shape)

    @inlined(MATRIX, returns=(shape, product.dtype, PRODUCTS))
    def in_registers(product: Fragments) -> Fragments:
        pairs = [
            vector.shuffle(upper, lower, [e, 2 + e])
            for upper, lower in product.registers.reshape(-1, 2)
            for e in range(2)
        ]
        return assembled(pairs, shape, PRODUCTS)

    return in_registers(product)


def _words(array: Fragments) -> list[Any]:
    """This thread's one vector, in 32-bit pieces."""
    return split_words(array.registers.item())


def _dequantize_thread(planes: list[list[Any]], factors: list[list[Any]]) -> list[Any]:
    """This thread's 16 pairs of weights, at about two instructions for each 4-bit weight.

    A nibble placed in the mantissa of bfloat16 128 reads as 128 plus its value, with no conversion.
    """
    i32 = ir.IntegerType.get_signless(32)

    def instruction(text: str, *operands: Any) -> Any:
        return utils.inline_ptx(text, *operands, result_types=i32)

    def nibbles(word: Any, j: int, flip: int) -> Any:
        shifted = arith.shrui(word, mgpu.c(4 * j, i32))
        return instruction(f"lop3.b32 $0, $1, 0x000f000f, {_twice(128 + flip)}, 0x6a;", shifted)

    def fma(*operands: Any) -> Any:
        pairs = (mgpu.c(_twice(x), i32) if isinstance(x, float) else x for x in operands)
        return instruction("fma.rn.bf16x2 $0, $1, $2, $3;", *pairs)

    scales, *offsets = (
        [utils.inline_ptx(_SPREAD, pair, result_types=[i32, i32]) for pair in pairs]
        for pairs in factors
    )
    pairs = []
    for c, j, h in np.ndindex(2, 4, 2):
        group = (32 * c + 8 * j) * len(scales) // SLAB
        high = nibbles(planes[-1][2 * c + h], j, flip=8)  # 136 + the signed nibble
        if len(planes) == 1:
            codes = fma(high, 1.0, -136.0)
        else:
            low = nibbles(planes[0][2 * c + h], j, flip=0)
            codes = fma(low, 1.0, fma(high, 16.0, -16 * 136.0 - 128))
        pair = fma(codes, scales[group][h], offsets[0][group][h] if offsets else -0.0)
        pairs.append(utils.bitcast(pair, ir.VectorType.get((2,), ir.BF16Type.get())))
    return pairs


_SPREAD = """{ .reg .b16 a, b; .reg .f32 x, y; .reg .b32 both;
mov.b32 {a, b}, $2; cvt.f32.f16 x, a; cvt.f32.f16 y, b; cvt.rn.bf16x2.f32 both, y, x;
mov.b32 {a, b}, both; mov.b32 $0, {a, a}; mov.b32 $1, {b, b}; }"""
"""From a pair of float16 numbers, a bfloat16 pair of the first and one of the second."""


def _twice(number: float) -> int:
    """The bits of a pair of equal bfloat16 numbers."""
    return int(np.full(2, number, jnp.bfloat16).view(np.int32)[0])
