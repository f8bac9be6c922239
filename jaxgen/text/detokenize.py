"""Tokens to text, one at a time, up to a stop string."""

import bisect
import codecs
from collections.abc import Sequence
from typing import SupportsIndex

from jaxgen.text.tokenizer import Tokenizer

_LONGEST_CHARACTER = 4
"""In bytes of UTF-8."""


class Detokenizer:
    """Turns a stream of tokens into pieces of text that never need taking back.

    `after` is the prompt that the text continues; without one it is a fresh text. Of several stop
    strings the one that completes first wins, and the longest of those that complete together, so
    the result does not depend on how the text was cut into tokens.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        after: Sequence[int] = (),
        stop: Sequence[str] = (),
        control: bool = False,
    ) -> None:
        self._tokenizer, self._control = tokenizer, control
        self._stop = (stop,) if isinstance(stop, str) else tuple(sorted(stop))
        if "" in self._stop:
            raise ValueError("A stop string cannot be empty. Leave it out.")
        self._openers, self._held = {string[0] for string in self._stop}, ""
        self.stopped_by: str | None = None
        """The stop string that matched. It and what follows it are never returned."""

        tail = b""
        for token in reversed(after):
            tail = tokenizer.piece(token, control=control) + tail
            if len(tail) >= _LONGEST_CHARACTER:
                break
        self._drop_space = tokenizer.drops_leading_space and not tail
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._utf8.decode(tail)  # keeps the start of a character that the prompt leaves open

    def push(self, token: SupportsIndex, *, may_stop: bool = True) -> str:
        """The text that is now safe to send. Unless `may_stop`, a match ending here is ignored."""
        piece = self._tokenizer.piece(token, control=self._control)
        if piece and self._drop_space:
            piece, self._drop_space = piece.removeprefix(b" "), False
        return self._release(self._utf8.decode(piece), may_stop)

    def flush(self) -> str:
        """What was held back, once no more tokens will come."""
        text = self._release(self._utf8.decode(b"", final=True), may_stop=False) + self._held
        self._held = ""
        return text

    def _release(self, new: str, may_stop: bool) -> str:
        if self.stopped_by is not None:
            return ""
        text = self._held + new
        if not self._held and self._openers.isdisjoint(new):  # as for most tokens
            return new
        for end in range(len(self._held) + 1, len(text) + 1) if may_stop else ():
            if text.endswith(self._stop, 0, end):
                stop = max((it for it in self._stop if text.endswith(it, 0, end)), key=len)
                self.stopped_by, self._held = stop, ""
                return text[: end - len(stop)]
        safe = 0
        while safe < len(text) and not self._begins_a_stop(text[safe:]):
            safe += 1
        self._held = text[safe:]
        return text[:safe]

    def _begins_a_stop(self, text: str) -> bool:
        """Longer strings that begin with a text sort right after it."""
        after = bisect.bisect_right(self._stop, text)
        return after < len(self._stop) and self._stop[after].startswith(text)
