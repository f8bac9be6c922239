"""SmolLM3: Llama in which every few layers do not rotate."""

from typing import Any

from jaxgen_models.families.family import Family
from jaxgen_models.families.llama import LLAMA
from jaxgen_models.families.stated import Stated


def _fields(stated: Stated) -> dict[str, Any]:
    period, (rotation, _) = stated.size("no_rope_layer_interval"), stated.rotation()
    # Despite its name, the list holds 1 for a layer that rotates.
    rotates = stated.per_layer("no_rope_layers", lambda index: (index + 1) % period)
    return {
        "rotations": tuple(rotation if flag else None for flag in rotates),
        "windows": stated.windows(lambda index: not rotates[index]),
    }


SMOLLM3 = Family(
    defaults={
        "max_position_embeddings": 32768,
        "no_rope_layer_interval": 4,
        "no_rope_layers": None,
        "num_key_value_heads": 4,
        "rms_norm_eps": 1e-6,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
        "use_sliding_window": False,
    },
    tensors=LLAMA.tensors,
    fields=_fields,
)
