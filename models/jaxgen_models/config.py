"""What the decoder needs to know about a model, whatever its family or file format."""

from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxgen_kernels.stages import Activation
from jaxgen_models.rope import Rotation


@dataclass(frozen=True)
class Config:
    family: str
    vocab_size: int
    width: int
    hidden_width: int
    heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int | None, ...]
    """For each layer, how many positions a query sees; None for all."""
    rotations: tuple[Rotation | None, ...]
    """For each layer; None if it does not rotate."""
    context_length: int
    norm_epsilon: float
    attention_scale: float
    activation: Activation = "silu"
    gated: bool = True
    """If not, `gate_up` is one matrix, whose outputs are simply activated."""
    biased: tuple[str, ...] = ()
    """The roles that have a bias. A norm with one is a LayerNorm."""
    qk_norm: bool = False
    output_norms: bool = False
    """Whether a block's output is normalised too, before it joins the residual stream."""
    learned_positions: bool = False
    embedding_scale: float = 1.0
    attention_softcap: float | None = None
    logit_softcap: float | None = None
    tied_head: bool = False

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def layer_shapes(self) -> dict[str, tuple[int, int]]:
        """`(outputs, inputs)` of each matrix in a layer."""
        return {
            "qkv": ((self.heads + 2 * self.kv_heads) * self.head_dim, self.width),
            "out": (self.width, self.heads * self.head_dim),
            "gate_up": ((2 if self.gated else 1) * self.hidden_width, self.width),
            "down": (self.width, self.hidden_width),
        }

    @property
    def shapes(self) -> dict[tuple[str, int | None], tuple[int, ...]]:
        """The shape of every weight, by its role and layer."""
        table, vector = (self.vocab_size, self.width), (self.width,)
        outer: dict[str, tuple[int, ...]] = {"embedding": table, "head": table, "norm": vector}
        if self.learned_positions:
            outer["positions"] = self.context_length, self.width
        inner: dict[str, tuple[int, ...]] = {"mixer_norm": vector, "feed_forward_norm": vector}
        inner |= self.layer_shapes
        if self.qk_norm:
            inner |= dict.fromkeys(("query_norm", "key_norm"), (self.head_dim,))
        if self.output_norms:
            inner |= dict.fromkeys(("mixer_output_norm", "feed_forward_output_norm"), vector)
        places = {None: outer} | dict.fromkeys(range(self.layers), inner)
        return {(role, at): shape for at, roles in places.items() for role, shape in roles.items()}

    @property
    def parameters(self) -> int:
        """How many weights the matrices hold."""
        layer = sum(outputs * inputs for outputs, inputs in self.layer_shapes.values())
        return self.layers * layer + (1 if self.tied_head else 2) * self.vocab_size * self.width

    @property
    def long_after(self) -> int | None:
        """The length past which all of a row's positions turn by other frequencies."""
        return next((it.long_after for it in self.rotations if it and it.long_after), None)

    def outdates_cache(
        self, before: Int[Array, " rows"], after: Int[Array, " rows"]
    ) -> Bool[Array, " rows"]:
        """Whether a row that grows from `before` to `after` tokens must be computed again."""
        if self.long_after is None:
            return jnp.zeros_like(before, bool)
        return (before <= self.long_after) & (after > self.long_after)
