"""What the way back through a deep model needs: clean padding, and no rearranging by XLA."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxgen_kernels.backend import REFERENCE, Backend
from jaxgen_kernels.native.call import Argument, run
from jaxgen_kernels.native.control import loop
from jaxgen_kernels.native.memory import Buffer
from jaxgen_kernels.native.targets import Target, target_named
from jaxgen_kernels.native.values import constant, maximum
from jaxgen_kernels.padding import without_padding
from jaxgen_kernels.transforms import opaque, with_backward, with_derivative_of

Flat = Float[Array, "tokens width"]


def rematerialized[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """A `jax.checkpoint` that holds on CPU too, if the work starts from a bare array operand."""
    return with_derivative_of(function, function)


def barrier(stream: Flat, live: Int[Array, ""], backend: Backend) -> Flat:
    """`stream`. Under `grad`, it and its cotangent are `cleared`.

    That cotangent is a sum over all later layers, which XLA on CPU would otherwise add up anew for
    every use, in time that grows as the square of the depth.
    """
    if backend == REFERENCE:  # which then keeps its forward-mode derivative
        return stream
    return with_backward(
        lambda given, _, cotangent: (cleared(cotangent, given[1], backend), None),
        lambda stream, _: stream,
        under_grad=lambda stream, live: cleared(stream, live, backend),
    )(stream, live)


def cleared(x: Flat, live: Int[Array, ""] | None, backend: Backend) -> Flat:
    """`without_padding`. On CPU it works in place, and XLA fuses nothing across it."""
    if live is None or backend.name != "cpu":
        return without_padding(x, live)

    def clear(x: Flat, live: Int[Array, ""]) -> Flat:
        operands = {"x": x, "live": jnp.asarray(live, jnp.int32).reshape(1)}
        results = {"x": jax.ShapeDtypeStruct(x.shape, x.dtype)}
        return run(Clear(target_named(backend.target)), operands, results)["x"]

    return opaque(clear)(x, live)


@dataclass(frozen=True)
class Clear:
    target: Target

    def emit(self, x: Argument, live: Buffer) -> None:
        (width,), first = x.row_shape, maximum(0, live.load_index())
        zeros = constant(0, x.element.as_integer * math.gcd(width, self.target.lanes))
        with loop(x.rows, start=first) as token, loop(width, step=zeros.lanes) as start:
            x[token, start].store(zeros)
