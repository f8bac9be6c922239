"""The text of the LLVM module that is being written."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field


@dataclass
class Function:
    parameters: list[str]
    entry: list[str] = field(default_factory=list)
    """Runs first. LLVM keeps a stack variable in registers only if it is allocated here."""
    body: list[str] = field(default_factory=list)
    types: dict[str, str] = field(default_factory=dict)
    """Of each value that the function defines."""


class Program:
    def __init__(self) -> None:
        self.globals: dict[str, str] = {}
        self.open_functions: list[Function] = []
        self._numbers = itertools.count()

    def fresh(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    @property
    def function(self) -> Function:
        return self.open_functions[-1]

    def __str__(self) -> str:
        return "\n".join(self.globals.values())


_current: ContextVar[Program] = ContextVar("program")
current = _current.get


@contextmanager
def writing() -> Iterator[Program]:
    """Operations on values inside the block add to a new program."""
    token = _current.set(Program())
    try:
        yield current()
    finally:
        _current.reset(token)


def write(line: str) -> None:
    current().function.body.append(line)


def define(type: str, instruction: str, *, on_entry: bool = False) -> str:
    """Writes an instruction and returns the name of its result."""
    name, function = current().fresh("%v"), current().function
    function.types[name] = type
    (function.entry if on_entry else function.body).append(f"{name} = {instruction}")
    return name
