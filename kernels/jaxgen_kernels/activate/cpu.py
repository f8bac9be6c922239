"""`activate` on CPU, and its derivative."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxgen_kernels.native import functions
from jaxgen_kernels.native.call import Argument, padded, run
from jaxgen_kernels.native.control import loop
from jaxgen_kernels.native.memory import Buffer
from jaxgen_kernels.native.targets import Target
from jaxgen_kernels.native.threads import parallel
from jaxgen_kernels.native.values import Value
from jaxgen_kernels.stages import Activation

_GELU = math.sqrt(8 / math.pi), math.sqrt(8 / math.pi) * 0.044715


def activate(
    target: Target,
    x: Float[Array, "tokens products"],
    dy: Float[Array, "tokens outputs"] | None = None,
    *,
    activation: Activation,
    gated: bool,
) -> Array:
    """The activated `x`; or given `dy`, the cotangent of `x`."""
    halves = x.reshape(len(x), 1 + gated, -1)
    operands = jax.tree.map(
        lambda it: padded(it.astype(jnp.float32), target.lanes), {"x": halves, "dy": dy}
    )
    tokens, count, width = operands["x"].shape
    results = {"out": jax.ShapeDtypeStruct((tokens, 1 if dy is None else count, width), "float32")}
    out = run(Activate(target, activation), operands, results)["out"]
    return out[..., : halves.shape[2]].reshape(tokens, -1)


@dataclass(frozen=True)
class Activate:
    target: Target
    activation: Activation

    def emit(self, x: Argument, out: Buffer, dy: Buffer | None = None) -> None:
        (halves, width), lanes = x.row_shape, self.target.lanes
        with parallel(x.rows) as token, loop(width, step=lanes) as start:
            gate, *factor = (x[token, half, start].load(lanes) for half in range(halves))
            activated = getattr(functions, self.activation)(self.target, gate)
            if dy is None:
                results = [math.prod(factor, start=activated)]
            else:
                cotangent = dy[token, start].load(lanes)
                results = [math.prod(factor, start=cotangent * self._slope(gate))]
                results += [cotangent * activated] * len(factor)
            for half, result in enumerate(results):
                out[token, half, start].store(result)

    def _slope(self, x: Value) -> Value:
        """Both activations are `x * sigmoid(linear * x + cubic * x**3)`."""
        linear, cubic = (1, 0) if self.activation == "silu" else _GELU
        share = functions.sigmoid(self.target, x * (linear + cubic * x * x))
        return share * (1 + x * (1 - share) * (linear + 3 * cubic * x * x))
