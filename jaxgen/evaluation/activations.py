"""The values at named points of the decoder, for one prompt."""

import jax
import numpy as np
from jaxtyping import Float

from jaxgen.evaluation.plan import Size
from jaxgen.evaluation.reader import Passage, run
from jaxgen.pure.buckets import BucketConfig, select_bucket
from jaxgen_models.hooks import Hooks
from jaxgen_models.sharding.spmd import outside_any_mesh
from jaxgen_models.weights import Model

_SMALL_STEPS = (32, 64)
"""What is captured is as large as the step, padding and all. Attention weights take only these."""


@outside_any_mesh()
def capture(
    model: Model, tokens: list[int], hooks: Hooks
) -> dict[str, Float[np.ndarray, "length ..."]]:
    """Layers after the last point that is captured do not run."""
    layers = [index for index in range(len(model.layers)) if _captures_in(hooks, index)]
    model, length = model.replace(layers=model.layers[: max(layers, default=0) + 1]), len(tokens)
    weights = {name for name in hooks.captures if name.endswith("attention_weights")}
    steps = _SMALL_STEPS if weights else _SMALL_STEPS + BucketConfig.for_model(model).chunk_sizes
    size = Size.holding(length, 1, select_bucket(steps, length))
    results: dict[str, np.ndarray] = {}
    for (span,), _, captured in run([model], [Passage(tokens, range(length))], size, hooks):
        for name, values in jax.device_get(captured).items():
            values = values[..., :length] if name in weights else values
            if span.start == 0:
                results[name] = np.empty((length, *values.shape[1:]), np.float32)
            results[name][span.start : span.stop] = values[: span.stop - span.start]
    return {name: results[name] for name in hooks.captures}


def _captures_in(hooks: Hooks, layer: int) -> bool:
    return bool(hooks.within(f"layers.{layer}.").captures)
