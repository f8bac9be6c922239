"""`normalize`: a norm on its own, for where no matmul absorbs it."""

import jax
from jaxtyping import Array, Float

from jaxgen_kernels.dispatch import native_on_cpu
from jaxgen_kernels.normalize import cpu
from jaxgen_kernels.stages import LayerNorm, Norm


@jax.jit
def normalize(
    x: Float[Array, "tokens width"], norm: Norm | LayerNorm
) -> Float[Array, "tokens width"]:
    """`norm(x)`. On CPU it sums in a fixed order, where XLA's would depend on the token count."""
    y: Array = native_on_cpu(cpu.normalize, lambda x, norm: norm(x), x, norm)
    return y
