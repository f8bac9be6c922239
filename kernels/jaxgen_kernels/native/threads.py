"""Spreads a kernel's tasks over the calling thread and workers borrowed from XLA's pool.

The caller posts a job and deals its tasks out in contiguous shares, one per seat. Whoever sits
there claims them one at a time, then helps with the other shares. So a worker that is late or
absent delays nothing that it has not claimed. Waking a thread takes as long as a small kernel,
so a worker watches its seat for a moment after each job, and only then returns to the pool.
"""

import ctypes
import functools
import os
import time
from collections.abc import Callable
from contextlib import AbstractContextManager

from jaxgen_kernels.native import abi, compiler
from jaxgen_kernels.native.control import closure, function, loop, repeat, when
from jaxgen_kernels.native.memory import Buffer, Variable, stack, static
from jaxgen_kernels.native.primitives import pause
from jaxgen_kernels.native.program import current, writing
from jaxgen_kernels.native.targets import TARGETS, Target
from jaxgen_kernels.native.values import (
    I8,
    I32,
    I64,
    POINTER,
    Operand,
    Value,
    call,
    constant,
    minimum,
    select,
)

MAX_THREADS = 256
_JOBS = 8
"""Kernels that can have workers at the same time. A further one runs on its caller alone."""
_LINGER_NANOSECONDS = 300_000
_SPINS_PER_YIELD = 128
_APART = 16
"""Words between two that different cores write, so that they share no cache line."""

_TAKEN, _PENDING, _FUNCTION, _CONTEXT, _SEATS = 0, _APART, *range(2 * _APART, 2 * _APART + 3)
"""The words of a job."""


def parallel(tasks: Value) -> AbstractContextManager[Value]:
    """A loop whose turns run on any thread in any order, and have all ended when it does.

    The block may use outer scalars and buffers, but no outer vector or `Variable`.
    """
    frame = Value(POINTER, current().function.parameters[0])
    return closure(lambda task, context: call(POINTER, "run_tasks", frame, task, context, tasks))


def load_thread_count() -> Value:
    """Inside a kernel, the current value of `count()`."""
    current().globals["threads"] = "@threads = external global i64"
    return Buffer(Value(POINTER, "@threads"), I64).acquire()


def count() -> int:
    """How many threads a kernel uses, its caller included."""
    return ctypes.c_int64.from_address(symbols()["threads"]).value


def set_count(threads: int) -> None:
    """Takes effect at once, and changes no result."""
    ctypes.c_int64.from_address(symbols()["threads"]).value = _checked(threads)


def _checked(threads: int | str) -> int:
    if not str(threads).isdecimal() or not 1 <= int(threads) <= MAX_THREADS:
        raise ValueError(
            f"The number of threads (JAXGEN_THREADS) must be from 1 to {MAX_THREADS}, "
            f"not {threads!r}."
        )
    return int(threads)


def _permitted_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, MAX_THREADS)


def symbols() -> dict[str, int]:
    """What kernels link against. All of them share one board."""
    with compiler.lock:
        return _load()


@functools.cache
def _load() -> dict[str, int]:
    threads = _checked(os.environ.get("JAXGEN_THREADS") or _permitted_cores())
    target = TARGETS["generic"]
    addresses = compiler.load(program(target), target, ["run_tasks", "threads"], {})
    ctypes.c_int64.from_address(addresses["threads"]).value = threads
    return addresses


def program(target: Target) -> str:
    with writing() as text:
        board = _Board(target)
        with function("worker", POINTER) as (seat,):
            board.worker(seat.to(I64))
        with function("run_tasks", POINTER, POINTER, POINTER, I64) as parameters:
            board.run_tasks(*parameters)
    return str(text)


