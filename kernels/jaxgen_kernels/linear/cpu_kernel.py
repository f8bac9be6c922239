"""The CPU's `linear` kernel: prepare each token once, then multiply panel by panel."""

import math
from dataclasses import dataclass

from jaxgen_kernels.linear.cpu_products import Panel, Product
from jaxgen_kernels.native import functions
from jaxgen_kernels.native.call import Argument
from jaxgen_kernels.native.control import loop, tiles
from jaxgen_kernels.native.memory import Buffer, Variable, stack
from jaxgen_kernels.native.primitives import fma
from jaxgen_kernels.native.targets import Target
from jaxgen_kernels.native.threads import parallel
from jaxgen_kernels.native.values import F32, Value, ceil_div, clip, constant, minimum
from jaxgen_kernels.stages import Activation

_ACTIVATIONS = {"silu": functions.silu, "gelu_tanh": functions.gelu_tanh}

_PREPARED_PER_TASK = 2
_BAND = 64
"""Tokens that meet each panel in one task. Their prepared inputs stay in the second-level cache."""
_THIN = 64
_PREFETCH_BYTES = 8192
_FRACTION_BITS = 12


@dataclass(frozen=True)
class Linear:
    product: Product
    epsilon: float | None
    activation: Activation | None
    gated: bool

    @property
    def target(self) -> Target:
        return self.product.target

    @property
    def band(self) -> int:
        """A thin weight, as in an adapter, is bound by its stores, which few rows keep in order."""
        return 8 if self.product.inputs <= _THIN else _BAND

    def emit(
        self,
        x: Argument,
        values: Argument,
        y: Buffer,
        prepared: Buffer,
        scales: Buffer | None = None,
        offsets: Buffer | None = None,
        bias: Buffer | None = None,
        permutation: Buffer | None = None,
        norm: Buffer | None = None,
        residual: Buffer | None = None,
        live: Buffer | None = None,
    ) -> None:
        tokens = x.rows if live is None else clip(live.load_index(), 0, x.rows)
        with parallel(ceil_div(tokens, _PREPARED_PER_TASK)) as task:
            first = task * _PREPARED_PER_TASK
            with loop(minimum(tokens, first + _PREPARED_PER_TASK), start=first) as token:
                self._prepare(self._permuted(x[token], permutation), norm, prepared[token])

        with parallel(ceil_div(tokens, self.band) * values.rows) as task:
            first, index = task // values.rows * self.band, task % values.rows
            count = minimum(self.band, tokens - first)
            panel = Panel(values[index], scales and scales[index], offsets and offsets[index])
            sums = self._multiply(prepared[first].reshape(*prepared.row_shape), count, panel)
            with loop(count) as token:
                out = self._activate(sums[token].load(self.product.columns), bias and bias[index])
                place = first + token, index * out.lanes
                y[place].store(out if residual is None else out + residual[place].load(out.lanes))

    def _permuted(self, x: Buffer, permutation: Buffer | None) -> Buffer:
        """XLA's gather of columns would take as long as the product."""
        if permutation is None:
            return x
        inputs, width = self.product.inputs, self.product.blocks * self.product.block
        permuted = stack(F32, width)
        permuted[width - self.product.block].store(constant(0, F32 * self.product.block))
        with loop(inputs) as i:
            permuted[i].store(x[clip(permutation[i].load_index(), 0, inputs - 1)].load())
        return permuted

    def _prepare(self, x: Buffer, norm: Buffer | None, prepared: Buffer) -> None:
        product = self.product
        if self.epsilon is not None:
            lanes = math.gcd(product.blocks * product.block, 2 * product.columns)
            squares = Variable(constant(0, F32 * lanes))
            with loop(product.blocks * product.block, step=lanes) as start:
                part = x[start].load(lanes)
                squares.set(fma(self.target, part, part, squares))
            factor = functions.inverse_rms(functions.total(squares), product.inputs, self.epsilon)
        with loop(product.blocks) as block:
            part = x[block * product.block].load(product.block)
            if norm is not None:
                part = part * factor * norm[block * product.block].load(product.block)
            product.prepare(part, prepared[block * product.block_bytes])

    def _multiply(self, prepared: Buffer, tokens: Value, panel: Panel) -> Buffer:
        product = self.product
        finished = stack(F32, self.band, product.columns)

        # Only the first tile reads the panel from memory. To keep memory busy during the others,
        # the next panel is fetched at an even pace over all of them.
        largest, *smaller = product.tile_sizes
        passes, left = tokens // largest, tokens % largest
        for size in smaller:
            passes, left = passes + left // size, left % size
        pace = (1 << _FRACTION_BITS) / passes
        block_bytes = product.block * product.columns * product.weight_bits // 8
        lead = _PREFETCH_BYTES // block_bytes << _FRACTION_BITS
        ahead = Variable(((1 << _FRACTION_BITS) - pace) * product.blocks + lead)

        def tile(first: Value, size: int) -> None:
            sums = [Variable(constant(0, F32 * product.columns)) for _ in range(size)]
            with loop(product.blocks) as block:
                product.prefetch(panel, ahead >> _FRACTION_BITS)
                ahead.set(ahead + pace)
                inputs = [prepared[first + i, block * product.block_bytes] for i in range(size)]
                updated = product.accumulate(list(sums), inputs, panel, block)
                for sum, value in zip(sums, updated, strict=True):
                    sum.set(value)
            for i, sum in enumerate(sums):
                finished[first + i].store(sum)

        tiles(tokens, product.tile_sizes, tile)
        return finished

    def _activate(self, sums: Value, bias: Buffer | None) -> Value:
        if bias is not None:
            sums += bias.load(sums.lanes)
        if self.activation is None:
            return sums
        activation = _ACTIVATIONS[self.activation]
        if not self.gated:
            return activation(self.target, sums)
        gates, factors = sums.split(sums.lanes // 2)
        return activation(self.target, gates) * factors
