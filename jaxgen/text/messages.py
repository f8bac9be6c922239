"""Checking a caller's text and messages, and bringing them into the form that templates expect."""

import reprlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeGuard

Message = Mapping[str, Any]

_MAX_DEPTH = 100


def checked_text(text: object, where: str) -> str:
    if not isinstance(text, str):
        raise ValueError(f"{where} must be a string, not {reprlib.repr(text)}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"{where} holds a lone surrogate, {text[error.start]!r} at position {error.start}, "
            "which is not text. Remove it, or decode the source with the right encoding."
        ) from None
    return text


def checked_messages(messages: object) -> list[Message]:
    """The conversation, with each content as one string."""
    if not _is_list(messages) or not messages:
        raise ValueError(
            'messages must be a list of one or more like {"role": "user", "content": "Hi"}, '
            f"not {reprlib.repr(messages)}."
        )
    return [_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def checked_tools(tools: object) -> Sequence[Any] | None:
    if tools is None or _is_list_of_dicts(tools):
        return tools or None
    raise ValueError(f"tools must be a list of JSON schemas as dicts, not {reprlib.repr(tools)}.")


def map_strings(change: Callable[[str], str], value: object, where: str, depth: int = 0) -> Any:
    """A copy of JSON-like data with every string changed, keys included."""
    if depth > _MAX_DEPTH:
        name = where.partition("[")[0]
        raise ValueError(
            f"{name} is nested over {_MAX_DEPTH} deep. Flatten it, or pass it as text."
        )
    inner = partial(map_strings, change, depth=depth + 1)
    if isinstance(value, str):
        return change(checked_text(value, where))
    if isinstance(value, Mapping):
        return {inner(key, where): inner(item, f"{where}[{key!r}]") for key, item in value.items()}
    if _is_list(value):
        return [inner(item, f"{where}[{i}]") for i, item in enumerate(value)]
    if value is None or isinstance(value, int | float):
        return value
    raise ValueError(
        f"{where} is of type {type(value).__name__}. A chat template takes only what JSON can "
        "hold: strings, numbers, booleans, None, lists and dicts."
    )


def _is_list(value: object) -> TypeGuard[Sequence[Any]]:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def _is_list_of_dicts(value: object) -> TypeGuard[Sequence[Mapping[str, Any]]]:
    return _is_list(value) and all(isinstance(item, Mapping) for item in value)


def _message(message: object, where: str) -> Message:
    if not isinstance(message, Mapping):
        raise ValueError(
            f'{where} must be a dict with a "role" and a "content", not {reprlib.repr(message)}.'
        )
    role, content = message.get("role"), message.get("content")
    # Some templates build a control token around the role, so it must be a plain word.
    if not (isinstance(role, str) and role.isidentifier() and role.islower()):
        raise ValueError(
            f'{where} needs a "role" such as "system", "user", "assistant" or "tool", '
            f"not {reprlib.repr(role)}."
        )
    calls = message.get("tool_calls")
    if calls and not _is_list_of_dicts(calls):
        raise ValueError(
            f"{where}['tool_calls'] must be a list of dicts, not {reprlib.repr(calls)}."
        )
    if message.get("function_call"):
        raise ValueError(
            f'{where} has a "function_call", which chat templates do not read. Give it as '
            '"tool_calls": [{"type": "function", "function": ...}].'
        )
    if content is None and calls:
        content = ""
    elif _is_list(content):
        content = "".join(_part(part, f"{where}['content'][{i}]") for i, part in enumerate(content))
    elif not isinstance(content, str):
        raise ValueError(
            f'{where} needs a "content" that is a string or a list of text parts, '
            f"not {reprlib.repr(content)}."
        )
    return {**message, "content": content}


def _part(part: object, where: str) -> str:
    if not isinstance(part, Mapping) or part.get("type") != "text":
        raise ValueError(
            f'{where} must be like {{"type": "text", "text": "Hi"}}, not {reprlib.repr(part)}. '
            "jaxgen reads text only."
        )
    return checked_text(part.get("text"), f"{where}['text']")
