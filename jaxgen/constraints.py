"""Output that fits a JSON schema, a regular expression or a list of choices.

llguidance follows the output on the host, and says which tokens may come next.
"""

import json
import re
from collections.abc import Collection
from functools import lru_cache
from typing import Any

import numpy as np
from jaxtyping import Bool, UInt8

from jaxgen.results import GenerationError
from jaxgen.schema import expect
from jaxgen.settings import Sampling
from jaxgen.text import Tokenizer

# With free whitespace, a model that is unsure writes blank lines until its tokens run out.
_JSON_STYLE = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
_SCHEMA_KEYWORD = re.compile(
    r"type|enum|const|format|pattern|required|items|not|if|\$.*|x-.*|(all|any|one|multiple)Of"
    r"|properties|propertyNames|contains|depend.*|.+(Properties|Items|Length)"
    r"|(m|exclusiveM)(in|ax)imum"
)
"""JSON Schema ignores unknown keys, so a schema with none of these allows anything."""
_NOT_TEXT = b"\xff"
"""llguidance's prefix for a token that no text matches."""
_FAR_ENOUGH = 512
"""Bytes of forced text to tokenize. Only the first token counts, and it is asked for each time."""
_ABOUT_THE_GRAMMAR = re.compile(r"^at \d+\(\d+\):|^ *\d* \|.*|^ *\^+$|<non-verbose/>", re.MULTILINE)
"""The parts of llguidance's messages that point into a grammar which the user never sees."""


