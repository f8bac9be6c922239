"""One layer of the decoder: attention, then the feed-forward."""

from dataclasses import dataclass
from functools import partial

import jax
from jaxtyping import Array, Float

from jaxgen_kernels.attention import attention, attention_weights
from jaxgen_kernels.attention.reference import weighted_values
from jaxgen_kernels.batch import Batch
from jaxgen_kernels.normalize import normalize
from jaxgen_kernels.pages import Pages
from jaxgen_kernels.stages import Activation, Norm, Rope
from jaxgen_kernels.weight import Weight
from jaxgen_models.hooks import NO_HOOKS, Captured, Hooks, Taps
from jaxgen_models.projection import project
from jaxgen_models.sharding.shares import MODEL
from jaxgen_models.weights import Layer, Model

Hidden = Float[Array, "tokens width"]
"""The residual stream, which is float32 on every platform."""

_SPLIT_POINTS = ("attention_weights", "heads", "neurons")


@dataclass(frozen=True)
class Recipe:
    """All that is static in a layer. Layers with equal recipes share one trace."""

    window: int | None
    scale: float
    softcap: float | None
    activation: Activation
    dtype: str
    sum_over: str | None

    @staticmethod
    def of(model: Model, index: int) -> "Recipe":
        config = model.config
        attending = config.windows[index], config.attention_scale, config.attention_softcap
        sum_over = MODEL if model.shards > 1 else None
        return Recipe(*attending, config.activation, model.kernels.activation_dtype, sum_over)


@partial(jax.jit, static_argnums=0)
def run_layer(
    recipe: Recipe,
    layer: Layer,
    hidden: Hidden,
    pages: Pages,
    batch: Batch,
    rope: Rope | None,
    hooks: Hooks = NO_HOOKS,
) -> tuple[Hidden, Pages, Captured]:
    """`hooks` name this layer's points without a prefix."""
    mixer, feed, tap = layer.mixer, layer.feed_forward, Taps(hooks, batch.positions)
    if recipe.sum_over and (split := [point for point in _SPLIT_POINTS if point in tap]):
        raise ValueError(
            f"The point {split[0]} is split over the mesh's model axis. Load with model=1."
        )
    read = partial(project, live=batch.live, dtype=recipe.dtype)

    def add(point: str, stream: Hidden, x: Array, weight: Weight, norm: Norm | None) -> Hidden:
        write = partial(project, x, weight, live=batch.live, sum_over=recipe.sum_over)
        if norm is None and point not in tap:
            return write(residual=stream)
        return stream + tap(point, write() if norm is None else normalize(write(), norm))

    qkv = read(hidden, mixer.qkv, norm=mixer.norm)
    heads, pages = _attend(recipe, qkv, pages, batch, rope, mixer.qk_norm, tap)
    hidden = tap("middle", add("attention", hidden, heads, mixer.out, mixer.output_norm))

    neurons = tap(
        "neurons", read(hidden, feed.gate_up, norm=feed.norm, activation=recipe.activation)
    )
    hidden = tap("residual", add("mlp", hidden, neurons, feed.down, feed.output_norm))
    return hidden, pages, tap.captured


def _attend(
    recipe: Recipe,
    qkv: Float[Array, "tokens (heads+2*kv_heads)*dim"],
    pages: Pages,
    batch: Batch,
    rope: Rope | None,
    qk_norm: tuple[Norm, Norm] | None,
    tap: Taps,
) -> tuple[Float[Array, "tokens heads*dim"], Pages]:
    stages = {"rope": rope, "qk_norm": qk_norm}
    options = {"scale": recipe.scale, "window": recipe.window, "softcap": recipe.softcap}
    heads, pages = attention(qkv, pages, batch, **stages, **options)
    if "attention_weights" in tap:  # no kernel ever holds them, so they are computed apart
        weights = attention_weights(qkv, pages, batch, **stages, **options)
        weights = tap("attention_weights", weights)
        if "attention_weights" in tap.hooks.replacements:
            heads = weighted_values(weights, pages, batch, qkv).astype(heads.dtype)
    return tap("heads", heads), pages
