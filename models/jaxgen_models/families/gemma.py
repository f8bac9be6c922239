"""Gemma 2 and 3: norms on both sides of each block, and layers that mostly see a window."""

import dataclasses
from typing import Any

from jaxgen_models.families.family import Family
from jaxgen_models.families.llama import LLAMA
from jaxgen_models.families.qwen import QWEN3
from jaxgen_models.families.stated import FULL, SLIDING, Stated

_DEFAULTS = {
    "final_logit_softcapping": None,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_hidden_layers": 26,
    "num_key_value_heads": 4,
    "query_pre_attn_scalar": 256,
    "rms_norm_eps": 1e-6,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
_NORMS = {
    "mixer_output_norm": ("model.layers.{}.post_attention_layernorm",),
    "feed_forward_norm": ("model.layers.{}.pre_feedforward_layernorm",),
    "feed_forward_output_norm": ("model.layers.{}.post_feedforward_layernorm",),
}


def _gemma2(stated: Stated) -> dict[str, Any]:
    period = stated.size("sliding_window_pattern")
    return {
        "windows": stated.windows(lambda index: (index + 1) % period > 0),
        "attention_scale": stated.positive("query_pre_attn_scalar") ** -0.5,
        "embedding_scale": stated.size("hidden_size") ** 0.5,
        "attention_softcap": stated.optional("attn_logit_softcapping"),
        "logit_softcap": stated.optional("final_logit_softcapping"),
        "output_norms": True,
    }


def _gemma3(stated: Stated) -> dict[str, Any]:
    """The layers with a window rotate faster, and are never stretched."""
    fields, by_kind = _gemma2(stated), stated.get("rope_parameters", {})
    if not by_kind.keys() <= {FULL, SLIDING}:
        raise ValueError(f"rope_parameters should have the keys {FULL} and {SLIDING}")
    distant, context = Stated(stated | {"rope_parameters": by_kind.get(FULL)}).rotation()
    local = {"rope_parameters": by_kind.get(SLIDING), "rope_theta": stated["rope_local_base_freq"]}
    near, _ = Stated(stated | local | {"rope_scaling": None}).rotation()
    rotations = tuple(near if window else distant for window in fields["windows"])
    return fields | {"rotations": rotations, "context_length": context, "qk_norm": True}


GEMMA2 = Family(
    defaults={
        **_DEFAULTS,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
        "max_position_embeddings": 8192,
        "sliding_window_pattern": 2,
        "vocab_size": 256000,
    },
    tensors={**LLAMA.tensors, **_NORMS},
    fields=_gemma2,
    aliases={"hidden_activation": "hidden_act"},
    norm_offset=1,
)

GEMMA3 = dataclasses.replace(
    GEMMA2,
    defaults={
        **_DEFAULTS,
        "max_position_embeddings": 131072,
        "rope_local_base_freq": 1e4,
        "rope_theta": 1e6,
        "sliding_window_pattern": 6,
        "vocab_size": 262208,
    },
    tensors={**QWEN3.tensors, **_NORMS},
    fields=_gemma3,
    # The multimodal checkpoints keep the text model under one of these, beside the image model.
    prefixes={"language_model.": "", "model.language_model.": "model."},
    ignored=r"(model\.)?(vision_tower|multi_modal_projector)\..*",
)
