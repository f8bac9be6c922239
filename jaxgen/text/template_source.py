"""The source of a chat template, from a file or from the user."""

import os
from pathlib import Path

from jaxgen.text.sandbox import compiled
from jaxgen_models.formats.files import CheckpointError

TemplateSource = str | os.PathLike[str]
"""Jinja, or the path of a file that holds it."""


def given_template(given: TemplateSource) -> str:
    if isinstance(given, str) and _is_jinja(given):
        source = given
    elif isinstance(given, str | os.PathLike) and os.path.isfile(os.path.expanduser(given)):
        source = read_template(Path(given).expanduser())
        if not _is_jinja(source) or Path(given).suffix == ".json":
            raise ValueError(f"{given} is not a Jinja template. Pass a file that holds only that.")
        if source.rstrip().endswith("%}"):  # blank lines that an editor left would end each prompt
            source = source.rstrip()
    else:
        raise ValueError(
            f"chat_template={given!r} is neither Jinja source nor a file. jaxgen has no templates "
            "by name: pass the template itself, or the path of a file that holds it."
        )
    compiled(source)
    return source


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


def read_template(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{path} is not UTF-8 ({error}). Save it as UTF-8.") from None
