"""The inner loops of the CPU's `linear`: one for quantized weights, and one for floats.

Each lane owns one output and adds up its inputs in order, so nothing is summed across lanes and
a token's result does not depend on how many others share its tile.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

from jaxgen_kernels.linear.cpu_codes import Coding
from jaxgen_kernels.native.call import element_of
from jaxgen_kernels.native.functions import compute_absmax, nearest_integer, total
from jaxgen_kernels.native.memory import CACHE_LINE, Buffer
from jaxgen_kernels.native.primitives import (
    dot_bfloat_pairs,
    dot_codes,
    fma,
    narrow,
    widen,
)
from jaxgen_kernels.native.targets import Target
from jaxgen_kernels.native.values import BF16, F32, I8, I32, Type, Value, maximum
from jaxgen_kernels.weight import Weight


class Panel(NamedTuple):
    values: Buffer
    scales: Buffer | None
    offsets: Buffer | None


@dataclass(frozen=True)
class Product(ABC):
    """Multiplies a tile of tokens by a panel of outputs, one block of inputs at a time."""

    target: Target
    inputs: int
    weight_bits: int
    _: KW_ONLY
    block: int
    """Inputs in a block."""
    steps: int
    """Loads of a panel's values in a block."""
    lane_elements: int
    """Elements of the values in one lane of such a load."""
    block_bytes: int
    """Of one token's prepared block."""
    tile_sizes: tuple[int, ...]
    """Tokens in a tile. The first fills the registers, and the others take what is left over."""

    @property
    def columns(self) -> int:
        return 2 * self.target.lanes

    @property
    def blocks(self) -> int:
        return -(-self.inputs // self.block)

    @property
    def prepared_bytes(self) -> int:
        """Of one token. An odd number of lines keeps a tile's tokens in different cache sets."""
        return (-(-self.blocks * self.block_bytes // CACHE_LINE) | 1) * CACHE_LINE

    @abstractmethod
    def prepare(self, x: Value, prepared: Buffer) -> None:
        """Stores a block of inputs in the form that `accumulate` reads."""

    @abstractmethod
    def accumulate(
        self, sums: list[Value], prepared: list[Buffer], panel: Panel, block: Value
    ) -> list[Value]:
        """Each token's sums, with one more block added."""

    @abstractmethod
    def expand(self, panel: Panel, block: Value) -> Iterator[Value]:
        """For each input of a block, its weights in float32."""

    @abstractmethod
    def prefetch(self, panel: Panel, block: Value) -> None: ...


@dataclass(frozen=True)
class Quantized(Product):
    """Inputs are rounded to int8, block by block.

    Three words follow a block's codes: its scale, what cancels the weights' excess, and its sum.
    """

    group: int
    coding: Coding

    def prepare(self, x: Value, prepared: Buffer) -> None:
        peak = compute_absmax(x)
        scale = peak * (1 / 127)
        codes = nearest_integer(x * (127 / maximum(1e-30, peak)))
        prepared.store(codes.to(I8))
        words, code_sum = prepared[self.block].view(F32), total(codes)
        words[0].store(scale)
        words[1].store(code_sum * -self.coding.excess)
        words[2].store(code_sum.to(F32) * scale)

    def accumulate(
        self, sums: list[Value], prepared: list[Buffer], panel: Panel, block: Value
    ) -> list[Value]:
        target, columns, quads = self.target, self.columns, self.block // 4
        words = [token.view(I32) for token in prepared]
        starts = [token[quads + 1].load().spread(columns) for token in words]
        steps = (
            (codes, [token[quad].load() for token in words])
            for quad, codes in enumerate(self._codes(panel, block))
        )
        dots = dot_codes(target, self.coding.multiplied_bits, starts, steps)
        scale, offset = self._factors(panel, block)
        updated = []
        for sum, dot, token in zip(sums, dots, words, strict=True):
            floats = token[quads].view(F32)
            sum = fma(target, dot.to(F32), scale * floats[0].load(), sum)
            updated.append(sum if offset is None else fma(target, offset, floats[2].load(), sum))
        return updated

    def expand(self, panel: Panel, block: Value) -> Iterator[Value]:
        scale, offset = self._factors(panel, block)
        excess = self.coding.excess
        for word in self._codes(panel, block):
            for shift in range(0, 32, 8):
                code = (word >> shift & 0xFF) - excess if excess else word << 24 - shift >> 24
                yield code.to(F32) * scale if offset is None else code.to(F32) * scale + offset

    def _factors(self, panel: Panel, block: Value) -> tuple[Value, Value | None]:
        scale, offset = (
            None if it is None else widen(self.target, it[self._group_of(block)].load(self.columns))
            for it in (panel.scales, panel.offsets)
        )
        assert scale is not None
        return scale, offset

    def _codes(self, panel: Panel, block: Value) -> Iterator[Value]:
        return self.coding.load(
            panel.values[block * self.steps].reshape(4 * self.columns), self.columns
        )

    def prefetch(self, panel: Panel, block: Value) -> None:
        panel.values[block * self.steps].prefetch(self.steps * self.columns * 4)
        for per_group in filter(None, panel[1:]):
            per_group[self._group_of(block)].prefetch(self.columns)

    def _group_of(self, block: Value) -> Value:
        return block >> (self.group // self.block).bit_length() - 1


@dataclass(frozen=True)
class Dense(Product):
    """Inputs stay float32, unless the processor multiplies pairs of bfloat16."""

    input_type: Type

    def prepare(self, x: Value, prepared: Buffer) -> None:
        prepared.store(narrow(self.target, x, self.input_type))

    def accumulate(
        self, sums: list[Value], prepared: list[Buffer], panel: Panel, block: Value
    ) -> list[Value]:
        for step in range(self.steps):
            values = panel.values[block * self.steps + step]
            pairs = zip(sums, (token.view(F32)[step].load() for token in prepared), strict=True)
            if self.input_type == BF16:
                w = values.view(F32).load(self.columns)
                sums = [dot_bfloat_pairs(self.target, sum, w, x) for sum, x in pairs]
            else:
                w = widen(self.target, values.load(self.columns))
                sums = [fma(self.target, w, x, sum) for sum, x in pairs]
        return sums

    def expand(self, panel: Panel, block: Value) -> Iterator[Value]:
        for step in range(self.steps):
            values = panel.values[block * self.steps + step].load(self.columns * self.lane_elements)
            for first in range(self.lane_elements):
                yield widen(self.target, values[first :: self.lane_elements])

    def prefetch(self, panel: Panel, block: Value) -> None:
        panel.values[block * self.steps].prefetch(self.block * self.columns)


def product_for(weight: Weight, target: Target) -> Product:
    inputs = weight.shape[1]
    if weight.bits is not None:
        block = min(weight.group, 32)
        coding = Coding.of(weight, target, block)
        return Quantized(
            target,
            inputs,
            coding.width,
            weight.group,
            coding,
            block=block,
            steps=coding.words,
            lane_elements=4,
            block_bytes=block + 3 * 4,
            # Joining planes is worth sharing among more tokens.
            tile_sizes=(6, 4, 2, 1) if coding.width in (5, 6) else (4, 3, 2, 1),
        )
    return dense_product(target, inputs, element_of(weight.values))


def dense_product(target: Target, inputs: int, element: Type) -> Dense:
    input_type = BF16 if element == BF16 and target.has("avx512bf16") else F32
    per_word, steps = 32 // input_type.bits, 4
    return Dense(
        target,
        inputs,
        element.bits,
        input_type,
        block=steps * per_word,
        steps=steps,
        lane_elements=per_word,
        block_bytes=steps * 4,
        tile_sizes=(8, 4, 1) if target.registers == 32 else (6, 4, 1),
    )
