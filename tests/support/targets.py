"""The CPU targets that this machine runs, as test parameters."""

import pytest

from jaxgen_kernels.native.targets import runnable_targets


def cpu_targets(make=str):
    """One that differs from another by a single instruction is slow, unless it is the default."""
    names = runnable_targets()
    variants = [name for name in names[1:] if name.endswith("vnni")]
    marks = {name: [pytest.mark.slow] * (name in variants) for name in names}
    return [pytest.param(make(name), marks=marks[name]) for name in names]
