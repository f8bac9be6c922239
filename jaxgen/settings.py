"""`Sampling`: the one declaration of every setting that a request can have.

Validation, the per-row arrays, the command-line flags and the reference page derive from it.
"""

import dataclasses
import difflib
import random
import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from jaxtyping import Int, UInt32

from jaxgen import schema
from jaxgen.display import Shown
from jaxgen.schema import Bias, Field, Flag, Kind, Number, Several, Text

MOST_LOGPROBS = 20
CONSTRAINTS = ("json_schema", "regex", "choices")
"""The fields that constrain the output. A request has one of them at most."""


def _declare(kind: Kind, neutral: Any, meaning: str, hint: str = "") -> Any:
    return dataclasses.field(default=None, metadata={"field": Field(kind, neutral, meaning, hint)})


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Sampling(Shown):
    """Everything about one request.

    A field left out takes the checkpoint's recommendation, or else its neutral value.
    """

    temperature: float | None = _declare(
        Number(float, 0), 1.0, "Divides the logits. 0 is greedy; bias and penalties still apply."
    )
    top_k: int | None = _declare(
        Number(int, -1), 0, "Keeps this many of the likeliest tokens. 0 and -1 keep all."
    )
    top_p: float | None = _declare(
        Number(float, 0, 1), 1.0, "Keeps the fewest likeliest tokens whose mass reaches this."
    )
    min_p: float | None = _declare(
        Number(float, 0, 1), 0.0, "Keeps probabilities of at least this share of the largest."
    )
    repetition_penalty: float | None = _declare(
        Number(float, 0, above_low=True),
        1.0,
        "For a token in the prompt or the output: divides a positive logit, multiplies a "
        "negative one, once.",
        hint="1 is neutral; frequency_penalty is the one whose neutral value is 0.",
    )
    frequency_penalty: float | None = _declare(
        Number(float, -2, 2), 0.0, "Subtracted for each occurrence of the token in the output."
    )
    presence_penalty: float | None = _declare(
        Number(float, -2, 2), 0.0, "Subtracted once if the token occurs in the output."
    )
    penalty_window: int | None = _declare(
        Number(int, 0), 0, "The penalties see only this many of the latest tokens. 0 is all."
    )
    logit_bias: Mapping[int, float] | None = _declare(
        Bias(),
        {},
        "Added to these tokens' logits. -inf bans a token.",
        hint="The tokenizer's encode gives the ids of a text.",
    )
    seed: int | None = _declare(
        Number(int, 0, 2**64 - 1),
        None,
        "Fixes the random numbers. Without one, each request gets a fresh seed.",
        hint="Leave it out for a fresh one. Keys are for the pure functions.",
    )
    max_tokens: int | None = _declare(
        Number(int, 1), None, "Ends the output at this length. Without it, the context does."
    )
    min_tokens: int | None = _declare(
        Number(int, 0), 0, "No stop token or stop string ends the output within this many tokens."
    )
    stop: str | Collection[str] | None = _declare(
        Several(
            schema.stop_string,
            f"up to {schema.MOST_STOP_STRINGS} strings of 1 to {schema.LONGEST_STOP_STRING} bytes",
            schema.MOST_STOP_STRINGS,
        ),
        (),
        "Ends the output before the first of these strings to appear in its text.",
    )
    stop_tokens: Collection[int | str] | None = _declare(
        Several(schema.token, "token ids or token strings"), (), "Added to the model's stop set."
    )
    ignore_eos: bool | None = _declare(
        Flag(), False, "Ignores the model's stop set. stop and stop_tokens still apply."
    )
    logprobs: int | None = _declare(
        Number(int, 0, MOST_LOGPROBS),
        None,
        "Reports each token's log-probability under the model, and this many likeliest tokens.",
        hint="0 reports the drawn token alone.",
    )
    show_control_tokens: bool | None = _declare(
        Flag(), False, "Spells control tokens out in the text, except one that stops it."
    )
    json_schema: str | Mapping[str, Any] | None = _declare(
        Text(schema.json_object, "a JSON schema, as a dict or as JSON text"),
        None,
        "The output is JSON that fits this schema.",
        hint="Of a Pydantic model, pass model_json_schema().",
    )
    regex: str | None = _declare(
        Text(schema.text, "a regular expression, as a string"),
        None,
        "The whole output matches this.",
    )
    choices: Collection[str] | None = _declare(
        Several(schema.text, "one or more strings, none of them empty", fewest=1),
        None,
        "The output is one of these.",
    )

    def __init__(self, **fields: Any) -> None:
        for name, value in fields.items():
            field = field_named(name)
            if value is not None:  # the others keep the class's None
                vars(self)[name] = field.clean(name, value)
        self._check_together()

    @classmethod
    def neutral(cls, **fields: Any) -> "Sampling":
        """Draws from the model's own distribution: no recommendation fills in a field."""
        return _NEUTRAL.replace(**fields)

    def given(self) -> dict[str, Any]:
        """The fields that are set."""
        return dict(vars(self))

    def replace(self, **fields: Any) -> "Sampling":
        """A copy with these fields changed. None changes nothing."""
        return self.under(Sampling(**fields))

    def under(self, other: "Sampling") -> "Sampling":
        """These values, except where `other` has its own."""
        merged = Sampling()
        base = self.unconstrained() if other.constraint else self
        vars(merged).update(base.given() | other.given())
        merged._check_together()
        return merged

    @property
    def constraint(self) -> str | None:
        """The name of the field that constrains the output, if one does."""
        return next(filter(vars(self).__contains__, CONSTRAINTS), None)

    def unconstrained(self) -> "Sampling":
        free = Sampling()
        vars(free).update({k: v for k, v in vars(self).items() if k not in CONSTRAINTS})
        return free

    def resolved(self, recommended: "Sampling") -> "Sampling":
        """The values to use: these, then the recommended ones, then the neutral ones."""
        asks_for_chance = any(
            getattr(self, name) is not None for name in ("top_k", "top_p", "min_p", "seed")
        )
        base = Sampling.neutral(temperature=1 if asks_for_chance else 0)
        return base.under(recommended).under(self)

    def for_row(self, row: int) -> "Sampling":
        """For one of the rows that share these values: row 0 keeps the seed, others vary it."""
        if self.seed is None:
            return self
        high, low = seed_offsets(np.array([row]))[0].tolist()
        return self.replace(seed=self.seed ^ (high << 32 | low))

    def seeded(self, source: random.Random) -> "Sampling":
        """With a fresh seed, if it draws at random and has none."""
        if self.seed is not None or self.temperature == 0:
            return self
        return self.replace(seed=source.getrandbits(53))  # all that a JSON double keeps

    def _check_together(self) -> None:
        if len(given := [name for name in CONSTRAINTS if name in vars(self)]) > 1:
            raise ValueError(f"{' and '.join(given)} cannot apply together. Give one of them.")
        if self.max_tokens is not None and (self.min_tokens or 0) > self.max_tokens:
            raise ValueError(
                f"min_tokens ({self.min_tokens}) must not exceed max_tokens ({self.max_tokens})."
            )

    def __repr__(self) -> str:
        return f"Sampling({', '.join(f'{k}={v!r}' for k, v in sorted(vars(self).items()))})"


