"""With lazy imports, any module may be the first to load."""

import os
import subprocess
import sys

import pytest

IMPORT_EACH_FIRST = """
import importlib, sys
for name in importlib.import_module("jaxgen").__lazy_modules__ + ["jaxgen.cli"]:
    for loaded in [it for it in sys.modules if it.partition(".")[0] == "jaxgen"]:
        del sys.modules[loaded]
    importlib.import_module(name)
jaxgen = importlib.import_module("jaxgen")
assert all(callable(getattr(jaxgen, name)) for name in jaxgen.__all__)
"""


def run_python(source):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", source], env=environment, check=True)


def test_no_import_cycle_depends_on_the_first_module():
    run_python(IMPORT_EACH_FIRST)


@pytest.mark.skipif(sys.version_info < (3, 15), reason="needs lazy imports")
def test_sampling_does_not_import_jax():
    run_python("import sys, jaxgen; jaxgen.Sampling(top_k=5); assert 'jax' not in sys.modules")
