"""A roofline estimate of a forward pass. It reads no clock, so all hosts decide alike."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgen_kernels.native.targets import target_named
from jaxgen_models.weights import Model

# All costs are in bytes: the number that memory could deliver in the same time.
_MULTIPLY_COSTS = {"cpu": 0.165, "cpu_dot_product": 0.05, "accelerator": 0.012}
"""Per parameter and token, with 4-bit weights on CPU.

The first is fitted on Zen 3. The others are estimated from Zen 5's prefill and decode rates, and
from an H100's ratio of bandwidth to arithmetic."""
_CPU_TILE_SIZE = 4
"""The CPU kernels unpack the weights once per this many tokens, which costs as much as a token."""
_LAYER_LATENCIES = {"cpu": 3e5, "accelerator": 8e7}
"""Of launching one layer's kernels."""
_VERIFIER_OVERHEADS = {"cpu": 0.005, "accelerator": 0.12}
"""Of a speculative step over a plain step, as a fraction, apart from its matrix products.

These are estimates."""


@dataclass(frozen=True)
class CostModel:
    weight_bytes: float
    token_cost: float
    latency: float
    verifier_overhead: float
    skips_padding: bool
    """True on CPU, where cost follows the live tokens and loops may have data-dependent lengths.

    An accelerator pays for the whole compiled shape, and a GPU's host reads every loop condition.
    """

    @classmethod
    def from_model(cls, model: Model) -> "CostModel":
        """For one device, whether `model` is whole or a shard."""
        device = "cpu" if model.kernels.platform == "cpu" else "accelerator"
        arrays = jax.tree.leaves((model.layers, model.head))
        bits = sum(math.prod(x.shape) * jax.dtypes.itemsize_bits(x.dtype) for x in arrays)
        weight_bytes = bits / 8 / (1 if model.mesh is None else model.shards)
        num_parameters = model.config.parameters / model.shards
        multiply_cost = _MULTIPLY_COSTS[device]
        if device == "cpu":
            if _has_dot_product(model):
                multiply_cost = _MULTIPLY_COSTS["cpu_dot_product"]
            multiply_cost *= 1 if weight_bytes < num_parameters else 2
        latency = _LAYER_LATENCIES[device] * len(model.layers)
        token_cost = multiply_cost * num_parameters
        return cls(weight_bytes, token_cost, latency, _VERIFIER_OVERHEADS[device], device == "cpu")

    def estimate_forward(self, num_tokens: Any) -> Any:
        """`num_tokens` is a number or an array."""
        maximum = jnp.maximum if isinstance(num_tokens, jax.Array) else np.maximum
        if self.skips_padding:
            num_tokens = num_tokens - -num_tokens // _CPU_TILE_SIZE
        return self.latency + maximum(self.weight_bytes, self.token_cost * num_tokens)

    def estimate_relative_cost(self, num_seqs: Any, num_tokens: Any, draft_cost: Any) -> Any:
        """Of a speculative step that verifies `num_tokens`, over a plain step for `num_seqs`."""
        total = self.estimate_forward(num_tokens) + draft_cost
        return self.verifier_overhead + total / self.estimate_forward(num_seqs)


def _has_dot_product(model: Model) -> bool:
    """Whether the CPU kernels multiply and accumulate bytes in one instruction."""
    if model.kernels.linear.name != "cpu":
        return False
    target = target_named(model.kernels.linear.target)
    return target.has_vnni or target.has("dotprod")