FIELDS: dict[str, Field] = {f.name: f.metadata["field"] for f in dataclasses.fields(Sampling)}

OTHER_NAMES = {
    "do_sample": "temperature",
    "eos_token_id": "stop_tokens",
    "guided_choice": "choices",
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "max_completion_tokens": "max_tokens",
    "max_gen_len": "max_tokens",
    "max_length": "max_tokens",
    "max_new_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "max_tokens_to_sample": "max_tokens",
    "min_new_tokens": "min_tokens",
    "n_predict": "max_tokens",
    "n_probs": "logprobs",
    "num_predict": "max_tokens",
    "output_logits": "logprobs",
    "random_seed": "seed",
    "repeat_last_n": "penalty_window",
    "repeat_penalty": "repetition_penalty",
    "response_format": "json_schema",
    "sequence_bias": "logit_bias",
    "skip_special_tokens": "show_control_tokens",
    "stop_sequences": "stop",
    "stop_strings": "stop",
    "stop_token_ids": "stop_tokens",
    "structured_outputs": "json_schema",
    "temp": "temperature",
    "top_logprobs": "logprobs",
}
"""Other engines' names for the fields. They are refused, because meanings often differ."""

_ELSEWHERE = {
    ("n", "n_cmpl", "num_return_sequences"): "For several outputs, repeat the prompt in a list.",
    ("stream", "streamer"): "lm.stream gives the text as it comes.",
    ("system", "system_prompt"): 'Begin the messages with one whose role is "system".',
    ("enable_thinking", "chat_template_kwargs"): "A template's variables go in template_args.",
    ("grammar",): "The constraints are json_schema, regex and choices.",
    ("key",): "Give a seed. Keys are for the pure functions.",
}
"""What other engines take as a parameter, and jaxgen does in another way."""


def field_meant_by(name: str) -> str | None:
    """The field that this is a misspelling of, or another engine's name for."""
    plain = re.sub(r"(?<=[a-z])(?=[A-Z])|[- ]", "_", name.strip()).lower()
    close = difflib.get_close_matches(plain, FIELDS, 1, cutoff=0.8)
    return OTHER_NAMES.get(plain) or next(iter(close), None)


def field_named(name: str) -> Field:
    if name in FIELDS:
        return FIELDS[name]
    if meant := field_meant_by(name):
        remedy = f"Did you mean {meant} ({FIELDS[meant].kind.valid})?"
    else:
        remedies = (remedy for names, remedy in _ELSEWHERE.items() if name in names)
        remedy = next(remedies, f"There are: {', '.join(FIELDS)}.")
    raise ValueError(f"There is no sampling field {name}. {remedy}")


_NEUTRAL = Sampling(**{name: field.neutral for name, field in FIELDS.items()})


def seed_offsets(rows: Int[np.ndarray, " rows"]) -> UInt32[np.ndarray, "rows 2"]:
    """The bits, of 53, that each row flips in a seed. Scattered, so near seeds share no row."""
    scattered = rows.astype(np.uint32)[:, None] * np.array([0x85EBCA6B, 0x9E3779B1], np.uint32)
    return scattered >> np.array([11, 0], np.uint32)
