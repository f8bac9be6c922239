"""The manual's examples run, its links lead somewhere, and its table of fields is the schema's."""

import re
import shlex
from pathlib import Path

import pytest

from jaxgen.cli import parser
from jaxgen.settings import FIELDS, Sampling

ROOT = Path(__file__).parents[2]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def examples(name, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[name].read_text(), re.M | re.S)


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in PAGES if examples(name, "python")])
def test_python_examples(name):
    namespace = {"__name__": __name__}
    for example in examples(name, "python"):
        exec(compile(example, name, "exec"), namespace)


def test_commands_parse():
    text = "".join(example for name in PAGES for example in examples(name, "sh"))
    commands = re.findall(r"(?:^|/|\| )jaxgen (.*)", text, re.M)
    assert len(commands) >= 3
    for command in commands:
        assert parser().parse_args(shlex.split(command, comments=True)).command.prog != "jaxgen"


@pytest.mark.parametrize("name", PAGES)
def test_links(name):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", PAGES[name].read_text()):
        target = PAGES[name].parent / file
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
        anchors = [re.sub(r"[^\w-]", "", title.lower().replace(" ", "-")) for title in headings]
        assert not anchor or anchor in anchors


def field_table():
    rows = [
        f"| `{n}` | `{f.neutral!r}` | {f.kind.valid} | {f.meaning} |" for n, f in FIELDS.items()
    ]
    return "\n".join(["| field | neutral | valid | meaning |", "|---|---|---|---|", *rows])


def test_the_table_of_fields():
    table = field_table()
    assert table in PAGES["sampling.md"].read_text(), f"The table should now read:\n{table}"


@pytest.mark.parametrize("page", ["sampling.md", "stopping.md"])
def test_each_name_from_another_engine_gets_a_pointer(page):
    table = PAGES[page].read_text().partition("## Coming from another engine")[2]
    cells = "".join(re.findall(r"^\|[^|]*((?:\|[^|]*){4})", table, re.M))
    names = set(re.findall(r"`(\w+)`", cells)) - FIELDS.keys()
    assert len(names) > 5
    for name in names:
        with pytest.raises(ValueError, match=f"no sampling field {name}. (?!There are)"):
            Sampling(**{name: 1})
