"""Makes opaque kernels (FFI calls, Pallas) work under `grad`, `vmap` and `shard_map`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def with_backward[Result](
    backward: Callable[[tuple[Any, ...], Result, Result], Any],
    kernel: Callable[..., Result],
    under_grad: Callable[..., Result] | None = None,
) -> Callable[..., Result]:
    """`kernel`, whose operands' cotangents are `backward(operands, result, cotangent)`."""
    function = jax.custom_vjp(kernel)

    def forward(*operands: Any) -> tuple[Result, tuple[tuple[Any, ...], Result]]:
        result = (under_grad or kernel)(*operands)
        return result, (operands, result)

    function.defvjp(forward, lambda kept, cotangent: backward(kept[0], kept[1], cotangent))
    return function


def with_derivative_of[Result](
    reference: Callable[..., Result], kernel: Callable[..., Result]
) -> Callable[..., Result]:
    """`kernel`, differentiated as if it were `reference`, which is recomputed on the way back."""

    def backward(operands: tuple[Any, ...], _: Result, cotangent: Result) -> Any:
        return jax.vjp(reference, *(after(cotangent, x) for x in operands))[1](cotangent)

    return with_backward(backward, kernel)


def after(cotangent: Any, operand: Any) -> Any:
    """An operand that, if it is an array of floats, cannot be used before the cotangent exists.

    Otherwise XLA recomputes during the forward pass, and holds the results. On CPU up to JAX 0.10,
    `optimization_barrier` does not stop that, and so neither does `jax.checkpoint`.
    """

    def is_float(x: Any) -> bool:
        return isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.floating)

    if not is_float(operand):
        return operand
    first = next(filter(is_float, jax.tree.leaves(cotangent)))
    return jnp.where(jnp.any(first.ravel()[:1] > jnp.inf), 0, operand)


def map_in_turn[Result](
    kernel: Callable[..., Result], batched: list[Any], operands: tuple[Any, ...]
) -> Result:
    """A `vmap` that calls `kernel` once per element. Unbatched operands are not copied."""
    leaves, tree = jax.tree.flatten(operands)
    flags = jax.tree.leaves(batched)

    def call(elements: list[Any]) -> Result:
        mixed = [leaf if it is None else it for leaf, it in zip(leaves, elements, strict=True)]
        return kernel(*jax.tree.unflatten(tree, mixed))

    mapped = [leaf if flag else None for leaf, flag in zip(leaves, flags, strict=True)]
    results: Result = lax.map(call, mapped)
    return results


def mappable[Result](kernel: Callable[..., Result]) -> Callable[..., Result]:
    """`kernel` with `map_in_turn` as its `vmap` rule."""
    function = jax.custom_batching.custom_vmap(kernel)

    @function.def_vmap
    def rule(_: int, batched: list[Any], *operands: Any) -> tuple[Result, Any]:
        results = map_in_turn(function, batched, operands)
        return results, jax.tree.map(lambda _: True, results)

    return function


def opaque[Result](kernel: Callable[..., Result]) -> Callable[..., Result]:
    """`kernel` made `mappable`, with results that vary as its operands do."""

    def call(*operands: Any) -> Result:
        axes = varying_axes(operands)
        return mappable(lambda *given: varying(kernel(*given), axes))(*varying(operands, axes))

    return call


def varying_axes(operands: Any) -> frozenset[str]:
    """The axes of the enclosing `shard_map` over which any of the operands differs."""
    return frozenset().union(*(jax.typeof(x).mat.varying for x in jax.tree.leaves(operands)))


def varying[Result](arrays: Result, axes: frozenset[str]) -> Result:
    """Marks arrays as differing over `axes`, which JAX cannot infer through an opaque kernel."""

    def mark(array: jax.Array) -> Any:
        missing = tuple(sorted(axes - varying_axes(array)))
        return lax.pcast(array, missing, to="varying") if missing else array

    marked: Result = jax.tree.map(mark, arrays)
    return marked
