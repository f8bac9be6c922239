"""Tiny GGUF files, as llama.cpp's converter writes them.

The converter needs PyTorch, so make_converted.py runs it once and records each file's metadata and
a checksum of each tensor. `converted` makes the tensors again, and holds them to those checksums.
"""

import json
import re
import zlib
from functools import cache
from pathlib import Path

import checkpoints
import gguf
import numpy as np
import tokenizers

RECORD = Path(__file__).with_name("converted.json")

_TINY = checkpoints.TINY
_GEMMA = {"query_pre_attn_scalar": 24}
# Those of the tiny checkpoints that GGUF can describe, or the nearest that it can.
CONFIGS = {
    name: _TINY[name] for name in ("llama", "llama3", "yarn", "phi3", "longrope", "phi4")
} | {
    "linear": {**_TINY["linear"], "hidden_act": "silu", "num_key_value_heads": 4},
    "mistral": {**_TINY["mistral"], "sliding_window": None},
    "qwen2": {**_TINY["qwen2"], "use_sliding_window": False},
    "qwen3": _TINY["qwen3"],
    "gemma2": _TINY["gemma2"] | _GEMMA,
    "gemma3": _TINY["gemma3"] | _GEMMA | {"sliding_window_pattern": 6, "num_hidden_layers": 6},
    "smollm3": {**_TINY["smollm3"], "use_sliding_window": False},
    "gpt2": {**_TINY["gpt2"], "n_ctx": 128, "layer_norm_epsilon": 1e-3},
}


def write_original(folder, config):
    tensors = {name: np.float32(x) for name, x in checkpoints.random_tensors(config)}
    return checkpoints.write_weights(checkpoints.write_tokenizer(folder), config, tensors)


def checksum(tensor):
    return zlib.crc32(repr(tensor.shape).encode() + np.ascontiguousarray(tensor).tobytes())


@cache
def _records():
    return json.loads(RECORD.read_bytes())


def converted(name):
    """The metadata and the tensors of the GGUF that `CONFIGS[name]` converts to."""
    record = _records()[name]
    tensors = _tensors(CONFIGS[name], record["metadata"]["general.architecture"])
    assert {name: checksum(tensor) for name, tensor in tensors.items()} == record["checksums"]
    tensors |= {name: np.float32(values) for name, values in record["rope"].items()}
    return record["metadata"] | byte_level_keys(), tensors


def _tensors(config, architecture):
    (number,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, tensors = gguf.get_tensor_name_map(number, 8), {}
    for name, tensor in checkpoints.random_tensors(config):
        tensor = np.float32(tensor)
        if architecture in ("llama", "smollm3") and re.search("[qk]_proj", name):
            half = config.get("head_dim", 16) // 2
            tensor = (
                tensor.reshape(-1, 2, half, *tensor.shape[1:]).swapaxes(1, 2).reshape(tensor.shape)
            )
        if architecture.startswith("gemma") and name.endswith("norm.weight"):
            tensor = tensor + 1
        if architecture == "gpt2" and ".c_" in name:
            tensor = tensor.T
        tensors[names.get_name(name, (".weight", ".bias"))] = tensor
    return tensors


def byte_level_keys():
    """The tiny checkpoints' tokenizer."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    ordinary = [*alphabet, *map("".join, checkpoints.MERGES)]
    keys = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": [*checkpoints.CONTROL, *ordinary],
        "token_type": [3] * len(checkpoints.CONTROL) + [1] * len(ordinary),
        "merges": list(map(" ".join, checkpoints.MERGES)),
        "bos_token_id": checkpoints.BOS,
        "eos_token_id": checkpoints.EOS,
        "add_bos_token": False,
    }
    template = {"tokenizer.chat_template": checkpoints.TEMPLATE}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | template


def sentencepiece_keys(library):
    def kind(token):
        tests = {2: library.is_unknown, 3: library.is_control, 6: library.is_byte}
        return next((number for number, test in tests.items() if test(token)), 1)

    ids = range(len(library))
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": list(map(library.id_to_piece, ids)),
        "tokenizer.ggml.scores": list(map(library.get_score, ids)),
        "tokenizer.ggml.token_type": list(map(kind, ids)),
    }


def write(path, metadata, tensors=None, **options):
    """A tensor is floats, or a type's name and its bytes. What is None is left out."""
    writer = gguf.GGUFWriter(path, metadata.get("general.architecture", "llama"), **options)
    for key, value in metadata.items():
        if value is not None and key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in (tensors or {}).items():
        if isinstance(tensor, tuple):
            writer.add_tensor(name, tensor[1], raw_dtype=gguf.GGMLQuantizationType[tensor[0]])
        elif tensor is not None:
            writer.add_tensor(name, np.ascontiguousarray(tensor))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_tiny(path, name="llama", keys=None, tensors=None, **options):
    metadata, own = converted(name)
    return write(path, metadata | (keys or {}), own | (tensors or {}), **options)


def random_blocks(kind, rows, inputs, seed=0):
    """Random bytes that make blocks of weights no larger than 1, and the package's reading."""
    rng, kind = np.random.default_rng(seed), gguf.GGMLQuantizationType[kind]
    block, size = gguf.GGML_QUANT_SIZES[kind]
    kept, count = np.empty((0, size), np.uint8), rows * inputs // block
    while len(kept) < count:
        blocks = rng.integers(0, 256, (4 * count, size), np.uint8)
        with np.errstate(all="ignore"):
            peaks = abs(gguf.dequantize(blocks, kind)).max(1)
        kept = np.concatenate([kept, blocks[peaks < 1]])
    raw = kept[:count].reshape(rows, -1)
    return (kind.name, raw), gguf.dequantize(raw, kind)
