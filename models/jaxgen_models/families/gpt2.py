"""GPT-2: learnt positions, LayerNorm, biases throughout, and a feed-forward with no gate."""

from typing import Any

from jaxgen_models.families.family import Family
from jaxgen_models.families.stated import Stated

_BIASED = {
    "mixer_norm": ("h.{}.ln_1",),
    "qkv": ("h.{}.attn.c_attn",),
    "out": ("h.{}.attn.c_proj",),
    "feed_forward_norm": ("h.{}.ln_2",),
    "gate_up": ("h.{}.mlp.c_fc",),
    "down": ("h.{}.mlp.c_proj",),
    "norm": ("ln_f",),
}


def _fields(stated: Stated) -> dict[str, Any]:
    return {
        "hidden_width": stated.size("intermediate_size", 4 * stated.size("hidden_size")),
        "rotations": (None,) * stated.layers,
        "learned_positions": True,
        "gated": False,
        "biased": tuple(_BIASED),
    }


GPT2 = Family(
    defaults={
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
        "n_positions": 1024,
        "tie_word_embeddings": True,
    },
    tensors={"embedding": ("wte",), "positions": ("wpe",), "head": ("lm_head",), **_BIASED},
    fields=_fields,
    aliases={
        "activation_function": "hidden_act",
        "layer_norm_epsilon": "rms_norm_eps",
        "n_embd": "hidden_size",
        "n_head": "num_attention_heads",
        "n_inner": "intermediate_size",
        "n_layer": "num_hidden_layers",
        "n_positions": "max_position_embeddings",
    },
    prefixes={"transformer.": ""},
    ignored=r".*\.attn\.(masked_)?bias",  # the causal mask
    transposed=True,
)
