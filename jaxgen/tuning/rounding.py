"""Rounds one matrix to int4 so that its outputs, rather than its entries, change least.

Inputs are rounded in turn, and those still to come make up for the error so far, as in GPTQ. The
inputs that carry the most go first, but a group's stay together. So the result needs no
permutation, and a group's scale can be chosen by the error that it really leaves.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import cho_solve
from jaxtyping import Array, Float, Int

from jaxgen_kernels.padding import widened
from jaxgen_kernels.weight import Weight

GROUP = 32
_PEAK_CODES = -np.linspace(7, 9.4, 13, dtype=np.float32)
"""Where the scales that are tried put a group's extreme value. Beyond -8 it is clipped."""

Moments = Float[Array, "inputs inputs"]
"""The sum over tokens of `outer(x, x)`."""


def rounded(weight: Weight, matrix: Float[Array, "outputs inputs"], moments: Moments) -> Weight:
    """`matrix` in int4, for inputs that have these `moments`, with `weight`'s bias and gate."""
    with jax.default_matmul_precision("highest"):
        codes, scales = _rounded(matrix, moments)
    kept: dict[str, Any] = {"bias": weight.bias, "shape": weight.shape, "gated": weight.gated}
    return Weight(codes, scales, bits=4, group=GROUP, **kept)


def damped(moments: Moments, share: float) -> Moments:
    """As if each input also had noise, with this `share` of a typical input's power.

    That keeps a fit from trusting directions which the text happened not to excite.
    """
    power = jnp.mean(jnp.diag(moments))
    return moments + jnp.where(power > 0, share * power, 1) * jnp.eye(len(moments))


@jax.jit
def regression(
    products: Float[Array, "outputs inputs"], moments: Moments
) -> Float[Array, "outputs inputs"]:
    """The matrix that best maps `x` to `y`, given the sum of `outer(y, x)`."""
    solved: Array = cho_solve((jnp.linalg.cholesky(moments), True), products.T)
    return solved.T


@jax.jit
def _rounded(matrix: Float[Array, "outputs inputs"], moments: Moments) -> tuple[Array, Array]:
    inputs = matrix.shape[1]
    size = inputs + -inputs % GROUP
    moments = widened(widened(moments, size), size, 0)
    order = _order(jnp.diag(moments))
    moments += jnp.diag(jnp.arange(size) >= inputs)
    # With moments = R R', the error is |(matrix - result) R|^2. R is upper triangular, so entry
    # k of that product involves only the inputs up to k, and input k is rounded to cancel it.
    root = jnp.flip(jnp.linalg.cholesky(jnp.flip(moments[order][:, order])))
    exact = widened(matrix, size).T[order]
    groups = jnp.arange(size // GROUP)
    corners = root.reshape(-1, GROUP, len(groups), GROUP)[groups, :, groups]
    inverses = jnp.linalg.inv(corners)

    def round_group(errors: Array, index: Array) -> tuple[Array, Any]:
        own = partial(lax.dynamic_slice_in_dim, start_index=index * GROUP, slice_size=GROUP)
        ideal = own(exact) + inverses[index].T @ (own(root, axis=1).T @ errors)
        codes, scale = _best_rounding(ideal, corners[index])
        errors = lax.dynamic_update_slice(errors, own(exact) - codes * scale, (index * GROUP, 0))
        return errors, (codes.astype(jnp.int8), scale.astype(jnp.float16))

    _, (codes, scales) = lax.scan(round_group, jnp.zeros_like(exact), groups)
    codes = codes.reshape(size, -1)[jnp.argsort(order)][:inputs]
    return codes.T.astype(jnp.int4), scales[jnp.argsort(order[::GROUP])].T


def _order(power: Float[Array, " inputs"]) -> Int[Array, " inputs"]:
    """The groups by falling power, and the inputs of each group likewise."""
    groups = power.reshape(-1, GROUP)
    within = jnp.argsort(-groups, 1) + GROUP * jnp.arange(len(groups))[:, None]
    return within[jnp.argsort(-groups.sum(1))].ravel()


def _best_rounding(
    ideal: Float[Array, "group outputs"], root: Float[Array, "group group"]
) -> tuple[Float[Array, "group outputs"], Float[Array, " outputs"]]:
    """Rounds a group with each of several scales, and keeps the best one for each output."""
    high, low = ideal.max(0), ideal.min(0)
    scales = jnp.where(high > -low, high, low) / _PEAK_CODES[:, None]
    scales = lax.optimization_barrier(scales.astype(jnp.float16)).astype(jnp.float32)
    steps, feedback = jnp.where(scales == 0, 1, scales), root / jnp.diag(root)

    def round_input(errors: Array, index: Array) -> tuple[Array, Any]:
        target = ideal[index] + jnp.tensordot(feedback[:, index], errors, 1)
        codes = jnp.clip(jnp.round(target / steps), -8, 7)
        loss = jnp.square(root[index, index] * (target - codes * scales))
        return errors.at[index].set(ideal[index] - codes * scales), (codes, loss)

    errors = jnp.zeros((GROUP, *scales.shape))
    _, (codes, losses) = lax.scan(round_input, errors, jnp.arange(GROUP))
    best, outputs = losses.sum(0).argmin(0), jnp.arange(ideal.shape[1])
    return codes[:, best, outputs], scales[best, outputs]
