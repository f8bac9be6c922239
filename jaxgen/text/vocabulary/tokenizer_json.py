"""`tokenizer.json`, run by the tokenizers library."""

import codecs
import json
import re
from collections.abc import Iterable
from functools import cached_property, partial
from itertools import takewhile
from typing import Any

import tokenizers

from jaxgen.text.spellings import new_mark
from jaxgen.text.vocabulary import AddedToken, Vocabulary
from jaxgen_models.formats.files import CheckpointError

# Byte-level vocabularies write a visible byte as itself, and the others as U+0100 onwards.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_INVISIBLE = sorted(set(range(0x100)) - set(_VISIBLE))
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(_INVISIBLE)
}
_FALLBACK_BYTE = re.compile("<0x([0-9A-Fa-f]{2})>")
_STAND_IN = new_mark()


class JsonVocabulary(Vocabulary):
    file = "tokenizer.json"

    def __init__(self, content: bytes, declared: Iterable[AddedToken], *, origin: object) -> None:
        """`origin` is what an error calls the file."""
        self.content = content
        self._library = library = _load(content, origin)
        own = [
            AddedToken(token.content, number, token.special, token.lstrip, token.rstrip)
            for number, token in library.get_added_tokens_decoder().items()
        ]
        self.gapless, self._library_size = _extent(library)
        super().__init__(self._library_size, own, declared)
        self._renumbered = self._teach(self.added.keys() - {token.spelling for token in own})

        self.bos = _prepended_token(library)
        self.adds_bos = self.bos is not None
        self.unknown = self._find(getattr(library.model, "unk_token", None) or "<unk>")
        decoder = library.decoder
        self._decoder_steps = _step_names(json.loads(decoder.__getstate__())) if decoder else set()
        self.drops_leading_space = self._decode_within("▁a") == " " + self._decode(["▁a"])

    def _teach(self, spellings: Iterable[str]) -> dict[int | None, int]:
        """Add tokens to the library, and map the ids that it picks to the declared ones."""
        tokens = [self.added[spelling] for spelling in sorted(spellings)]
        literal = partial(tokenizers.AddedToken, normalized=False)
        self._library.add_tokens(
            [literal(t.spelling, lstrip=t.lstrip, rstrip=t.rstrip) for t in tokens]
        )
        return {self._find(t.spelling): self._added_ids[t.spelling] for t in tokens}

    def _find(self, spelling: str) -> int | None:
        token: int | None = self._library.token_to_id(spelling)
        return token

    def _spelling(self, token: int) -> str | None:
        return self._library.id_to_token(token) if token < self._library_size else None

    def encode(self, text: str) -> list[int]:
        return [self._renumbered.get(token, token) for token in _ids(self._library, text)]

    def _encode_plain(self, text: str, *, first: bool) -> list[int]:
        # A pre-tokenizer may treat the start specially, so a later stretch follows a stand-in.
        return _ids(self._plain, text) if first else _ids(self._plain, _STAND_IN + text)[1:]

    @cached_property
    def _plain(self) -> tokenizers.Tokenizer:
        """The same pipeline, whose only added token is the stand-in."""
        library, plain = self._library, tokenizers.Tokenizer(self._library.model)
        plain.normalizer, plain.pre_tokenizer = library.normalizer, library.pre_tokenizer
        plain.add_tokens([tokenizers.AddedToken(_STAND_IN, normalized=False)])
        return plain

    def piece(self, token: int) -> bytes:
        spelling = self.spelling(token)
        if "ByteLevel" in self._decoder_steps:
            literal = spelling in self.added or not _BYTE_OF.keys() >= set(spelling)
            return spelling.encode() if literal else bytes(map(_BYTE_OF.__getitem__, spelling))
        if "ByteFallback" in self._decoder_steps and (byte := _FALLBACK_BYTE.fullmatch(spelling)):
            return bytes.fromhex(byte[1])
        return self._decode_within(spelling).encode() if spelling else b""

    def _decode(self, spellings: list[str]) -> str:
        decoder = self._library.decoder
        return str(decoder.decode(spellings)) if decoder else " ".join(spellings)

    def _decode_within(self, spelling: str) -> str:
        return self._decode(["x", spelling]).removeprefix("x")


def _load(content: bytes, origin: object) -> tokenizers.Tokenizer:
    try:
        library = tokenizers.Tokenizer.from_buffer(content.removeprefix(codecs.BOM_UTF8))
    except Exception as error:  # the library raises nothing narrower
        raise CheckpointError(
            f"{origin} is not a tokenizer that can be read ({error}). Download it again."
        ) from None
    # Training leaves these switched on in some files; they would cut, pad or scramble a prompt.
    library.no_truncation()
    library.no_padding()
    if getattr(library.model, "dropout", None):
        library.model.dropout = None
    return library


def _ids(library: tokenizers.Tokenizer, text: str) -> list[int]:
    # Unlike the call for one text, this lets other threads run meanwhile.
    ids: list[int] = library.encode_batch_fast([text], add_special_tokens=False)[0].ids
    return ids


def _extent(library: tokenizers.Tokenizer) -> tuple[int, int]:
    """The model's first id without a token, and one more than its highest."""
    count = library.get_vocab_size(with_added_tokens=False)
    gapless = sum(1 for _ in takewhile(bool, map(library.model.id_to_token, range(count))))
    if gapless == count:  # which spares the slow listing
        return count, count
    return gapless, 1 + max(library.get_vocab(with_added_tokens=False).values())


def _prepended_token(library: tokenizers.Tokenizer) -> int | None:
    """What the post-processor puts before a text, if anything."""
    text, stand_in = tokenizers.Encoding(), 2**31
    text.pad(1, pad_id=stand_in)
    first: int = library.post_process(text).ids[0]
    return None if first == stand_in else first


def _step_names(decoder: dict[str, Any]) -> set[str]:
    return {decoder["type"]}.union(*map(_step_names, decoder.get("decoders", ())))
