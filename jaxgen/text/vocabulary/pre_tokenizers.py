"""How byte-level vocabularies cut text into words, by the names that GGUF gives their rules."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]
    """Each in turn cuts the text before and after its matches."""
    whole: bool = False
    """A word that is itself a token is taken as that, whatever the merges would make of it."""
    composes: bool = False
    """Text is first brought into Unicode's normal form C."""
    adds_bos: bool = False
    """The format's default, for a file that does not say."""


_ENDINGS = "'s|'t|'re|'ve|'m|'ll|'d"
_SPACES = r"\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = rf"{_ENDINGS}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|{_SPACES}"
_CHINESE_AND_KOREAN = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"


def _tiktoken(words: str, digits: int, after_marks: str = "") -> tuple[str]:
    numbers, marks = rf"\p{{N}}{{1,{digits}}}", rf" ?[^\s\p{{L}}\p{{N}}]+[\r\n{after_marks}]*"
    return ("|".join([words, numbers, marks, r"\s*[\r\n]+", _SPACES]),)


def _cased_words(ending: str = "") -> str:
    return f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"


_WORDS = rf"(?i:{_ENDINGS})|{_LEAD}\p{{L}}+"
_BY_NAMES = {
    ("gpt-2", "phi-2"): PreTokenizer((_GPT2,)),
    ("smollm", "starcoder", "refact", "command-r", "minerva-7b"): PreTokenizer((r"\p{N}", _GPT2)),
    ("llama-bpe", "llama3", "llama-v3", "falcon3"): PreTokenizer(
        _tiktoken(_WORDS, 3), whole=True, adds_bos=True
    ),
    # The converter's name for Llama 3's vocabulary when it adds no BOS, as in SmolLM3.
    ("smaug-bpe",): PreTokenizer(_tiktoken(_WORDS, 3), whole=True),
    ("dbrx",): PreTokenizer(_tiktoken(_WORDS, 3)),
    ("qwen2", "deepseek-r1-qwen"): PreTokenizer(_tiktoken(_WORDS, 1), composes=True),
    ("tekken",): PreTokenizer(_tiktoken(_cased_words(), 1, "/"), whole=True, adds_bos=True),
    ("gpt-4o",): PreTokenizer(_tiktoken(_cased_words(f"(?i:{_ENDINGS})?"), 3, "/")),
    ("deepseek-coder",): PreTokenizer(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CHINESE_AND_KOREAN, r"\p{N}")
    ),
}
PRE_TOKENIZERS = {name: rules for names, rules in _BY_NAMES.items() for name in names}
