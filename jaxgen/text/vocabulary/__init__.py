"""What a tokenizer library must provide, and the handling of added tokens that all share."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from jaxgen.text.spellings import Spellings, unshield


@dataclass(frozen=True)
class AddedToken:
    """A token that is matched whole, before the text around it is cut into pieces."""

    spelling: str
    id: int | None = None
    """None if the file names the token and leaves its id to the vocabulary."""
    control: bool = False
    lstrip: bool = False
    """It swallows the whitespace before it."""
    rstrip: bool = False


class Vocabulary(ABC):
    """One tokenizer file, run by its own library, plus the tokens that other files declare."""

    file: str
    """The name of that file."""
    content: bytes
    """What it holds."""
    gapless: int
    """Every id below this has a token."""
    bos: int | None = None
    adds_bos = False
    """The library itself would begin a text with `bos`."""
    eos: int | None = None
    unknown: int | None = None
    drops_leading_space = False
    """A text's first space is an artefact of encoding, which decoding removes."""
    space_after_added: bool | None = None
    """Whether text after an added token gets that space too. None if the file itself says."""

    def __init__(
        self, size: int, own: Iterable[AddedToken], declared: Iterable[AddedToken]
    ) -> None:
        self.added: dict[str, AddedToken] = {}
        self._added_ids: dict[str, int] = {}
        for token in (*own, *declared):
            known = self.find(token.spelling)
            number = token.id if known is None else known
            if number is not None and token.spelling:
                first = self.added.get(token.spelling, token)
                control = first.control or token.control
                self.added[token.spelling] = replace(first, id=number, control=control)
                self._added_ids[token.spelling] = number
        self._added_spellings = {n: spelling for spelling, n in self._added_ids.items()}
        self.size = max(size, 1 + max(self._added_spellings, default=-1))
        self.control = frozenset(n for s, n in self._added_ids.items() if self.added[s].control)
        self.control_spellings = Spellings(
            spelling for spelling, n in self._added_ids.items() if n in self.control
        )

    @abstractmethod
    def _find(self, spelling: str) -> int | None: ...

    @abstractmethod
    def _spelling(self, token: int) -> str | None: ...

    @abstractmethod
    def _encode_plain(self, text: str, *, first: bool) -> list[int]:
        """Encode a stretch between added tokens; `first` if nothing comes before it."""

    @abstractmethod
    def piece(self, token: int) -> bytes:
        """The bytes that a token other than a control token adds in the middle of a text."""

    def find(self, spelling: str) -> int | None:
        return self._added_ids[spelling] if spelling in self._added_ids else self._find(spelling)

    def spelling(self, token: int) -> str:
        """Empty for an id that the files skip."""
        return self._added_spellings.get(token) or self._spelling(token) or ""

    def encode(self, text: str) -> list[int]:
        """Encode with control tokens parsed, and nothing added at either end."""
        return self._encode_stretches(text)

    def encode_shielded(self, text: str) -> list[int]:
        """Encode so that only the unshielded spellings become control tokens."""
        plain, count = unshield(text), self.control_spellings.count
        meant = count(text)
        if count(plain) == meant:
            tokens = self.encode(plain)
            # A normalizer can make a spelling out of other characters.
            if sum(token in self._never_text for token in tokens) <= meant:
                return tokens
        return self._encode_stretches(text)

    @cached_property
    def _never_text(self) -> frozenset[int]:
        return self.control - {self.unknown}

    @cached_property
    def _all_spellings(self) -> Spellings:
        return Spellings(self.added)

    def _encode_stretches(self, text: str) -> list[int]:
        parts = self._all_spellings.pattern.split(text)  # text, spelling, text, ..., text
        tokens: list[int] = []
        for index, part in enumerate(parts):
            if index % 2:
                tokens.append(self._added_ids[part])
                continue
            if index > 0 and self.added[parts[index - 1]].rstrip:
                part = part.lstrip()
            if index + 1 < len(parts) and self.added[parts[index + 1]].lstrip:
                part = part.rstrip()
            for token in self._encode_plain(unshield(part), first=index == 0) if part else ():
                # Some models hold a control token as an ordinary piece too, and match it.
                tokens += self._spell_out(token) if token in self._never_text else (token,)
        return tokens

    def _spell_out(self, token: int) -> list[int]:
        """Ordinary tokens that together spell this one, each as long as it can be."""
        rest, tokens = self._spelling(token) or "", []
        while rest:
            for length in range(len(rest), 0, -1):
                found = self._find(rest[:length])
                if found is not None and found not in self.control:
                    tokens.append(found)
                    break
            else:
                fallback = (self._find(f"<0x{byte:02X}>") for byte in rest[0].encode())
                tokens += [found for found in fallback if found is not None]
            rest = rest[length:]
        return tokens
