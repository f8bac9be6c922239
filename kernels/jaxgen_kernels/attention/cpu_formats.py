"""How the CPU attention kernels write and read a page, for each KV cache dtype.

A page of one KV head has two blocks: keys as `[dim, slots]`, and values as `[slots, dim]`. So
neither product sums across a vector's lanes. An 8-bit block begins with its slots' scales.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from jaxgen_kernels.native.control import loop
from jaxgen_kernels.native.functions import compute_absmax, nearest_integer
from jaxgen_kernels.native.memory import Buffer, stack
from jaxgen_kernels.native.multiplier import Multiplier, Prefetch
from jaxgen_kernels.native.primitives import E4M3_DECODE_FACTOR, encode_e4m3, fma, narrow, widen
from jaxgen_kernels.native.targets import Target
from jaxgen_kernels.native.values import (
    BF16,
    F32,
    I8,
    I16,
    I32,
    Operand,
    Value,
    ceil_div,
    clip,
    maximum,
    select,
)
from jaxgen_kernels.pages import PAGE_SIZE, QUANTIZED_MAX

KEYS, VALUES = 0, 1
SCALE_BYTES = 2 * PAGE_SIZE
"""Size of the bfloat16 scales at the start of an 8-bit block."""


@dataclass(frozen=True)
class FloatFormat:
    """Unquantized blocks. The subclasses add scales around the same two matrix products."""

    target: Target
    head_dim: int
    max_queries: int
    """The largest `count` of a product."""
    multiply: Multiplier

    interleave: ClassVar[int] = 1
    """How many consecutive indices of a block's first axis are stored side by side."""

    @property
    def padded_dim(self) -> int:
        return self.head_dim + -self.head_dim % self.target.lanes

    def write_key(self, block: Buffer, slot: Value, key: Value) -> None:
        elements, step = self._encode_vector(block, slot, key), self.interleave
        with loop(self.head_dim) as i:
            index = (i // step * PAGE_SIZE + slot) * step + i % step
            self._get_elements(block)[index].store(elements[i].load())

    def write_value(self, block: Buffer, slot: Value, value: Value) -> None:
        elements = self._encode_vector(block, slot, value)
        self._get_elements(block)[slot * self.padded_dim].store(elements.load(self.head_dim))

    def allocate_queries(self, count: int) -> Buffer:
        return stack(F32, count, self.head_dim)

    def store_query(self, row: Buffer, query: Value) -> None:
        """Fills one row of the buffer from `allocate_queries`."""
        row.store(query)

    def compute_scores(
        self, scores: Buffer, queries: Buffer, count: Value, keys: Buffer, prefetch: Prefetch | None
    ) -> None:
        """`scores = queries @ keys`, for the first `count` queries."""
        matrix = self._get_matrix(keys, PAGE_SIZE)
        self.multiply(scores, queries, count, matrix, (0, self.head_dim), ahead=prefetch)

    def accumulate_values(
        self,
        outputs: Buffer,
        get_decay: Callable[[Value], Value],
        weights: Buffer,
        count: Value,
        values: Buffer,
        slots: tuple[Value, Value],
        prefetch: Prefetch,
    ) -> None:
        """`outputs = outputs * get_decay(query) + weights @ values` over a range of `slots`.

        Overwrites `weights`.
        """
        matrix = self._get_matrix(values, self.padded_dim)
        self.multiply(outputs, weights, count, matrix, slots, get_decay, prefetch)

    def start_prefetch(self, block: Buffer, num_slots: Operand, num_steps: Operand) -> Prefetch:
        """Plans to fetch `num_slots` of `block` during a product over `num_steps` slots.

        What that product will not reach is requested at once.
        """
        rows = self._get_matrix(block, self.padded_dim)
        with loop(num_slots // self.interleave, start=num_steps // self.interleave) as row:
            rows[row].prefetch(self.padded_dim)
        return Prefetch(
            rows, (num_slots + self.interleave - 1) // self.interleave * self.padded_dim
        )

    def _get_matrix(self, block: Buffer, width: int) -> Buffer:
        """The right operand of a product."""
        return block.reshape(width)

    def _get_elements(self, block: Buffer) -> Buffer:
        """The block's elements as integers, which every processor can move."""
        return block.view(block.element.as_integer)

    def _encode_vector(self, block: Buffer, slot: Value, vector: Value) -> Buffer:
        """The elements to store for a key or a value. Writes its scale, if it has one."""
        elements = stack(block.element, self.head_dim)
        elements.store(narrow(self.target, vector, block.element))
        return self._get_elements(elements)


class _ScaledFormat(FloatFormat, ABC):
    """8-bit elements, with one bfloat16 scale per slot."""

    dtype: ClassVar[str]

    def start_prefetch(self, block: Buffer, num_slots: Operand, num_steps: Operand) -> Prefetch:
        block.prefetch(SCALE_BYTES)
        return super().start_prefetch(block, num_slots, num_steps)

    def _get_elements(self, block: Buffer) -> Buffer:
        return block[SCALE_BYTES]

    def _encode_vector(self, block: Buffer, slot: Value, vector: Value) -> Buffer:
        """The arithmetic of `quantize_kv`."""
        limit, absmax = QUANTIZED_MAX[self.dtype], compute_absmax(vector)
        # The difference turns an infinite scale into NaN, which no score or weight can hide.
        stored_scale = narrow(self.target, absmax * (1 / limit) + (absmax - absmax), BF16)
        block.view(BF16)[slot].store(stored_scale)
        scale, elements = widen(self.target, stored_scale), stack(I8, self.head_dim)
        scaled = clip(vector / select(scale > 0, scale, 1), -limit, limit)
        elements.store(self._round_elements(scaled))
        return elements

    @abstractmethod
    def _round_elements(self, scaled: Value) -> Value:
        """The bytes for a float32 vector that is within the range of `dtype`."""

    def _load_scales(self, block: Buffer) -> Value:
        return widen(self.target, block.view(BF16).load(PAGE_SIZE))

    def _scale_weights(self, weights: Buffer, scales: Value) -> Value:
        """A masked slot has the weight 0, and may have a stale NaN for its scale."""
        row = weights.load(PAGE_SIZE)
        return select(row.equals(0), 0.0, row * scales)


class Float8Format(_ScaledFormat):
    """E4M3 elements, which the products decode to float32."""

    dtype = "float8_e4m3fn"

    def store_query(self, row: Buffer, query: Value) -> None:
        row.store(query * E4M3_DECODE_FACTOR)

    def compute_scores(
        self, scores: Buffer, queries: Buffer, count: Value, keys: Buffer, prefetch: Prefetch | None
    ) -> None:
        super().compute_scores(scores, queries, count, keys, prefetch)
        with loop(count) as i:
            scores[i].store(scores[i].load(PAGE_SIZE) * self._load_scales(keys))

    def accumulate_values(
        self,
        outputs: Buffer,
        get_decay: Callable[[Value], Value],
        weights: Buffer,
        count: Value,
        values: Buffer,
        slots: tuple[Value, Value],
        prefetch: Prefetch,
    ) -> None:
        with loop(count) as i:
            scales = self._load_scales(values) * E4M3_DECODE_FACTOR
            weights[i].store(self._scale_weights(weights[i], scales))
        super().accumulate_values(outputs, get_decay, weights, count, values, slots, prefetch)

    def _get_matrix(self, block: Buffer, width: int) -> Buffer:
        return self._get_elements(block).reshape(width)

    def _round_elements(self, scaled: Value) -> Value:
        return encode_e4m3(scaled)


class Int8Format(_ScaledFormat):
    """Integer products of int8 pairs with int16 pairs, which need no conversion to float.

    Each query, and each query's weights for one page, are rounded to int16 with their own scale.
    """

    dtype = "int8"
    interleave = 2

    def write_value(self, block: Buffer, slot: Value, value: Value) -> None:
        elements = self._encode_vector(block, slot, value)
        pairs = self._get_elements(block).reshape(self.padded_dim, 2)[slot // 2]
        with loop(self.head_dim) as i:  # another thread may be writing the other slot of the pair
            pairs[i, slot % 2].store(elements[i].load())

    def allocate_queries(self, count: int) -> Buffer:
        """A row is the int16 pairs of a query, then its float32 scale."""
        return stack(I32, count, self._num_pairs + 1)

    def store_query(self, row: Buffer, query: Value) -> None:
        row[self._num_pairs - 1].store(0)  # an odd head_dim leaves half of this pair unwritten
        scale = _quantize_int16(row, query)
        row[self._num_pairs].store(scale)

    def compute_scores(
        self, scores: Buffer, queries: Buffer, count: Value, keys: Buffer, prefetch: Prefetch | None
    ) -> None:
        dots, matrix = scores.view(I32, PAGE_SIZE), self._get_matrix(keys, PAGE_SIZE)
        self.multiply(dots, queries, count, matrix, (0, self._num_pairs), ahead=prefetch)
        with loop(count) as i:
            scales = self._load_scales(keys) * queries[i, self._num_pairs].view(F32).load()
            scores[i].store(dots[i].load(PAGE_SIZE).to(F32) * scales)

    def accumulate_values(
        self,
        outputs: Buffer,
        get_decay: Callable[[Value], Value],
        weights: Buffer,
        count: Value,
        values: Buffer,
        slots: tuple[Value, Value],
        prefetch: Prefetch,
    ) -> None:
        pairs, scale_index = weights.view(I32, PAGE_SIZE), PAGE_SIZE // 2
        with loop(count) as i:
            scaled = self._scale_weights(weights[i], self._load_scales(values))
            pairs[i, scale_index].store(_quantize_int16(pairs[i], scaled))
        width = self.padded_dim
        dots, matrix = stack(I32, self.max_queries, width), self._get_matrix(values, width)
        depth = slots[0] // 2, ceil_div(slots[1], 2)
        self.multiply(dots, pairs, count, matrix, depth, ahead=prefetch)
        with loop(count) as i:
            update = dots[i].load(width).to(F32) * weights[i, scale_index].load()
            outputs[i].store(fma(self.target, outputs[i].load(width), get_decay(i), update))

    @property
    def _num_pairs(self) -> int:
        return -(-self.head_dim // 2)

    def _get_matrix(self, block: Buffer, width: int) -> Buffer:
        return self._get_elements(block).view(I16, width)

    def _round_elements(self, scaled: Value) -> Value:
        return nearest_integer(scaled).to(I8)


def _quantize_int16(destination: Buffer, x: Value) -> Value:
    """Stores `x` as int16 and returns its scale. No dot product with int8 can overflow int32."""
    limit, absmax = min(2**15 - 1, (2**31 - 1) // (128 * x.lanes)), compute_absmax(x)
    destination.store(nearest_integer(x * (limit / maximum(1e-30, absmax))).to(I16))
    return absmax * (1 / limit)


def get_page_format(dtype: str) -> type[FloatFormat]:
    return {"int8": Int8Format, "float8_e4m3fn": Float8Format}.get(dtype, FloatFormat)
