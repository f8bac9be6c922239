"""Every back end that this machine can run takes the same tests."""

import jax
import pytest
from targets import cpu_targets

from jaxgen_kernels.backend import REFERENCE, Backend


def backends():
    device = jax.devices()[0]
    if device.platform == "gpu":
        # The `mma` kernels of older cards run on newer ones too.
        own = "sm" + device.compute_capability.replace(".", "")
        return [REFERENCE, *(Backend("gpu", target) for target in sorted({own, "sm80"}))]
    if device.platform == "tpu":
        return [REFERENCE, Backend("tpu", device.device_kind)]
    found = [REFERENCE, *cpu_targets(lambda name: Backend("cpu", name))]
    if jax.__version_info__ >= (0, 12, 2):  # older interpreters lack what the kernels use
        found += [Backend("gpu", "sm90", interpret=True)]
        found += [Backend("tpu", "TPU v5 lite", interpret=True)]
    return found


@pytest.fixture(params=backends(), ids=lambda backend: f"{backend.name}_{backend.target}")
def backend(request):
    return request.param
