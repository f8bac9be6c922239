"""`normalize` on CPU."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxgen_kernels.native import functions
from jaxgen_kernels.native.call import Argument, check_shape, run
from jaxgen_kernels.native.control import loop
from jaxgen_kernels.native.memory import Buffer, Variable
from jaxgen_kernels.native.targets import Target
from jaxgen_kernels.native.threads import parallel
from jaxgen_kernels.native.values import F32, Value, constant
from jaxgen_kernels.stages import LayerNorm, Norm


def normalize(
    target: Target, x: Float[Array, "tokens width"], norm: Norm | LayerNorm
) -> Float[Array, "tokens width"]:
    operands = {"scale": norm.scale} | ({"bias": norm.bias} if isinstance(norm, LayerNorm) else {})
    for name, vector in operands.items():
        check_shape(f"The norm's {name}", vector, x.shape[1])
    floats = {name: array.astype(jnp.float32) for name, array in (operands | {"x": x}).items()}
    results = {"y": jax.ShapeDtypeStruct(x.shape, jnp.float32)}
    return run(Normalize(target, norm.epsilon), floats, results)["y"]


@dataclass(frozen=True)
class Normalize:
    target: Target
    epsilon: float

    def emit(self, x: Argument, scale: Buffer, y: Buffer, bias: Buffer | None = None) -> None:
        (width,) = x.row_shape
        lanes = math.gcd(width, 2 * self.target.lanes)

        def summed(term: Callable[[Value], Value]) -> Value:
            sums = Variable(constant(0, F32 * lanes))
            with loop(width, step=lanes) as start:
                sums.set(sums + term(x[token, start].load(lanes)))
            return functions.total(sums)

        with parallel(x.rows) as token:
            mean = constant(0, F32) if bias is None else summed(lambda part: part) / width
            squares = summed(lambda part: (part - mean) * (part - mean))
            factor = functions.inverse_rms(squares, width, self.epsilon)
            with loop(width, step=lanes) as start:
                part = (x[token, start].load(lanes) - mean) * factor * scale[start].load(lanes)
                y[token, start].store(part if bias is None else part + bias[start].load(lanes))
