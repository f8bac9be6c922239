"""The error metric of the self-tests, and the largest step that they cover."""

from typing import Any

import numpy as np
from jaxtyping import Shaped

MAX_NUM_SEQS, MAX_NUM_TOKENS = 2048, 8192


def compute_relative_error(
    actual: Shaped[Any, "rows *columns"], expected: Shaped[Any, "rows *columns"], block_rows: int
) -> float:
    """The largest relative error of any `block_rows` consecutive rows; NaN if `actual` has one.

    A norm of the whole array would hide one wrong tile among thousands. A block whose norm is
    below the average is compared with the average, since its rounding error is no smaller.
    """

    def sum_squares(array: np.ndarray) -> np.ndarray:
        row_sums = np.square(array).reshape(len(array), -1).sum(1)
        return np.bincount(np.arange(len(array)) // block_rows, row_sums)

    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    norms = sum_squares(expected)
    ratios = sum_squares(actual - expected) / (np.maximum(norms, norms.mean()) + 1e-60)
    return float(np.sqrt(np.max(ratios)))
