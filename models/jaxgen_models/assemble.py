"""Builds a model from a checkpoint's weights: each matrix is read, quantized and packed."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from jaxgen_kernels.dispatch import Kernels, default_device
from jaxgen_kernels.self_test import AttentionUsage, KernelSelfTest, LinearUsage
from jaxgen_kernels.stages import LayerNorm, Norm
from jaxgen_kernels.weight import Weight, quantize, quantize_fp8
from jaxgen_models.config import Config
from jaxgen_models.weights import Attention, FeedForward, Layer, Model

_MatrixKey = tuple[str, int | None]
"""A parameter name and its layer index."""

_quantize_on_device = jax.jit(quantize, static_argnums=1)
_quantize_fp8_on_device = jax.jit(quantize_fp8)


class Parts(Protocol):
    """A whole model's `Roles`, or one shard of them."""

    @property
    def config(self) -> Config: ...

    @property
    def tied(self) -> bool: ...

    def array(self, role: str, layer: int | None, kind: str = "weight") -> Any: ...

    def matrix(self, role: str, layer: int | None) -> Weight: ...


def assemble(
    parts: Parts,
    kernels: Kernels,
    *,
    bits: int | None = None,
    fp8: bool = False,
    dtype: str | None = None,
    self_test: KernelSelfTest | None = None,
    num_threads: int = 0,
    on_first_layer: Callable[[Model], None] | None = None,
) -> Model:
    """Loads `parts` onto the default device.

    Args:
        bits: Quantizes the layers that have more bits, and makes a dense embedding and head int8.
        fp8: With `bits=8`, the layers become FP8 instead of int8.
        dtype: The type of the weights that stay dense.
        self_test: With it, a kernel that fails its self-test is replaced by the reference.
        num_threads: Worker threads, each with one matrix in flight. With 0 the caller does the
            work, so the call can be traced.
        on_first_layer: Called, while the workers continue, with the abstract model that results
            if every layer has the types and layouts of layer 0.
    """
    config, activation_dtype = parts.config, kernels.activation_dtype
    normed, residual = (
        LinearUsage(normed=True, dtype=activation_dtype),
        LinearUsage(input_dtype=activation_dtype),
    )
    uses = {
        "head": LinearUsage(normed=True),
        "qkv": normed,
        "out": residual,
        "gate_up": dataclasses.replace(normed, activation=config.activation),
        "down": residual,
    }
    # Each shape is tested once, and different shapes concurrently.
    self_test_locks = {name: threading.Lock() for name in uses}

    def load_array(name: str, layer_index: int | None, kind: str = "weight") -> Any:
        array = parts.array(name, layer_index, kind)
        return None if array is None else jax.device_put(array)

    def load_norm(name: str, layer_index: int | None = None) -> Any:
        """None if the model has no such norm."""
        scale, bias = load_array(name, layer_index), load_array(name, layer_index, "bias")
        if bias is not None:
            return LayerNorm(scale, bias, config.norm_epsilon)
        return None if scale is None else Norm(scale, config.norm_epsilon)

    def can_pack(name: str, weight: Weight) -> bool:
        # The CPU's kernels for quantized weights round the activations.
        if name not in uses or (weight.is_quantized and dtype == "float32"):
            return False
        with self_test_locks[name]:
            return not self_test or self_test.check_linear(weight, kernels.linear, uses[name])

    def load_matrix(key: _MatrixKey) -> Weight:
        name, layer_index = key
        matrix_bits = bits and 8 if layer_index is None else bits
        is_fp8 = fp8 and layer_index is not None
        weight = _convert_weight(parts.matrix(name, layer_index), matrix_bits, is_fp8, dtype)
        weight = weight.packed(kernels.linear) if can_pack(name, weight) else weight
        on_device: Weight = jax.tree.map(jnp.asarray, weight)
        return on_device

    def load_layer(index: int, matrices: Iterator[Weight]) -> Layer:
        weights = {name: next(matrices) for name in config.layer_shapes}
        qk_norm = load_norm("query_norm", index), load_norm("key_norm", index)
        self_attn = Attention(
            load_norm("mixer_norm", index),
            weights["qkv"],
            weights["out"],
            qk_norm if config.qk_norm else None,
            load_norm("mixer_output_norm", index),
        )
        mlp = FeedForward(
            load_norm("feed_forward_norm", index),
            weights["gate_up"],
            weights["down"],
            load_norm("feed_forward_output_norm", index),
        )
        return Layer(self_attn, mlp)

    # The largest matrices go first, while the most memory is free for their temporary copies.
    keys: list[_MatrixKey] = (
        [("head", None)] if parts.tied else [("head", None), ("embedding", None)]
    )
    keys += [(name, index) for index in range(config.layers) for name in config.layer_shapes]
    with _load_in_order(load_matrix, keys, num_threads) as matrices:
        tested_kernels = _test_attention(kernels, config, self_test)
        head = next(matrices)
        embedding = None if parts.tied else next(matrices)
        norm, positions = load_norm("norm"), load_array("positions", None)
        layers: tuple[Layer, ...] = (load_layer(0, matrices),)
        model = Model(embedding, layers, norm, head, config, tested_kernels, positions)
        if on_first_layer:
            on_first_layer(jax.tree.map(_to_abstract, model.replace(layers=layers * config.layers)))
        for index in range(1, config.layers):
            layers += (load_layer(index, matrices),)
            # One layer is packed while the next is read; no more raw tensors than that are queued.
            jax.block_until_ready(layers[-2])
    loaded: Model = jax.block_until_ready(model.replace(layers=layers))
    return loaded


def _convert_weight(weight: Weight, bits: int | None, fp8: bool, dtype: str | None) -> Weight:
    is_on_device = isinstance(weight.values, jax.Array)
    if fp8 and not weight.is_quantized:
        return (_quantize_fp8_on_device if is_on_device else quantize_fp8)(weight)
    if bits and (not weight.is_quantized or (weight.bits or 8) > bits):
        quantized: Weight = (_quantize_on_device if is_on_device else quantize)(weight, bits)
        return quantized
    if not weight.is_quantized and dtype:
        return weight.replace(values=jnp.asarray(weight.values, dtype))
    return weight


def _test_attention(kernels: Kernels, config: Config, self_test: KernelSelfTest | None) -> Kernels:
    if self_test:
        geometry = config.heads, config.kv_heads, config.head_dim
        for window in dict.fromkeys(config.windows):
            usage = AttentionUsage(*geometry, window, config.attention_softcap, config.qk_norm)
            kernels = self_test.check_attention(kernels, usage)
    return kernels


def _to_abstract(array: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


@contextlib.contextmanager
def _load_in_order(
    load_matrix: Callable[[_MatrixKey], Weight], keys: Sequence[_MatrixKey], num_threads: int
) -> Iterator[Iterator[Weight]]:
    if not num_threads:
        yield map(load_matrix, keys)
        return
    device = default_device()

    def load_and_wait(key: _MatrixKey) -> Weight:
        """Waiting frees the temporary copies before this thread takes another matrix."""
        with jax.default_device(device):  # the setting is thread-local
            weight: Weight = jax.block_until_ready(load_matrix(key))
        return weight

    executor = ThreadPoolExecutor(num_threads, "jaxgen-load")
    try:
        yield executor.map(load_and_wait, keys)
    finally:
        executor.shutdown(cancel_futures=True)
