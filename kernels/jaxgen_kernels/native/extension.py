"""Makes an array longer without writing to the new part, which XLA has no operation for.

The system backs a large allocation with memory only where it is written.
"""

import math
from dataclasses import dataclass

import jax
from jaxtyping import Array, Shaped

from jaxgen_kernels.native.call import Argument, run
from jaxgen_kernels.native.targets import TARGETS, Target
from jaxgen_kernels.native.threads import parallel
from jaxgen_kernels.native.values import I64, POINTER, call, constant


def extended(array: Shaped[Array, "rows *rest"], rows: int) -> Shaped[Array, "more *rest"]:
    """On CPU, `array` and then rows that may hold anything, up to `rows`."""
    longer = jax.ShapeDtypeStruct((max(rows, len(array)), *array.shape[1:]), array.dtype)
    return run(Extension(TARGETS["generic"]), {"old": array}, {"new": longer})["new"]


@dataclass(frozen=True)
class Extension:
    target: Target

    def emit(self, old: Argument, new: Argument) -> None:
        size = math.prod(old.row_shape) * old.element.bits // 8
        with parallel(old.rows) as row:
            call(POINTER, "memcpy", new[row].address, old[row].address, constant(size, I64))
