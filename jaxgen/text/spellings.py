"""Finding the spellings of tokens in text, and shielding those that must stay text.

A shield is a mark after the first character of a spelling. It travels with the text through
whatever a chat template does to it, and is removed just before the text is encoded.
"""

import re
import secrets
from collections.abc import Iterable
from functools import cached_property
from itertools import groupby


def new_mark() -> str:
    """A string that no input holds. Digits survive trimming, escaping and changes of case."""
    return str(10**30 + secrets.randbelow(9 * 10**30))


_SHIELD = new_mark()


def unshield(text: str) -> str:
    return text.replace(_SHIELD, "")


class Spellings:
    """A set of strings, searched for all at once."""

    def __init__(self, spellings: Iterable[str]) -> None:
        self._sorted = sorted(set(spellings))

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        """Captures the leftmost, longest spelling that is not shielded."""
        return re.compile(f"({_trie(self._sorted)})(?!{_SHIELD})")

    def count(self, text: str) -> int:
        return len(self.pattern.findall(text))

    def shield(self, text: str) -> str:
        """Shield each spelling, and an unfinished one at the end, which other text may finish."""
        body = text.rstrip()
        return self._starts.sub(rf"\g<0>{_SHIELD}", body) + text[len(body) :]

    @cached_property
    def _starts(self) -> re.Pattern[str]:
        whole_or_cut = _trie(self._sorted, or_else=r"|\Z")
        return re.compile(f"(?={whole_or_cut}).", re.DOTALL)


def _trie(words: list[str], or_else: str = "") -> str:
    """A pattern for these sorted words that tests shared prefixes once: there may be thousands."""
    if len(words) == 1 and not or_else:
        return re.escape(words[0])
    branches = [
        re.escape(first) + _trie([word[1:] for word in group], or_else)
        for first, group in groupby(filter(None, words), key=lambda word: word[0])
    ]
    if "" in words:
        branches.append("")  # last, so that a longer word wins
    return f"(?:{'|'.join(branches or ['(?!)'])}{or_else})"
