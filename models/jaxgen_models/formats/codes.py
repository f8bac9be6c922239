"""What the readers of int4 files share: codes two to a byte, and reading part of a matrix."""

from collections.abc import Callable

import numpy as np
from jaxtyping import UInt8

from jaxgen_kernels.weight import Weight
from jaxgen_models.formats.tensors import ALL


def nibbles(packed: UInt8[np.ndarray, "*lead bytes"]) -> UInt8[np.ndarray, "*lead 2*bytes"]:
    """Each byte's low half, then its high half."""
    pairs = packed.astype("<u2", order="C")
    pairs |= pairs << 4
    pairs &= 0x0F0F
    return pairs.view(np.uint8)


def read_columns(
    read: Callable[[slice, slice], Weight], columns: slice, inputs: int, group: int, permuted: bool
) -> Weight:
    """`columns` of a quantized matrix, of which `read(inputs, groups)` gives only whole groups."""
    start, stop, _ = columns.indices(inputs)
    first, last = (0, inputs) if permuted else (start - start % group, stop + -stop % group)
    weight = read(slice(first, min(last, inputs)), slice(first // group, -(-last // group)))
    return weight if columns == ALL else weight.part(ALL, slice(start - first, stop - first))
