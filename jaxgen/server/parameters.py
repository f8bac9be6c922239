"""Reads a request's body. Every parameter is applied, known to change nothing, or refused."""

import json
from dataclasses import dataclass
from typing import Any

from jaxgen import schema
from jaxgen.prompts import is_one_prompt
from jaxgen.schema import Field, Flag, Kind, Number, Several
from jaxgen.server.errors import ApiError, blaming
from jaxgen.settings import FIELDS, Sampling, field_meant_by

MOST_CHOICES = 64
MOST_STOP_STRINGS = 16
LONGEST_CONSTRAINT = 1 << 16
# More of these would change an array's shape, and all rows would wait for the compiler.
MOST_BIASES, MOST_STOP_TOKENS = 512, 32
_TEXT_TOKENS = 16
"""The protocol's `max_tokens` for a raw prompt."""

_RENAMED = {"stop_tokens": "stop_token_ids"}
_FIELD_OF = {_RENAMED.get(name, name): name for name in FIELDS if name != "logprobs"}
"""The sampling fields that parameters set one for one."""
_STOP_TOKEN_IDS = Several(
    Number(int, 0).clean, f"up to {MOST_STOP_TOKENS} token ids", MOST_STOP_TOKENS
)
_STOP = Several(
    schema.stop_string,
    f"up to {MOST_STOP_STRINGS} strings of up to {schema.LONGEST_STOP_STRING} bytes",
    MOST_STOP_STRINGS,
)

_WITHOUT_EFFECT = {
    "cache_prompt",
    "metadata",
    "model",
    "parallel_tool_calls",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
}
_ONLY_AS: dict[str, list[Any]] = {
    "best_of": [1],
    "echo": [False],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "length_penalty": [1],
    "modalities": [["text"]],
    "skip_special_tokens": [True],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "typical_p": [1],
    "use_beam_search": [False],
    "verbosity": ["medium"],
}
"""Parameters that are not supported, with the values at which they ask for nothing."""
_NOT_TEXT = ("audio", "function_call", "tool_calls")
"""A message's keys that most templates would pass over in silence."""


@dataclass(frozen=True)
class Order:
    """What one HTTP request asks for: `n` choices for each prompt."""

    is_chat: bool
    prompts: list[Any]
    """One conversation, or any number of raw prompts."""
    n: int
    sampling: Sampling
    params: dict[str, str]
    """For each name that the library may complain of, the parameter that stood for it."""
    template_args: dict[str, Any] | None
    echo: bool
    stream: bool
    include_usage: bool

    @property
    def rows(self) -> int:
        return len(self.prompts) * self.n


def read_order(body: bytes, is_chat: bool) -> Order:
    given = _Parameters(body)
    own, other = ("messages", "prompt") if is_chat else ("prompt", "messages")
    if other in given.unread and own not in given.unread:
        route = "/v1/completions" if is_chat else "/v1/chat/completions"
        raise ApiError(f"This route takes {own}. Send {other} to {route}.", other)
    prompts = [_messages(given)] if is_chat else _prompts(given)
    n = given.take("n", Number(int, 1, MOST_CHOICES)) or 1
    if len(prompts) * n > MOST_CHOICES:
        raise ApiError(f"A request may have {MOST_CHOICES} prompts times n at most.", "prompt")
    sampling, params = _sampling(given, is_chat)
    echo = not is_chat and bool(given.take("echo", Flag()))
    if echo and sampling.logprobs is not None:
        raise ApiError("echo is not supported together with logprobs. Leave one out.", "echo")
    options = given.take_object("stream_options") or {}
    order = Order(
        is_chat,
        prompts,
        n,
        sampling,
        params | {"template_args": "chat_template_kwargs"},
        given.take_object("chat_template_kwargs") if is_chat else None,
        echo,
        bool(given.take("stream", Flag())),
        bool(_cleaned("stream_options.include_usage", Flag(), options.get("include_usage"))),
    )
    given.refuse_the_rest()
    return order


class _Parameters:
    """Those that have not been read yet. A null is the same as leaving one out."""

    def __init__(self, body: bytes) -> None:
        try:
            content = json.loads(body)
        except (ValueError, RecursionError) as error:
            raise ApiError(f"The body is not JSON: {error}.") from None
        if not isinstance(content, dict):
            raise ApiError("The body must be a JSON object.")
        self.unread = _without_nulls(content)

    def take(self, param: str, kind: Kind | None = None) -> Any:
        value = self.unread.pop(param, None)
        return value if kind is None else _cleaned(param, kind, value)

    def take_object(self, param: str) -> dict[str, Any] | None:
        if not isinstance(value := self.take(param), dict | None):
            raise ApiError(f"{param} must be an object, not {value!r:.80}.", param)
        return value

    def refuse_the_rest(self) -> None:
        for param, value in self.unread.items():
            if param in _WITHOUT_EFFECT or value in _ONLY_AS.get(param, ()):
                continue
            param, remedy = param[:80], "Leave it out."
            if param in _ONLY_AS:
                remedy = f"Leave it out, or make it {json.dumps(_ONLY_AS[param][0])}."
            elif meant := field_meant_by(param):
                remedy = f"Did you mean {_RENAMED.get(meant, meant)}?"
            message = f"{param} is not supported here. {remedy}"
            raise ApiError(message, param, code="unsupported_parameter")


