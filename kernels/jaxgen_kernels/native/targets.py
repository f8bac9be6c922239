"""The instruction sets that kernels are compiled for."""

import ctypes
import functools
import os
import sys
from dataclasses import dataclass

import llvmlite.binding as llvm


@dataclass(frozen=True)
class Target:
    name: str
    architecture: str
    features: tuple[str, ...]
    """In LLVM's spelling. Code depends on these alone, not on the model of the processor."""
    lanes: int
    """32-bit numbers in a vector register."""
    registers: int

    def has(self, feature: str) -> bool:
        return feature in self.features

    @property
    def is_arm(self) -> bool:
        return self.architecture == "aarch64"

    @property
    def has_vnni(self) -> bool:
        return self.has("avx512vnni") or self.has("avxvnni")

    @property
    def is_runnable(self) -> bool:
        is_host = _HOST_IS_KNOWN and self.architecture == _HOST
        return is_host and all(map(_host_features().get, self.features))


_HOST = llvm.get_process_triple().split("-")[0].replace("arm64", "aarch64")
_HOST_IS_KNOWN = os.name == "posix" and _HOST in ("x86_64", "aarch64")
_AT_HWCAP, _HWCAP_ASIMDDP = 16, 1 << 20
_AVX2 = ("avx2", "fma", "f16c", "bmi", "bmi2", "popcnt")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")

TARGETS = {
    target.name: target
    for target in (
        Target("avx512", "x86_64", (*_AVX512, "avx512bf16"), lanes=16, registers=32),
        Target("avx512vnni", "x86_64", _AVX512, lanes=16, registers=32),
        Target("avxvnni", "x86_64", (*_AVX2, "avxvnni"), lanes=8, registers=16),
        Target("avx2", "x86_64", _AVX2, lanes=8, registers=16),
        Target("dotprod", "aarch64", ("dotprod",), lanes=4, registers=32),
        Target("generic", _HOST, (), lanes=4, registers=16),
    )
}
"""Best first."""


@functools.cache
def _host_features() -> dict[str, bool]:
    if _HOST == "x86_64":
        return dict(llvm.get_host_cpu_features())
    # LLVM does not report Arm's dot product. Every Mac has it, and Linux gives a flag.
    if sys.platform == "linux":
        return {"dotprod": bool(ctypes.CDLL(None).getauxval(_AT_HWCAP) & _HWCAP_ASIMDDP)}
    return {"dotprod": sys.platform == "darwin"}


def runnable_targets() -> list[str]:
    """Best first. Empty on Windows, and on processors other than x86-64 and Arm64."""
    return [target.name for target in TARGETS.values() if target.is_runnable]


def default_target() -> Target | None:
    name = os.environ.get("JAXGEN_TARGET") or next(iter(runnable_targets()), None)
    return target_named(name) if name else None


def target_named(name: str) -> Target:
    if name not in TARGETS or not TARGETS[name].is_runnable:
        raise ValueError(
            f"This processor cannot run the CPU target {name!r} (JAXGEN_TARGET). "
            f"Use one of: {', '.join(runnable_targets()) or 'the reference kernels'}."
        )
    return TARGETS[name]
