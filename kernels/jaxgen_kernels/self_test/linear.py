"""The self-test of `linear`: one real weight, at each block configuration of its kernel."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxgen_kernels.backend import REFERENCE, Backend
from jaxgen_kernels.linear import linear
from jaxgen_kernels.self_test.comparison import MAX_NUM_TOKENS, compute_relative_error
from jaxgen_kernels.stages import Activation, Norm
from jaxgen_kernels.weight import Weight

_DISTINCT_ROWS = 251
"""Input rows repeat with this period. It is prime, so a wrong block index selects other values."""
_COMPARED_COLUMNS = 256
_MAX_OUTPUT_ELEMENTS = 1 << 28
"""Limits the head's result to 1 GiB. A step computes logits for at most 2,048 sequences."""


@dataclass(frozen=True)
class LinearUsage:
    """How a model calls `linear` with a weight: after a norm, or else with a residual."""

    normed: bool = False
    activation: Activation | None = None
    input_dtype: str = "float32"
    dtype: str = "float32"


def select_token_counts(packed: Weight) -> list[int]:
    """The smallest power of two for each block configuration that a step can use.

    A back end that compiles its block shapes for a token count reports them through
    `get_block_config(num_tokens, weight)`. The CPU's kernel takes the count at run time.
    """
    get_block_config = getattr(packed.get_kernels(), "get_block_config", None)
    if get_block_config is None:
        return [1, 16, 256]
    max_tokens = min(MAX_NUM_TOKENS, _MAX_OUTPUT_ELEMENTS // packed.shape[0])
    counts: dict[Hashable, int] = {}
    for exponent in range(max_tokens.bit_length()):
        counts.setdefault(get_block_config(2**exponent, packed), 2**exponent)
    return list(counts.values())


def measure_linear_error(weight: Weight, backend: Backend, usage: LinearUsage) -> float:
    """The reference computes only a sample of the columns, so it needs no dense matrix."""
    packed, rng = weight.packed(backend), np.random.default_rng(0)
    if packed.backend == REFERENCE:
        return 0
    num_inputs, num_outputs = weight.shape[1], weight.shape[0] // (2 if weight.gated else 1)
    columns = np.linspace(0, num_outputs - 1, min(num_outputs, _COMPARED_COLUMNS)).astype(np.int32)
    x = rng.standard_normal((_DISTINCT_ROWS, num_inputs), np.float32).astype(usage.input_dtype)
    norm, residual = None, None
    if usage.normed:
        norm = Norm(jnp.asarray(1 + rng.random(num_inputs, np.float32)), 1e-5)
    else:  # small, so that it cannot hide a wrong product
        residual = rng.standard_normal((_DISTINCT_ROWS, num_outputs), np.float32) / 10

    weight_rows = np.concatenate([columns, columns + num_outputs]) if weight.gated else columns
    sample = jax.jit(Weight.unpacked)(weight, weight_rows)
    sampled_residual = None if residual is None else residual[:, columns]
    apply_linear = partial(linear, activation=usage.activation, dtype=usage.dtype)
    expected = np.asarray(apply_linear(x, sample, norm=norm, residual=sampled_residual))

    @jax.jit
    def run_kernel(
        rows: Int[Array, " tokens"],
        live: Int[Array, ""],
        x: Float[Array, "distinct_rows inputs"],
        packed: Weight,
        norm: Norm | None,
        residual: Float[Array, "distinct_rows outputs"] | None,
    ) -> Float[Array, "tokens columns"]:
        """Repeats the rows and samples the columns on the device, so that transfers stay small."""
        residual = None if residual is None else residual[rows]
        y: Array = apply_linear(x[rows], packed, norm=norm, residual=residual, live=live)
        return y[:, columns]

    errors = []
    for num_tokens in select_token_counts(packed):
        rows = np.arange(num_tokens, dtype=np.int32) % _DISTINCT_ROWS
        actual = run_kernel(rows, np.int32(num_tokens), x, packed, norm, residual)
        errors.append(compute_relative_error(actual, expected[rows], block_rows=16))
    return float(np.max(errors))
