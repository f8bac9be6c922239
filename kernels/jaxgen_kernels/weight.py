"""The one type of weight matrix, dense or quantized, and its packing for a back end."""

import importlib
from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxgen_kernels.backend import REFERENCE, Backend
from jaxgen_kernels.fp8 import FP8, quantize_rows

CODE_TYPES = {4: jnp.int4, 8: jnp.int8}
_QUANTIZED_AT_ONCE = 1 << 23
"""Weights that `quantize` widens to float32 at a time."""
_ALIGNMENT = 64


def all_codes(bits: int | None) -> range:
    return range(-(2 ** (bits - 1)), 2 ** (bits - 1)) if bits else range(0)


class Weight(struct.PyTreeNode):
    """The matrix `values * scales + offsets`, with a scale and an offset per group of inputs.

    An FP8 weight has e4m3 `values`, one scale per output, and no `bits`, offsets or permutation.
    `linear` quantizes its inputs to FP8 too, with one scale per token.

    The shapes below are those of the reference layout. A back end's `pack` rearranges the
    arrays as it likes; the static fields keep their meaning.
    """

    values: Array
    """`[outputs, inputs]`: floats, or signed codes of type int4 or int8."""
    scales: Array | None = None
    """`[outputs, ceil(inputs / group)]`, float16. For FP8, `[outputs, 1]`, float32."""
    offsets: Array | None = None
    """Like `scales`."""
    bias: Array | None = None
    """`[outputs]`, float32."""
    permutation: Int[Array, " inputs"] | None = None
    """Column `k` multiplies input `permutation[k]`."""
    shape: tuple[int, int] = struct.field(pytree_node=False, kw_only=True)
    bits: int | None = struct.field(pytree_node=False, default=None)
    """The width of integer values, 4 or 8. None if they are floats."""
    group: int = struct.field(pytree_node=False, default=32)
    """16, 32, 64 or 128."""
    levels: tuple[int, ...] | None = struct.field(pytree_node=False, default=None)
    """If only some codes occur, those in rising order. A back end may then store fewer bits."""
    gated: bool = struct.field(pytree_node=False, default=False)
    """The first half of the outputs, once activated, multiplies the second half."""
    backend: Backend = struct.field(pytree_node=False, default=REFERENCE)

    @classmethod
    def dense(
        cls,
        matrix: Float[Array, "outputs inputs"],
        bias: Float[Array, " outputs"] | None = None,
        *,
        gated: bool = False,
    ) -> "Weight":
        outputs, inputs = matrix.shape
        bias = None if bias is None else bias.astype(jnp.float32)
        return cls(matrix, bias=bias, shape=(outputs, inputs), gated=gated)

    @property
    def is_fp8(self) -> bool:
        return self.bits is None and self.scales is not None

    @property
    def is_quantized(self) -> bool:
        return self.scales is not None

    def get_kernels(self, backend: Backend | None = None) -> ModuleType:
        """The module that packs and multiplies this type of weight on `backend`, or on its own."""
        backend = backend or self.backend
        if backend.name == "gpu" and self.bits is None:
            return importlib.import_module("jaxgen_kernels.linear.gpu_dense")
        if backend.name == "cpu" and self.is_fp8:
            return importlib.import_module("jaxgen_kernels.linear.cpu_fp8")
        return (REFERENCE if self.is_fp8 else backend).module("linear")

    @property
    def possible_codes(self) -> Sequence[int]:
        return self.levels or all_codes(self.bits)

    def packed(self, backend: Backend) -> "Weight":
        """The same matrix laid out for `backend`. One with no kernel for it leaves it as it is."""
        return self if backend == self.backend else _pack(self.unpacked(), backend)

    def unpacked(self, rows: Int[Array, " rows"] | None = None) -> "Weight":
        """The matrix in the reference layout, or only these `rows` of an ungated one."""
        # On CPU, XLA would otherwise widen a whole bfloat16 table ahead of a loop that reads rows.
        weight, rows = (self, None) if rows is None else jax.lax.optimization_barrier((self, rows))
        plain: Weight = self.get_kernels().unpack(weight, rows)
        shape = self.shape if rows is None else (len(rows), self.shape[1])
        return plain.replace(shape=shape, backend=REFERENCE)

    def matrix(self, rows: Int[Array, " rows"] | None = None) -> Float[Array, "rows inputs"]:
        """The numbers that this weight stands for; float32 if it is quantized."""
        plain = self.unpacked(rows)
        matrix = plain.values
        if plain.is_fp8:
            return jax.lax.stop_gradient(matrix).astype(jnp.float32) * jnp.asarray(plain.scales)

        def per_input(per_group: Array) -> Array:
            return jnp.repeat(per_group.astype(jnp.float32), self.group, 1)[:, : self.shape[1]]

        if plain.scales is not None:
            matrix = matrix.astype(jnp.float32) * per_input(plain.scales)
        if plain.offsets is not None:
            matrix += per_input(plain.offsets)
        if plain.permutation is not None:
            matrix = matrix[:, jnp.argsort(plain.permutation)]
        return matrix

    def regrouped(self, group: int) -> "Weight":
        """Of one in the reference layout: the same matrix, by a `group` that divides its own."""
        if group == self.group:
            return self
        scales, offsets = jax.tree.map(
            lambda x: x.repeat(self.group // group, axis=1)[:, : -(-self.shape[1] // group)],
            (self.scales, self.offsets),
        )
        return self.replace(scales=scales, offsets=offsets, group=group)

    def part(self, rows: slice = slice(None), columns: slice = slice(None)) -> "Weight":
        """`matrix()[rows, columns]` in the reference layout, ungated, with those rows' bias.

        Columns are cut between groups. A permutation scatters the inputs over all the groups, so
        a weight that has one becomes dense when its columns are cut.
        """
        plain, (outputs, inputs) = self.unpacked(), self.shape
        start, stop, step = columns.indices(inputs)
        shape = len(range(outputs)[rows]), len(range(inputs)[columns])
        bias = None if plain.bias is None else plain.bias[rows]
        if plain.permutation is not None and (start, stop, step) != (0, inputs, 1):
            return Weight.dense(plain.part(rows).matrix()[:, columns], bias)
        if self.bits and (step != 1 or start % self.group or (stop < inputs and stop % self.group)):
            raise ValueError(
                f"Inputs {start} to {stop} of a quantized weight are not whole groups of "
                f"{self.group}. Cut it into fewer parts."
            )
        groups = slice(start // self.group, -(-stop // self.group)) if self.bits else slice(None)
        scales, offsets = jax.tree.map(lambda x: x[rows, groups], (plain.scales, plain.offsets))
        values = plain.values[rows, columns]
        return plain.replace(
            values=values, scales=scales, offsets=offsets, bias=bias, shape=shape, gated=False
        )


def stack(weights: Sequence[Weight], gated: bool = False) -> Weight:
    """Joins weights in the reference layout along their outputs. Host arrays are copied there.

    Quantized ones take the most bits and the smallest group among them, which changes no value.
    The result is dense if their permutations differ, or if only some are FP8, or if one of them is
    dense: then of its type.
    """
    first = weights[0]
    dense = [weight.values.dtype for weight in weights if not weight.is_quantized]
    is_compatible = all(
        weight.bits and _same(weight.permutation, first.permutation) for weight in weights
    )
    if all(weight.is_fp8 for weight in weights):
        alike = list(weights)
    elif not is_compatible:
        dtype = jnp.result_type(*dense or [np.dtype(np.float32)])
        alike = [_as_dense(weight, dtype) for weight in weights]
    else:
        bits, group = max(w.bits or 0 for w in weights), min(w.group for w in weights)
        levels = tuple(sorted({code for weight in weights for code in weight.possible_codes}))
        some = levels if len(levels) < 2**bits else None
        alike = [_widened(weight, bits, group).replace(levels=some) for weight in weights]
    lengths = [weight.shape[0] for weight in weights]
    joined = {
        name: _joined([getattr(weight, name) for weight in alike], lengths)
        for name in ("values", "scales", "offsets", "bias")
    }
    return alike[0].replace(**joined, shape=(sum(lengths), first.shape[1]), gated=gated)


def _same(first: Array | None, second: Array | None) -> bool:
    return first is second or np.array_equal(np.asarray(first), np.asarray(second))


def _as_dense(weight: Weight, dtype: np.dtype) -> Weight:
    is_plain = not weight.is_quantized and weight.permutation is None
    matrix = weight.values if is_plain else weight.matrix()
    return Weight.dense(matrix if matrix.dtype == dtype else matrix.astype(dtype), weight.bias)


def _widened(weight: Weight, bits: int, group: int) -> Weight:
    if bits != weight.bits:
        weight = weight.replace(values=weight.values.astype(CODE_TYPES[bits]), bits=bits)
    return weight.regrouped(group)


def _joined(parts: list[Any], lengths: list[int]) -> Any:
    """Zeros stand in for the parts that are None, unless all are."""
    like = next((part for part in parts if part is not None), None)
    if like is None:
        return None
    parts = [
        np.zeros((length, *like.shape[1:]), like.dtype) if part is None else part
        for part, length in zip(parts, lengths, strict=True)
    ]
    if not all(isinstance(part, np.ndarray) for part in parts):
        return jnp.concatenate(parts)
    # On CPU, JAX reads an aligned array in place. Its own copy costs far more than this one.
    size = sum(part.nbytes for part in parts)
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    aligned = memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(like.dtype)
    return np.concatenate(parts, out=aligned.reshape(-1, *like.shape[1:]))


@partial(jax.jit, static_argnums=1)
def _pack(weight: Weight, backend: Backend) -> Weight:
    packed: Weight = weight.get_kernels(backend).pack(weight, backend)
    return packed


def quantize(weight: Weight, bits: int, group: int = 32) -> Weight:
    """Rounds a weight to the nearest integers, with one scale per `group` inputs."""
    round_block = partial(_round_to_integers, bits=bits, group=group)
    return _quantize_in_blocks(weight, round_block, CODE_TYPES[bits]).replace(
        bits=bits, group=group
    )


def quantize_fp8(weight: Weight) -> Weight:
    """Rounds a weight to FP8, with one scale per output.

    Scales are powers of two, so the shards of a matrix round as the whole matrix does.
    """
    return _quantize_in_blocks(weight, _round_to_fp8, FP8).replace(bits=None)


def _quantize_in_blocks(
    weight: Weight, round_block: Callable[[Weight], tuple[Array, Array]], dtype: DTypeLike
) -> Weight:
    """Blocks of rows bound the temporary memory. Under `jit` XLA fuses it away, so one is used."""
    plain, (outputs, inputs) = weight.unpacked(), weight.shape
    is_traced = isinstance(plain.values, jax.core.Tracer)
    rows = outputs if is_traced else max(1, _QUANTIZED_AT_ONCE // inputs)
    parts = (plain.replace(bias=None).part(slice(n, n + rows)) for n in range(0, outputs, rows))
    blocks = [jax.block_until_ready(round_block(part)) for part in parts]
    values, scales = _concatenate_blocks(blocks, dtype)
    return plain.replace(values=values, scales=scales, offsets=None, permutation=None, levels=None)


@jax.jit
def _round_to_fp8(weight: Weight) -> tuple[Array, Array]:
    return quantize_rows(weight.matrix(), power_of_two=True)


@partial(jax.jit, static_argnums=(1, 2))
def _round_to_integers(weight: Weight, bits: int, group: int) -> tuple[Array, Array]:
    (outputs, inputs), limit = weight.shape, 2 ** (bits - 1)
    padded = jnp.pad(weight.matrix().astype(jnp.float32), ((0, 0), (0, -inputs % group)))
    groups = padded.reshape(outputs, -1, group)
    high, low = groups.max(-1), groups.min(-1)
    # Signed codes reach one further below zero than above, so the extreme value goes there.
    scales = (jnp.where(high > -low, high, low) / -limit).astype(jnp.float16)
    scales = jax.lax.optimization_barrier(scales)  # or XLA on GPU skips that rounding below
    steps = jnp.where(scales == 0, 1, scales.astype(jnp.float32))[..., None]
    codes = jnp.clip(jnp.round(groups / steps), -limit, limit - 1).astype(jnp.int8)
    return codes.reshape(outputs, -1)[:, :inputs], scales


@partial(jax.jit, static_argnums=1)
def _concatenate_blocks(blocks: list[tuple[Array, Array]], dtype: DTypeLike) -> tuple[Array, Array]:
    values, scales = map(jnp.concatenate, zip(*blocks, strict=True))
    return values.astype(dtype), scales