class _Board:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.threads = static("threads", I64, _APART)
        self.occupied = static("occupied", I64, MAX_THREADS)
        self.jobs = static("jobs", I64, _JOBS, 3 * _APART)
        # A share is one word: its end in the high half, and its next task in the low half.
        self.shares = static("shares", I64, MAX_THREADS, _JOBS, _APART)

    def run_tasks(self, frame: Value, task: Value, context: Value, tasks: Value) -> None:
        seats = minimum(self.threads.acquire(), tasks)
        slot = Variable(select(seats > 1, 0, _JOBS))
        with repeat() as leave_if:
            leave_if(slot >= _JOBS)
            leave_if(self.jobs[slot, _TAKEN].try_lock())
            slot.set(slot + 1)
        with when(slot >= _JOBS), loop(tasks) as index:
            call(POINTER, task, context, index)
        with when(slot < _JOBS):
            job = self.jobs[slot]
            job[_FUNCTION].store(task)
            job[_CONTEXT].store(context)
            job[_SEATS].release(seats)
            job[_PENDING].release(tasks)
            with loop(seats) as seat:
                start, end = tasks * seat // seats, tasks * (seat + 1) // seats
                self.shares[seat, slot].release(end << 32 | start)
            with loop(seats, start=1) as seat, when(self.occupied[seat].acquire().equals(0)):
                self.summon(frame, seat)
            self.work(slot, constant(0, I64))
            with repeat() as leave_if:
                self.spin(lambda: leave_if(job[_PENDING].acquire().equals(0)))
            job[_TAKEN].release(0)

    def summon(self, frame: Value, seat: Value) -> None:
        with when(self.occupied[seat].try_lock()):
            size = ctypes.sizeof(abi.ThreadPool_Schedule_Args)
            request = stack(I8, size).address
            fields: dict[str, Operand] = {
                "struct_size": size,
                "extension_start": constant(0, I64),
                "ctx": abi.field(frame, abi.CallFrame, "ctx").load(),
                "task": Value(POINTER, "@worker"),
                "data": seat,
            }
            for name, value in fields.items():
                abi.field(request, abi.ThreadPool_Schedule_Args, name).store(value)
            api = abi.field(frame, abi.CallFrame, "api").load()
            # If XLA refuses, the seat stays marked and empty, and the others take its shares.
            call(POINTER, abi.field(api, abi.Api, "XLA_FFI_ThreadPool_Schedule").load(), request)

    def worker(self, seat: Value) -> None:
        deadline = Variable(_now() + _LINGER_NANOSECONDS)

        def look() -> None:
            with loop(_JOBS) as slot, when(_has_task(self.shares[seat, slot].acquire())):
                self.work(slot, seat)
                deadline.set(_now() + _LINGER_NANOSECONDS)

        with repeat() as leave_if:
            self.spin(look)
            leave_if(_now() > deadline)
        self.occupied[seat].release(0)

    def work(self, slot: Value, seat: Value) -> None:
        """The job in `slot` may be replaced at any time, except while a claimed task is pending."""
        job = self.jobs[slot]
        seats = job[_SEATS].acquire()
        with loop(seats) as turn:
            share, finished = self.shares[(seat + turn) % seats, slot], Variable(0)
            with repeat() as leave_if:
                leave_if(~_has_task(share.acquire()))
                claim = share.fetch_add(1)
                leave_if(~_has_task(claim))
                task, context = (job[word].view(POINTER).load() for word in (_FUNCTION, _CONTEXT))
                call(POINTER, task, context, claim & 0xFFFFFFFF)
                finished.set(finished + 1)
            with when(finished > 0):
                job[_PENDING].fetch_add(0 - finished)

    def spin(self, look: Callable[[], None]) -> None:
        """Looks for some microseconds, then offers the core to any thread that waits for it."""
        with loop(_SPINS_PER_YIELD):
            look()
            pause(self.target)
        call(I32, "sched_yield")


def _has_task(share: Value) -> Value:
    return share & 0xFFFFFFFF < share >> 32


def _now() -> Value:
    clock = stack(I64, 2)
    call(I32, "clock_gettime", constant(int(time.CLOCK_MONOTONIC), I32), clock.address)
    return clock[0].load() * 10**9 + clock[1].load()
