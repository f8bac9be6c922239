"""A GGUF file, or the several that one model is split over."""

from functools import cached_property
from pathlib import Path
from typing import Any

from jaxgen.settings import Sampling
from jaxgen.text import Tokenizer
from jaxgen.text.gguf import read_gguf_tokenizer
from jaxgen_models.config import Config
from jaxgen_models.formats.files import CheckpointError
from jaxgen_models.formats.gguf.architectures import read_config
from jaxgen_models.formats.gguf.header import Header, read_header
from jaxgen_models.formats.gguf.splits import joined
from jaxgen_models.formats.gguf.tensors import GgufTensors
from jaxgen_models.formats.source import Source
from jaxgen_models.formats.tensors import Tensors

_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


class GgufCheckpoint:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._first = read_header(source.folder / source.gguf_files[0])

    @cached_property
    def config(self) -> Config:
        return read_config(self._whole)

    @cached_property
    def recommended(self) -> Sampling:
        stated = self._first.metadata.under("general.sampling")
        fields: dict[str, Any] = {name: stated.get(key, float) for key, name in _SAMPLING.items()}
        try:
            return Sampling(**fields)
        except ValueError as error:
            raise CheckpointError(
                f"Cannot use general.sampling in {stated.path}: {error}"
            ) from None

    def tokenizer(self, **options: Any) -> Tokenizer:
        return read_gguf_tokenizer(self._first.metadata, **options)

    def tensors(self) -> Tensors:
        return GgufTensors(self._whole, self.config)

    def stored_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.files())

    def files(self) -> list[Path]:
        return [self._source.folder / name for name in self._source.gguf_files]

    @cached_property
    def _whole(self) -> Header:
        self._source.fetch(self._source.gguf_files)
        return joined(self._first, self.files()[1:])
