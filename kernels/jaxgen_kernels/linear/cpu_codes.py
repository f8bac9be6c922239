"""How the CPU stores a quantized weight's codes: in as few bits as its levels allow.

Decoding is bound by the bytes that it reads. A stored number is cut into planes of 8, 4, 2 or 1
bits, and a block's planes follow one another. The four bytes of a word belong to four neighbouring
inputs, a quad; a plane's first quad is in the lowest bits of its first word's bytes.
"""

import functools
import operator
from collections.abc import Iterator
from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array, Int8, UInt8

from jaxgen_kernels.native.memory import Buffer
from jaxgen_kernels.native.primitives import TABLE_SIZE, can_look_up, code_excess, look_up
from jaxgen_kernels.native.targets import Target
from jaxgen_kernels.native.values import I32, Value
from jaxgen_kernels.weight import Weight

_WIDTHS = (2, 4, 5, 6)
"""Below 8, those that save more in reading than they cost in shifts."""
_EACH_BYTE = 0x01010101


@dataclass(frozen=True)
class Coding:
    target: Target
    quads: int
    """In a block."""
    width: int
    """Bits stored for each code."""
    excess: int
    """What the numbers that are multiplied exceed the codes by."""
    table: tuple[int, ...] | None = None
    """If the stored numbers are indices, the codes that they stand for."""

    @staticmethod
    def of(weight: Weight, target: Target, block: int) -> "Coding":
        quads, levels = block // 4, weight.possible_codes
        whole_words = (width for width in _WIDTHS if width * quads % 8 == 0)
        width = next((it for it in whole_words if levels[-1] - levels[0] < 2**it), 8)
        if width > 4 and len(levels) <= TABLE_SIZE and can_look_up(target):
            return Coding(target, quads, 4, code_excess(target), tuple(levels))
        return Coding(target, quads, width, -levels[0] if width < 8 else code_excess(target))

    @property
    def words(self) -> int:
        return self.width * self.quads // 8

    @property
    def multiplied_bits(self) -> int:
        return 4 if self.width <= 4 and self.table is None else 8

    def pack(self, codes: Int8[Array, "outputs inputs"]) -> UInt8[Array, "outputs words 4"]:
        if self.table is None:
            numbers = codes.astype(jnp.uint8) + jnp.uint8(self.excess % 256) & 2**self.width - 1
        else:
            numbers = sum((codes >= level).astype(jnp.uint8) for level in self.table[1:])
        planes = []
        for low, bits, _ in self._planes():
            fields = (numbers >> low & 2**bits - 1).reshape(-1, 8 // bits, 4)
            words = _joined(fields[:, index] << index * bits for index in range(8 // bits))
            planes.append(words.reshape(-1, bits * self.quads // 8, 4))
        return jnp.concatenate(planes, axis=1).reshape(len(codes), -1, 4)

    def unpack(self, packed: UInt8[Array, "outputs words 4"]) -> Int8[Array, "outputs inputs"]:
        blocks, planes = packed.reshape(-1, self.words, 4), []
        for low, bits, first in self._planes():
            words = blocks[:, first : first + bits * self.quads // 8]
            fields = [(words >> shift & 2**bits - 1) << low for shift in range(0, 8, bits)]
            planes.append(jnp.concatenate(fields, axis=-1).reshape(len(packed), -1))
        numbers: Array = _joined(planes)
        if self.table is not None:
            return jnp.array(self.table, jnp.int8)[numbers]
        return (numbers - jnp.uint8(self.excess % 256)).astype(jnp.int8)

    def load(self, block: Buffer, columns: int) -> Iterator[Value]:
        """Each quad's numbers, loaded only when its turn comes, to save registers."""
        for quad in range(self.quads):
            fields = []
            for low, bits, first in self._planes():
                index, shift = divmod(quad * bits, 8)
                word = block[first + index].view(I32).load(columns)
                word = word >> shift - low if shift > low else word << low - shift
                fields.append(word if bits == 8 else word & (2**bits - 1 << low) * _EACH_BYTE)
            numbers = _joined(fields)
            if self.table is not None:
                numbers = look_up(self.target, [it + self.excess for it in self.table], numbers)
            yield numbers

    def _planes(self) -> Iterator[tuple[int, int, int]]:
        """Of each: the lowest bit that it holds of a number, how many it holds, its first word."""
        low = 0
        for bits in (8, 4, 2, 1):
            if self.width & bits:
                yield low, bits, low * self.quads // 8
                low += bits


_joined = functools.partial(functools.reduce, operator.or_)
