"""Refusing a conversation if its chat template leaves out something that the model must see.

Each part gets a numbered mark, so one more rendering shows which are missing. Two things are not
asked for, since formats leave them out by design: reasoning, and the words beside a tool call.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

from jaxgen.text.messages import Message
from jaxgen.text.sandbox import TemplateError
from jaxgen.text.spellings import new_mark

_MARK = new_mark()
_NUMBERED_MARK = re.compile(_MARK + r"\d{9}")
_LABELS = ("id", "type")
"""Fields of a tool call that templates check, and so cannot hold a mark."""


def check_nothing_dropped(
    render: Callable[[list[Message]], str], messages: list[Message], start: int = 0
) -> None:
    """Only the messages from `start` on must show."""
    marked, parts = list(messages), dict[str, tuple[int, int | None]]()

    def mark_for(index: int, call: int | None = None) -> str:
        mark = f"{_MARK}{len(parts):09}"
        parts[mark] = index, call
        return mark

    for index, message in enumerate(messages[start:], start):
        calls = message.get("tool_calls")
        if calls:
            calls = [_marked_call(call, mark_for(index, n)) for n, call in enumerate(calls)]
            marked[index] = {**message, "tool_calls": calls}
        elif message["content"].strip():
            mark = mark_for(index)  # at both ends: a template may keep one side of a split
            marked[index] = {**message, "content": mark + message["content"] + mark}
    kept = set(_NUMBERED_MARK.findall(render(marked)))
    for mark, (index, call) in parts.items():
        if mark not in kept:
            raise _refusal(messages[index]["role"], index, call)


def _marked_call(call: Mapping[str, Any], mark: str) -> Mapping[str, Any]:
    """The mark goes in the arguments, since some templates skip those of the wrong type."""
    match call:
        case {"function": dict(function)}:
            return {**call, "function": _marked_call(function, mark)}
        case {"arguments": dict(arguments)}:
            return {**call, "arguments": {**arguments, mark: mark}}
        case {"arguments": str(text)}:
            return {**call, "arguments": text + mark}
    return {k: v + mark if isinstance(v, str) and k not in _LABELS else v for k, v in call.items()}


def _refusal(role: str, index: int, call: int | None) -> TemplateError:
    if call is None:
        part = f"drops messages[{index}], {'an' if role == 'assistant' else 'a'} {role!r} message"
        remedy = "Move its text into a message that the template keeps"
    else:
        part = f"ignores tool_calls[{call}] of messages[{index}], or its arguments"
        remedy = "Write the call into the message's content"
    return TemplateError(
        f"The chat template {part}, so the model would never see it. {remedy}, or pass another "
        "template as chat_template=."
    )
