"""The formats that `load` opens, behind one interface."""

import os
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from jaxgen.checkpoints.gguf import GgufCheckpoint
from jaxgen.checkpoints.saved import SavedCheckpoint, is_bucket, is_saved
from jaxgen.checkpoints.transformers import TransformersCheckpoint
from jaxgen.settings import Sampling
from jaxgen.text import Tokenizer
from jaxgen_models.config import Config
from jaxgen_models.formats.files import CheckpointError
from jaxgen_models.formats.source import Source
from jaxgen_models.formats.tensors import Tensors

Location = str | os.PathLike[str]

_SAMPLES, _SAMPLE_BYTES = 4096, 64


@runtime_checkable
class Checkpoint(Protocol):
    """Each part is read when it is asked for, so the tokenizer needs no weights."""

    @property
    def config(self) -> Config: ...

    @property
    def recommended(self) -> Sampling: ...

    def tokenizer(self, **options: Any) -> Tokenizer:
        """`options` are `load`'s `add_bos`, `stop_tokens` and `chat_template`."""

    def tensors(self) -> Tensors: ...

    def files(self) -> list[Path]:
        """Those that hold the configuration and the weights, in a fixed order."""

    def stored_bytes(self) -> int:
        """About how large the weights are."""


def open_checkpoint(source: Location | Checkpoint, revision: str | None = None) -> Checkpoint:
    if isinstance(source, Checkpoint):
        return source
    if is_bucket(source):
        if revision is not None:
            raise CheckpointError(f"{source} is a folder, so it has no revision {revision!r}.")
        return SavedCheckpoint(os.fspath(source))
    files = Source(source, revision)
    if files.gguf_files:
        return GgufCheckpoint(files)
    if is_saved(files.folder):
        return SavedCheckpoint(files)
    return TransformersCheckpoint(files)


def sampled(path: Path) -> bytes:
    """Bytes from all over a file, which tell weights apart without reading gigabytes."""
    with path.open("rb") as file:
        size, samples = file.seek(0, os.SEEK_END), []
        for offset in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
            file.seek(offset)
            samples.append(file.read(_SAMPLE_BYTES))
        return b"".join(samples)
