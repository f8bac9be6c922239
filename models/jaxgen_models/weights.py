"""A model's weights, as a pytree."""

from flax import struct
from jax.sharding import AbstractMesh, Mesh
from jaxtyping import Array, Float

from jaxgen_kernels.dispatch import Kernels
from jaxgen_kernels.stages import LayerNorm, Norm
from jaxgen_kernels.weight import Weight
from jaxgen_models.config import Config

AnyMesh = Mesh | AbstractMesh


class Attention(struct.PyTreeNode):
    norm: Norm | LayerNorm
    qkv: Weight
    out: Weight
    qk_norm: tuple[Norm, Norm] | None = None
    output_norm: Norm | None = None


class FeedForward(struct.PyTreeNode):
    norm: Norm | LayerNorm
    gate_up: Weight
    down: Weight
    output_norm: Norm | None = None


class Layer(struct.PyTreeNode):
    mixer: Attention
    feed_forward: FeedForward


class Model(struct.PyTreeNode):
    embedding: Weight | None
    """None where the head serves as the embedding too."""
    layers: tuple[Layer, ...]
    """Not stacked, because a scan over stacked weights copies each slice."""
    norm: Norm | LayerNorm
    head: Weight
    config: Config = struct.field(pytree_node=False)
    kernels: Kernels = struct.field(pytree_node=False)
    positions: Float[Array, "context_length width"] | None = None
    shards: int = struct.field(pytree_node=False, default=1)
    """How many devices share each matrix. A `Weight`'s shape is that of one share."""
    mesh: AnyMesh | None = struct.field(pytree_node=False, default=None)
    """None on one device, and for the shard that a device sees within a `shard_map`."""

    def __repr__(self) -> str:
        return f"<jaxgen Model: the weights of a {self.config.family} of {len(self.layers)} layers>"


def check_model(model: object) -> None:
    if not isinstance(model, Model):
        raise ValueError(f"model must be of type Model, not {type(model).__name__}. Pass lm.model.")
