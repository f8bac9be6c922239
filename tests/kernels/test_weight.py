"""Joining and cutting weights, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxgen_kernels.weight import CODE_TYPES, Weight, stack

INPUTS = 80


def random_weight(seed, bits, group=32, *, offsets=False, bias=False, order=None):
    """A weight of host arrays with 6 outputs, and its matrix."""
    rng = np.random.default_rng(seed)
    added = np.float32(rng.normal(size=6)) if bias else None
    if bits is None:
        matrix = np.float32(rng.normal(size=(6, INPUTS)))
        return Weight.dense(matrix, added), matrix
    codes = rng.integers(-(2 ** (bits - 1)), 2 ** (bits - 1), (6, INPUTS), np.int8)
    scales, shifts = np.float16(rng.normal(size=(2, 6, -(-INPUTS // group))))
    of_input, matrix = np.arange(INPUTS) // group, np.empty((6, INPUTS), np.float32)
    stored = codes * np.float32(scales[:, of_input]) + offsets * shifts[:, of_input]
    matrix[:, slice(None) if order is None else order] = stored
    arrays = codes.astype(CODE_TYPES[bits]), scales, shifts if offsets else None, added, order
    return Weight(*arrays, shape=(6, INPUTS), bits=bits, group=group), matrix


def shuffled(seed):
    return np.random.default_rng(seed).permutation(INPUTS).astype(np.int32)


matrix_of = jax.jit(Weight.matrix)


@pytest.mark.parametrize(
    ("first", "second", "bits", "group"),
    [
        ({"bits": 4}, {"bits": 4}, 4, 32),
        ({"bits": 4, "offsets": True}, {"bits": 8, "group": 16}, 8, 16),
        ({"bits": 4, "group": 128}, {"bits": 4, "offsets": True}, 4, 32),
        ({"bits": 4, "order": shuffled(0)}, {"bits": 8, "order": shuffled(0)}, 8, 32),
        ({"bits": 4, "order": shuffled(0)}, {"bits": 4, "order": shuffled(1)}, None, 32),
        ({"bits": 4, "order": shuffled(0)}, {"bits": 4}, None, 32),
        ({"bits": 8}, {"bits": None}, None, 32),
    ],
)
def test_stacking_changes_no_value(first, second, bits, group):
    (a, top), (b, bottom) = random_weight(0, **first), random_weight(1, **second, bias=True)
    joined = stack([a, b], gated=True)
    assert (joined.bits, joined.group, joined.shape, joined.gated) == (bits, group, (12, 80), True)
    np.testing.assert_array_equal(matrix_of(joined), np.concatenate([top, bottom]))
    np.testing.assert_array_equal(joined.bias, np.concatenate([np.zeros(6), b.bias]))


def test_a_stack_stays_on_the_host_and_takes_the_dense_type():
    dense = Weight.dense(np.ones((2, INPUTS), jnp.bfloat16))
    assert isinstance(stack([dense, dense]).values, np.ndarray)
    assert stack([random_weight(0, 4)[0], dense]).values.dtype == jnp.bfloat16


@pytest.mark.parametrize(
    "kind", [{"bits": None}, {"bits": 4, "offsets": True}, {"bits": 8, "order": shuffled(0)}]
)
@pytest.mark.parametrize("columns", [slice(None), slice(32), slice(32, 80)])
def test_a_part_is_that_part_of_the_matrix(kind, columns):
    weight, matrix = random_weight(0, **kind, bias=True)
    part = weight.part(slice(2, 5), columns)
    assert part.shape == matrix[2:5, columns].shape
    np.testing.assert_array_equal(matrix_of(part), matrix[2:5, columns])
    np.testing.assert_array_equal(part.bias, weight.bias[2:5])


def test_a_group_is_never_cut():
    with pytest.raises(ValueError, match="whole groups of 32"):
        random_weight(0, 4)[0].part(columns=slice(40))
