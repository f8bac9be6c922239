"""Combines partial attention results, each computed over a part of the context."""

from collections.abc import Sequence
from functools import reduce

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxgen_kernels.backend import Backend
from jaxgen_kernels.mosaic import launch
from jaxgen_kernels.mosaic.elements import gather, scatter
from jaxgen_kernels.mosaic.layouts import ROWS, index
from jaxgen_kernels.mosaic.ptx import Ref

MAX_SPLITS = 16

SplitTypes = tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct | None]


def get_split_types(splits: int, queries: int, width: int, dtype: DTypeLike) -> SplitTypes:
    """Each split's outputs and, if there are several, the base-2 log of its softmax denominator."""
    if splits == 1:
        return jax.ShapeDtypeStruct((1, queries, width), dtype), None
    outputs = jax.ShapeDtypeStruct((splits, queries, width), jnp.float32)
    return outputs, jax.ShapeDtypeStruct((splits, queries, 8), jnp.float32)


def combine_partials(outputs: Sequence[Array], log_sums: Sequence[Array]) -> tuple[Array, Array]:
    """The output and the base-2 log of the softmax denominator over all of the parts."""
    maximum = reduce(jnp.maximum, log_sums)
    weights = [jnp.exp2(log_sum - maximum) for log_sum in log_sums]
    total = reduce(jnp.add, weights)
    return reduce(jnp.add, map(jnp.multiply, weights, outputs)) / total, maximum + jnp.log2(total)


def merge_splits(
    backend: Backend,
    outputs: Float[Array, "splits queries width"],
    log_sums: Float[Array, "splits queries 8"] | None,
    dtype: DTypeLike,
) -> Float[Array, "queries width"]:
    splits, queries, width = outputs.shape
    if log_sums is None:
        return outputs[0]

    def run_block(outputs: Ref, log_sums: Ref, merged: Ref) -> None:
        query = 4 * lax.axis_index("queries") + index((4, 32), 0, ROWS)
        at = query, 32 * lax.axis_index("columns") + index((4, 32), 1, ROWS)
        logs = [gather(backend, log_sums.at[n, :, 0], (query,), ROWS) for n in range(splits)]
        parts = [gather(backend, outputs.at[n], at, ROWS) for n in range(splits)]
        scatter(backend, merged, at, combine_partials(parts, logs)[0], ROWS)

    out_type = jax.ShapeDtypeStruct((queries, width), dtype)
    grid = {"columns": width // 32, "queries": -(-queries // 4)}
    call = launch.kernel(run_block, backend, "merge", grid, out_type)
    return jnp.asarray(call(outputs, log_sums))
