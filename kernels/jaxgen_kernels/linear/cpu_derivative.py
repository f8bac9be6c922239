"""The CPU's kernels for the derivative of `linear`, which keep to its layout of weights."""

from dataclasses import dataclass

from jaxgen_kernels.linear.cpu_products import Dense, Panel, Product
from jaxgen_kernels.native.call import Argument
from jaxgen_kernels.native.control import loop, tiles
from jaxgen_kernels.native.memory import Buffer, Variable, stack
from jaxgen_kernels.native.multiplier import Multiplier
from jaxgen_kernels.native.primitives import narrow
from jaxgen_kernels.native.targets import Target
from jaxgen_kernels.native.threads import parallel
from jaxgen_kernels.native.values import F32, Value, ceil_div, clip, constant, minimum, shuffle

CHUNK = 8
"""Panels of the weight."""
_BAND = 256
_PREPARED_PER_TASK = 4
_STRIP, _TOKENS_AT_ONCE = 96, 32
"""Of the weight's gradient."""


@dataclass(frozen=True)
class InputGradient:
    """`dy @ matrix`.

    A task owns a strip of the inputs. It expands a chunk of that strip into the panel of a
    transposed dense weight, which stays in the first-level cache while a band of tokens meets it.
    """

    source: Product
    """How the weight is packed."""
    product: Dense
    """How its transpose is multiplied."""

    @property
    def target(self) -> Target:
        return self.source.target

    @property
    def strip(self) -> int:
        return max(self.source.block, self.product.columns)

    @property
    def words(self) -> int:
        """That one token's `dy` takes for a panel of the weight."""
        return self.source.columns // self.product.lane_elements

    def emit(
        self,
        dy: Argument,
        values: Argument,
        dx: Buffer,
        prepared: Buffer,
        scales: Buffer | None = None,
        offsets: Buffer | None = None,
        live: Buffer | None = None,
    ) -> None:
        """`dy` is `[tokens, halves, outputs]`, and `prepared` `[chunks * tokens, CHUNK, words]`."""
        tokens = dy.rows if live is None else clip(live.load_index(), 0, dy.rows)
        strips, columns = dx.row_shape[0] // self.strip, self.source.columns
        with parallel(ceil_div(tokens, _PREPARED_PER_TASK)) as task:
            first, run = task * _PREPARED_PER_TASK, columns // dy.row_shape[0]
            with (
                loop(minimum(tokens, first + _PREPARED_PER_TASK), start=first) as token,
                loop(values.rows) as index,
            ):
                place = prepared[index // CHUNK * dy.rows + token, index % CHUNK]
                for half in range(dy.row_shape[0]):
                    part = dy[token, half, index * run].load(run)
                    self.product.prepare(part, place.view(self.product.input_type)[half * run])

        def panel(index: Value) -> Panel:
            return Panel(values[index], scales and scales[index], offsets and offsets[index])

        with parallel(ceil_div(dy.rows, _BAND) * strips) as task:
            first, start = task // strips * _BAND, task % strips * self.strip
            rows, sums = minimum(_BAND, dy.rows - first), stack(F32, _BAND, self.strip)
            with loop(rows) as token:
                sums[token].store(constant(0, F32 * self.strip))
            expanded = stack(F32, self.strip // columns, CHUNK, self.words, columns)
            count = clip(tokens - first, 0, _BAND)
            with loop(ceil_div(values.rows, CHUNK) * minimum(1, count)) as chunk:
                panels = minimum(CHUNK, values.rows - chunk * CHUNK)
                with loop(panels) as index:
                    own = chunk * CHUNK + index
                    self._expand(panel(own), panel(own + CHUNK), start, expanded, index)
                given = prepared[chunk * dy.rows + first].reshape(*prepared.row_shape)
                with loop(self.strip // columns) as part:
                    own_sums = sums[0, part * columns].reshape(self.strip)
                    self._multiply(own_sums, given, count, expanded[part], panels)
            with loop(rows) as token:
                dx[first + token, start].store(sums[token].load(self.strip))

    def _expand(self, panel: Panel, ahead: Panel, start: Value, out: Buffer, index: Value) -> None:
        source, columns = self.source, self.source.columns
        inputs = []
        for offset in range(0, self.strip, source.block):
            block = minimum(source.blocks - 1, (start + offset) // source.block)
            source.prefetch(ahead, block)
            for weights in source.expand(panel, block):
                inputs.append(narrow(self.target, weights, self.product.input_type).view(F32))
        for part in range(self.strip // columns):
            transposed = _transposed(inputs[part * columns : (part + 1) * columns])
            for number, words in enumerate(transposed):
                out[part, index].reshape()[number * self.words].store(words)

    def _multiply(
        self, sums: Buffer, prepared: Buffer, tokens: Value, expanded: Buffer, panels: Value
    ) -> None:
        product = self.product
        values = expanded.view(product.input_type, product.columns, product.lane_elements)

        def tile(first: Value, size: int) -> None:
            running = [Variable(sums[first + i].load(product.columns)) for i in range(size)]
            with loop(panels * (self.words // product.steps)) as block:
                dy = [prepared[first + i].reshape()[block * product.steps] for i in range(size)]
                updated = product.accumulate(list(running), dy, Panel(values, None, None), block)
                for sum, value in zip(running, updated, strict=True):
                    sum.set(value)
            for i, sum in enumerate(running):
                sums[first + i].store(sum)

        tiles(tokens, product.tile_sizes, tile)


@dataclass(frozen=True)
class WeightGradient:
    """`dy.T @ x` for a float32 weight, as its panels. A task owns a strip of one panel."""

    target: Target

    def emit(self, x: Argument, dy: Buffer, dvalues: Argument, live: Buffer | None = None) -> None:
        """`dy` is `[tokens, halves, outputs]`, and `dvalues` `[panels, inputs, columns]`."""
        tokens = x.rows if live is None else clip(live.load_index(), 0, x.rows)
        (inputs, columns), halves = dvalues.row_shape, dy.row_shape[0]
        run, multiply = columns // halves, Multiplier(self.target, (8, 4))
        with parallel(dvalues.rows * -(-inputs // _STRIP)) as task:
            panel, start = task % dvalues.rows, task // dvalues.rows * _STRIP
            out, count = dvalues[panel, start].reshape(columns), minimum(_STRIP, inputs - start)
            with loop(count) as row:
                out[row].store(constant(0, F32 * columns))
            gathered = stack(F32, _TOKENS_AT_ONCE, columns)
            with loop(tokens, step=_TOKENS_AT_ONCE) as first:
                depth = minimum(_TOKENS_AT_ONCE, tokens - first)
                with loop(depth) as token:
                    for half in range(halves):
                        part = dy[first + token, half, panel * run].load(run)
                        gathered[token, half * run].store(part)
                left = x[first, start].reshape(inputs)
                multiply(out, left, count, gathered, (0, depth), lambda _: 1, transposed=True)


def _transposed(rows: list[Value]) -> list[Value]:
    """Vectors that, end to end, hold the transpose of a power of two of rows."""
    half, lanes = len(rows) // 2, rows[0].lanes
    zipped = [lane + second for lane in range(lanes) for second in (0, lanes)]
    for _ in range(half.bit_length()):
        pairs = zip(rows[:half], rows[half:], strict=True)
        rows = [shuffle(*pair, part) for pair in pairs for part in (zipped[:lanes], zipped[lanes:])]
    return rows
