"""One description of what to show, and its two renderings. All escaping happens here."""

import html
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

_UNSAFE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)
"""What could move a cursor, command a terminal, reorder a line, or fail to encode."""
_TERMINAL_SHADES = (230, 223, 222, 215, 208)
"""From pale to deep orange, among a terminal's 256 colours."""


class Span(NamedTuple):
    text: str
    heat: float = 0
    """From 0 to 1: how deeply it is shaded."""
    hint: str = ""
    """Appears on hover."""


@dataclass(frozen=True)
class Card:
    title: str
    text: Sequence[Span] = ()
    table: Sequence[Sequence[Span | str]] = ()
    header: Sequence[str] = ()
    """A table with one holds numbers, which line up on the right."""
    note: str = ""


def printable(text: str) -> str:
    """With control characters, other than newlines and tabs, spelt out as Python spells them."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def as_html(card: Card) -> str:
    """Styles are inline and shades translucent, so it needs no script and suits any theme."""

    def row(tag: str, cells: Sequence[Span | str]) -> str:
        styles = (
            f"padding:1px 8px;white-space:pre-wrap;text-align:{'right' if right else 'left'};"
            for right in _alignments(card, cells)
        )
        return f"<tr>{''.join(map(_element, [tag] * len(cells), cells, styles))}</tr>"

    parts = [_element("div", card.title, "font-weight:600;")]
    if card.text:
        spans = "".join(_element("span", span) for span in card.text)
        parts.append(f'<div style="white-space:pre-wrap;margin:4px 0;{_FIXED}">{spans}</div>')
    if card.table:
        rows = "".join([row("th", card.header), *(row("td", cells) for cells in card.table)])
        style = f"border-collapse:collapse;table-layout:auto;margin:4px 0;{_FIXED}"
        parts.append(f'<table style="{style}">{rows}</table>')
    parts.append(_element("div", card.note, "opacity:0.7;font-size:90%;"))
    # The classes keep MathJax from typesetting what lies between two dollar signs.
    frame = "border-left:3px solid rgba(128,128,128,0.4);padding-left:10px;margin:6px 0"
    return f'<div class="tex2jax_ignore mathjax_ignore" style="{frame}">{"".join(parts)}</div>'


def as_text(card: Card, color: bool = False) -> str:
    def paint(cell: Span | str, before: str = "", after: str = "") -> str:
        text, heat, _ = _span(cell)
        text, shade = before + printable(text) + after, round(heat * len(_TERMINAL_SHADES))
        if not (color and shade):
            return text
        # Line by line, or the shade would fill the rest of a line that ends within the span.
        start = f"\x1b[38;5;16;48;5;{_TERMINAL_SHADES[shade - 1]}m"
        return re.sub(".+", lambda line: f"{start}{line[0]}\x1b[0m", text)

    rows = [cells for cells in (card.header, *card.table) if cells]
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]

    def row(cells: Sequence[Span | str]) -> str:
        gaps = (" " * (width - _width(cell)) for cell, width in zip(cells, widths, strict=True))
        places = zip(cells, gaps, _alignments(card, cells), strict=True)
        padded = (paint(it, gap) if right else paint(it, after=gap) for it, gap, right in places)
        return f"  {'  '.join(padded)}".rstrip()

    lines = paint(card.title), "".join(map(paint, card.text)), *map(row, rows), paint(card.note)
    return "\n".join(filter(None, lines))


_FIXED = "font-family:var(--jp-code-font-family,monospace);font-size:13px"


def _element(tag: str, content: Span | str, style: str = "") -> str:
    text, heat, hint = _span(content)
    style += f"background:rgba(255,135,0,{0.7 * heat:.2f})" if heat else ""
    given = {"style": style, "title": html.escape(printable(hint))}
    attributes = "".join(f' {name}="{value}"' for name, value in given.items() if value)
    return f"<{tag}{attributes}>{html.escape(printable(text))}</{tag}>"


def _alignments(card: Card, cells: Sequence[Span | str]) -> list[bool]:
    """Whether each cell lines up on the right."""
    return [bool(card.header and column) for column in range(len(cells))]


def _span(cell: Span | str) -> Span:
    return Span(cell) if isinstance(cell, str) else cell


def _width(cell: Span | str) -> int:
    text = printable(_span(cell).text)
    return len(text) + sum(unicodedata.east_asian_width(it) in "WF" for it in text)
