"""The backward pass of an `attention` kernel: through the attention, then through the KV write.

It reads the pages that the kernel wrote, and works in float32 throughout, because the gradient of
a key often underflows float16. Rounding to the cache dtype counts as the identity (a
straight-through estimator). An 8-bit pool cannot hold a cotangent, so it gets and gives none.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxgen_kernels.attention import reference
from jaxgen_kernels.pages import Paged, Pages
from jaxgen_kernels.transforms import after, opaque


def backward(
    operands: tuple[Any, ...],
    results: tuple[Array, Pages],
    cotangents: tuple[Array, Pages],
    **scoring: Any,
) -> tuple[Any, ...]:
    (qkv, _, batch, rope, qk_norm), (y, written), (dy, dwritten) = operands, results, cotangents
    qkv, written = jax.tree.map(partial(after, dy), (qkv, written))

    def write(qkv: Array, pages: Pages, *stages: Any) -> tuple[reference.Heads, Paged, Paged]:
        q, pages = reference.write(qkv, Pages.of(*_in_float32(pages)), batch, *stages)
        return q, *pages.unpacked()

    # The write is linear in the pages, so those after it serve as well as those before it.
    (q, _, _), write_backward = jax.vjp(write, qkv, written, rope, qk_norm)
    attended, dy = (q, *_in_float32(written)), dy.astype(jnp.float32)
    if written.backend.name == "cpu":
        native = partial(written.backend.module("attention").gradients, written.backend, **scoring)
        dq, dkeys, dvalues = opaque(native)(*attended, batch, y, dy)
    else:
        attend = partial(reference.attend, batch=batch, **scoring)
        dq, dpool = jax.vjp(attend, q, Pages.of(*attended[1:]))[1](dy)
        dkeys, dvalues = dpool.unpacked()
    if not written.is_quantized:
        later_keys, later_values = _in_float32(dwritten)
        dkeys, dvalues = dkeys + later_keys, dvalues + later_values
    dqkv, dpages, *dstages = write_backward((dq, dkeys, dvalues))
    return dqkv, dpages, None, *dstages


def _in_float32(pages: Pages) -> tuple[Paged, Paged]:
    keys, values = pages.unpacked()
    return keys.astype(jnp.float32), values.astype(jnp.float32)
