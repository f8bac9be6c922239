"""Adapters in the format of Hugging Face's PEFT: `adapter_config.json` and safetensors."""

import json
import math
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from jaxgen_models.adapters import Adapter, Adapters, check_adapters, modules, short_name
from jaxgen_models.config import Config
from jaxgen_models.families import FAMILIES
from jaxgen_models.formats.files import CheckpointError, local_folder, read_json
from jaxgen_models.formats.source import Source
from jaxgen_models.weights import Model, check_model

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."
_TENSOR = re.compile(rf"{re.escape(_PREFIX)}(?P<module>.+)\.lora_(?P<factor>[AB])\.weight")
_MERGE = "Merge the adapter into its base model with PEFT, and load that"

_UNDERSTOOD = {
    *("r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora"),
    # The tensors' names show what these chose.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    # These do not change the function that the tensors stand for.
    *("auto_mapping", "base_model_name_or_path", "revision", "task_type", "peft_version"),
    *("inference_mode", "lora_dropout", "fan_in_fan_out", "ensure_weight_tying", "eva_config"),
    *("megatron_core", "qalora_group_size", "runtime_config", "unsloth_training_method"),
}
_ALLOWED = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    # The others, such as PiSSA's, change the base model's weights.
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal", "mica", "nora"),
}
"""Any key that is in neither table must be empty or false."""


def load_adapters(
    source: str | os.PathLike[str], model: Model, *, revision: str | None = None
) -> dict[str, Adapter]:
    """Reads LoRA adapters for `model` from a folder or a hub id."""
    check_model(model)
    return read_adapters(open_adapters(source, revision), model.config)


def open_adapters(source: str | os.PathLike[str], revision: str | None = None) -> Path:
    """The folder that holds both files."""
    if os.path.isfile(source):
        raise CheckpointError(f"{source} is a file. Name the folder that holds {CONFIG_FILE}.")
    files = Source(source, revision, anchor=CONFIG_FILE)
    files.fetch([WEIGHTS_FILE])
    if not (files.folder / CONFIG_FILE).is_file():
        raise CheckpointError(f"{source} has no {CONFIG_FILE}, so it holds no PEFT adapter.")
    if not (files.folder / WEIGHTS_FILE).is_file():
        raise CheckpointError(
            f"{source} has no {WEIGHTS_FILE}. jaxgen never reads adapter_model.bin, a pickle that "
            "can run code: save the adapter again with safe_serialization=True."
        )
    return files.folder


def read_adapters(folder: Path, config: Config) -> dict[str, Adapter]:
    settings, family = read_json(folder / CONFIG_FILE), FAMILIES[config.family]
    for key, value in settings.items():
        if value and key not in _UNDERSTOOD and value not in _ALLOWED.get(key, ()):
            raise CheckpointError(
                f"{folder / CONFIG_FILE} sets {key} to {value!r:.80}, but jaxgen implements plain "
                f"LoRA only. {_MERGE}."
            )
    adapters = {
        family.renamed(module): Adapter(a, b, _scale(settings, module, len(a), folder))
        for module, a, b in _factors(folder / WEIGHTS_FILE)
        if not re.fullmatch(family.ignored, module)
    }
    if not adapters:
        raise CheckpointError(f"{folder} holds no adapter for a text model's layers.")
    try:
        check_adapters(adapters, config)
    except ValueError as error:
        raise CheckpointError(f"{folder} does not fit this model. {error}") from None
    return adapters


