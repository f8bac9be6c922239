"""A folder or hub repository with `config.json`, a tokenizer's files and safetensors weights."""

from functools import cached_property
from pathlib import Path
from typing import Any

from jaxgen import recommended
from jaxgen.settings import Sampling
from jaxgen.text import TOKENIZER_FILES, Tokenizer, read_tokenizer
from jaxgen_models.config import Config
from jaxgen_models.families import FAMILIES
from jaxgen_models.formats.config_json import read_config
from jaxgen_models.formats.files import read_json
from jaxgen_models.formats.gptq_awq import PackedTensors, Packing
from jaxgen_models.formats.safetensors import Safetensors, weight_files
from jaxgen_models.formats.source import Source
from jaxgen_models.formats.tensors import Tensors


class TransformersCheckpoint:
    def __init__(self, source: Source) -> None:
        self._source, self._folder = source, source.folder

    @cached_property
    def config(self) -> Config:
        return read_config(self._folder)

    @cached_property
    def recommended(self) -> Sampling:
        self._source.fetch([recommended.FILE])
        return recommended.read_recommended(self._folder)

    def tokenizer(self, **options: Any) -> Tokenizer:
        self._source.fetch(TOKENIZER_FILES)
        return read_tokenizer(self._folder, **options)

    def tensors(self) -> Tensors:
        self._source.fetch_weights()
        stored = Safetensors(self._folder, FAMILIES[self.config.family])
        packing = Packing.of(read_json(self._folder / "config.json"))
        return PackedTensors(stored, packing, self.config) if packing else stored

    def stored_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.files())

    def files(self) -> list[Path]:
        return [self._folder / name for name in ("config.json", *weight_files(self._folder))]
