"""Barriers in shared memory.

Pallas's own make every CUDA thread arrive, once per copy, and inline code cannot reach them. They
serve in the interpreter, where they let it find races.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array

from jaxgen_kernels.backend import Backend
from jaxgen_kernels.mosaic import plgpu
from jaxgen_kernels.mosaic.launch import is_hopper
from jaxgen_kernels.mosaic.ptx import Ref, ptx, thread_index


def warp_barrier(backend: Backend) -> None:
    if not backend.interpret:
        ptx("bar.warp.sync -1;")


def meeting_point(backend: Backend, warpgroups: int) -> Any:
    """Scratch for `meet` and `take_turns`, which only the interpreter needs."""
    return Barriers.scratch(backend, 1, warpgroups) if backend.interpret else None


def meet(point: Ref | None) -> None:
    """Waits for the whole block."""
    if point is None:
        ptx("bar.sync 0;")
    else:
        plgpu.barrier_arrive(point)
        plgpu.barrier_wait(point)


def take_turns(point: Ref | None, warpgroups: int, write: Callable[[], None]) -> None:
    """For warpgroups that `scatter` to the same array, which in the interpreter would race."""
    if point is None:
        write()
        return

    @pl.loop(0, warpgroups)
    def _(turn: Array) -> None:
        pl.when(lax.axis_index("warpgroup") == turn)(write)
        meet(point)


@dataclass(frozen=True)
class Barriers:
    backend: Backend
    ref: Ref

    @staticmethod
    def scratch(backend: Backend, count: int, warpgroups: int) -> Any:
        """Memory for `count` barriers, at each of which this many warpgroups arrive."""
        if backend.interpret:
            return plgpu.Barrier(num_arrivals=warpgroups, num_barriers=count)
        return plgpu.SMEM((count, 2), jnp.int32)

    def initialize(self, arrivals: int) -> None:
        """Sets how many CUDA threads arrive in each phase, and tells the whole block."""
        if self.backend.interpret:
            return

        @pl.when(thread_index() == 0)
        def _() -> None:
            for index in range(self.ref.shape[0]):
                ptx(f"mbarrier.init.shared.b64 [$0], {arrivals};", self.ref.at[index])
            if is_hopper(self.backend):
                ptx("fence.mbarrier_init.release.cluster;")

        ptx("bar.sync 0;")

    def arrive(self, index: Array | int) -> None:
        """One thread of each warp arrives."""
        if self.backend.interpret:
            plgpu.barrier_arrive(self.ref.at[index])
        else:
            text = "bar.warp.sync -1; @$1 mbarrier.arrive.shared.b64 _, [$0];"
            ptx(text, self.ref.at[index], thread_index() & 31 == 0)

    def expect(self, index: Array | int, size: int) -> None:
        """Arrives, and holds the phase open until `size` bytes have been delivered."""
        ptx(f"mbarrier.arrive.expect_tx.shared.b64 _, [$0], {size};", self.ref.at[index])

    def wait(self, index: Array | int, phase: Array | int) -> None:
        """Phases count from 0, and each must be awaited in turn."""
        if self.backend.interpret:
            plgpu.barrier_wait(self.ref.at[index])
            return
        poll = "try_wait" if is_hopper(self.backend) else "test_wait"
        test = f"mbarrier.{poll}.parity.shared.b64 p, [$0], $1;"
        ptx(f"{{ .reg .pred p; again: {test} @!p bra again; }}", self.ref.at[index], phase & 1)
