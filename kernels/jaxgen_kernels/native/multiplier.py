"""Small matrix products, in tiles that fill the registers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from jaxgen_kernels.native.control import loop, tiles
from jaxgen_kernels.native.memory import Buffer, Variable
from jaxgen_kernels.native.primitives import decode_e4m3, dot_int16_pairs, fma, widen
from jaxgen_kernels.native.targets import Target
from jaxgen_kernels.native.values import I8, I16, I32, Operand, Value, constant, minimum


class Prefetch(NamedTuple):
    """Memory that a product fetches in step with its own reads, for the product after it."""

    start: Buffer
    elements: Operand

    def fetch(self, offset: Value, elements: int) -> None:
        self.start.reshape()[minimum(self.elements - elements, offset)].prefetch(elements)


@dataclass(frozen=True)
class Multiplier:
    target: Target
    tile_sizes: tuple[int, ...]
    """Rows in a tile, most first. They must be able to cover every count of rows."""

    def __call__(
        self,
        out: Buffer,
        left: Buffer,
        count: Operand,
        right: Buffer,
        depth: tuple[Operand, Operand],
        kept: Callable[[Value], Operand] | None = None,
        ahead: Prefetch | None = None,
        transposed: bool = False,
    ) -> None:
        """`out = out * kept(row) + left @ right` for `count` rows, over a range of the inner axis.

        `transposed` says that `left` has the inner axis first. `left` and `out` are float32, and
        `right` is any float, or E4M3 bytes (see `decode_e4m3`). Or else `out` is int32, and an
        element is a pair along the inner axis: two int16 in `left`, and two int8 in `right`.
        """
        target, (width,), lanes = self.target, right.row_shape, self.target.lanes

        def tile(first: Value, size: int) -> None:
            room = min(target.registers * 3 // 4 // size, 8)
            strip = lanes * max(n for n in range(1, room + 1) if width // lanes % n == 0)
            rows = [first + i for i in range(size)]
            with loop(width, step=strip) as start:
                columns = [start + offset for offset in range(0, strip, lanes)]
                sums = [[Variable(constant(0, out.element * lanes)) for _ in columns] for _ in rows]
                places = [
                    (row, out[row, column], sum)
                    for row, own in zip(rows, sums, strict=True)
                    for column, sum in zip(columns, own, strict=True)
                ]
                if kept is not None:
                    for row, place, sum in places:
                        sum.set(place.load(lanes) * kept(row))
                with loop(depth[1], start=depth[0]) as k:
                    if ahead is not None:
                        ahead.fetch(k * width + start, strip)
                    factors = [self._load_vector(right[k, column]) for column in columns]
                    for row, own in zip(rows, sums, strict=True):
                        factor = (left[k, row] if transposed else left[row, k]).load()
                        for vector, sum in zip(factors, own, strict=True):
                            sum.set(self._multiply_add(vector, factor, sum))
                for _, place, sum in places:
                    place.store(sum)

        tiles(count, self.tile_sizes, tile)

    def _load_vector(self, source: Buffer) -> Value:
        """One register of the right operand."""
        vector = source.load(self.target.lanes)
        if source.element == I16:
            return vector.view(I8).to(I16)
        return (decode_e4m3 if source.element == I8 else widen)(self.target, vector)

    def _multiply_add(self, vector: Value, factor: Value, total: Value) -> Value:
        if factor.type == I32:
            return dot_int16_pairs(self.target, total, vector, factor)
        return fma(self.target, vector, factor, total)
