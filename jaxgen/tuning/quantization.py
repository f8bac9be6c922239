"""`quantize`: int4 that is fitted to text, in the same form as `load`'s plain int4."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxgen.checkpoints import Location, open_checkpoint
from jaxgen.lm import LM
from jaxgen.loading import load
from jaxgen.progress import Progress
from jaxgen.schema import whole_number
from jaxgen.settings import FIELDS
from jaxgen.tuning.calibration import Calibration
from jaxgen.tuning.corpus import CHUNK_TOKENS, given_text, own_text
from jaxgen_models.decoder import unembed
from jaxgen_models.formats.tensors import Roles
from jaxgen_models.weights import Model

TOKENS = 32768
_FIXED = {"quantize": "int4", "dtype": None, "mesh": None, "adapter": None, "kv_cache_dtype": None}


@dataclass(frozen=True)
class Quantization:
    lm: LM
    kl: float
    """The mean of KL(original || lm), in nats, on a part of the text that was held out."""
    tokens: int
    """How many it was calibrated on."""


def quantize(
    source: Location,
    *,
    text: str | None = None,
    tokens: int = TOKENS,
    seed: int = 0,
    **options: Any,
) -> Quantization:
    """Rounds a checkpoint to int4 so as to keep its predictions. Keep the result with `lm.save`.

    text: What to calibrate on. Without it, the model writes its own.
    tokens: How many to calibrate on. The time is about in proportion.
    seed: Decides which text is written, or which parts of the given text are used.
    options: Those of `load`, such as `revision` and `chat_template`.
    """
    tokens = whole_number("tokens", tokens, CHUNK_TOKENS)
    seed = FIELDS["seed"].clean("seed", seed)
    if isinstance(source, LM | Model):
        raise ValueError("source must be a checkpoint, not a loaded model. Pass its id or path.")
    if not isinstance(text, str | None):
        raise ValueError(f"text must be one string, not {text!r:.80}. Read or join it first.")
    for name, value in _FIXED.items():
        if options.pop(name, None) not in (None, value):
            raise ValueError(f"This makes a base model int4 on one device, so leave {name} out.")
    checkpoint = open_checkpoint(source, options.get("revision"))
    originals = Roles(checkpoint.config, checkpoint.tensors())
    if originals.matrix("out", 0).bits == 4:
        raise ValueError(f"{source} is already int4. Calibrate the model that it was made from.")

    # The plain int4 model writes the text, and then its matrices are replaced one by one.
    lm = load(source, quantize="int4", mesh={"model": 1}, **options)
    wanted = 1 + tokens // CHUNK_TOKENS
    chunks = own_text(lm, wanted, seed) if text is None else given_text(lm, text, wanted, seed)
    calibration, config = Calibration(lm.model, originals, chunks), lm.model.config
    progress = Progress(config.layers, unit="layers")
    try:
        for index in range(config.layers):
            calibration.round_layer(index)
            lm = lm.with_model(calibration.model)  # which frees the plain layer
            progress.update(1)
    finally:
        progress.close()

    ends = lm.model.replace(head=originals.matrix("head", None)), lm.model
    streams = (
        it[0].reshape(*chunks.shape[1:], -1) for it in (calibration.exact, calibration.actual)
    )
    kl = float(_mean_kl(*ends, *streams))
    return Quantization(lm, kl, chunks[1:].size)


@jax.jit
def _mean_kl(
    original: Model,
    model: Model,
    exact: Float[Array, "rows length width"],
    actual: Float[Array, "rows length width"],
) -> Float[Array, ""]:
    """Over the second half of each row, like `perplexity`."""

    def of_row(streams: tuple[Array, Array]) -> Array:
        p, q = (
            jax.nn.log_softmax(unembed(one, stream[len(stream) // 2 :]))
            for one, stream in zip((original, model), streams, strict=True)
        )
        return (jnp.exp(p) * (p - q)).sum(1)

    mean: Array = jax.lax.map(of_row, (exact, actual)).mean()
    return mean
