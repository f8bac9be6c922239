"""Writes a transformers checkpoint with random bfloat16 weights, in the shapes of a real one."""

import json
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from jaxgen.bench.random_model import write_word_tokenizer
from jaxgen_models.families import FAMILIES
from jaxgen_models.formats.config_json import parse_config

NOISE_COUNT = 1 << 24
CHAT_TEMPLATE = "{% for it in messages %}{{ it.role }}: {{ it.content }}\n{% endfor %}assistant:"


def write_random_checkpoint(directory: Path, settings: dict) -> None:
    """`settings` become `config.json`. Each tensor is a file of its own."""
    settings = {"model_type": "llama", **settings}
    config = parse_config(settings)
    modules, shapes = FAMILIES[config.family].tensors, {}
    qkv_sizes = [n * config.head_dim for n in (config.heads, config.kv_heads, config.kv_heads)]
    for (name, layer_index), (outputs, *inputs) in config.shapes.items():
        if name == "head" and config.tied_head:
            continue
        part_count = len(modules[name])
        sizes = qkv_sizes if name == "qkv" else [outputs // part_count] * part_count
        for module, size in zip(modules[name], sizes, strict=True):
            shapes[f"{module.format(layer_index)}.weight"] = size, *inputs
    noise = np.random.default_rng(0).standard_normal(NOISE_COUNT, np.float32) / 64
    noise = np.resize(noise.astype(ml_dtypes.bfloat16), max(map(math.prod, shapes.values())))
    files = {name: f"{index}.safetensors" for index, name in enumerate(shapes)}

    def write_tensor(name: str) -> None:
        shape = shapes[name]
        tensor = noise[: math.prod(shape)].reshape(shape) if shape[1:] else np.ones(shape, "f2")
        save_file({name: tensor}, directory / files[name])

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(write_tensor, shapes))
    (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (directory / "config.json").write_text(json.dumps(settings))
    write_word_tokenizer(directory, config.vocab_size)
    (directory / "chat_template.jinja").write_text(CHAT_TEMPLATE)
