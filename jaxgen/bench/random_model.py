"""Models with random weights in the shapes of real ones, generated on the device."""

import functools
import json
import tempfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tokenizers
from jaxtyping import Array, Float

from jaxgen.settings import Sampling
from jaxgen.text import Tokenizer, read_tokenizer
from jaxgen_models.config import Config
from jaxgen_models.formats.config_json import parse_config
from jaxgen_models.formats.orbax import modules_of
from jaxgen_models.formats.tensors import ALL

LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rope_theta": 500000.0,
}
SMOLLM2_135M = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "rope_theta": 100000.0,
    "tie_word_embeddings": True,
}


class RandomCheckpoint:
    """A `Checkpoint` with no files. `settings` are those of a `config.json`, Llama by default."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.config, self.recommended = (
            parse_config({"model_type": "llama", **settings}),
            Sampling(),
        )

    def tokenizer(self, **options: Any) -> Tokenizer:
        with tempfile.TemporaryDirectory() as directory:
            write_word_tokenizer(Path(directory), self.config.vocab_size)
            return read_tokenizer(Path(directory), **options)

    def tensors(self) -> "RandomTensors":
        return RandomTensors(self.config)

    def files(self) -> list[Path]:
        return []

    def stored_bytes(self) -> int:
        return 2 * self.config.parameters


class RandomTensors:
    """Normal bfloat16 matrices, scaled so that activations and logits have a variance near 1."""

    def __init__(self, config: Config) -> None:
        self.modules = modules_of(config)
        self.shapes = {
            f"{self.modules[name][0].format(layer_index)}.weight": shape
            for (name, layer_index), shape in config.shapes.items()
            if name != "head" or not config.tied_head
        }

    def read(self, name: str, rows: slice = ALL, columns: slice = ALL) -> np.ndarray | Array:
        shape = self.shapes[name]
        if len(shape) == 1:
            return np.ones(shape, np.float32)
        matrix: Array = sample_matrix(np.uint32(zlib.crc32(name.encode())), shape)
        return matrix if rows == columns == ALL else matrix[rows, columns]


@functools.partial(jax.jit, static_argnums=1)
def sample_matrix(seed: Any, shape: tuple[int, int]) -> Float[Array, "outputs inputs"]:
    # Sampled in float32: in bfloat16 there are only 128 distinct values.
    values: Array = jax.random.normal(jax.random.key(seed), shape) * shape[1] ** -0.5
    return values.astype(jnp.bfloat16)


def write_word_tokenizer(directory: Path, vocab_size: int) -> None:
    """Writes a byte-level `tokenizer.json`: ids past the 256 bytes decode to words like " w300"."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    words = [*alphabet, *(f"Ġw{index}" for index in range(len(alphabet), vocab_size))]
    content = json.loads(tokenizer.to_str())
    content["model"]["vocab"] = {word: index for index, word in enumerate(words)}
    (directory / "tokenizer.json").write_text(json.dumps(content))
