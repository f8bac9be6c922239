"""A kernel that fails its self-test is replaced by the reference."""

import importlib

import jax
import numpy as np
import pytest

import jaxgen
from jaxgen.cli import main
from jaxgen_kernels.backend import REFERENCE
from jaxgen_kernels.dispatch import backend_for, default_device
from jaxgen_kernels.self_test.comparison import compute_relative_error


def scale_result(result):
    return jax.tree.map(lambda array: array * 1.5, result)


def fill_with_nan(result):
    return jax.tree.map(lambda array: array * np.nan, result)


def raise_compiler_error(_):
    raise RuntimeError("out of registers\nsecond line")


def inject_fault(monkeypatch, operation, fault):
    """Applies `fault` to each result of `operation` that the self-test gets from a kernel."""
    module = importlib.import_module(f"jaxgen_kernels.self_test.{operation}")
    entry_point = getattr(module, operation)

    def run_with_fault(x, operand, *arguments, **options):
        result = entry_point(x, operand, *arguments, **options)
        return result if operand.backend == REFERENCE else fault(result)

    monkeypatch.setattr(module, operation, run_with_fault)


@pytest.mark.parametrize(
    ("operation", "fault", "message"),
    [
        ("linear", fill_with_nan, "matmul kernel disagrees"),
        (
            "linear",
            raise_compiler_error,
            r"matmul kernel does not run here \(RuntimeError: out of registers\)",
        ),
        ("attention", scale_result, r"attention kernel disagrees .*\(relative error 0.5\)"),
    ],
)
def test_fallback(tiny_folder, tmp_path, monkeypatch, capsys, operation, fault, message):
    monkeypatch.setenv("JAXGEN_CACHE", str(tmp_path))
    backend = backend_for(default_device())
    inject_fault(monkeypatch, operation, fault)
    with pytest.raises(jaxgen.KernelError, match=message):
        jaxgen.load(tiny_folder, quantize="int4", kernels="strict")
    with pytest.warns(jaxgen.KernelWarning, match=message) as warnings:
        model = jaxgen.load(tiny_folder, quantize="int4").model
    assert len(warnings) == 1
    used = {"linear": model.layers[1].mixer.out.backend, "attention": model.kernels.attention}
    assert used == {"linear": backend, "attention": backend, operation: REFERENCE}
    main(["inspect", "--model", str(tiny_folder)])
    assert "the reference stands in" in capsys.readouterr().out


def test_a_passed_test_is_not_repeated(tiny_int4, tiny_folder, monkeypatch):
    for operation in ("linear", "attention"):
        inject_fault(monkeypatch, operation, raise_compiler_error)
    reloaded = jaxgen.load(tiny_folder, quantize="int4", kernels="strict")
    assert reloaded.model.kernels == tiny_int4.model.kernels


def test_one_wrong_tile_in_a_large_result_is_detected():
    expected = np.random.default_rng(0).normal(size=(8192, 256))
    actual = expected.copy()
    actual[4096:4112, :16] = 0
    assert np.linalg.norm(actual - expected) / np.linalg.norm(expected) < 0.02
    assert compute_relative_error(actual, expected, 16) == pytest.approx(0.25, abs=0.03)
