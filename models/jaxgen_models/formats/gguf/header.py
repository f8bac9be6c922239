"""The header of a GGUF file: its metadata, and where each tensor lies.

The gguf package's own reader takes seconds over a vocabulary and trusts every length that it
finds, so the header is parsed here, and each length is checked before it is used.
"""

import math
import mmap
import reprlib
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from jaxtyping import UInt8

from jaxgen_models.formats.files import CheckpointError

MAGIC = b"GGUF"

_VERSIONS = (2, 3)
_NUMBERS = dict(enumerate("BbHhIif?")) | dict(enumerate("Qqd", 10))
"""The `struct` code of each type of value but the next two."""
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
_MOST_ENTRIES = 1 << 22
"""Of any list in a header. The largest vocabularies and their merges are far below it."""
_MOST_STRING_BYTES = 1 << 26
_MOST_AXES = 4

T = TypeVar("T")


class Metadata:
    """Values by key, each checked for the type that its reader expects."""

    def __init__(self, path: Path, values: dict[str, Any], prefix: str = "") -> None:
        self.path, self._values, self._prefix = path, values, prefix

    def __contains__(self, key: str) -> bool:
        return self._prefix + key in self._values

    def under(self, section: str) -> "Metadata":
        """The keys that begin with `section` and a dot, by the rest of their names."""
        return Metadata(self.path, self._values, f"{self._prefix}{section}.")

    def get(self, key: str, kind: type[T]) -> T | None:
        return self.need(key, kind) if key in self else None

    def need(self, key: str, kind: type[T]) -> T:
        if key not in self:
            raise self.error(f"{self._prefix}{key} is missing")
        value: T = self._values[self._prefix + key]
        if not _is_a(value, kind):
            raise self._unlike(key, f"be of type {kind.__name__}", value)
        return value

    def list_of(self, key: str, kind: type[T], length: int | None = None) -> list[T]:
        values = self.need(key, list)
        if values and not _is_a(values[0], kind):
            raise self._unlike(key, f"hold values of type {kind.__name__}", values)
        if length not in (None, len(values)):
            raise self._unlike(key, f"have {length} entries", len(values))
        return values

    def is_list(self, key: str) -> bool:
        return isinstance(self._values.get(self._prefix + key), list)

    def error(self, cause: str) -> CheckpointError:
        return CheckpointError(f"In {self.path}, {cause}. Download or convert the model again.")

    def _unlike(self, key: str, expected: str, found: Any) -> CheckpointError:
        return self.error(f"{self._prefix}{key} should {expected}, not {reprlib.repr(found)}")


def _is_a(value: Any, kind: type) -> bool:
    return type(value) is kind or (type(value), kind) == (int, float)


@dataclass(frozen=True)
class Stored:
    """One tensor's place in a file."""

    path: Path
    start: int
    type: str
    """Such as `Q4_K` or `F32`."""
    shape: tuple[int, ...]
    """Row-major, which is the reverse of the order in the file."""
    row_bytes: int

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    def mapped(self) -> UInt8[np.ndarray, "rows row_bytes"]:
        """A mapping of this tensor alone, so that the file never counts as memory all at once."""
        shape = self.rows, self.row_bytes
        return np.asarray(np.memmap(self.path, np.uint8, "r", self.start, shape))


@dataclass(frozen=True)
class Header:
    metadata: Metadata
    tensors: dict[str, Stored]


def read_header(path: Path) -> Header:
    """Also checks that the file holds every byte that its header promises."""
    try:
        with path.open("rb") as file:
            if (start := file.read(len(MAGIC))) != MAGIC:
                raise CheckpointError(
                    f"{path} is not a GGUF file: it starts with {start + file.read(20)!r}. "
                    "Download it again."
                )
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                return _Parser(path, content).header()
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from None


