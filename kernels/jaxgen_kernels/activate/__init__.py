"""`activate`: an activation or a gate on its own, for where no matmul absorbs it."""

from functools import partial
from typing import Any

import jax
from jaxtyping import Array, Float

from jaxgen_kernels.activate import cpu
from jaxgen_kernels.dispatch import native_on_cpu
from jaxgen_kernels.stages import Activation, activated
from jaxgen_kernels.transforms import with_backward


@partial(jax.jit, static_argnums=(1, 2))
def activate(
    x: Float[Array, "tokens products"], activation: Activation, gated: bool
) -> Float[Array, "tokens outputs"]:
    """On CPU it gives the very bits that `linear` would have."""
    options: dict[str, Any] = {"activation": activation, "gated": gated}

    def forward(x: Array) -> Array:
        y: Array = native_on_cpu(partial(cpu.activate, **options), partial(activated, **options), x)
        return y

    return with_backward(lambda given, _, dy: (gradient(given[0], dy, **options),), forward)(x)


def gradient(
    x: Float[Array, "tokens products"],
    dy: Float[Array, "tokens outputs"],
    *,
    activation: Activation,
    gated: bool,
) -> Float[Array, "tokens products"]:
    """Of a float32 `x`. On CPU it takes one pass, where XLA's takes four."""

    def exact(x: Array, dy: Array) -> Any:
        return jax.vjp(lambda x: activated(x, activation, gated), x)[1](dy)[0]

    native = partial(cpu.activate, activation=activation, gated=gated)
    dx: Array = native_on_cpu(native, exact, x, dy)
    return dx
