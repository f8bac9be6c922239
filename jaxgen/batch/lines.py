"""The input file: each line's JSON, and the request that it makes."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TextIO

from jaxgen.engine.request import Request
from jaxgen.lm import LM
from jaxgen.prompts import refuse_chat_options
from jaxgen.schema import with_integer_keys
from jaxgen.settings import FIELDS, Sampling, field_meant_by

LONGEST_LINE = 1 << 26
"""In characters."""

_CHAT_KEYS = ("tools", "template_args")
# Other engines' settings with no counterpart here. Passing them through would ignore them.
_NOT_IMPLEMENTED = (
    "bad_words",
    "best_of",
    "chat_template_kwargs",
    "length_penalty",
    "n",
    "no_repeat_ngram_size",
    "num_beams",
    "num_return_sequences",
    "sampling_params",
    "system",
    "tool_choice",
    "typical_p",
)


@dataclass(frozen=True)
class Line:
    number: int
    """As an editor counts, from 1."""
    row: int
    """From 0, not counting blank lines, so that they change no seed."""
    content: Any
    """The JSON value, or the start of the text if it is not JSON."""
    fault: str | None = None

    @property
    def id(self) -> Any:
        return self.content.get("id") if isinstance(self.content, dict) else None


def read_lines(file: TextIO) -> Iterator[Line]:
    for row, (number, text) in enumerate(filled_lines(file)):
        if row == 0 and text.lstrip().startswith("["):
            raise ValueError(
                f"{file.name} begins with a JSON array, but each line must be one JSON object. "
                "To put an array's items on lines of their own, run: jq -c '.[]'"
            )
        try:
            if len(text) > LONGEST_LINE:
                raise ValueError(f"it is longer than {LONGEST_LINE:,} characters")
            line = Line(number, row, json.loads(text.rstrip()))
        except (ValueError, RecursionError) as error:
            cause = str(error).replace("line 1 column", "column")
            line = Line(number, row, text[:1000].strip(), f"This is not JSON in UTF-8: {cause}.")
        yield line


def filled_lines(file: TextIO) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers. Of an overlong one, only the start."""
    for number, text in enumerate(iter(lambda: file.readline(LONGEST_LINE + 1), ""), 1):
        rest = text
        while rest and not rest.endswith("\n"):
            rest = file.readline(LONGEST_LINE)
        if text.strip():
            yield number, text


def request_for(line: Line, lm: LM, defaults: Sampling) -> Request:
    """Raises a ValueError that says what is wrong with the line."""
    if line.fault or not isinstance(line.content, dict):
        raise ValueError(line.fault or 'A line must be a JSON object, such as {"prompt": "Hi"}.')
    given = {key: value for key, value in line.content.items() if value is not None}
    if ("prompt" in given) == ("messages" in given):
        raise ValueError('A line must have either "prompt" or "messages".')
    sampling = defaults.for_row(line.row).under(_own_sampling(given)).resolved(lm.recommended)
    if sampling.seed is None and sampling.temperature != 0:
        sampling = sampling.under(Sampling(seed=0).for_row(line.row))
    if "messages" in given:
        return lm.input_processor.create_chat_request(
            given["messages"], sampling, *map(given.get, _CHAT_KEYS)
        )
    refuse_chat_options(*map(given.get, _CHAT_KEYS))
    return lm.input_processor.create_prompt_request(given["prompt"], sampling)


def _own_sampling(given: dict[str, Any]) -> Sampling:
    for key in given:
        _check_key(key)
    fields = {key: value for key, value in given.items() if key in FIELDS}
    if isinstance(bias := fields.get("logit_bias"), dict):
        fields["logit_bias"] = with_integer_keys(bias)
    return Sampling(**fields)


@lru_cache(maxsize=1024)  # the search for a near name is slow, and every line has the same keys
def _check_key(key: str) -> None:
    meant = None if key in FIELDS else field_meant_by(key)
    if meant or key in _NOT_IMPLEMENTED:
        hint = f" Did you mean {meant}?" if meant else ""
        raise ValueError(f"jaxgen has no {key}.{hint} If it is your own data, rename the key.")
