import jax
import numpy as np
import pytest

from jaxgen_kernels.normalize import normalize
from jaxgen_kernels.stages import LayerNorm, Norm


@pytest.mark.parametrize("width", [7, 40, 768])
@pytest.mark.parametrize("centred", [False, True])
def test_against_float64(width, centred):
    rng = np.random.default_rng(0)
    x, (scale, bias) = (
        rng.normal(30, 2, (33, width)).astype("f"),
        rng.normal(size=(2, width)).astype("f"),
    )
    norm = LayerNorm(scale, bias, 0.1) if centred else Norm(scale, 0.1)
    wide = x.astype("d") - centred * x.astype("d").mean(1, keepdims=True)
    expected = wide / np.sqrt(np.mean(wide**2, 1, keepdims=True) + 0.1) * scale + centred * bias
    np.testing.assert_allclose(normalize(x, norm), expected, 1e-4, 1e-4)
    np.testing.assert_allclose(norm(x), expected, 1e-4, 1e-4)
    if jax.default_backend() == "cpu":
        np.testing.assert_array_equal(normalize(x[5:6], norm), normalize(x, norm)[5:6])
