"""A model that jaxgen saved: `save` writes the folder, and `SavedCheckpoint` opens it.

    config.json          marks the folder as a saved model
    save_N/about/        model.json (format version, settings, index of tensors) and the tokenizer
    save_N/weights/      the arrays

Orbax commits each save as a new step and only then deletes the one before, so one is always whole.
"""

import contextlib
import dataclasses
import json
import math
import os
import re
import tempfile
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

from jaxgen.settings import Sampling
from jaxgen.text import Tokenizer, read_tokenizer, tokenizer_files
from jaxgen.text.vocabulary.tokenizer_json import JsonVocabulary
from jaxgen_models.adapters import has_adapters
from jaxgen_models.config import Config
from jaxgen_models.formats.config_record import config_record, recorded_config, typed
from jaxgen_models.formats.files import CheckpointError, read_json
from jaxgen_models.formats.orbax import Entry, OrbaxTensors, modules_of, saving, stored_tensors
from jaxgen_models.formats.source import Source
from jaxgen_models.formats.tensors import Roles, Tensors
from jaxgen_models.sharding.spmd import outside_any_mesh
from jaxgen_models.weights import Model

VERSION = 2
"""The newest format that can be read. Version 2 adds FP8 tensors, and is written only for those."""
_MARK_FILE, _MARK = "config.json", {"model_type": "jaxgen"}
_STEP, _DESCRIPTION = "save", "model.json"


def is_bucket(location: object) -> bool:
    return str(location).startswith("gs://")


def is_saved(folder: Any) -> bool:
    with contextlib.suppress(CheckpointError):
        return read_json(folder / _MARK_FILE).get("model_type") == _MARK["model_type"]
    return False


def destination(location: str | os.PathLike[str]) -> Any:
    """The folder as one of Orbax's paths, if a model may be saved there."""
    folder = _path(location)
    with _explained(f"Cannot save to {folder}"):
        if folder.exists() and not is_saved(folder):
            names = {it.name for it in folder.iterdir()} if folder.is_dir() else None
            # Another host may be writing the mark just now, or have been stopped as it did so.
            is_begun = names == {_MARK_FILE} and not (folder / _MARK_FILE).read_bytes()
            if names != set() and not is_begun and not is_saved(folder):
                raise CheckpointError(
                    f"{folder} exists and is not a saved model, so it is left alone. "
                    "Name a new or an empty folder."
                )
    return folder


@outside_any_mesh()
def save(
    location: str | os.PathLike[str], model: Model, tokenizer: Tokenizer, recommended: Sampling
) -> None:
    """With several hosts, each one calls this, and writes its part of a model that spans them."""
    import orbax.checkpoint as ocp

    from jaxgen.checkpoints.orbax_files import Files, FilesHandler

    if has_adapters(model):
        raise ValueError(
            "This model has adapters attached. Save the base model, and the adapters with "
            "jaxgen.save_adapters."
        )
    folder = destination(location)
    config = dataclasses.replace(model.config, tied_head=model.embedding is None)
    index, tree = stored_tensors(model)
    shapes = {name: entry.shape for name, entry in index.items()}
    # What could not be opened again must not take the place of a good save.
    Roles(config, cast(Tensors, SimpleNamespace(modules=modules_of(config), shapes=shapes)))
    description = {
        "version": max(entry.format_version for entry in index.values()),
        "config": config_record(config),
        "recommended": recommended.given(),
        "tensors": {name: entry.to_record() for name, entry in index.items()},
    }
    files = {**tokenizer_files(tokenizer), _DESCRIPTION: _compact(description)}
    if JsonVocabulary.file in files:  # as published, much of it is indentation
        files[JsonVocabulary.file] = _compact(json.loads(files[JsonVocabulary.file]))
    handler, weights = saving(tree)
    options = ocp.CheckpointManagerOptions(
        max_to_keep=1,
        step_prefix=_STEP,
        cleanup_tmp_directories=True,
        enable_async_checkpointing=False,
    )
    with _explained(f"Cannot save to {folder}"):
        if ocp.multihost.is_primary_host(0) and not is_saved(folder):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / _MARK_FILE).write_text(json.dumps(_MARK))
        handlers = {"about": FilesHandler(), "weights": handler}
        with ocp.CheckpointManager(folder, options=options, item_handlers=handlers) as manager:
            step = (manager.latest_step() or 0) + 1
            items = ocp.args.Composite(about=Files(files), weights=weights)
            manager.save(step, args=items, force=True)


