"""Reply to a message, or hold a conversation."""

import contextlib
import json
import logging
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator
from typing import Any

from jaxgen.cli.flags import add_sampling_flags, load_model, sampling
from jaxgen.cli.reply import given_text, show_reply

_CLEAR = "/clear"

log = logging.getLogger("jaxgen")


def add_flags(command: ArgumentParser) -> None:
    add = command.add_argument
    add("message", nargs="?", help="- reads standard input; none starts a conversation")
    add("--system", metavar="TEXT", help="a system message")
    add("--template-args", type=_variables, metavar="JSON", help="variables for the chat template")
    add_sampling_flags(command)


def run(options: Namespace) -> int:
    message = None if options.message is None else given_text(options.message, "message")
    fields, lm = sampling(options), load_model(options)
    history = [] if options.system is None else [{"role": "system", "content": options.system}]

    def reply(text: str) -> None:
        turn = {"role": "user", "content": text}
        completion = show_reply(lm, [*history, turn], fields, template_args=options.template_args)
        history.extend([turn, {"role": "assistant", "content": completion.text}])

    if message is not None:
        reply(message)
        return 0
    for line in _typed_lines():
        if line == _CLEAR:
            del history[options.system is not None :]
            continue
        try:
            reply(line)
        except KeyboardInterrupt:
            log.info("Interrupted; that turn is forgotten.")
        except ValueError as error:  # such as a message that is too long: keep the conversation
            if not sys.stdin.isatty():
                raise
            log.error("jaxgen: %s The conversation counts too; %s forgets it.", error, _CLEAR)
    return 0


def _variables(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(variables := json.loads(text), dict):
            return variables
    raise ArgumentTypeError(f"""write it as '{{"enable_thinking": false}}', not {text!r}""")


def _typed_lines() -> Iterator[str]:
    if is_terminal := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (gives `input` editing and history)
        log.info("Type a message. Ctrl-C stops a reply, %s starts afresh, Ctrl-D ends.", _CLEAR)
    while True:
        try:
            line = input("> " if is_terminal and sys.stdout.isatty() else "").strip()
        except EOFError:
            return
        except KeyboardInterrupt:  # drops what was typed, as a shell does
            if not is_terminal:
                raise
            log.info("")
        else:
            yield from filter(None, [line])
