"""The accelerators' loading path (threads, conversion on the device) against the serial one."""

import threading

import checkpoints
import jax
import numpy as np
import pytest

from jaxgen.checkpoints import open_checkpoint
from jaxgen_kernels.dispatch import Kernels
from jaxgen_models.assemble import assemble
from jaxgen_models.formats.tensors import DeviceTensors, Roles

KERNELS = Kernels("cpu")


def open_roles(directory, wrap=lambda tensors: tensors):
    checkpoint = open_checkpoint(directory)
    return Roles(checkpoint.config, wrap(checkpoint.tensors()))


@pytest.mark.parametrize(
    ("family", "precision"),
    [("llama", {"bits": 4}), ("qwen2", {"dtype": "bfloat16"}), ("gpt2", {"bits": 8})],
)
def test_threads_load_the_same_model(tmp_path, monkeypatch, family, precision):
    monkeypatch.setattr("jaxgen_models.formats.tensors._MAX_UPLOAD_BYTES", 10_000)
    directory, predictions = checkpoints.write_tiny(tmp_path, family), []
    expected = assemble(open_roles(directory), KERNELS, **precision)
    roles = open_roles(directory, DeviceTensors)
    actual = assemble(roles, KERNELS, **precision, num_threads=3, on_first_layer=predictions.append)
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), actual, expected)
    assert predictions == [jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), actual)]


def test_threads_load_onto_the_callers_default_device(tiny_folder):
    device = jax.devices("cpu")[-1]
    with jax.default_device(device):
        model = assemble(open_roles(tiny_folder, DeviceTensors), KERNELS, num_threads=2)
    assert {array.device for array in jax.tree.leaves(model)} == {device}


def test_a_read_error_propagates_and_ends_the_threads(tiny_folder, monkeypatch):
    roles = open_roles(tiny_folder, DeviceTensors)
    read_matrix = roles.matrix

    def fail_in_layer_one(name, layer_index):
        if layer_index == 1:
            raise OSError("read failed")
        return read_matrix(name, layer_index)

    monkeypatch.setattr(roles, "matrix", fail_in_layer_one)
    with pytest.raises(OSError, match="read failed"):
        assemble(roles, KERNELS, num_threads=2)
    assert not [thread for thread in threading.enumerate() if "jaxgen-load" in thread.name]
