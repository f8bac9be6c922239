"""Reading a tokenizer from a GGUF's metadata."""

import logging
import math
import re
from collections import Counter
from dataclasses import replace
from typing import Any

from jaxgen.text.tokenizer import Bos, Parts, Tokenizer
from jaxgen.text.vocabulary import AddedToken, Vocabulary
from jaxgen.text.vocabulary.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer
from jaxgen.text.vocabulary.rebuilt import Kind, Piece, tokenizer_json, tokenizer_model
from jaxgen.text.vocabulary.tokenizer_json import JsonVocabulary
from jaxgen.text.vocabulary.tokenizer_model import SentencePieceVocabulary
from jaxgen_models.formats.files import CheckpointError
from jaxgen_models.formats.gguf.header import Metadata

_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "sep": "seperator"}
"""What a chat template calls each, and how GGUF spells it."""
_ENDS = ("eos", "eot", "eom")
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
"""The format's defaults."""
_FILLER = re.compile(r"\[PAD\d+\]|<dummy\d+>")
"""What converters write for a row of the output head that has no token."""
_TURN_MARKS = {
    *("<|im_start|>", "<|im_end|>", "<start_of_turn>", "<end_of_turn>"),
    *("<|system|>", "<|user|>", "<|assistant|>", "<|end|>", "<|endoftext|>"),
}
"""Control tokens that older converters typed as ordinary or user-defined."""

# Two vocabularies have rules that their files do not record. A few tokens tell them from others.
_YI = {1504: "▁world", 1913: "第一", 25102: "Hello", 60457: "章"}
_PHI3 = {32000: "<|endoftext|>", 32001: "<|assistant|>", 32007: "<|end|>", 32010: "<|user|>"}
_PHI3_KEEPS_SPACE = ("<unk>", "<s>", "<|endoftext|>")

log = logging.getLogger("jaxgen")


def read_gguf_tokenizer(metadata: Metadata, **options: Any) -> Tokenizer:
    """`options` are those of `Tokenizer`."""
    tokens = _Tokens(metadata.under("tokenizer.ggml"))
    vocabulary = tokens.vocabulary()
    ids = {name: tokens.id_of(role) for name, role in _ROLES.items()}
    names = {f"{name}_token": vocabulary.spelling(n) for name, n in ids.items() if n is not None}
    ends = [(tokens.id_of(role), f"tokenizer.ggml.{role}_token_id") for role in _ENDS]
    eos = [(token, key) for token, key in ends if token is not None]
    bos = tokens.bos(is_overridden=options.get("add_bos") is not None)
    return Tokenizer(Parts(vocabulary, _templates(metadata), names, bos, eos), **options)


def _templates(metadata: Metadata) -> dict[str, str]:
    keys = {"default": "tokenizer.chat_template"}
    if "tokenizer.chat_templates" in metadata:
        names = metadata.list_of("tokenizer.chat_templates", str)
        keys |= {name: f"tokenizer.chat_template.{name}" for name in names}
    sources = {name: metadata.get(key, str) or "" for name, key in keys.items()}
    return {name: source for name, source in sources.items() if source.strip()}


