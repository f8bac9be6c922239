"""What the CPU kernels stand on: XLA's structures, targets, numerics, the cache and the process."""

import ctypes
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from targets import cpu_targets

from jaxgen_kernels import ranking
from jaxgen_kernels.attention import attention
from jaxgen_kernels.attention.cpu_kernel import Attention
from jaxgen_kernels.backend import Backend
from jaxgen_kernels.batch import Batch
from jaxgen_kernels.dispatch import backend_for
from jaxgen_kernels.linear import linear
from jaxgen_kernels.linear.cpu_kernel import Linear
from jaxgen_kernels.linear.cpu_products import product_for
from jaxgen_kernels.native import abi, call, compiler, functions, primitives, threads
from jaxgen_kernels.native.control import loop
from jaxgen_kernels.native.multiplier import Multiplier
from jaxgen_kernels.native.targets import TARGETS, Target, runnable_targets
from jaxgen_kernels.native.values import F16, F32, I8, I32
from jaxgen_kernels.pages import empty_pages
from jaxgen_kernels.weight import CODE_TYPES, Weight

pytestmark = pytest.mark.skipif(
    jax.default_backend() != "cpu" or not runnable_targets(), reason="needs the CPU kernels"
)
STRUCTURES = {
    name: kind
    for name, kind in vars(abi).items()
    if isinstance(kind, type) and kind.__module__ == abi.__name__
}


def declared_structure(name):
    """`XLA_FFI_name` as the header declares it, laid out by ctypes."""
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    header = re.sub("//.*", "", header).replace("InternalExtension", "Extension_Base")
    header = re.sub(r"_XLA_FFI_API_STRUCT_FIELD\((\w+)\);", r"\1* \1;", header)
    enums = re.findall(r"typedef enum \{[^}]*\} (\w+);", header.replace("_Base_Type", "_Type"))
    plain = {"size_t": ctypes.c_size_t, "int64_t": ctypes.c_int64, "int": ctypes.c_int}
    plain |= dict.fromkeys(enums, ctypes.c_int)
    body = re.search(rf"struct XLA_FFI_{name} \{{([^}}]*)\}}", header)[1]

    def fields():
        """As far as the first of a type that the kernels never reach."""
        for kind, field in re.findall(r"(\w+\**) (\w+);", body.replace("_Base_Type", "_Type")):
            if kind.endswith("*") or kind in plain:
                yield field, plain.get(kind, ctypes.c_void_p)
            elif kind.removeprefix("XLA_FFI_") in STRUCTURES:
                yield field, declared_structure(kind.removeprefix("XLA_FFI_"))
            else:
                return

    return type(name, (ctypes.Structure,), {"_fields_": list(fields())})


@pytest.mark.parametrize("name", STRUCTURES)
def test_structures_match_the_header(name):
    declared = declared_structure(name)
    for field, _ in STRUCTURES[name]._fields_:
        if not field.startswith("_"):
            ours, theirs = getattr(STRUCTURES[name], field), getattr(declared, field)
            assert (ours.offset, ours.size) == (theirs.offset, theirs.size), field


def test_constants_match_the_header():
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    major, minor = map(int, re.findall(r"#define XLA_FFI_API_M..OR (\d+)", header))
    assert (major, 0) <= abi.API_VERSION <= (major, minor)
    assert f"XLA_FFI_Extension_Metadata = {abi.METADATA_EXTENSION}," in header


@pytest.mark.parametrize(("bits", "levels"), [(4, None), (8, None), (8, (-100, 3, 100))])
@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        ("avx512", "vpdpbusd"),
        ("avxvnni", "{vex}\tvpdpbusd"),
        ("avx2", "vpmaddubsw"),
        ("dotprod", "sdot"),
    ],
)
def test_each_target_compiles_to_its_dot_instruction(target, instruction, bits, levels):
    product = product_for(Weight(None, shape=(64, 64), bits=bits, levels=levels), TARGETS[target])
    operands = (
        ("x", F32, (64,)),
        ("values", I8, (2 * product.steps, product.columns, 4)),
        ("scales", F16, (2, product.columns)),
    )
    results = ("y", F32, (64,)), ("prepared", I8, (product.prepared_bytes,))
    text = call.program(Linear(product, None, None, False), operands, results)
    assert f"\t{instruction}" in compiler.assembly(text, TARGETS[target])


