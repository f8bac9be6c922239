"""Which back ends and number types a device gets."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxgen_kernels.backend import REFERENCE, Backend
from jaxgen_kernels.native.targets import default_target
from jaxgen_kernels.transforms import opaque, varying, varying_axes, with_derivative_of

_OLDEST_GPU = 80  # Ampere

_rejected_ranking_backends: set[Backend] = set()


@dataclass(frozen=True)
class Kernels:
    platform: str
    linear: Backend = REFERENCE
    attention: Backend = REFERENCE
    activation_dtype: str = "float32"
    cache_dtype: str = "float32"

    @classmethod
    def of(
        cls, platform: str, backend: Backend, *, float32: bool = False, quantized: bool = False
    ) -> "Kernels":
        """`float32` asks for full precision in every matmul and in the cache."""
        if platform == "cpu":
            # Its kernels for quantized weights round the activations to int8.
            linear = REFERENCE if float32 and quantized else backend
            return cls(platform, linear, backend, "float32", "float32" if float32 else "float16")
        return cls(platform) if float32 else cls(platform, backend, backend, "bfloat16", "bfloat16")


def default_device() -> Any:
    """Where JAX puts new arrays."""
    (device,) = jnp.zeros(()).devices()
    return device


def backend_for(device: Any) -> Backend:
    """The fastest back end for this device: the reference, if jaxgen has no other for it."""
    if device.platform == "cpu":
        return Backend("cpu", target.name) if (target := default_target()) else REFERENCE
    if device.platform == "tpu":
        return Backend("tpu", device.device_kind)
    if "cuda" in device.client.platform_version:
        generation = int(device.compute_capability.replace(".", ""))
        if generation >= _OLDEST_GPU:
            return Backend("gpu", f"sm{generation}")
    return REFERENCE


def get_ranking_backend() -> Backend:
    """The sampler's GPU back end, or else `REFERENCE`, which uses the native kernels on CPU.

    The sampler takes no packed weight that could name a back end, so this is decided at trace time.
    """
    target = jax.sharding.get_abstract_mesh().abstract_device
    if (device := jax.local_devices()[0]).platform == "gpu":
        backend = backend_for(device)
    elif target and target.platform in ("cuda", "gpu"):
        backend = Backend("gpu", "sm90")  # Lowering with no GPU attached: Mosaic assumes Hopper.
    else:
        backend = REFERENCE
    return REFERENCE if backend in _rejected_ranking_backends else backend


def reject_ranking_backend(backend: Backend) -> None:
    """`get_ranking_backend` never returns `backend` again in this process."""
    if backend not in _rejected_ranking_backends:
        _rejected_ranking_backends.add(backend)
        jax.clear_caches()  # Traces that selected it.


def native_on_cpu(native: Callable[..., Any], exact: Callable[..., Any], *operands: Any) -> Any:
    """For an operation with no layout of its own: `native(target, ...)` on CPU, else `exact`."""
    if not (target := default_target()):
        return exact(*operands)
    kernel = with_derivative_of(exact, opaque(partial(native, target)))
    operands = varying(operands, varying_axes(operands))
    return jax.lax.platform_dependent(*operands, cpu=kernel, default=exact)