class _Tokens:
    def __init__(self, keys: Metadata) -> None:
        self._keys, self._model = keys, keys.need("model", str)
        self._origin = f"The vocabulary in {keys.path}"
        if self._model not in ("llama", "gpt2"):
            raise CheckpointError(
                f"{keys.path} has a tokenizer of the kind {self._model!r}, which is not "
                "implemented; jaxgen has llama (SentencePiece) and gpt2 (byte-level BPE)."
            )
        self._spellings = spellings = keys.list_of("tokens", str)
        if not spellings or len(set(spellings)) < len(spellings):
            repeated = [spelling for spelling, count in Counter(spellings).items() if count > 1]
            raise keys.error(
                f"the tokens repeat {repeated[0]!r}" if repeated else "no token is listed"
            )
        kinds = keys.list_of("token_type", int, len(spellings))
        if unknown := set(kinds) - set(Kind):
            raise keys.error(f"a token has the unknown type {min(unknown)}")
        self._kinds = [
            Kind.CONTROL if spelling in _TURN_MARKS and kind != Kind.UNKNOWN else kind
            for spelling, kind in zip(spellings, kinds, strict=True)
        ]
        unusual = [n for n, kind in enumerate(self._kinds) if kind not in (Kind.NORMAL, Kind.BYTE)]
        self._fillers = {n for n in unusual if _FILLER.fullmatch(spellings[n])}
        self._added = [
            n for n in unusual if n not in self._fillers and self._kinds[n] != Kind.UNUSED
        ]
        self._size = _length_without(len(spellings), self._fillers)

    def vocabulary(self) -> Vocabulary:
        is_phi3, control = self._is(_PHI3), (Kind.CONTROL, Kind.UNKNOWN)
        added = [
            AddedToken(
                self._spellings[n],
                n,
                control=self._kinds[n] in control,
                rstrip=is_phi3 and self._spellings[n] not in _PHI3_KEEPS_SPACE,
            )
            for n in self._added
        ]
        return self._sentencepiece(added) if self._model == "llama" else self._byte_level(added)

    def id_of(self, role: str) -> int | None:
        token = self._keys.get(f"{role}_token_id", int)
        if token is None and self._model == "llama":
            token = _SENTENCEPIECE_IDS.get(role)
        if token is None or token in range(self._size):
            return token
        # Converters write -1 for none, and a stray id matters only for the roles that act.
        if token in (-1, 2**32 - 1) or role not in ("bos", *_ENDS):
            return None
        raise self._keys.error(f"{role}_token_id is {token}, but there are {self._size} tokens")

    def bos(self, *, is_overridden: bool) -> Bos:
        token, asked = self.id_of("bos"), self._keys.get("add_bos_token", bool)
        if token is None:
            return Bos(None, False, "the file names no BOS token")
        if asked is not None:
            return Bos(token, asked, f"tokenizer.ggml.add_bos_token is {str(asked).lower()}")
        if self._is(_YI):
            return Bos(token, False, "the file does not say, and Yi was trained without one")
        added = self._model == "llama" or self._pre_tokenizer().adds_bos
        if not is_overridden:
            log.warning(
                "%s does not say whether a raw prompt begins with a BOS, so it gets %s, as is "
                "GGUF's default for its kind of tokenizer. Pass add_bos to choose.",
                self._keys.path.name,
                "one" if added else "none",
            )
        return Bos(token, added, "the file does not say, and that is the format's default")

    def _is(self, fingerprint: dict[int, str]) -> bool:
        return all(self._spellings[n : n + 1] == [it] for n, it in fingerprint.items())

    def _sentencepiece(self, added: list[AddedToken]) -> Vocabulary:
        scheme = self._keys.get("metaspace.prepend_scheme", str)
        space = self._keys.get("add_space_prefix", bool)
        space = scheme != "never" and not self._is(_YI) if space is None else space
        content = tokenizer_model(self._pieces(), dummy_prefix=space)
        return SentencePieceVocabulary(
            content, added, origin=self._origin, space_after_added=scheme != "first"
        )

    def _pieces(self) -> list[Piece]:
        """Those of the SentencePiece model, without the tokens that were added after its own."""
        scores = list(map(float, self._keys.list_of("scores", float, len(self._spellings))))
        normal = [n for n, kind in enumerate(self._kinds) if kind == Kind.NORMAL]
        changed = dict.fromkeys(self._fillers, Kind.UNUSED)
        if len({scores[n] for n in normal}) == 1:
            # A file made from a tokenizer.json has lost its scores. Training gives ids in the
            # order of merging, except that runs of spaces merge last.
            scores = [-float(n) if it.strip("▁") else -1e9 for n, it in enumerate(self._spellings)]
        elif self._is(_YI):  # pieces such as <h1> are matched whole, and only their score shows it
            changed |= {n: Kind.USER_DEFINED for n in normal if math.copysign(1, scores[n]) > 0}
        # The library wants exactly one unknown piece.
        marked = [n for n in self._added if self._kinds[n] == Kind.UNKNOWN]
        unknown = min(marked or [self.id_of("unknown") or 0])
        changed |= dict.fromkeys(marked, Kind.CONTROL) | {unknown: Kind.UNKNOWN}
        length = _length_without(len(scores), {*self._added, *self._fillers} - {unknown})
        kinds = (changed.get(n, kind) for n, kind in enumerate(self._kinds))
        return list(map(Piece, self._spellings[:length], scores, kinds))

    def _byte_level(self, added: list[AddedToken]) -> Vocabulary:
        rules = self._pre_tokenizer()
        if (composes := self._keys.get("normalizer.nfc", bool)) is not None:
            rules = replace(rules, composes=composes)
        ids = {it: n for n, it in enumerate(self._spellings) if n not in self._fillers}
        content = tokenizer_json(ids, self._keys.list_of("merges", str), rules)
        return JsonVocabulary(content, added, origin=self._origin)

    def _pre_tokenizer(self) -> PreTokenizer:
        if (name := self._keys.get("pre", str)) in PRE_TOKENIZERS:
            return PRE_TOKENIZERS[name]
        has = "names no pre-tokenizer" if name is None else f"has the pre-tokenizer {name!r}"
        raise CheckpointError(
            f"{self._keys.path} {has}, and a guess would give wrong tokens; jaxgen has "
            f"{', '.join(PRE_TOKENIZERS)}. Load the original checkpoint, or a newer conversion."
        )


def _length_without(length: int, ids: set[int]) -> int:
    """Of a list, once these ids are cut from its end."""
    while length - 1 in ids:
        length -= 1
    return length