@pytest.mark.parametrize("target", runnable_targets())
@pytest.mark.parametrize("bits", [4, 8])
def test_extreme_codes_do_not_saturate(target, bits):
    limit = 2 ** (bits - 1)
    codes = np.int8([[-limit] * 64, [limit - 1] * 64])
    scales = np.ones((2, 2), np.float16)
    weight = Weight(codes.astype(CODE_TYPES[bits]), scales, shape=(2, 64), bits=bits)
    x = np.float32([[127] * 64, [-127] * 64])
    y = linear(x, weight.packed(Backend("cpu", target)))
    np.testing.assert_allclose(y, x @ codes.T, rtol=1e-6)


@pytest.mark.parametrize(
    ("target", "dtype", "instruction"),
    [
        ("avx512", "int8", r"vpdpwssd\t.*zmm"),
        ("avxvnni", "int8", r"vpdpwssd\t.*ymm"),
        ("avx2", "int8", "vpmaddwd"),
        ("dotprod", "int8", "sm(ull|lal)"),
        ("avx512", "float8_e4m3fn", r"vcvtph2ps\t.*zmm"),
        ("dotprod", "float8_e4m3fn", "fcvtl"),
    ],
)
def test_quantized_attention_compiles_for_each_target(target, dtype, instruction):
    cache = ("cache", I8, (2, 2, 128 + 64 * 64))
    indices = [(name, I32, ()) for name in ("starts", "rows", "positions")]
    operands = ("qkv", F32, (8, 64)), *indices, ("page_table", I32, (4,)), cache
    kernel = Attention(TARGETS[target], 0.1, None, None, None, True, dtype)
    text = call.program(kernel, operands, (("y", F32, (4, 64)), cache))
    assert re.search(instruction, compiler.assembly(text, TARGETS[target]))


@pytest.mark.parametrize("target", runnable_targets())
@pytest.mark.parametrize("dim", [512, 576])
def test_int8_scores_do_not_overflow(target, dim):
    """The first key equals the second query, so its score is the largest possible."""
    batch = Batch.of(jnp.array([0]), jnp.array([2]), jnp.array([[0]]), 2)
    qkv = np.repeat(np.float32([[1, 1, 3], [1, 0, 5]]), dim, axis=1)
    y, _ = attention(qkv, empty_pages(1, 1, dim, "int8", Backend("cpu", target)), batch, scale=1)
    np.testing.assert_allclose(y, 3, rtol=1e-2)


def test_the_environment_chooses_a_target(monkeypatch):
    monkeypatch.setenv("JAXGEN_TARGET", "generic")
    assert backend_for(jax.devices()[0]) == Backend("cpu", "generic")
    monkeypatch.setenv("JAXGEN_TARGET", "mmx")
    with pytest.raises(ValueError, match=r"JAXGEN_TARGET.*generic"):
        backend_for(jax.devices()[0])


@pytest.mark.parametrize(("dim", "rows"), [(80, 4), (96, 6)])
def test_attention_keeps_its_sums_in_vectors(dim, rows):
    def emit(out, left, right):
        Multiplier(target, (rows,))(out, left, out.rows, right, (0, right.rows))

    target = TARGETS["avx512"]
    arrays = ("left", F32, (64,)), ("right", F16, (dim,))
    text = call.program(SimpleNamespace(emit=emit), arrays, (("out", F32, (dim,)),))
    assert not re.search(r"vmovss|vinsertps|vfmadd...ss", compiler.assembly(text, target))


@dataclass(frozen=True)
class Elementwise:
    target: Target
    function: object

    def emit(self, x, y):
        with loop(x.rows, step=16) as start:
            wide = self.function(self.target, primitives.widen(self.target, x[start].load(16)))
            y[start].store(primitives.narrow(self.target, wide, y.element))


def elementwise(target, x, dtype, function=lambda _, x: x):
    results = {"y": jax.ShapeDtypeStruct(x.shape, dtype)}
    return np.asarray(call.run(Elementwise(TARGETS[target], function), {"x": x}, results)["y"])


@pytest.mark.parametrize("target", cpu_targets())
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_every_16_bit_float_converts_and_rounds_to_even(target, dtype):
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    wide = every.astype(np.float32)
    np.testing.assert_array_equal(elementwise(target, every, np.float32), wide)

    halfway = np.float32((np.float64(wide) + np.roll(wide, 1)) / 2)
    x = np.concatenate([wide, halfway, np.nextafter(halfway, 0), halfway * np.float32(1.00001)])
    expected = (np.clip(x, -65504, 65504) if dtype == jnp.float16 else x).astype(dtype)
    np.testing.assert_array_equal(np.float32(elementwise(target, x, dtype)), np.float32(expected))


