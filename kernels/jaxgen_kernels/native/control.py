"""A kernel's functions, loops and branches. Python's own `for` and `if` unroll and specialise."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from jaxgen_kernels.native.memory import Variable, stack
from jaxgen_kernels.native.program import Function, current, define, write
from jaxgen_kernels.native.values import I64, POINTER, Operand, Type, Value


@contextmanager
def function(name: str, *types: Type) -> Iterator[list[Value]]:
    """Yields the parameters. Every function returns a null pointer: success, to XLA."""
    program = current()
    parameters = [Value(type, program.fresh("%v")) for type in types]
    named = {parameter.name: str(parameter.type) for parameter in parameters}
    program.open_functions.append(Function(list(named), types=named))
    yield parameters
    written = program.open_functions.pop()
    # Without the attribute LLVM may turn a loop into a call of the C library.
    head = f'define ptr @{name}({", ".join(map(str, parameters))}) nounwind "no-builtins" {{'
    program.globals[name] = "\n".join([head, *written.entry, *written.body, "ret ptr null", "}"])


@contextmanager
def closure(use: Callable[[Value, Value], object]) -> Iterator[Value]:
    """Makes the block a function of a context and an index, then calls `use(function, context)`.

    The context carries the outer values that the block mentions. They keep their names inside.
    """
    name, outer = current().fresh("closure"), current().function
    with function(name, POINTER, I64) as (context, index):
        yield index
        inner = current().function
        mentioned = dict.fromkeys(re.findall(r"%v\d+", "\n".join(inner.body)))
        captured = {value: outer.types[value] for value in mentioned if value in outer.types}
        for slot, (value, type) in enumerate(captured.items()):
            place = define("ptr", f"getelementptr i64, {context}, i64 {slot}", on_entry=True)
            inner.entry.append(f"{value} = load {type}, ptr {place}")
    slots = stack(I64, len(captured))
    for slot, (value, type) in enumerate(captured.items()):
        write(f"store {type} {value}, {slots[slot].address}")
    use(Value(POINTER, f"@{name}"), slots.address)


def _enter(label: str) -> None:
    write(f"br label %{label}\n{label}:")


def _skip_to(label: str, condition: Value) -> None:
    onward = current().fresh("block")
    write(f"br {condition}, label %{label}, label %{onward}\n{onward}:")


@contextmanager
def when(condition: Value) -> Iterator[None]:
    end = current().fresh("block")
    _skip_to(end, ~condition)
    yield
    _enter(end)


@contextmanager
def repeat() -> Iterator[Callable[[Value], None]]:
    """An endless loop. Yields `leave_if(condition)`."""
    start, end = current().fresh("block"), current().fresh("block")
    _enter(start)
    yield lambda condition: _skip_to(end, condition)
    write(f"br label %{start}\n{end}:")


@contextmanager
def loop(stop: Operand, *, start: Operand = 0, step: int = 1) -> Iterator[Value]:
    index = Variable(start)
    with repeat() as leave_if:
        leave_if(index >= stop)
        yield index.get()
        index.set(index + step)


def tiles(count: Operand, sizes: Sequence[int], body: Callable[[Value, int], None]) -> None:
    """Covers `count` with calls of `body(start, size)`, taking each size while it fits."""
    start = Variable(0)
    for size in sizes:
        with repeat() as leave_if:
            leave_if(start + size > count)
            body(start.get(), size)
            start.set(start + size)
