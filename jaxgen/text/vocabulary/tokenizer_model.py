"""`tokenizer.model`, run by the sentencepiece library."""

from collections.abc import Iterable
from typing import Any

from jaxgen.text.vocabulary import AddedToken, Vocabulary
from jaxgen_models.formats.files import CheckpointError

_SPACE = "▁"
_NO_DUMMY_PREFIX = b"\x1a\x02\x18\x00"
"""`normalizer_spec { add_dummy_prefix: false }`: appended to a protocol buffer, it overrides."""


class SentencePieceVocabulary(Vocabulary):
    file = "tokenizer.model"

    def __init__(
        self,
        content: bytes,
        declared: Iterable[AddedToken],
        *,
        origin: object,
        space_after_added: bool,
    ) -> None:
        """`origin` is what an error calls the file."""
        self.content, self.space_after_added = content, space_after_added
        self._library = self._later_library = library = _load(content, origin)
        if not space_after_added:
            self._later_library = _load(content + _NO_DUMMY_PREFIX, origin)
        self.unknown = library.unk_id()
        self.bos, self.eos = (n if n >= 0 else None for n in (library.bos_id(), library.eos_id()))
        self.drops_leading_space = library.normalize("a").startswith(_SPACE)
        ids = range(len(library))
        self.gapless = next(filter(library.is_unused, ids), len(ids))
        control = [self.unknown, *filter(library.is_control, ids)]
        own = [AddedToken(library.id_to_piece(token), token, control=True) for token in control]
        super().__init__(len(library), own, declared)

    def _find(self, spelling: str) -> int | None:
        token: int = self._library.piece_to_id(spelling)
        return token if self._library.id_to_piece(token) == spelling else None

    def _spelling(self, token: int) -> str | None:
        is_used = token < len(self._library) and not self._library.is_unused(token)
        return self._library.id_to_piece(token) if is_used else None

    def _encode_plain(self, text: str, *, first: bool) -> list[int]:
        return list((self._library if first else self._later_library).encode(text))

    def piece(self, token: int) -> bytes:
        spelling = self.spelling(token)
        if token < len(self._library) and self._library.is_byte(token):
            return bytes([int(spelling.strip("<>"), 16)])
        return spelling.replace(_SPACE, " ").encode()


def _load(content: bytes, origin: object) -> Any:
    from sentencepiece import SentencePieceProcessor

    library = SentencePieceProcessor()
    try:
        library.load_from_serialized_proto(content)
    except (OSError, RuntimeError, ValueError) as error:
        raise CheckpointError(
            f"{origin} is not a SentencePiece model ({error}). Download it again."
        ) from None
    return library
