"""From a conversation to the text of a prompt.

Templates are programs that may trim, split or skip what they are given. To learn where a message
went, it is rendered with a mark in it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from jaxgen.prefixes import shared_length
from jaxgen.text.dropped import check_nothing_dropped
from jaxgen.text.messages import Message
from jaxgen.text.sandbox import TemplateError, render
from jaxgen.text.spellings import Spellings, new_mark

_MARK, _REASONING_MARK = new_mark(), new_mark()
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_THINK, _END_THINK = "<think>", "</think>"
_SET_BY_JAXGEN = ("messages", "tools", "add_generation_prompt")


@dataclass(frozen=True)
class ChatTemplate:
    sources: Mapping[str, str]
    """Jinja by name: "default", and perhaps "tool_use" for conversations with tools."""
    token_names: Mapping[str, str]
    """The spellings that the template knows as `bos_token`, `eos_token` and so on."""

    def prompt(
        self, messages: list[Message], tools: Sequence[Any] | None, arguments: Mapping[str, Any]
    ) -> str:
        """The text up to where the assistant speaks next, or goes on speaking."""
        unfinished = messages[-1]["role"] == "assistant"
        if unfinished and messages[-1].get("tool_calls"):
            raise _not_continuable("it calls tools")
        variables = {**arguments, "tools": tools, "add_generation_prompt": not unfinished}
        text = self._checked_render(messages, arguments, variables)
        return self._left_open(text, messages, variables) if unfinished else text

    def exchange(
        self, messages: list[Message], tools: Sequence[Any] | None, arguments: Mapping[str, Any]
    ) -> tuple[str, str]:
        """The prompt that the last message answers, and the text once that answer is finished."""
        *earlier, reply = messages
        asking, done = (
            {**arguments, "tools": tools, "add_generation_prompt": flag} for flag in (True, False)
        )
        prompt = self._checked_render(earlier, arguments, asking)
        whole = self._render(messages, done)
        check_nothing_dropped(partial(self._render, variables=done), messages, len(earlier))
        if whole.startswith(prompt):
            return prompt, whole
        # The template moves earlier text, or opens a reply otherwise than it records one.
        question: Message = {"role": "user", "content": _MARK}
        asked = self._render([question], asking).rpartition(_MARK)[2]
        answered = self._render([question, reply], done).rpartition(_MARK)[2]
        shared = shared_length(asked, answered)
        if not prompt.endswith(asked[shared:]):
            raise TemplateError(
                f"The chat template does not show where messages[{len(earlier)}] begins, since it "
                "rewrites the prompt for it. Pass another template as chat_template=."
            )
        return prompt, prompt.removesuffix(asked[shared:]) + answered[shared:]

    def end_of_turn(self, control: Spellings) -> str | None:
        """The control token that closes the assistant's last message, if it closes nothing else."""
        _, _, after = self._try_reply(content=_MARK).rpartition(_MARK)
        closing = control.pattern.match(after.lstrip())
        if closing is None:
            return None
        for reasoned in (
            self._try_reply(content=_MARK, **dict.fromkeys(_REASONING_FIELDS, _REASONING_MARK)),
            self._try_reply(content=_THINK + _REASONING_MARK + _END_THINK + _MARK),
        ):
            between = reasoned.partition(_REASONING_MARK)[2].rpartition(_MARK)[0]
            if closing[0] in control.pattern.findall(between):
                return None
        return closing[0]

    def _render(self, messages: list[Message], variables: Mapping[str, Any]) -> str:
        name = "tool_use" if variables["tools"] and "tool_use" in self.sources else "default"
        if name not in self.sources:
            raise TemplateError(
                f"The checkpoint has chat templates named {', '.join(self.sources)}, but none "
                "named default. Pass the source of one as chat_template=."
            )
        known = {**self.token_names, "documents": None, **variables, "messages": messages}
        return render(self.sources[name], known)

    def _checked_render(
        self, messages: list[Message], arguments: Mapping[str, Any], variables: Mapping[str, Any]
    ) -> str:
        for name in arguments:
            if name in _SET_BY_JAXGEN:
                raise ValueError(f"template_args cannot set {name!r}, which the chat itself sets.")
        text, tools = self._render(messages, variables), variables["tools"]
        check_nothing_dropped(partial(self._render, variables=variables), messages)
        # Twice the tools, since a template that is made for tools may fail on none.
        if tools and text == self._render(messages, {**variables, "tools": [*tools, *tools]}):
            raise TemplateError(
                "The chat template ignores tools, so the model would never see them. Describe "
                "them in a message, or pass a chat_template= that renders them."
            )
        return text

    def _try_reply(self, **reply: str) -> str:
        """One finished exchange, or nothing if the template fails on it or loses the answer."""
        messages: list[Message] = [{"role": "user", "content": "Hi"}, {"role": "assistant"} | reply]
        try:
            text = self._render(messages, {"tools": None, "add_generation_prompt": False})
        except TemplateError:
            return ""
        return text if _MARK in text else ""

    def _left_open(self, text: str, messages: list[Message], variables: Mapping[str, Any]) -> str:
        """`text` without whatever follows the content of the last message."""
        *earlier, last = messages
        content: str = last["content"]
        reasons = content.lstrip().startswith(_THINK) and not any(map(last.get, _REASONING_FIELDS))
        marked = {**last, "content": _MARK if reasons else content + _MARK}
        head, found, _ = self._render([*earlier, marked], variables).rpartition(_MARK)
        if not found:
            raise _not_continuable("the chat template drops it")
        if reasons:  # a template would cut this block out, or put one of its own before it
            return _without_empty_reasoning(head) + content.lstrip()
        # The mark kept a template that trims from seeing the content's trailing whitespace.
        trimmed = content[-1:].isspace() and not text.startswith(head)
        return head.rstrip() if trimmed else head


def _not_continuable(cause: str) -> TemplateError:
    return TemplateError(
        f"The last message is the assistant's, but it cannot be continued: {cause}. "
        "End with a user or tool message."
    )


def _without_empty_reasoning(opening: str) -> str:
    """A template may open a reply with both tags of an empty block, or with either one."""
    for tag in (_END_THINK, _THINK):
        if opening.rstrip().endswith(tag):
            opening = opening.rpartition(tag)[0]
    return opening
