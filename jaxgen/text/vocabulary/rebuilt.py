"""The files of the two tokenizer libraries, rebuilt from a GGUF's bare list of tokens."""

import json
import struct
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

from jaxgen.text.vocabulary.pre_tokenizers import PreTokenizer


class Kind(IntEnum):
    """SentencePiece's types of piece, which GGUF numbers alike."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class Piece(NamedTuple):
    spelling: str
    score: float
    kind: int


_BPE = 2
_VARINT, _BYTES, _FLOAT = 0, 2, 5


def tokenizer_json(ids: Mapping[str, int], merges: Sequence[str], rules: PreTokenizer) -> bytes:
    unused = dict.fromkeys(("add_prefix_space", "trim_offsets", "use_regex"), False)
    byte_level = {"type": "ByteLevel", **unused}
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in rules.patterns
    ]
    content = {
        "normalizer": {"type": "NFC"} if rules.composes else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, byte_level]},
        "decoder": byte_level,
        "model": {"type": "BPE", "ignore_merges": rules.whole, "vocab": ids, "merges": merges},
    }
    return json.dumps(content, ensure_ascii=False).encode()


def tokenizer_model(pieces: Sequence[Piece], *, dummy_prefix: bool) -> bytes:
    """A `ModelProto`, with the field numbers of `sentencepiece_model.proto`."""
    has_bytes = any(piece.kind == Kind.BYTE for piece in pieces)
    trainer = _field(3, _BPE) + _field(35, has_bytes)  # model_type, byte_fallback
    normalizer = _field(3, dummy_prefix) + _field(4, False)  # remove_extra_whitespaces
    entries = (
        _field(1, _field(1, it.spelling.encode()) + _field(2, it.score) + _field(3, it.kind))
        for it in pieces
    )
    return b"".join([*entries, _field(2, trainer), _field(3, normalizer)])


def _field(number: int, value: bytes | float) -> bytes:
    if isinstance(value, bytes):
        return _varint(number << 3 | _BYTES) + _varint(len(value)) + value
    if isinstance(value, float):
        return _varint(number << 3 | _FLOAT) + struct.pack("<f", value)
    return _varint(number << 3 | _VARINT) + _varint(value)


def _varint(number: int) -> bytes:
    return (
        bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
    )
