"""A checkpoint's small JSON files, and what to say when its files are the wrong ones."""

import json
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

FORMATS = (
    "jaxgen reads config.json with safetensors weights (floats, GPTQ or AWQ), and GGUF: "
    'load the original checkpoint, with quantize="int4" if it should be small'
)
_OTHER_FORMATS = {
    ".onnx": "an ONNX model",
    ".npz": "MLX weights",
    ".bin": "PyTorch weights",
    ".pth": "PyTorch weights",
}
_FIRST_GGUF = re.compile(r"(?!.*-(?!00001)\d{5}-of-).*\.gguf")


class CheckpointError(ValueError):
    """A checkpoint is missing, damaged or of a kind that jaxgen cannot run."""


def read_json(path: Path) -> dict[str, Any]:
    """The object in this file, or an empty one if there is no such file."""
    if not path.is_file():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise CheckpointError(f"{path} is not valid JSON ({error}). Mend or replace it.") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} should hold a JSON object. Mend or replace it.")
    return content


def local_folder(location: str | os.PathLike[str]) -> Path:
    """`Path` would take a bucket's address for a relative path, and write there in silence."""
    if "://" in os.fspath(location):
        raise CheckpointError(f"{location} is not on this machine. Name a local or mounted folder.")
    return Path(location).expanduser()


def files_in(folder: Path) -> list[str]:
    return [file.relative_to(folder).as_posix() for file in folder.rglob("*")]


def unreadable_format(source: object, files: Collection[str], missing: str) -> CheckpointError:
    """The error for a folder or repository with these `files`, which lacks one that is needed."""
    if choices := sorted(name for name in files if _FIRST_GGUF.fullmatch(name)):
        return CheckpointError(
            f"{source} has no {missing}, but holds GGUF files: {', '.join(choices)}. Name one, "
            f"as in {source}/{choices[0]}."
        )
    if "adapter_config.json" in files:
        return CheckpointError(
            f"{source} holds a LoRA adapter. Load its base model, with this as the adapter option."
        )
    suffixes = {Path(file).suffix for file in files}
    found = [what for suffix, what in _OTHER_FORMATS.items() if suffix in suffixes]
    holds = f"holds {found[0]}, but" if found else "has"
    return CheckpointError(f"{source} {holds} no {missing}. {FORMATS}.")
