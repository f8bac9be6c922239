"""`attention`: causal grouped-query attention that extends a paged cache in place.

A back end is a module with `pack`, `unpack` and `attention` as in `reference.py`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jaxtyping import Array, Float

from jaxgen_kernels.attention import derivative, reference
from jaxgen_kernels.backend import REFERENCE
from jaxgen_kernels.batch import Batch
from jaxgen_kernels.pages import Pages
from jaxgen_kernels.stages import Norm, Rope
from jaxgen_kernels.transforms import (
    opaque,
    varying,
    varying_axes,
    with_backward,
    with_derivative_of,
)


@partial(jax.jit, static_argnames=("scale", "window", "softcap"))
def attention(
    qkv: Float[Array, "tokens (heads+2*kv_heads)*dim"],
    pages: Pages,
    batch: Batch,
    *,
    scale: float,
    rope: Rope | None = None,
    qk_norm: tuple[Norm, Norm] | None = None,
    window: int | None = None,
    softcap: float | None = None,
) -> tuple[Float[Array, "tokens heads*dim"], Pages]:
    """Writes the batch's keys and values to their pages, then attends over each row's pages.

    `qkv` holds all query heads, then the key heads, then the value heads. Queries and keys go
    through `qk_norm`, then `rope`. A query sees its own position and the `window - 1` before it.
    Every key and value, the batch's own included, is read after rounding to `pages.dtype`.
    The result has the type of `qkv`. Padding writes nothing and gets zeros.
    """
    scoring: dict[str, Any] = {"scale": scale, "window": window, "softcap": softcap}
    operands, is_reference = (qkv, pages, batch, rope, qk_norm), pages.backend == REFERENCE
    module = pages.backend.module("attention")
    attend: Callable[..., tuple[Array, Pages]] = partial(module.attention, **scoring)
    # Automatic differentiation would round the gradients of keys and values to the cache dtype.
    if not is_reference or pages.is_quantized or pages.dtype == "float16":
        backward = partial(derivative.backward, **scoring)
        attend = with_backward(backward, attend if is_reference else opaque(attend))
        operands = varying(operands, varying_axes(operands))
    return attend(*operands)


@partial(jax.jit, static_argnames=("scale", "window", "softcap"))
def attention_weights(
    qkv: Float[Array, "tokens (heads+2*kv_heads)*dim"],
    pages: Pages,
    batch: Batch,
    *,
    scale: float,
    rope: Rope | None = None,
    qk_norm: tuple[Norm, Norm] | None = None,
    window: int | None = None,
    softcap: float | None = None,
) -> Float[Array, "tokens heads positions"]:
    """The weights that `attention` used, given the `pages` that it returned."""
    exact = partial(reference.attention_weights, scale=scale, window=window, softcap=softcap)
    operands = qkv, pages, batch, rope, qk_norm
    if pages.backend.name != "cpu":
        return exact(*operands)
    fast = partial(pages.backend.module("attention").attention_weights, **exact.keywords)
    return with_derivative_of(exact, opaque(fast))(*varying(operands, varying_axes(operands)))