def saved_bytes(folder: Any) -> int:
    """The size of all the files under one of Orbax's paths."""
    return sum(file.stat().length for file in _files_under(folder))


class SavedCheckpoint:
    def __init__(self, source: Source | str) -> None:
        """`source` is a bucket's address if it is a string."""
        self._source = source
        self._fetch("*/about/*")
        folder = _path(source if isinstance(source, str) else source.folder)
        with _explained(f"Cannot open {folder}"):
            if not is_saved(folder):
                raise CheckpointError(
                    f"{folder} is not a model that jaxgen saved. Copy other kinds of checkpoint "
                    "to this machine first."
                )
            self._step = _newest_step(folder)
            self._description = read_json(self._step / "about" / _DESCRIPTION)
        with self._reading("version") as version:
            is_newer = typed(int, version, "version") > VERSION
        if is_newer:
            raise CheckpointError(
                f"{folder} has format version {version}, but this jaxgen reads up to {VERSION}. "
                "Upgrade jaxgen."
            )

    @cached_property
    def config(self) -> Config:
        with self._reading("config") as record:
            return recorded_config(record)

    @cached_property
    def recommended(self) -> Sampling:
        with self._reading("recommended") as fields:
            return Sampling(**fields)

    def tokenizer(self, **options: Any) -> Tokenizer:
        about = self._step / "about"
        if not is_bucket(about):
            return read_tokenizer(Path(about), **options)
        with tempfile.TemporaryDirectory() as copy:
            for file in about.iterdir():
                Path(copy, file.name).write_bytes(file.read_bytes())
            return read_tokenizer(Path(copy), **options)

    def tensors(self) -> Tensors:
        index = self._index
        self._fetch("*/weights/*")
        return OrbaxTensors(self._step / "weights", self.config, index)

    def stored_bytes(self) -> int:
        entries = self._index.values()
        return int(sum(math.prod(it.shape) * it.bits_per_value for it in entries)) // 8

    def files(self) -> list[Path]:
        files = [self._step / "about" / _DESCRIPTION, *_files_under(self._step / "weights")]
        return files if is_bucket(self._step) else list(map(Path, files))

    def _fetch(self, pattern: str) -> None:
        if isinstance(self._source, Source):
            self._source.fetch_matching(pattern)

    @cached_property
    def _index(self) -> dict[str, Entry]:
        with self._reading("tensors") as records:
            return {name: typed(Entry, it, name) for name, it in dict(records).items()}

    @contextlib.contextmanager
    def _reading(self, key: str) -> Iterator[Any]:
        try:
            if key not in self._description:
                raise ValueError(f"it is missing, or has no {key}")
            yield self._description[key]
        except (TypeError, ValueError) as error:
            raise CheckpointError(
                f"Cannot use {self._step / 'about' / _DESCRIPTION}: {str(error).rstrip('.')}. "
                "Copy or save the model again."
            ) from None


def _files_under(folder: Any) -> Iterator[Any]:
    for entry in sorted(folder.iterdir()):
        yield from _files_under(entry) if entry.is_dir() else [entry]


def _compact(content: object) -> bytes:
    return json.dumps(content, default=dict, ensure_ascii=False, separators=(",", ":")).encode()


def _path(location: str | os.PathLike[str]) -> Any:
    from etils import epath

    if is_bucket(location):
        return epath.Path(location)
    if not os.fspath(location) or "://" in os.fspath(location):
        raise CheckpointError(f"{location!r} is neither a folder's path nor a gs:// address.")
    return epath.Path(Path(location).expanduser().absolute())


def _newest_step(folder: Any) -> Any:
    """On a disk a step gets its name when it is whole; in a bucket it gets a file that says so."""
    steps = [it for it in folder.iterdir() if re.fullmatch(rf"{_STEP}_[0-9]+", it.name)]
    if is_bucket(folder):
        import orbax.checkpoint as ocp

        steps = list(filter(ocp.path.step.is_path_finalized, steps))
    if not steps:
        raise CheckpointError(
            f"{folder} holds no finished save: it was interrupted, or copied in part. "
            "Copy or save the model again."
        )
    return max(steps, key=lambda step: int(step.name.rpartition("_")[2]))


@contextlib.contextmanager
def _explained(failure: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"{failure}: {error}. Check the path and your access.") from None
