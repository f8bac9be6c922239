"""The text to calibrate on, the user's or the model's own, as chunks of equal rows."""

import logging

import numpy as np
from jaxtyping import Int

from jaxgen.lm import LM
from jaxgen.settings import Sampling

Chunks = Int[np.ndarray, "chunks rows length"]

CHUNK_TOKENS, _LENGTH = 2048, 512
_PASSAGE = 256
"""Tokens that the model writes on one subject. Many short passages cover more than a few long."""
_AT_ONCE = 32
"""Passages. More are hardly faster, and their cache would be the peak of memory."""
_OPENINGS = (
    None,  # a chat
    "{}",
    "{} is a",
    "The history of {}",
    "{} (born",
    "{}",
    "{} said on",
    "Chapter 1\n\n{}",
    None,
    "{}",
    "The {} was",
    "import {}",
    "{}, the",
    "{}",
    "{}\n\nIn 19",
    "Question: {}",
)
"""Each gets a random token. Left alone, a model keeps to a few subjects and kinds of text."""

log = logging.getLogger("jaxgen")


def own_text(lm: LM, chunks: int, seed: int) -> Chunks:
    """Prose, code and chats that the model samples from its whole distribution."""
    tokenizer, rng = lm.tokenizer, np.random.default_rng(seed)
    size = min(_PASSAGE, lm.model.config.context_length)
    vocabulary = rng.permutation(min(tokenizer.size, lm.model.config.vocab_size))
    words = [word for token in vocabulary[:4096] if (word := tokenizer.decode([token]).strip())]

    prompts, samplings = [], []
    for index in range(-(-chunks * CHUNK_TOKENS // size)):
        opening, word = _OPENINGS[index % len(_OPENINGS)], words[index % len(words)]
        is_chat = opening is None and tokenizer.has_chat_template
        if is_chat:
            prompt = tokenizer.encode_chat([{"role": "user", "content": f"Write about {word}."}])
        else:
            prompt = tokenizer.encode((opening or "{}").format(word))
        prompts.append(prompt[: size - 1])
        rest = size - len(prompts[-1])
        # A chat goes on to further turns. Any other passage is kept from ending.
        until = {"ignore_eos": True} if is_chat else {"min_tokens": rest}
        own_seed = int(rng.integers(1 << 31))
        samplings.append(Sampling.neutral(max_tokens=rest, seed=own_seed, **until))
    log.info("The model is writing its calibration text.")
    writer = LM(lm.model, tokenizer, cache_tokens=_AT_ONCE * size)
    passages = [[*it.prompt_tokens, *it.tokens] for it in writer.generate(prompts, samplings)]
    return _chunks(_rows(lm, np.concatenate(passages)))[:chunks]


def given_text(lm: LM, text: str, chunks: int, seed: int) -> Chunks:
    """Rows drawn from all over the text, none of them twice."""
    tokens = lm.tokenizer.encode(text.removeprefix("\ufeff").replace("\r\n", "\n"))
    found = _chunks(np.random.default_rng(seed).permutation(_rows(lm, np.array(tokens, int))))
    if len(found) < 2:
        raise ValueError(
            f"The text has {len(tokens):,} tokens, but calibration needs {2 * CHUNK_TOKENS:,} at "
            "the least. Give more, or none, and the model will write its own."
        )
    if len(found) < chunks:
        log.warning("The text has only %d tokens. More would calibrate better.", len(tokens))
    return found[:chunks]


def _rows(lm: LM, tokens: Int[np.ndarray, " tokens"]) -> Int[np.ndarray, "rows length"]:
    rows = _in_runs(tokens.astype(np.int32), min(_LENGTH, lm.model.config.context_length))
    if (bos := lm.tokenizer.bos).added and bos.token is not None:
        rows[:, 0] = bos.token
    return rows


def _chunks(rows: Int[np.ndarray, "rows length"]) -> Chunks:
    return _in_runs(rows, CHUNK_TOKENS // rows.shape[1])


def _in_runs(items: np.ndarray, size: int) -> np.ndarray:
    """What is left after the last whole run is dropped."""
    return items[: len(items) - len(items) % size].reshape(-1, size, *items.shape[1:])
