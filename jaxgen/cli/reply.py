"""Text in from the command line, and a streamed reply out."""

import logging
import sys
import time
from typing import Any

from jaxgen.cli.flags import read_text
from jaxgen.display.card import counted, printable
from jaxgen.display.views import quoted
from jaxgen.lm import LM
from jaxgen.results import Completion
from jaxgen.settings import Sampling

_ENOUGH_TO_TIME = 8

log = logging.getLogger("jaxgen")


def given_text(argument: str, what: str) -> str:
    text = read_text(argument) if argument == "-" else argument
    if not text:
        raise ValueError(f"The {what} is empty. Give some text.")
    return text


def show_reply(lm: LM, prompt: Any, fields: Sampling, **arguments: Any) -> Completion:
    """Streams one reply, and then reports on it."""
    pieces, times = lm.stream(prompt, fields, **arguments), []
    try:
        for piece in pieces:
            print(printable(piece.text) if sys.stdout.isatty() else piece.text, end="", flush=True)
            times.append(time.perf_counter())
    finally:
        pieces.close()
        if times:
            print(flush=True)
    completion = piece.completion
    assert completion is not None
    _report(completion, times)
    return completion


def _report(completion: Completion, times: list[float]) -> None:
    def described(token: int, logprob: float) -> str:
        return f"{quoted(completion.pieces, token)} {logprob:.3f}"

    for entry in completion.logprobs or ():
        likeliest = [described(*item) for item in entry.top.items()]
        log.info(" | ".join([described(entry.token, entry.logprob), *likeliest]))
    count = len(completion.tokens)
    notes = [counted(count, "token")]
    if count >= _ENOUGH_TO_TIME and len(times) >= _ENOUGH_TO_TIME:
        # From the second piece on, since the wait for it may include compiling.
        notes.append(f"{(count - 1) / (times[-1] - times[1]):.0f} tokens/s")
    if completion.finish_reason == "length":
        notes.append("cut off at the length limit")
    if completion.seed is not None:
        notes.append(f"seed {completion.seed}")
    log.info("[%s]", ", ".join(notes))
