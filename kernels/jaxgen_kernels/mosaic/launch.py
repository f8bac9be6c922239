"""What a card offers, and how a kernel is launched on it."""

from collections.abc import Callable
from typing import Any

import jax

from jaxgen_kernels.backend import Backend
from jaxgen_kernels.mosaic import plgpu


def is_hopper(backend: Backend) -> bool:
    return backend.target == "sm90"


def processors() -> int:
    """How many multiprocessors to divide work among: an H100's, when there is no card to ask."""
    return getattr(jax.local_devices()[0], "core_count", 132)


def shared_bytes(backend: Backend) -> int:
    """The shared memory that one block can have, less a margin for barriers and alignment."""
    kibibytes = {"sm80": 163, "sm87": 163, "sm90": 227, "sm100": 227, "sm103": 227}
    return (kibibytes.get(backend.target, 99) - 8) << 10


def kernel(
    body: Callable[..., None],
    backend: Backend,
    name: str,
    grid: dict[str, int],
    out_type: Any,
    scratch: Any = (),
    warpgroups: int | None = 1,
    cluster: dict[str, int] | None = None,
) -> Any:
    """`plgpu.kernel` without automatic barriers. With `cluster`, `grid` counts clusters.

    `warpgroups=None` is one warpgroup with no named axis, which whole-array reductions require.
    """
    cluster = cluster or {}
    parameters = plgpu.CompilerParams(
        lowering_semantics=plgpu.LoweringSemantics.Lane,
        approx_math=True,
        unsafe_no_auto_barriers=True,
    )
    return plgpu.kernel(
        body,
        kernel_name=name,
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        cluster=tuple(cluster.values()),
        cluster_names=tuple(cluster),
        out_type=out_type,
        scratch_types=scratch,
        num_threads=warpgroups,
        thread_name=None if warpgroups is None else "warpgroup",
        compiler_params=parameters,
        interpret=plgpu.InterpretGPUParams() if backend.interpret else None,
    )