def _factors(path: Path) -> Iterator[tuple[str, Any, Any]]:
    """Each module's name, A and B."""
    try:
        tensors = load_file(path)
    except (SafetensorError, OSError, TypeError) as error:
        raise CheckpointError(
            f"{path} is cut short or damaged ({error}). Fetch it again."
        ) from None
    found: dict[str, dict[str, Any]] = {}
    for name, tensor in tensors.items():
        parts = _TENSOR.fullmatch(name)
        if not parts or tensor.ndim != 2 or not jnp.issubdtype(tensor.dtype, jnp.floating):
            raise CheckpointError(
                f"{path} holds {name}, which is not a LoRA factor of a layer's matrix. {_MERGE}."
            )
        factor = jnp.asarray(tensor.astype(np.float32))
        found.setdefault(parts["module"], {})[parts["factor"]] = factor
    for module, factors in found.items():
        if len(factors) < 2:
            raise CheckpointError(f"{path} has only one factor for {module}. Fetch it again.")
        yield module, factors["A"], factors["B"]


def _scale(settings: Mapping[str, Any], module: str, rank: int, folder: Path) -> float:
    def setting(key: str, patterns: str) -> float:
        """From the first pattern that matches the end of the module's name."""
        try:
            given = (settings.get(patterns) or {}).items()
            matches = (it for end, it in given if re.fullmatch(rf"(.*\.)?({end})", module))
            value = next(matches, settings.get(key, 8))
            if isinstance(value, bool) or not math.isfinite(value):
                raise TypeError(f"{value} is not a number")
        except (AttributeError, TypeError, re.error) as error:
            raise CheckpointError(
                f"{folder / CONFIG_FILE} has a bad {key} or {patterns} ({error}). Mend it."
            ) from None
        return float(value)

    if (stated := setting("r", "rank_pattern")) != rank or not rank:
        raise CheckpointError(
            f"{folder / CONFIG_FILE} gives {module} a rank of {stated:g}, but its tensors have "
            f"{rank}. The two files belong to different adapters."
        )
    divisor = math.sqrt(rank) if settings.get("use_rslora") else rank
    return setting("lora_alpha", "alpha_pattern") / divisor


def save_adapters(
    folder: str | os.PathLike[str], adapters: Adapters, model: Model, *, base: str | None = None
) -> None:
    """Writes `model`'s adapters for `load_adapters` and for PEFT. `base` is its hub id."""
    check_model(model)
    check_adapters(adapters, model.config)
    if not adapters:
        raise ValueError("There are no adapters to save.")
    named = {_in_transformers(name): adapter for name, adapter in adapters.items()}
    rank, ranks = _usual_and_others({name: len(it.a) for name, it in named.items()})
    alpha, alphas = _usual_and_others({n: _alpha(it) for n, it in named.items()})
    kinds = set(map(short_name, adapters))
    is_everywhere = all(n in adapters for n in modules(model.config) if short_name(n) in kinds)
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "target_modules": sorted(kinds if is_everywhere else named),
        "fan_in_fan_out": FAMILIES[model.config.family].transposed,
        "r": rank,
        "rank_pattern": ranks,
        "lora_alpha": alpha,
        "alpha_pattern": alphas,
    }
    tensors = {
        f"{_PREFIX}{name}.lora_{letter}.weight": np.ascontiguousarray(factor, np.float32)
        for name, adapter in named.items()
        for letter, factor in (("A", adapter.a), ("B", adapter.b))
    }
    folder = local_folder(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        save_file(tensors, folder / WEIGHTS_FILE, {"format": "pt"})
        (folder / CONFIG_FILE).write_text(json.dumps(settings, indent=2) + "\n")
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"Cannot write to {folder} ({error}). Name another.") from None


def _alpha(adapter: Adapter) -> float:
    """An integer if it is one but for rounding, as other readers expect."""
    alpha, rank = float(adapter.scale) * len(adapter.a), len(adapter.a)
    return round(alpha) if round(alpha) / rank == adapter.scale else alpha


def _in_transformers(module: str) -> str:
    """GPT-2's files leave out the name that its layers' container has there."""
    return module if module.startswith("model.") else f"transformer.{module}"


def _usual_and_others(values: Mapping[str, float]) -> tuple[float, dict[str, float]]:
    ((usual, _),) = Counter(values.values()).most_common(1)
    return usual, {name: value for name, value in values.items() if value != usual}
