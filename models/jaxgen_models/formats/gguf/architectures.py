"""GGUF's metadata in the words of `config.json`, so that each family is described only once."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jaxgen_models.config import Config
from jaxgen_models.families.stated import FULL, SLIDING, Stated
from jaxgen_models.formats.config_json import parse_config
from jaxgen_models.formats.files import CheckpointError
from jaxgen_models.formats.gguf.header import Header, Metadata
from jaxgen_models.formats.gguf.tensors import ROPE_DIVISORS, ROPE_FACTORS, modules_in
from jaxgen_models.rope import Rotation

_FAMILIES = {
    "llama": "llama",
    "phi3": "phi3",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "gemma2": "gemma2",
    "gemma3": "gemma3_text",
    "smollm3": "smollm3",
    "gpt2": "gpt2",
}
_SIZES = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
}
_OPTIONAL = {
    "attn_logit_softcapping": ("attn_logit_softcapping", float),
    "final_logit_softcapping": ("final_logit_softcapping", float),
    "rope.freq_base_swa": ("rope_local_base_freq", float),
}
_YARN = {
    "yarn_attn_factor": ("attention_factor", float),
    "yarn_beta_fast": ("beta_fast", float),
    "yarn_beta_slow": ("beta_slow", float),
    "yarn_truncate": ("truncate", bool),
}
# Keys that change the mathematics, with their idle values.
_NOT_IMPLEMENTED = {
    "attention.causal": True,
    "expert_count": 0,
    "rope.scaling.alpha": 0.0,
    "rope.scaling.yarn_ext_factor": 1.0,
    "rope.scaling.yarn_log_multiplier": 0.0,
}
_LAYERS_OF_27B = {"gemma2": 46, "gemma3": 62}
"""Those two scale their queries by another rule than the smaller Gemmas, and no key says so."""


def read_config(header: Header) -> Config:
    path, architecture = header.metadata.path, _architecture(header)
    own = header.metadata.under(architecture)
    try:
        config = parse_config(_settings(header, architecture, own))
        return _amended(config, header, own)
    except CheckpointError:
        raise
    except (ValueError, ArithmeticError) as error:
        raise CheckpointError(f"Cannot use {path}: {error}.") from None


def _architecture(header: Header) -> str:
    metadata, path = header.metadata, header.metadata.path
    if (kind := metadata.get("general.type", str)) not in (None, "model"):
        raise CheckpointError(f"{path} is of the type {kind!r}. Load the file of a whole model.")
    if (architecture := metadata.need("general.architecture", str)) not in _FAMILIES:
        raise CheckpointError(
            f"{path} has the architecture {architecture!r}, which is not implemented; jaxgen has "
            f"{', '.join(_FAMILIES)}."
        )
    if not header.tensors:
        raise CheckpointError(f"{path} holds no weights. Open it with load_tokenizer.")
    return architecture


def _settings(header: Header, architecture: str, own: Metadata) -> dict[str, Any]:
    for key, idle in _NOT_IMPLEMENTED.items():
        if (value := own.get(key, type(idle))) not in (None, idle):
            raise ValueError(f"{architecture}.{key}={value} is not implemented")
    settings = Stated({name: own.need(key, int) for key, name in _SIZES.items()})
    usual_dim = settings.size("hidden_size") // settings.size("num_attention_heads")
    settings["head_dim"] = own.get("attention.key_length", int) or usual_dim
    layers, head_dim = settings.layers, settings.head_dim
    settings |= _renamed(own, _OPTIONAL) | {
        "model_type": _FAMILIES[architecture],
        "vocab_size": len(header.metadata.need("tokenizer.ggml.tokens", list)),
        "num_key_value_heads": own.get("attention.head_count_kv", int),
        "tie_word_embeddings": "output.weight" not in header.tensors,
    }
    if architecture == "gpt2":  # its family prefers its own names, two of which have defaults
        epsilon = own.need("attention.layer_norm_epsilon", float)
        positions = settings["max_position_embeddings"]
        return settings | {"layer_norm_epsilon": epsilon, "n_positions": positions}

    settings["rms_norm_eps"] = own.need("attention.layer_norm_rms_epsilon", float)
    if architecture in _LAYERS_OF_27B:
        is_27b = layers == _LAYERS_OF_27B[architecture]
        settings["query_pre_attn_scalar"] = usual_dim if is_27b else head_dim
    if "attention.rope_pattern" in own:
        rotates = own.list_of("attention.rope_pattern", bool, layers)
        settings["no_rope_layers"] = None if all(rotates) and architecture != "smollm3" else rotates
    return settings | _windows(own, architecture, layers) | _rope(header, own, head_dim)


def _renamed(own: Metadata, keys: Mapping[str, tuple[str, type]]) -> dict[str, Any]:
    return {name: own.need(key, kind) for key, (name, kind) in keys.items() if key in own}


def _windows(own: Metadata, architecture: str, layers: int) -> dict[str, Any]:
    window, pattern = own.get("attention.sliding_window", int), "attention.sliding_window_pattern"
    is_implied = window is None and architecture == "gemma2"  # its first files lack the key
    settings: dict[str, Any] = {} if is_implied else {"sliding_window": window or None}
    if own.is_list(pattern):
        slides = own.list_of(pattern, bool, layers)
        return settings | {"layer_types": [SLIDING if flag else FULL for flag in slides]}
    return settings | _renamed(own, {pattern: ("sliding_window_pattern", int)})


def _rope(header: Header, own: Metadata, head_dim: int) -> dict[str, Any]:
    scaling, dim = own.under("rope.scaling"), own.get("rope.dimension_count", int) or head_dim
    if dim % 2 or not 0 < dim <= head_dim:
        raise ValueError(f"rope.dimension_count should be even and at most {head_dim}, not {dim}")
    kind = scaling.get("type", str) or "linear"
    factor = scaling.get("factor", float) or own.get("rope.scale_linear", float) or 1.0
    options: dict[str, Any] = {"rope_type": kind, "factor": factor}
    if kind == "longrope" or not header.tensors.keys().isdisjoint(ROPE_FACTORS.values()):
        options = {name: _vector(header, tensor, dim // 2) for name, tensor in ROPE_FACTORS.items()}
        options |= {"rope_type": "longrope", "attention_factor": 1.0}
    elif kind == "yarn":
        options |= _renamed(scaling, _YARN)
    elif kind == "none":
        options = {}
    return {
        "rope_scaling": options,
        "rope_theta": own.need("rope.freq_base", float) if "rope.freq_base" in own else 1e4,
        "partial_rotary_factor": (dim + 0.5) / head_dim,  # the product is rounded down
        "original_max_position_embeddings": scaling.get("original_context_length", int),
    }


def _amended(config: Config, header: Header, own: Metadata) -> Config:
    """With what `config.json` has no words for."""
    key = "rope.scaling.attn_factor"
    gain = Stated({key: own.get(key, float)}).positive(key, 1)

    def stretched(rotation: Rotation) -> Rotation:
        frequencies = np.array(rotation.frequencies)
        if ROPE_DIVISORS in header.tensors:
            frequencies /= _vector(header, ROPE_DIVISORS, len(frequencies))
        factor = rotation.attention_factor * gain
        return replace(rotation, frequencies=tuple(frequencies.tolist()), attention_factor=factor)

    modules = modules_in(header)
    biased = [r for r in config.layer_shapes if f"{modules[r][0].format(0)}.bias" in header.tensors]
    return replace(
        config,
        rotations=tuple(rotation and stretched(rotation) for rotation in config.rotations),
        biased=tuple(dict.fromkeys([*config.biased, *biased])),
    )


def _vector(header: Header, name: str, length: int) -> list[float]:
    stored = header.tensors.get(name)
    if stored and (stored.type, stored.shape) == ("F32", (length,)):
        values = stored.mapped().view(np.float32)[0]
        if np.all((values > 0) & np.isfinite(values)):
            return list(values.tolist())
    raise header.metadata.error(f"{name} should hold {length} positive numbers of type F32")
