"""How long the accelerator was busy, from a profiler trace."""

import re
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax

_DEVICE_PLANE = re.compile(r"/device:(GPU|TPU):\d+")
_EXECUTION_LINE = re.compile(r"Stream #.*|XLA Ops")
"""A GPU's streams, or a TPU's operations. Other lines are derived, and span the gaps."""


def run_traced[Result](function: Callable[[], Result]) -> tuple[Result, float | None]:
    """Returns the result, and the mean busy seconds of the devices that ran anything, if any."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = options.host_tracer_level = 0
    options.enable_hlo_proto = False
    with tempfile.TemporaryDirectory() as directory:
        with jax.profiler.trace(directory, profiler_options=options):
            result = function()
        (path,) = Path(directory).rglob("*.xplane.pb")
        return result, compute_busy_seconds(jax.profiler.ProfileData.from_file(str(path)))


def compute_busy_seconds(profile: Any) -> float | None:
    busy_nanoseconds = [
        _compute_union_length(
            (event.start_ns, event.end_ns)
            for line in plane.lines
            if _EXECUTION_LINE.fullmatch(line.name)
            for event in line.events
        )
        for plane in profile.planes
        if _DEVICE_PLANE.fullmatch(plane.name)
    ]
    used = [nanoseconds for nanoseconds in busy_nanoseconds if nanoseconds]
    return sum(used) / len(used) / 1e9 if used else None


def _compute_union_length(intervals: Iterable[tuple[float, float]]) -> float:
    """Kernels overlap across streams, and under programmatic dependent launch."""
    length, covered_until = 0.0, float("-inf")
    for start, end in sorted(intervals):
        length += max(0.0, end - max(start, covered_until))
        covered_until = max(covered_until, end)
    return length
