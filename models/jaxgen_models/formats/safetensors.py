"""A checkpoint's safetensors files, read one tensor at a time."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxgen_models.families.family import Family
from jaxgen_models.formats.files import (
    FORMATS,
    CheckpointError,
    files_in,
    read_json,
    unreadable_format,
)
from jaxgen_models.formats.tensors import ALL

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
_FLOATS: dict[str, Any] = {"BF16": jnp.bfloat16, "F16": np.float16, "F32": np.float32}
_TYPES = _FLOATS | {"I32": np.int32, "U32": np.uint32, "I64": np.int64}
_LENGTH_BYTES = 8


def weight_files(folder: Path) -> list[str]:
    """The one file, or else the shards that the index lists."""
    index = {} if (folder / SINGLE_FILE).is_file() else read_json(folder / INDEX_FILE)
    return sorted(set(index.get("weight_map", {}).values())) or [SINGLE_FILE]


class _Stored(NamedTuple):
    path: Path
    start: int
    type: str
    shape: tuple[int, ...]

    def mapped(self) -> np.ndarray:
        """Far quicker than the library's copy. A map of the whole file would stay resident."""
        return np.asarray(np.memmap(self.path, _TYPES[self.type], "r", self.start, self.shape))


class Safetensors:
    """A folder's tensors, by the family's names. Opening it checks that every file is whole."""

    def __init__(self, folder: Path, family: Family) -> None:
        self._folder, self._family, self.modules = folder, family, family.tensors
        self._stored: dict[str, _Stored] = {}
        for file in weight_files(folder):
            for name, stored in self._header(file).items():
                if re.fullmatch(family.ignored, name):
                    continue
                if stored.type not in (_FLOATS if name.endswith((".weight", ".bias")) else _TYPES):
                    raise CheckpointError(
                        f"{name} in {folder} is stored as {stored.type}. {FORMATS}."
                    )
                self._stored[family.renamed(name)] = stored
        self.shapes = {name: it.shape[:: self._order(name)] for name, it in self._stored.items()}

    def read(self, name: str, rows: slice = ALL, columns: slice = ALL) -> np.ndarray:
        tensor = self._stored[name].mapped()
        tensor = (tensor if self._order(name) == 1 else tensor.T)[(rows, columns)[: tensor.ndim]]
        if name.endswith("norm.weight"):
            return tensor.astype(np.float32) + self._family.norm_offset
        return tensor

    def _order(self, name: str) -> int:
        """-1 if the tensor's axes are stored the other way round."""
        return -1 if self._family.transposed and re.search(r"\.\d+\..*\.weight$", name) else 1

    def _header(self, name: str) -> dict[str, _Stored]:
        path = self._folder / name
        if name == SINGLE_FILE and not path.is_file():
            raise unreadable_format(self._folder, files_in(self._folder), name)
        try:
            safe_open(path, "numpy", backend="pread")  # it checks every shape and offset
        except (SafetensorError, OSError) as error:
            raise CheckpointError(
                f"{path} is missing, cut short or damaged ({error}). Download it again."
            ) from None
        with path.open("rb") as file:
            entries = json.loads(file.read(int.from_bytes(file.read(_LENGTH_BYTES), "little")))
            start = file.tell()
        entries.pop("__metadata__", None)
        return {
            name: _Stored(path, start + it["data_offsets"][0], it["dtype"], tuple(it["shape"]))
            for name, it in entries.items()
        }
