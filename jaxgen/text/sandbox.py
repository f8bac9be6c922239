"""Jinja as chat templates know it. They come with checkpoints, so they run in a sandbox."""

import json
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from jaxgen.text.spellings import unshield


class TemplateError(ValueError):
    """A chat template is broken, or cannot express this conversation."""


class _GenerationBlocks(Extension):
    """`{% generation %}` marks the assistant's words for training; here it changes nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(f"The chat template refuses this conversation: {unshield(str(message))}")


def _tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


_JINJA = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationBlocks]
)
_JINJA.filters["tojson"] = _tojson
_JINJA.globals["raise_exception"] = _raise_exception
_JINJA.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)


@lru_cache(maxsize=32)
def compiled(source: str) -> jinja2.Template:
    try:
        return _JINJA.from_string(source)
    except (jinja2.TemplateSyntaxError, SyntaxError) as error:
        raise TemplateError(
            f"The chat template is not valid Jinja at line {error.lineno}: {error.args[0]} "
            "Mend it, or pass another as chat_template=."
        ) from None


def render(source: str, variables: dict[str, Any]) -> str:
    try:
        return compiled(source).render(variables)
    except TemplateError:
        raise
    except Exception as error:  # a template is a program, and can fail in any way
        raise TemplateError(
            f"The chat template failed with {type(error).__name__}: {unshield(str(error))}. "
            "Check that the messages have the fields it needs, or pass another as chat_template=."
        ) from None
