"""`linear` for 16-bit float and FP8 weights on NVIDIA GPUs. Weights keep the reference layout.

One kernel applies the norm and quantizes the activations. The product then runs in cuBLAS, or on
Hopper, for `GEMM_KERNEL_DTYPES`, in jaxgen's GEMM, which fuses the remaining stages.
"""

from collections.abc import Hashable
from functools import partial

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxgen_kernels.backend import Backend
from jaxgen_kernels.fp8 import FP8
from jaxgen_kernels.linear import reference
from jaxgen_kernels.linear.gpu_gemm import Epilogue, compute_gemm
from jaxgen_kernels.linear.gpu_gemm_config import select_gemm_config
from jaxgen_kernels.linear.gpu_prologue import prepare_inputs
from jaxgen_kernels.linear.reference import ungated, unpack
from jaxgen_kernels.mosaic.launch import is_hopper
from jaxgen_kernels.padding import widened
from jaxgen_kernels.stages import Activation, Norm
from jaxgen_kernels.weight import Weight

__all__ = ["get_block_config", "linear", "pack", "ungated", "unpack"]

GEMM_KERNEL_DTYPES: tuple[DTypeLike, ...] = ()
"""Add a weight type once `benchmarks/gpu_matmul_layer.py` shows that the GEMM beats cuBLAS."""

_TARGETS_WITHOUT_FP8 = ("sm80", "sm86", "sm87")
_PADDED_TOKENS = 16
_TMA_ALIGNMENT = 16
"""In bytes, of the rows of both operands and of the result."""


def pack(weight: Weight, backend: Backend) -> Weight:
    dtypes = [jnp.bfloat16, jnp.float16] + [FP8] * (backend.target not in _TARGETS_WITHOUT_FP8)
    is_supported = weight.values.dtype in dtypes and weight.permutation is None
    return weight.replace(backend=backend) if is_supported else weight


def uses_gemm_kernel(weight: Weight) -> bool:
    outputs, inputs = weight.shape
    row_bytes = inputs * weight.values.dtype.itemsize, outputs // (1 + weight.gated) * 2
    is_aligned = all(size % _TMA_ALIGNMENT == 0 for size in row_bytes)
    return is_hopper(weight.backend) and weight.values.dtype in GEMM_KERNEL_DTYPES and is_aligned


def get_block_config(num_tokens: int, weight: Weight) -> Hashable:
    """Equal for token counts that run the same kernels with the same tiles."""
    if not uses_gemm_kernel(weight):
        return None
    return select_gemm_config(num_tokens, weight, jnp.dtype(jnp.bfloat16))


def linear(
    x: Float[Array, "tokens inputs"],
    weight: Weight,
    norm: Norm | None,
    residual: Float[Array, "tokens outputs"] | None,
    live: Int[Array, ""] | None,
    *,
    activation: Activation | None,
    dtype: DTypeLike,
) -> Float[Array, "tokens outputs"]:
    backend, part_count = weight.backend, 1 + weight.gated
    if not uses_gemm_kernel(weight):
        x, token_scales = prepare_inputs(backend, x, norm, live, weight.values.dtype, len(x))
        y = _multiply_with_cublas(x, token_scales, weight, dtype)
        return reference.finish(y, weight.bias, residual, weight.gated, activation).astype(dtype)

    # A residual is added in float32, whatever the type of the result.
    gemm_dtype = jnp.dtype(dtype if residual is None else jnp.float32)
    residual = None if residual is None else residual.astype(gemm_dtype)
    config = select_gemm_config(len(x), weight, gemm_dtype)
    scale_count = len(x) + -len(x) % config.cluster_tokens
    x, token_scales = prepare_inputs(backend, x, norm, live, weight.values.dtype, scale_count)
    channel_scales, bias = (
        None if vector is None else vector.reshape(part_count, -1)
        for vector in (weight.scales, weight.bias)
    )
    epilogue = Epilogue(token_scales, channel_scales, bias, activation, part_count)
    y = compute_gemm(backend, config, x, weight.values, epilogue, residual, live, gemm_dtype)
    return y.astype(dtype)


def _multiply_with_cublas(
    x: Float[Array, "tokens inputs"],
    token_scales: Float[Array, " tokens"] | None,
    weight: Weight,
    output_dtype: DTypeLike,
) -> Float[Array, "tokens products"]:
    """Products are stored in bfloat16 if the result is, or if FP8 has rounded far more already."""
    is_narrow = weight.is_fp8 or x.dtype == output_dtype == jnp.bfloat16
    product_dtype = jnp.bfloat16 if is_narrow else jnp.float32
    y: Array
    multiply = partial(jnp.einsum, "tk,nk->tn", preferred_element_type=product_dtype)
    if len(x) == 1:  # XLA would convert the whole matrix to `product_dtype` for a vector product.
        padded = lax.optimization_barrier(widened(x, _PADDED_TOKENS, 0))
        y = lax.optimization_barrier(multiply(padded, weight.values))[:1]
    else:
        y = multiply(x, weight.values)
    y = y.astype(jnp.float32)
    return y if token_scales is None else y * token_scales[:, None] * jnp.asarray(weight.scales).T
