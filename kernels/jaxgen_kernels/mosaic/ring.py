"""A pipeline of copies into a ring buffer, which all the consumer warpgroups of a block read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Flag, auto
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array

from jaxgen_kernels.backend import Backend
from jaxgen_kernels.mosaic import plgpu
from jaxgen_kernels.mosaic.barriers import Barriers
from jaxgen_kernels.mosaic.copies import size_of
from jaxgen_kernels.mosaic.launch import is_hopper
from jaxgen_kernels.mosaic.ptx import Ref, is_first_thread, ptx

Copies = Callable[[Array, Array], Sequence[Any]]
"""Given a step and its slot in the ring, the copies that fill the slot. See `copies.py`."""

Release = Callable[[Array], None]
"""Marks a step, which may be -1, as consumed by this warpgroup."""


class Role(Flag):
    PRODUCER = auto()
    CONSUMER = auto()


def specialize_warpgroups(
    consumers: int, has_producer: bool, producer_registers: int, run: Callable[[Role], None]
) -> None:
    """Call `run` in every warpgroup. A dedicated producer follows the consumers."""
    if not has_producer:
        run(Role.PRODUCER | Role.CONSUMER)
        return
    is_consumer = lax.axis_index("warpgroup") < consumers

    @pl.when(is_consumer)
    def _() -> None:
        if consumers == 2:  # three warpgroups start with 168 registers each
            plgpu.set_max_registers((3 * 168 - producer_registers) // 2, action="increase")
        run(Role.CONSUMER)

    @pl.when(~is_consumer)
    def _() -> None:
        if consumers == 2:
            plgpu.set_max_registers(producer_registers, action="decrease")
        run(Role.PRODUCER)


@dataclass(frozen=True)
class Ring:
    """A consumer must `wait` for each step in order, and later release it.

    On Hopper one thread issues the copies, and stalls on each. So with several consumers, a
    dedicated producer warpgroup does that, and gives its spare registers to the others.
    """

    backend: Backend
    slots: int
    consumers: int
    filled: Barriers
    freed: Barriers
    is_synchronous: bool
    """Whether one whole warpgroup makes the copies, through its registers."""

    @staticmethod
    def warpgroups(backend: Backend, consumers: int) -> int:
        """How many a block that calls `run` must have."""
        return consumers + (is_hopper(backend) and consumers > 1)

    @staticmethod
    def scratch(backend: Backend, slots: int, consumers: int) -> Any:
        return Barriers.scratch(backend, slots, 1), Barriers.scratch(backend, slots, consumers)

    @classmethod
    def create(
        cls, backend: Backend, scratch: Sequence[Ref], consumers: int, is_synchronous: bool = False
    ) -> "Ring":
        filled, freed = (Barriers(backend, ref) for ref in scratch)
        filled.initialize(4 if is_synchronous else 1 if is_hopper(backend) else 128 * consumers)
        freed.initialize(4 * consumers)
        return cls(backend, filled.ref.shape[0], consumers, filled, freed, is_synchronous)

    def wait(self, step: Array | int) -> Array:
        """Return the slot that holds this step's data, once it has arrived."""
        slot = lax.rem(step, self.slots)
        self.filled.wait(slot, lax.div(step, self.slots))
        return slot

    def release(self, step: Array) -> None:
        self.freed.arrive(lax.rem(step, self.slots))

    def run(self, steps: Array, copies: Copies, consume: Callable[[Release], None]) -> None:
        """Keep the ring filled for a kernel's `steps`, and call `consume` in each consumer."""
        has_producer = self.warpgroups(self.backend, self.consumers) > self.consumers
        run_role = partial(self.run_range, 0, steps, copies, consume)
        specialize_warpgroups(self.consumers, has_producer, 40, run_role)

    def run_range(
        self,
        first: Array | int,
        count: Array | int,
        copies: Copies,
        consume: Callable[[Release], None],
        role: Role,
    ) -> None:
        """This warpgroup's part of `count` steps. `copies` and `Release` count from `first`."""
        has_both_roles = role == Role.PRODUCER | Role.CONSUMER

        def produce(offset: Array) -> None:
            step = first + offset
            slot, phase = lax.rem(step, self.slots), lax.div(step, self.slots)
            pl.when(phase > 0)(lambda: self.freed.wait(slot, phase - 1))
            self._fill(slot, copies(offset, slot))

        def release(offset: Array) -> None:
            @pl.when(offset >= 0)
            def _() -> None:
                self.release(first + offset)
                if has_both_roles:
                    refills = self._issues_copies() & (offset + self.slots < count)
                    pl.when(refills)(lambda: produce(offset + self.slots))

        if Role.PRODUCER in role:
            end = jnp.minimum(count, self.slots) if has_both_roles else count
            pl.when(self._issues_copies())(lambda: pl.loop(0, end)(produce))
        if Role.CONSUMER in role:
            consume(release)

    def _issues_copies(self) -> Array | bool:
        if self.backend.interpret or self.is_synchronous or not is_hopper(self.backend):
            return True
        return is_first_thread()

    def _fill(self, slot: Array, copies: Sequence[Any]) -> None:
        barrier = self.filled.ref.at[slot]
        if self.backend.interpret:
            for copy in copies:
                copy.plainly()
            plgpu.commit_smem()
            self.filled.arrive(slot)
        elif self.is_synchronous:
            for copy in copies:
                copy.through_registers()
            if is_hopper(self.backend):
                ptx("fence.proxy.async.shared::cta;")
            self.filled.arrive(slot)
        elif is_hopper(self.backend):
            self.filled.expect(slot, sum(size_of(copy.target) for copy in copies))
            for copy in copies:
                copy.in_bulk(barrier)
        else:
            for copy in copies:
                copy.by_threads(128 * self.consumers)
            ptx("cp.async.mbarrier.arrive.noinc.shared.b64 [$0];", barrier)