@pytest.mark.parametrize("target", cpu_targets())
def test_exp2(target):
    x = np.linspace(-125, 127, 16_000, dtype=np.float32)
    x[:4] = 0, -127, -np.inf, np.nan
    y = elementwise(target, x, np.float32, functions.exp2)
    np.testing.assert_array_equal(y[:4], [1, 0, 0, np.nan])
    np.testing.assert_allclose(y[4:], np.exp2(np.float64(x[4:])), rtol=3e-7)


def test_bad_input_is_refused_before_a_kernel_runs():
    weight = Weight.dense(np.ones((8, 16), np.float32))
    backend = Backend("cpu", "generic")
    with pytest.raises(ValueError, match=r"Use one of: .*generic"):
        weight.packed(Backend("cpu", "vax"))
    with pytest.raises(ValueError, match=r"shape \(1, 16\), not \(1, 12\)"):
        linear(np.ones((1, 12), np.float32), weight.packed(backend))
    batch = Batch.of(*map(jnp.array, ([0], [1], [[0]])), 1)
    with pytest.raises(ValueError, match="qkv must have the shape"):
        attention(np.ones((1, 50)), empty_pages(1, 1, 16, "float16", backend), batch, scale=1)
    with pytest.raises(ValueError, match="from 1 to"):
        threads.set_count(0)


def test_the_cache_is_used_and_mended(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXGEN_CACHE", str(tmp_path))
    target = TARGETS["generic"]
    text = threads.program(target)
    code = compiler.object_code(text, target)
    (file,) = (tmp_path / "kernels").iterdir()
    sound, inode = file.read_bytes(), file.stat().st_ino
    assert compiler.object_code(text, target) == code
    assert file.stat().st_ino == inode

    for damaged in b"", sound[:-40], sound[:99] + bytes([sound[99] ^ 1]) + sound[100:]:
        file.write_bytes(damaged)
        assert compiler.object_code(text, target) == code
        assert file.read_bytes() == sound

    file.unlink()
    file.mkdir()  # can be neither read nor replaced
    assert compiler.object_code(text, target) == code
    (tmp_path / "file").touch()
    monkeypatch.setenv("JAXGEN_CACHE", str(tmp_path / "file"))
    assert compiler.object_code(text, target) == code


CHILD = """
import re, time, jax, numpy as np
from jaxgen_kernels import ranking
from jaxgen_kernels.native import threads

logits = np.zeros((8, 6400), np.float32)
print(re.search(r"jaxgen_summarize_\\w+", ranking.summarize.lower(logits).as_text())[0])
print(threads.count())
jax.block_until_ready(ranking.summarize(logits))
used = time.process_time()
time.sleep(0.3)
print(time.process_time() - used < 0.1)
jax.block_until_ready(ranking.summarize(logits))  # and exit while workers linger
"""


def test_another_process_has_the_same_names_idles_and_exits_cleanly():
    environment = os.environ | {"JAXGEN_THREADS": "3", "PYTHONPATH": os.pathsep.join(sys.path)}
    output = subprocess.check_output([sys.executable, "-c", CHILD], env=environment, timeout=120)
    name, count, is_idle = output.decode().split()
    assert name in ranking.summarize.lower(np.zeros((3, 6400), np.float32)).as_text()
    assert name not in ranking.summarize.lower(np.zeros((3, 640), np.float32)).as_text()
    assert (count, is_idle) == ("3", "True")


@pytest.mark.parametrize("target", cpu_targets())
def test_e4m3_conversions_match_ml_dtypes(target):
    """Every finite value, the ties between them, and the float32 neighbours of both."""

    def convert_round_trip(target, x):
        decoded = primitives.decode_e4m3(target, primitives.encode_e4m3(x))
        return decoded * primitives.E4M3_DECODE_FACTOR

    values = np.float32(np.arange(127, dtype=np.uint8).view(jnp.float8_e4m3fn))
    points = np.concatenate([values, (values[1:] + values[:-1]) / 2])
    points = np.concatenate([points, np.nextafter(points, 0), np.nextafter(points, 448)])
    x = np.resize(np.concatenate([points, -points]), 1536)
    actual = elementwise(target, x, np.float32, convert_round_trip)
    np.testing.assert_array_equal(actual, np.float32(x.astype(jnp.float8_e4m3fn)))