class Constraint:
    """One output's way through the `json_schema`, `regex` or `choices` of a `Sampling`.

    `stop_tokens` (the tokenizer's, by default) are allowed wherever the output may end. A raw
    prompt's output continues its text; a fresh chat reply does not.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        sampling: Sampling,
        *,
        stop_tokens: Collection[int] | None = None,
        continues_text: bool = True,
    ) -> None:
        expect("tokenizer", tokenizer, Tokenizer, "Pass lm.tokenizer.")
        expect("sampling", sampling, Sampling, 'Pass one like Sampling(regex="a+").')
        if (field := sampling.constraint) is None:
            raise ValueError("This Sampling has no json_schema, regex or choices. Set one of them.")
        drops_space = tokenizer.drops_leading_space and not continues_text
        self._matcher, self._bits = _start(tokenizer, field, getattr(sampling, field), drops_space)
        self._is_shared, self._may_end = True, self._matcher.is_accepting()
        self._size = tokenizer.size
        self._stop_tokens = list(tokenizer.stop_tokens if stop_tokens is None else stop_tokens)

    @property
    def mask(self) -> Bool[np.ndarray, " vocab"]:
        """The tokens that may come next."""
        mask = np.unpackbits(self._bits, count=self._size, bitorder="little").view(bool)
        mask[self._stop_tokens] |= self._may_end
        return mask

    @property
    def is_complete(self) -> bool:
        """The output fits, and nothing can be added to it."""
        return self._may_end and not self._bits.any()

    @property
    def forced(self) -> int | None:
        """The next token, if only one will do and it does not stop the output."""
        if self._may_end or np.count_nonzero(self._bits) > 1:
            return None
        tokens = np.flatnonzero(self.mask).tolist()
        return tokens[0] if len(tokens) == 1 and tokens[0] not in self._stop_tokens else None

    def advance(self, token: int) -> None:
        """Takes a token that the mask allows, other than one that stops the output."""
        if self._is_shared:  # copied late, so that a queue of requests costs no memory
            self._matcher, self._is_shared = self._matcher.deep_copy(), False
        self._matcher.consume_token(int(token))
        self._bits, self._may_end = _next_tokens(self._matcher, self._size)
        if self._matcher.is_error():
            raise GenerationError(f"The constraint cannot go on: {_complaint(self._matcher)}")


@lru_cache(maxsize=16)
def _start(
    tokenizer: Tokenizer, field: str, value: Any, drops_space: bool
) -> tuple[Any, UInt8[np.ndarray, " bytes"]]:
    """A matcher before its first token, and the tokens that it allows."""
    library, grammar = _llguidance(), _grammar(field, value, drops_space)
    limits = library.LLParserLimits(verbose_errors=False)
    matcher = library.LLMatcher(_vocabulary(tokenizer), grammar, log_level=0, limits=limits)
    bits, _ = _next_tokens(matcher, tokenizer.size)
    if matcher.is_error():
        cause = _complaint(matcher).replace("NoExtensionBias", "no text fits it")
        raise ValueError(f"{field} cannot be enforced: {cause}.")
    return matcher, bits


def _next_tokens(matcher: Any, size: int) -> tuple[UInt8[np.ndarray, " bytes"], bool]:
    """A bit for each token that would continue the text, and whether it may end instead."""
    bits = np.frombuffer(matcher.compute_bitmask(), np.uint8).copy()
    byte, end = size // 8, np.uint8(1 << size % 8)
    may_end = bool(bits[byte] & end)
    bits[byte] &= ~end
    return bits, may_end


def _grammar(field: str, value: Any, drops_space: bool) -> str:
    """In llguidance's dialect of Lark.

    If the first space of a reply is dropped, the model may write one, and must before another.
    """
    if field == "json_schema":
        schema = json.loads(value)
        if schema and not any(map(_SCHEMA_KEYWORD.fullmatch, schema)):
            raise ValueError(
                f"json_schema would allow anything, since it has only {', '.join(schema):.80}. "
                'Write one like {"type": "object", "properties": ...}, or {} for any JSON.'
            )
        if isinstance(own := schema.get("x-guidance", {}), dict):
            schema["x-guidance"] = _JSON_STYLE | own
        space = '" "? ' if drops_space else ""
        return f"start: {space}value\nvalue: %json {json.dumps(schema)}"
    if field == "regex":
        if (len(value) - len(value.rstrip("\\"))) % 2:  # llguidance would drop it
            raise ValueError("regex ends in a backslash that escapes nothing. Double it.")
        text = f"/{_llguidance().regex_to_lark(value, 'dw')}/"
    else:
        text = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in value)
        text = text.replace("\x7f", "\\u007f")  # a control character to Lark, but not to JSON
    reply = '" " TEXT | (TEXT & ~/ (?s:.*)/)' if drops_space else "TEXT"
    return f"start: REPLY\nREPLY: {reply}\nTEXT: {text}"


def _complaint(matcher: Any) -> str:
    return " ".join(_ABOUT_THE_GRAMMAR.sub("", matcher.get_error()).split())[:400]


@lru_cache(maxsize=4)
def _vocabulary(tokenizer: Tokenizer) -> Any:
    library = _llguidance()
    return library.LLTokenizer(library.TokenizerWrapper(_Vocabulary(tokenizer)))


class _Vocabulary:
    """A tokenizer as llguidance reads one. Its end token is one more, beyond the real ones."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self.eos_token_id = tokenizer, tokenizer.size
        pieces = [
            b"" if token in tokenizer.stop_tokens else tokenizer.piece(token)
            for token in range(tokenizer.size)
        ]
        self.tokens = [piece or _NOT_TEXT + b"<%d>" % i for i, piece in enumerate([*pieces, b""])]
        self._by_piece = {piece: token for token, piece in enumerate(pieces) if piece}
        self._longest = max(map(len, pieces))

    def __call__(self, text: bytes) -> list[int]:
        """The tokens that the model is used to for text that it has no choice about."""
        text = text[:_FAR_ENOUGH].decode(errors="ignore").encode()
        for before in ("", "\n"):  # some tokenizers would put a space at the start
            tokens = self._tokenizer.encode(before + text.decode(), add_bos=False)
            for start in range(len(tokens)):
                if b"".join(self.tokens[token] for token in tokens[start:]) == text:
                    return tokens[start:]
                if start > len(before):
                    break
        return self._longest_first(text)

    def _longest_first(self, text: bytes) -> list[int]:
        """For text that the tokenizer would normalize, or read a control token in."""
        tokens = []
        while text:
            starts = (text[:length] for length in range(min(self._longest, len(text)), 0, -1))
            if (piece := next(filter(self._by_piece.__contains__, starts), None)) is None:
                break
            tokens.append(self._by_piece[piece])
            text = text[len(piece) :]
        return tokens


def _llguidance() -> Any:
    try:
        import llguidance
    except ImportError:
        raise ValueError(
            'json_schema, regex and choices need llguidance: pip install "jaxgen[serve]".'
        ) from None
    return llguidance
