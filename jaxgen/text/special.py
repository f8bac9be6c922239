"""What a checkpoint's JSON files say about its special tokens: which there are, BOS and EOS."""

import reprlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxgen.text.tokenizer import Bos
from jaxgen.text.vocabulary import AddedToken, Vocabulary
from jaxgen_models.formats.files import CheckpointError, read_json

TOKENIZER_CONFIG, _ADDED_TOKENS = "tokenizer_config.json", "added_tokens.json"
_NAMING_FILES = (TOKENIZER_CONFIG, "special_tokens_map.json")
_NUMBERING_FILES = ("config.json", "generation_config.json")
JSON_FILES = (*_NAMING_FILES, *_NUMBERING_FILES, _ADDED_TOKENS)

_ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "pad", "sep", "cls", "mask"))
_LISTS = ("additional_special_tokens", "extra_special_tokens")


class SpecialTokens:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.files = {name: read_json(folder / name) for name in JSON_FILES}

    def declared(self) -> Iterator[AddedToken]:
        """Every added token that a file names. The same one may come several times."""
        numbered = self.setting(TOKENIZER_CONFIG, "added_tokens_decoder", dict) or {}
        for key, entry in numbered.items():
            if not key.isdecimal():
                raise self._bad(TOKENIZER_CONFIG, "a key of added_tokens_decoder", key, "an id")
            yield self._token(TOKENIZER_CONFIG, f"added token {key}", entry, int(key))
        for spelling, number in self.files[_ADDED_TOKENS].items():
            if type(number) is not int or number < 0:
                raise self._bad(_ADDED_TOKENS, spelling, number, "an id")
            yield AddedToken(spelling, number)
        for file in _NAMING_FILES:
            yield from self._named(file).values()
            for key in _LISTS:
                entries = self.setting(file, key, list, dict) or []
                for entry in entries.values() if isinstance(entries, dict) else entries:
                    yield self._token(file, f"an entry of {key}", entry)

    def names(self, vocabulary: Vocabulary) -> dict[str, str]:
        """The spellings of `bos_token`, `eos_token` and the like."""
        own = {"bos_token": vocabulary.bos, "eos_token": vocabulary.eos}
        names = {role: vocabulary.spelling(n) for role, n in own.items() if n is not None}
        for file in reversed(_NAMING_FILES):
            names |= {role: token.spelling for role, token in self._named(file).items()}
        return names

    def bos(self, vocabulary: Vocabulary) -> Bos:
        asked = self.setting(TOKENIZER_CONFIG, "add_bos_token", bool)
        if asked is None and vocabulary.adds_bos:
            return Bos(vocabulary.bos, True, "the post-processor in tokenizer.json adds it")
        candidates = [token for token, _ in self._ids("bos_token", vocabulary, vocabulary.bos)]
        token = next((token for token in candidates if token < vocabulary.size), None)
        if asked is None:
            return Bos(token, False, "neither add_bos_token nor a post-processor asks for it")
        if token is None:
            return Bos(None, False, "the files name no BOS token")
        return Bos(token, asked, f"add_bos_token is {str(asked).lower()} in {TOKENIZER_CONFIG}")

    def eos(self, vocabulary: Vocabulary) -> list[tuple[int, str]]:
        """Each EOS id, with the file that names it."""
        ends = list(self._ids("eos_token", vocabulary, vocabulary.eos))
        for token, file in ends:
            if token >= vocabulary.size:
                raise CheckpointError(
                    f"{self._folder / file} names {token} as an EOS, but the tokenizer has only "
                    f"{vocabulary.size} tokens. Mend that id, or fetch the missing tokenizer files."
                )
        return ends

    def setting(self, file: str, key: str, *kinds: type) -> Any:
        """The value of `key`, which is of one of these kinds, or None."""
        value = self.files[file].get(key)
        if value is not None and type(value) not in kinds:
            words = {bool: "true or false", str: "a string", list: "a list", dict: "an object"}
            raise self._bad(file, key, value, " or ".join(words[kind] for kind in kinds))
        return value

    def _ids(self, role: str, vocabulary: Vocabulary, own: int | None) -> Iterator[tuple[int, str]]:
        """The ids that the files give this role, the tokenizer's files first."""
        for file in _NAMING_FILES:
            named = self._named(file).get(role)
            if named and (token := vocabulary.find(named.spelling)) is not None:
                yield token, file
        if own is not None:
            yield own, vocabulary.file
        for file in _NUMBERING_FILES:
            value = self.files[file].get(f"{role}_id")
            for token in value if isinstance(value, list) else [value]:
                if token is not None and type(token) is not int:
                    raise self._bad(file, f"{role}_id", value, "an id or a list of ids")
                if token is not None and token >= 0:  # some files write -1 for none
                    yield token, file

    def _named(self, file: str) -> dict[str, AddedToken]:
        content = self.files[file]
        return {r: self._token(file, r, content[r]) for r in _ROLES if content.get(r) is not None}

    def _token(self, file: str, what: str, entry: Any, number: int | None = None) -> AddedToken:
        """A token that has a role or stands in a list of special ones is special by that alone."""
        fields = entry if isinstance(entry, dict) else {"content": entry}
        if not isinstance(fields.get("content"), str):
            raise self._bad(file, what, entry, 'a string or an object with a "content"')
        special, lstrip, rstrip = (bool(fields.get(key)) for key in ("special", "lstrip", "rstrip"))
        return AddedToken(fields["content"], number, special or number is None, lstrip, rstrip)

    def _bad(self, file: str, what: str, value: Any, expected: str) -> CheckpointError:
        return CheckpointError(
            f"In {self._folder / file}, {what} is {reprlib.repr(value)} but should be {expected}. "
            "Mend or replace the file."
        )
