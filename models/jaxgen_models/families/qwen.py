"""Qwen2 and 2.5 have a bias on queries, keys and values. Qwen3 normalises queries and keys."""

from typing import Any

from jaxgen_models.families.family import Family
from jaxgen_models.families.llama import LLAMA
from jaxgen_models.families.stated import Stated


def _windows(stated: Stated) -> dict[str, Any]:
    return {"windows": stated.windows(lambda index: index >= stated["max_window_layers"])}


QWEN2 = Family(
    defaults={
        "max_position_embeddings": 32768,
        "max_window_layers": 28,
        "num_key_value_heads": 32,
        "rms_norm_eps": 1e-6,
        "sliding_window": 4096,
        "use_sliding_window": False,
    },
    tensors=LLAMA.tensors,
    fields=lambda stated: _windows(stated) | {"biased": ("qkv",)},
)

QWEN3 = Family(
    defaults={**QWEN2.defaults, "head_dim": 128},
    tensors={
        **LLAMA.tensors,
        "query_norm": ("model.layers.{}.self_attn.q_norm",),
        "key_norm": ("model.layers.{}.self_attn.k_norm",),
    },
    fields=lambda stated: _windows(stated) | {"qk_norm": True},
)