class _Parser:
    def __init__(self, path: Path, content: mmap.mmap) -> None:
        self._path, self._content, self._position = path, content, len(MAGIC)

    def header(self) -> Header:
        if (version := self._number("I")) not in _VERSIONS:
            kind = "big-endian" if version >> 24 in _VERSIONS else f"version {version} of"
            raise CheckpointError(
                f"{self._path} is {kind} GGUF, and jaxgen reads versions 2 and 3, little-endian. "
                "Convert the model again with llama.cpp."
            )
        tensors, keys = self._count("tensors"), self._count("keys")
        values: dict[str, Any] = {}
        for _ in range(keys):
            key = self._new_name(values)
            values[key] = self._value(key)
        metadata = Metadata(self._path, values)
        return Header(metadata, self._tensors(tensors, metadata.get("general.alignment", int)))

    def _value(self, key: str) -> Any:
        kind = self._number("I")
        is_array = kind == _ARRAY
        kind, count = (
            (self._number("I"), self._count(f"entries in {key}")) if is_array else (kind, 1)
        )
        if kind != _STRING and kind not in _NUMBERS:
            raise self._damaged(f"{key} has values of the unknown type {kind}")
        values = self._strings(count) if kind == _STRING else self._numbers(_NUMBERS[kind], count)
        if is_array:
            return values
        # The shortest decimal that a float32 stands for is what its writer meant: 0.6, or 1e-5.
        return float(str(np.float32(values[0]))) if _NUMBERS.get(kind) == "f" else values[0]

    def _tensors(self, count: int, alignment: int | None) -> dict[str, Stored]:
        alignment = 32 if alignment is None else alignment
        if alignment < 1 or alignment.bit_count() != 1:
            raise self._damaged(f"its alignment of {alignment} is not a power of two")
        listed: dict[str, tuple[int, str, tuple[int, ...], int]] = {}
        for _ in range(count):
            name = self._new_name(listed)
            listed[name] = self._tensor(name)

        # Tensors lie end to end, so a wrong type or shape shows as a gap or an overlap.
        tensors, before = {}, "the header"
        base = end = self._position + -self._position % alignment
        for name in sorted(listed, key=listed.__getitem__):
            offset, kind, shape, row_bytes = listed[name]
            if base + offset != end + -end % alignment:
                raise self._damaged(f"{name} does not begin where {before} ends")
            tensors[name] = tensor = Stored(self._path, base + offset, kind, shape, row_bytes)
            end = tensor.start + tensor.rows * row_bytes
            before = f"{name} ({kind}, of shape {shape})"
        if tensors and end > len(self._content):
            raise self._damaged(
                f"its tensors need {end:,} bytes, and it has {len(self._content):,}"
            )
        return tensors

    def _tensor(self, name: str) -> tuple[int, str, tuple[int, ...], int]:
        """Its offset, type, shape and bytes per row."""
        from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

        if not 1 <= (axes := self._number("I")) <= _MOST_AXES:
            raise self._damaged(f"{name} has {axes} axes")
        shape = tuple(reversed(self._numbers("Q", axes)))
        number, offset = self._number("I"), self._number("Q")
        if number not in GGML_QUANT_SIZES:
            raise CheckpointError(
                f"In {self._path}, {name} has the type {number}, which the gguf package does not "
                "know. Upgrade that package, or choose another quantization, such as Q4_K_M."
            )
        kind = GGMLQuantizationType(number)
        block, block_bytes = GGML_QUANT_SIZES[kind]
        if 0 in shape or shape[-1] % block:
            raise self._damaged(f"{name} of shape {shape} is not made of {kind.name} blocks")
        return offset, kind.name, shape, shape[-1] // block * block_bytes

    def _new_name(self, known: dict[str, Any]) -> str:
        (name,) = self._strings(1)
        if name in known or not name.isprintable() or not 0 < len(name) < 1000:
            raise self._damaged(f"the name {reprlib.repr(name)} is garbled or comes twice")
        return name

    def _count(self, what: str) -> int:
        count: int = self._number("Q")
        if count > _MOST_ENTRIES:
            raise self._damaged(f"its header claims {count:,} {what}")
        return count

    def _number(self, code: str) -> Any:
        return self._numbers(code, 1)[0]

    def _numbers(self, code: str, count: int) -> list[Any]:
        layout = struct.Struct(f"<{count}{code}")
        start, self._position = self._position, self._position + layout.size
        if self._position > len(self._content):
            raise self._damaged("it ends within its header")
        return list(layout.unpack_from(self._content, start))

    def _strings(self, count: int) -> list[str]:
        content, position, strings = self._content, self._position, []
        limit = min(len(content), position + _MOST_STRING_BYTES)
        for _ in range(count):
            start = position + _LENGTH.size
            if start > len(content):
                raise self._damaged("it ends within its header")
            position = start + _LENGTH.unpack_from(content, position)[0]
            if position > limit:
                raise self._damaged(f"its header claims a string that ends at byte {position:,}")
            strings.append(content[start:position].decode(errors="replace"))
        self._position = position
        return strings

    def _damaged(self, cause: str) -> CheckpointError:
        return CheckpointError(f"{self._path} is cut short or damaged: {cause}. Download it again.")
