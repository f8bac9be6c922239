"""Rounds a model's matrices one by one, each so as to bring the model back toward the original.

The text flows through the original layers and the rounded ones side by side. A matrix is fitted to
the inputs that it will really get, and aims at what the original gives, so it makes up for some of
the error before it. Of the original, only the matrices in hand are in memory.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float

from jaxgen.tuning.corpus import Chunks
from jaxgen.tuning.rounding import Moments, damped, regression, rounded
from jaxgen_kernels.batch import Batch
from jaxgen_kernels.linear import linear
from jaxgen_kernels.pages import PAGE_SIZE, Pages
from jaxgen_kernels.stages import LayerNorm, Norm, Rope
from jaxgen_kernels.weight import Weight
from jaxgen_models.cache import empty_cache
from jaxgen_models.decoder import embed
from jaxgen_models.formats.tensors import Roles
from jaxgen_models.hooks import Hooks
from jaxgen_models.layer import Hidden, Recipe, run_layer
from jaxgen_models.weights import Layer, Model

_FIRST_TOKEN_WEIGHT = 16.0
"""Most attention rests on a row's first token, so an error there reaches every other token."""
_ROUNDING_DAMPING, _READER_DAMPING, _WRITER_DAMPING = 0.04, 0.1, 1.5
"""A writer's inputs explain little of the stream's error, so a freer fit would learn noise."""

Sums = tuple[Moments, Float[Array, "errors inputs"]]
"""Over tokens: of `outer(input, input)`, and of `outer(error, input)`."""


class Block(NamedTuple):
    """Half of a layer."""

    field: str
    reader: str
    """The matrix that reads the residual stream."""
    writer: str
    """The matrix that adds to it."""
    points: tuple[str, str]
    """The hooks' names for the writer's input, and for the stream after the block."""


_ATTENTION = Block("mixer", "qkv", "out", ("heads", "middle"))
_FEED_FORWARD = Block("feed_forward", "gate_up", "down", ("neurons", "residual"))


class Calibration:
    """Takes `model` from plain int4 to calibrated. The first chunk is carried but not fitted to."""

    def __init__(self, model: Model, originals: Roles, chunks: Chunks) -> None:
        self.model, self._originals = model, originals
        _, rows, length = chunks.shape
        table = jnp.arange(rows * -(-length // PAGE_SIZE)).reshape(rows, -1)
        self._batch = Batch.of(jnp.zeros(rows, int), jnp.full(rows, length), table, rows * length)
        (self._pages,) = empty_cache(model.replace(layers=model.layers[:1]), table.size)
        self._weights = jnp.where(self._batch.positions == 0, _FIRST_TOKEN_WEIGHT, 1)[:, None]
        original = model.replace(embedding=self._original("embedding", None))
        self.exact, self.actual = (
            [jax.jit(embed)(one, chunk.ravel(), self._batch.positions) for chunk in chunks]
            for one in (original, model)
        )
        """Each chunk's residual stream, in the original and in the rounded model."""

    def round_layer(self, index: int) -> None:
        """Layers must come in order."""
        batch, rotation = self._batch, self.model.config.rotations[index]
        rope = rotation and rotation.at(batch.positions, batch.lengths[batch.rows])
        layers = list(self.model.layers)
        for block in (_ATTENTION, _FEED_FORWARD):
            run = partial(_run, Recipe.of(self.model, index), block, self._pages, batch, rope)
            layers[index] = self._round_block(block, index, layers[index], run)
        self.model = self.model.replace(layers=tuple(layers))

    def _round_block(self, block: Block, index: int, layer: Layer, run: Any) -> Layer:
        reader, writer = (self._original(role, index) for role in (block.reader, block.writer))
        original = _with(layer, block, {block.reader: reader, block.writer: writer})
        half = getattr(layer, block.field)

        def with_rounded(role: str, weight: Weight, change: Array, moments: Moments) -> Layer:
            new = rounded(weight, weight.matrix() + change, damped(moments, _ROUNDING_DAMPING))
            if not np.isfinite(np.asarray(new.scales)).all():
                raise ValueError(
                    f"Layer {index}'s {role} cannot be rounded: the model's weights or activations "
                    "are not finite, or are too large for float16. Check the checkpoint."
                )
            return _with(layer, block, {role: new.packed(getattr(half, role).backend)})

        pairs = zip(self.exact[1:], self.actual[1:], strict=True)
        moments, errors = _total(_reader_sums(half.norm, *it, self._weights) for it in pairs)
        change = reader.matrix() @ regression(errors, damped(moments, _READER_DAMPING))
        layer = with_rounded(block.reader, reader, change, moments)

        def writer_sums() -> Iterator[Sums]:
            for at, (before, actual) in enumerate(zip(self.exact, self.actual, strict=True)):
                exact, self.exact[at] = run(block.points, original, before)
                if at:
                    (inner,) = run(block.points[:1], layer, actual)
                    # A norm after the writer would keep it from mending the stream.
                    drift = before - actual if half.output_norm is None else 0
                    yield _writer_sums(writer, exact, inner, drift, self.exact[at], self._weights)

        moments, errors = _total(writer_sums())
        change = regression(errors, damped(moments, _WRITER_DAMPING))
        layer = with_rounded(block.writer, writer, change, moments)
        for at, actual in enumerate(self.actual):
            (self.actual[at],) = jax.block_until_ready(run(block.points[1:], layer, actual))
        return layer

    def _original(self, role: str, layer: int | None) -> Weight:
        on_device: Weight = jax.device_put(self._originals.matrix(role, layer))
        return on_device


def _with(layer: Layer, block: Block, weights: dict[str, Weight]) -> Layer:
    return layer.replace(**{block.field: getattr(layer, block.field).replace(**weights)})


@partial(jax.jit, static_argnames=("recipe", "block", "points"))
def _run(
    recipe: Recipe,
    block: Block,
    pages: Pages,
    batch: Batch,
    rope: Rope | None,
    points: tuple[str, ...],
    layer: Layer,
    hidden: Hidden,
) -> list[Array]:
    """The values at `points` when `hidden` enters the block. The compiler drops all other work."""
    entry = {} if block == _ATTENTION else {"middle": Partial(lambda given, _: given, hidden)}
    *_, captured = run_layer(recipe, layer, hidden, pages, batch, rope, Hooks(entry, points))
    return [captured[point].astype(jnp.float32) for point in points]


@jax.jit
def _reader_sums(
    norm: Norm | LayerNorm, exact: Hidden, actual: Hidden, weights: Float[Array, "tokens 1"]
) -> Sums:
    """The error is that of the inputs, which are fewer than the outputs."""
    return _sums(norm(actual), norm(exact) - norm(actual), weights)


@jax.jit
def _writer_sums(
    writer: Weight,
    exact: Float[Array, "tokens inputs"],
    actual: Float[Array, "tokens inputs"],
    drift: Hidden,
    stream: Hidden,
    weights: Float[Array, "tokens 1"],
) -> Sums:
    """The error is that of the stream. What reads it sees only its error relative to its size."""
    error = linear(exact - actual, writer.replace(bias=None)) + drift
    return _sums(actual, error, weights / (jnp.mean(stream**2, 1, keepdims=True) + 1e-12))


def _sums(x: Array, error: Array, weights: Float[Array, "tokens 1"]) -> Sums:
    weighted = x * weights
    return x.T @ weighted, error.T @ weighted


def _total(parts: Iterator[Sums]) -> Sums:
    total = next(parts)
    for part in parts:  # waiting keeps the chunks' parts from queueing up in memory
        total = jax.block_until_ready(jax.tree.map(jnp.add, total, part))
    return total
