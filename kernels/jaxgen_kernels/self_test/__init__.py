"""Kernel self-tests: each kernel is compared with its reference before a model relies on it."""

import contextlib
import dataclasses
import hashlib
import logging
import threading
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax

import jaxgen_kernels
from jaxgen_kernels.backend import REFERENCE, Backend
from jaxgen_kernels.dispatch import Kernels, get_ranking_backend, reject_ranking_backend
from jaxgen_kernels.folders import cache_folder
from jaxgen_kernels.self_test.attention import AttentionUsage, measure_attention_error
from jaxgen_kernels.self_test.linear import LinearUsage, measure_linear_error
from jaxgen_kernels.self_test.ranking import measure_ranking_error
from jaxgen_kernels.weight import Weight

__all__ = ["AttentionUsage", "KernelError", "KernelSelfTest", "KernelWarning", "LinearUsage"]

_TOLERANCE = 0.05
"""Relative error. Rounding the activations causes about 0.01, a wrong index or a race far more."""

log = logging.getLogger("jaxgen")


class KernelError(RuntimeError):
    """A kernel does not compile, or disagrees with its reference."""


class KernelWarning(RuntimeWarning):
    """A kernel failed its self-test and was replaced by the reference."""


class KernelSelfTest:
    """Runs self-tests and records their results on disk. Thread-safe.

    The records are keyed by the device kind, the JAX version and this package's source. A test
    that passed is skipped from then on; one that failed runs again at every load.

    Args:
        strict: Raise `KernelError` on a failure, instead of issuing a `KernelWarning`.
    """

    def __init__(self, device: Any, *, strict: bool = False) -> None:
        paths = sorted(Path(jaxgen_kernels.__file__).parent.rglob("*.py"))
        sources = [path.read_bytes() for path in paths]
        environment = device.device_kind, device.client.platform_version, jax.__version__, sources
        self._directory = cache_folder(f"self-tests/{_compute_digest(environment)}")
        self._strict = strict
        self._results: dict[str, bool] = {}
        self._reported: set[str] = set()
        self._lock = threading.Lock()

    def get_recorded_failures(self) -> set[str]:
        """The messages of the tests that failed when they last ran."""
        paths = self._directory.glob("*.failed") if self._directory else ()
        return {path.read_text() for path in paths}

    def check_linear(self, weight: Weight, backend: Backend, usage: LinearUsage) -> bool:
        """Whether `weight`, which is in the reference layout, may be packed for `backend`."""
        signature = weight.shape, weight.values.dtype.name, weight.group, weight.gated
        present = [x is not None for x in (weight.offsets, weight.bias, weight.permutation)]
        return backend == REFERENCE or self._run_once(
            f"The {backend} matmul kernel",
            (signature, present, usage),
            partial(measure_linear_error, weight, backend, usage),
        )

    def check_attention(self, kernels: Kernels, usage: AttentionUsage) -> Kernels:
        """Returns `kernels`, with the reference for attention if its kernel fails."""
        has_passed = kernels.attention == REFERENCE or self._run_once(
            f"The {kernels.attention} attention kernel",
            (kernels.activation_dtype, kernels.cache_dtype, usage),
            partial(measure_attention_error, kernels, usage),
        )
        return kernels if has_passed else dataclasses.replace(kernels, attention=REFERENCE)

    def check_ranking(self, vocab_size: int) -> None:
        """If the GPU sampler fails, selects the reference for the rest of this process."""
        backend = get_ranking_backend()
        measure_error = partial(measure_ranking_error, backend, vocab_size)
        name = f"The {backend} sampling kernel"
        if backend != REFERENCE and not self._run_once(name, vocab_size, measure_error):
            reject_ranking_backend(backend)

    def _run_once(self, kernel_name: str, case: object, measure_error: Callable[[], float]) -> bool:
        key = _compute_digest((kernel_name, case))
        if key in self._results:
            return self._results[key]
        if self._directory and (self._directory / f"{key}.passed").exists():
            return True
        if self._is_first_report("start"):
            log.info("Compiling and checking kernels for this machine. This happens once.")
        failure = _describe_failure(kernel_name, measure_error)
        if self._directory:
            with contextlib.suppress(OSError):  # without a record the test runs again
                (self._directory / f"{key}.failed").unlink(missing_ok=True)
                (self._directory / f"{key}.{'failed' if failure else 'passed'}").write_text(failure)
        if failure and self._strict:
            raise KernelError(f"{failure}.")
        if failure and self._is_first_report(kernel_name):
            message = f"{failure}, so jaxgen uses the slower reference."
            warnings.warn(message, KernelWarning, stacklevel=1)
        self._results[key] = not failure
        return not failure

    def _is_first_report(self, subject: str) -> bool:
        with self._lock:
            is_first = subject not in self._reported
            self._reported.add(subject)
        return is_first


def _describe_failure(kernel_name: str, measure_error: Callable[[], float]) -> str:
    """Runs one test. Returns an empty string if it passes."""
    try:
        error = measure_error()
    except Exception as exception:  # compilers raise many types
        cause = str(exception).strip().partition("\n")[0][:200]
        return f"{kernel_name} does not run here ({type(exception).__name__}: {cause})"
    if error <= _TOLERANCE:  # false for NaN
        return ""
    return f"{kernel_name} disagrees with its reference here (relative error {error:.2g})"


def _compute_digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]
