"""Shows models, settings and results, in Jupyter and in a terminal."""

import os
import sys
from typing import Any

from jaxgen.display.card import Card, as_html, as_text


class Shown:
    """Makes a class show as its card in Jupyter."""

    def _repr_html_(self) -> str:
        return as_html(_card(self))


def show(*things: Any) -> None:
    """Shows each `LM`, `Sampling`, `Completion` or `Explanation`, or list of them."""
    for thing in things:
        if isinstance(thing, list | tuple):
            show(*thing)
        elif is_notebook():
            shown = {"text/html": as_html(_card(thing)), "text/plain": plain(thing)}
            sys.modules["IPython.display"].display(shown, raw=True)
        else:
            has_color = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
            print(plain(thing, color=has_color), end="\n\n")


def plain(thing: Any, color: bool = False) -> str:
    return as_text(_card(thing), color)


def is_notebook() -> bool:
    """Whether a Jupyter kernel runs this, which importing one does not show."""
    shell = sys.modules["IPython"].get_ipython() if "ipykernel" in sys.modules else None
    return hasattr(shell, "kernel")


def _card(thing: Any) -> Card:
    from jaxgen.display.views import view  # which imports the classes that inherit `Shown`

    return view(thing)