def _messages(given: _Parameters) -> list[Any]:
    messages = given.take("messages")
    if not isinstance(messages, list) or not all(isinstance(one, dict) for one in messages):
        raise ApiError(
            'messages must be a list like [{"role": "user", "content": "Hi"}].', "messages"
        )
    for index, message in enumerate(messages):
        if key := next(filter(message.get, _NOT_TEXT), None):
            raise ApiError(
                f"messages[{index}].{key} is not supported here. Write it into the content.",
                "messages",
                code="unsupported_parameter",
            )
    _check_turn(given, continues=any(one.get("role") == "assistant" for one in messages[-1:]))
    # Templates know no developer, and take a key that is there, even if null, to mean something.
    return [
        _without_nulls(one) | ({"role": "system"} if one.get("role") == "developer" else {})
        for one in messages
    ]


def _check_turn(given: _Parameters, continues: bool) -> None:
    """Other servers take flags for what the last message's role decides here."""
    for param, does in (
        ("continue_final_message", continues),
        ("add_generation_prompt", not continues),
    ):
        if given.take(param, Flag()) not in (None, does):
            raise ApiError(
                f"{param} can only be {json.dumps(does)} for these messages. The reply continues "
                "the last one if that is the assistant's, and otherwise begins a turn.",
                param,
                code="unsupported_parameter",
            )


def _prompts(given: _Parameters) -> list[Any]:
    prompt = given.take("prompt")
    return [prompt] if not prompt or is_one_prompt(prompt) else prompt


def _sampling(given: _Parameters, is_chat: bool) -> tuple[Sampling, dict[str, str]]:
    _translate(given.unread)
    fields, params = {}, {name: param for param, name in _FIELD_OF.items()}
    for param, name in _FIELD_OF.items():
        kind = {"stop": _STOP, "stop_tokens": _STOP_TOKEN_IDS}.get(name, FIELDS[name].kind)
        fields[name] = _cleaned(param, kind, given.take(param), FIELDS[name].hint)
    if len(fields["logit_bias"] or ()) > MOST_BIASES:
        raise ApiError(f"logit_bias may name {MOST_BIASES} tokens at most.", "logit_bias")

    limits = [fields["max_tokens"], given.take("max_completion_tokens", FIELDS["max_tokens"].kind)]
    otherwise = None if is_chat else max(_TEXT_TOKENS, fields["min_tokens"] or 0)
    fields["max_tokens"] = min(filter(None, limits), default=otherwise)
    fields["logprobs"] = _logprobs(given, is_chat)
    for name, value in _response_format(given).items():
        if fields[name] is not None:
            raise ApiError(f"Give response_format or {name}, not both.", "response_format")
        fields[name], params[name] = value, "response_format"

    with blaming("min_tokens"):
        lengths = Sampling(min_tokens=fields["min_tokens"], max_tokens=fields["max_tokens"])
    with blaming("response_format"):
        sampling = lengths.replace(**fields)
    if (field := sampling.constraint) and len(str(getattr(sampling, field))) > LONGEST_CONSTRAINT:
        raise ApiError(f"{field} may have {LONGEST_CONSTRAINT} characters at most.", params[field])
    return sampling, params


def _translate(values: dict[str, Any]) -> None:
    """From what the protocol's clients send to what the library takes."""
    if isinstance(bias := values.get("logit_bias"), dict):
        values["logit_bias"] = schema.with_integer_keys(bias)
    if isinstance(stop := values.get("stop"), str | list):
        values["stop"] = [one for one in ([stop] if isinstance(stop, str) else stop) if one != ""]
    if isinstance(seed := values.get("seed"), int) and -(2**63) <= seed < 0:
        values["seed"] = None if seed == -1 else seed % 2**64  # -1 is many clients' "any seed"


def _logprobs(given: _Parameters, is_chat: bool) -> int | None:
    count = FIELDS["logprobs"].kind
    if not is_chat:
        own: int | None = given.take("logprobs", count)
        return own
    wanted, top = given.take("logprobs", Flag()), given.take("top_logprobs", count)
    if top and not wanted:
        raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
    return (top or 0) if wanted else None


def _response_format(given: _Parameters) -> dict[str, Any]:
    """The sampling field that it stands for, if any."""
    match _without_nulls(given.take_object("response_format") or {"type": "text"}):
        case {"type": "text", **rest} if not rest:
            return {}
        case {"type": "json_object", **rest} if rest.keys() <= {"schema"}:
            return {"json_schema": rest.get("schema", {"type": "object"})}
        case {"type": "json_schema", "json_schema": {"schema": dict(own)}, **rest} if not rest:
            return {"json_schema": own}
        case {"type": "regex" | "choices" as name, **rest} if rest.keys() == {name}:
            return {name: rest[name]}
    raise ApiError(
        'response_format must be {"type": "text"}, {"type": "json_object"}, '
        '{"type": "json_schema", "json_schema": {"name": ..., "schema": {...}}}, '
        '{"type": "regex", "regex": ...} or {"type": "choices", "choices": [...]}.',
        "response_format",
    )


def _cleaned(param: str, kind: Kind, value: Any, hint: str = "") -> Any:
    with blaming(param):
        return None if value is None else Field(kind, None, "", hint).clean(param, value)


def _without_nulls(content: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in content.items() if value is not None}
