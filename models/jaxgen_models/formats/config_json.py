"""Reads `config.json`, old spellings and new. What it cannot honour it refuses by name."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxgen_kernels.stages import Activation
from jaxgen_models.config import Config
from jaxgen_models.families import FAMILIES
from jaxgen_models.families.family import Family
from jaxgen_models.families.stated import Stated, one_of
from jaxgen_models.formats.files import (
    FORMATS,
    CheckpointError,
    files_in,
    read_json,
    unreadable_format,
)
from jaxgen_models.formats.gptq_awq import Packing

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_GENERATING = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")

# Settings that change the mathematics, with their idle values. A family that implements one gives
# it a default.
_NOT_IMPLEMENTED = {
    "add_cross_attention": False,
    "alibi": False,
    "attention_chunk_size": None,
    "attention_multiplier": None,
    "attn_logit_softcapping": None,
    "clip_qkv": None,
    "embedding_multiplier": 1,
    "final_logit_softcapping": None,
    "is_causal": True,
    "llama_4_scaling": None,
    "logit_scale": 1,
    "logits_scaling": 1,
    "no_rope_layers": None,
    "num_local_experts": 1,
    "query_pre_attn_scalar": None,
    "residual_multiplier": 1,
    "rope_interleaved": False,
    "rope_traditional": False,
    "scale_attn_by_inverse_layer_idx": False,
    "scale_attn_weights": True,
    "scale_depth": None,
    "scale_emb": 1,
    "sliding_window_pattern": None,
    "use_bidirectional_attention": False,
    "use_parallel_residual": False,
    "use_qk_norm": False,
}


def read_config(folder: Path) -> Config:
    path = folder / "config.json"
    if not path.is_file():
        raise unreadable_format(folder, files_in(folder), path.name)
    settings = read_json(path)
    try:
        return parse_config(settings)
    except (ValueError, TypeError, AttributeError, LookupError, ArithmeticError) as error:
        raise CheckpointError(f"Cannot use {path}: {error}.") from None


def parse_config(settings: dict[str, Any]) -> Config:
    if settings.get("model_type") == "gemma3":  # a text model beside an image model
        outer = {key: value for key, value in settings.items() if key != "text_config"}
        return parse_config(outer | settings.get("text_config", {}) | {"model_type": "gemma3_text"})
    family = one_of(FAMILIES, "model_type", settings.get("model_type"))
    _refuse_other_models(settings, family)
    merged = {**family.defaults, **settings}
    stated = Stated(
        merged | {key: merged[own] for own, key in family.aliases.items() if own in merged}
    )
    own = family.fields(stated)
    fields = {name: read(stated) for name, read in _LLAMA_FIELDS.items() if name not in own}
    config = Config(settings["model_type"], **fields, **own)
    if config.heads % config.kv_heads:
        raise ValueError(
            f"num_key_value_heads ({config.kv_heads}) does not divide the {config.heads} heads"
        )
    return config


def _biased(stated: Stated) -> tuple[str, ...]:
    attention = ("qkv", "out") if stated.get("attention_bias") else ()
    return attention + (("gate_up", "down") if stated.get("mlp_bias") else ())


_LLAMA_FIELDS: dict[str, Callable[[Stated], Any]] = {
    "vocab_size": lambda it: it.size("vocab_size"),
    "width": lambda it: it.size("hidden_size"),
    "hidden_width": lambda it: it.size("intermediate_size"),
    "heads": lambda it: it.size("num_attention_heads"),
    "kv_heads": lambda it: it.size("num_key_value_heads", it.size("num_attention_heads")),
    "head_dim": lambda it: it.head_dim,
    "windows": lambda it: it.windows(lambda _: True),
    "rotations": lambda it: (it.rotation()[0],) * it.layers,
    "context_length": lambda it: it.rotation()[1],
    "norm_epsilon": lambda it: it.positive("rms_norm_eps"),
    "attention_scale": lambda it: it.head_dim**-0.5,
    "activation": lambda it: one_of(_ACTIVATIONS, "hidden_act", it.get("hidden_act", "silu")),
    "biased": _biased,
    "tied_head": lambda it: bool(it.get("tie_word_embeddings")),
}


def _refuse_other_models(settings: dict[str, Any], family: Family) -> None:
    if "quantization" in settings:
        raise ValueError(f"this is a quantized MLX checkpoint. {FORMATS}")
    Packing.of(settings)
    for name in settings.get("architectures") or ():
        if not str(name).endswith(_GENERATING):
            raise ValueError(f"the architecture {name} does not generate text")
    for key, idle in _NOT_IMPLEMENTED.items():
        if key not in family.defaults and settings.get(key) not in (None, idle):
            raise ValueError(f"{key}={settings[key]!r} is not implemented")
