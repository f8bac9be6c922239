import os
import shutil
import tempfile
from pathlib import Path

import checkpoints
import numpy as np
import pytest

# Before JAX starts: the sharding tests need several devices, and parallel workers share one GPU.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def pytest_addoption(parser):
    meaning = "also interpret, lower and compile the kernels of accelerators that are not here"
    parser.addoption("--simulate", action="store_true", help=meaning)
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


@pytest.hookimpl(tryfirst=True)  # before `-m` deselects by marker
def pytest_collection_modifyitems(items):
    for item in items:
        backend = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
        is_for_accelerators = item.path.name.startswith(("test_gpu", "test_tpu", "test_lowering"))
        if getattr(backend, "interpret", is_for_accelerators):
            item.add_marker("simulated")


def pytest_runtest_setup(item):
    import jax

    if item.get_closest_marker("slow") and not item.config.getoption("slow"):
        pytest.skip("needs --slow")
    is_simulated = item.get_closest_marker("simulated") and jax.default_backend() == "cpu"
    if is_simulated and not item.config.getoption("simulate"):
        pytest.skip("needs --simulate")


def pytest_configure(config):
    """One cache of compiled code for all the workers, apart from the user's own."""
    if "JAXGEN_CACHE" not in os.environ:
        folder = os.environ["JAXGEN_CACHE"] = tempfile.mkdtemp(prefix="jaxgen-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


@pytest.fixture(scope="session")
def expected():
    """What transformers computes; support/make_expected.py writes it."""
    return dict(np.load(Path(checkpoints.__file__).with_name("expected.npz")))


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return checkpoints.write_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny(tiny_folder):
    """A random Llama in float32."""
    import jaxgen

    return jaxgen.load(tiny_folder, dtype="float32", kernels="strict")


@pytest.fixture(scope="session")
def tiny_int4(tiny_folder):
    import jaxgen

    return jaxgen.load(tiny_folder, quantize="int4", kernels="strict")


@pytest.fixture
def table(tmp_path):
    """Loads a model that spells out a table of "after this token, these logits"."""
    import jaxgen

    def load(entries, **options):
        return jaxgen.load(checkpoints.write_table(tmp_path, entries, **options), dtype="float32")

    return load


@pytest.fixture
def compilations():
    """A list that gains an entry whenever JAX lowers a program, cached on disk or not."""
    import jax

    lowered = []

    def listen(event, _, **details):
        if event == "/jax/core/compile/jaxpr_to_mlir_module_duration":
            lowered.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield lowered
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture(scope="session")
def published():
    """The folder of published tokenizers."""
    if "JAXGEN_TEST_DATA" not in os.environ:
        pytest.skip("set JAXGEN_TEST_DATA to test on published tokenizers")
    return Path(os.environ["JAXGEN_TEST_DATA"]) / "tokenizers"
