"""What every format's reader offers, and the decoder's weights picked out of it by role."""

import math
from collections.abc import Mapping
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxgen_kernels.weight import Weight, stack
from jaxgen_models.config import Config
from jaxgen_models.families.family import Modules
from jaxgen_models.formats.files import CheckpointError

ALL = slice(None)
_MAX_UPLOAD_BYTES = 32 << 20
"""JAX stages a whole transfer in pinned host memory, which is slow to allocate and never freed."""

_concatenate = jax.jit(jnp.concatenate)


class Tensors(Protocol):
    """Tensors named `MODULE.weight` and `MODULE.bias`, as the decoder means them."""

    @property
    def modules(self) -> Modules: ...

    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]:
        """A matrix is `[outputs, inputs]`."""

    def read(
        self, name: str, rows: slice = ALL, columns: slice = ALL
    ) -> np.ndarray | Array | Weight:
        """A quantized matrix comes as a `Weight` in the reference layout.

        An array may be a view of a file, so whoever keeps it makes a copy.
        """


class DeviceTensors:
    """`tensors`, with dense matrices uploaded as stored, so that they convert on the device.

    Quantized ones stay on the host, where 4-bit arrays can be sliced and concatenated cheaply.
    """

    def __init__(self, tensors: Tensors) -> None:
        self._tensors, self.modules, self.shapes = tensors, tensors.modules, tensors.shapes

    def read(
        self, name: str, rows: slice = ALL, columns: slice = ALL
    ) -> np.ndarray | Array | Weight:
        tensor = self._tensors.read(name, rows, columns)
        if isinstance(tensor, np.ndarray) and tensor.ndim == 2:
            return _upload_matrix(tensor)
        return tensor


def _upload_matrix(matrix: np.ndarray) -> Array:
    chunk_count = math.ceil(matrix.nbytes / _MAX_UPLOAD_BYTES)
    chunks = np.array_split(matrix, max(chunk_count, 1))
    # Waiting releases the staging buffer for the next chunk. Other threads keep the link busy.
    uploaded: list[Array] = [jax.device_put(chunk).block_until_ready() for chunk in chunks]
    return _concatenate(uploaded) if len(uploaded) > 1 else uploaded[0]


class Roles:
    """Opening it checks, before any long read, that the files hold just what `config` implies."""

    def __init__(self, config: Config, tensors: Tensors) -> None:
        self.config, self._tensors = config, tensors
        wanted = {(role, at, "weight"): shape for (role, at), shape in config.shapes.items()}
        for (role, at), shape in config.shapes.items():
            if role in config.biased:
                wanted[role, at, "bias"] = shape[:1]
        self._names = {
            (role, at, kind): [f"{module.format(at)}.{kind}" for module in tensors.modules[role]]
            for role, at, kind in wanted
        }
        known = {name for group in self._names.values() for name in group}
        if unknown := sorted(tensors.shapes.keys() - known):
            raise CheckpointError(
                f"The weights hold {unknown[0]}, which this {config.family} configuration has no "
                "use for. It is another architecture, or the configuration is of other weights."
            )
        self.tied = config.tied_head and self._tie_head()
        for key, group in self._names.items():
            _check_shapes(group, wanted[key], tensors.shapes)

    def array(self, role: str, layer: int | None, kind: str = "weight") -> Any:
        """In float32, a tensor that is never split; None for a bias that the role lacks."""
        names = self._names.get((role, layer, kind))
        if not names:
            return None
        tensor = self._tensors.read(names[0])
        return (tensor.matrix() if isinstance(tensor, Weight) else tensor).astype(np.float32)

    def matrix(
        self, role: str, layer: int | None, rows: slice = ALL, columns: slice = ALL
    ) -> Weight:
        """These rows and columns of the role's modules, once stacked."""
        names, biases = self._names[role, layer, "weight"], self._names.get((role, layer, "bias"))
        sizes = [self._tensors.shapes[name][0] for name in names]
        start, stop, _ = rows.indices(sum(sizes))
        parts = []
        for index, (name, size) in enumerate(zip(names, sizes, strict=True)):
            if max(start, 0) < min(stop, size):
                own = ALL if start <= 0 and stop >= size else slice(max(start, 0), min(stop, size))
                part: Any = self._tensors.read(name, own, columns)
                bias: Any = self._tensors.read(biases[index], own) if biases else None
                weight = part if isinstance(part, Weight) else Weight.dense(part)
                parts.append(weight.replace(bias=None if bias is None else bias.astype(np.float32)))
            start, stop = start - size, stop - size
        return stack(parts, gated=role == "gate_up" and self.config.gated and rows == ALL)

    def _tie_head(self) -> bool:
        ends = ("embedding", None, "weight"), ("head", None, "weight")
        stored = [self._names[end] for end in ends if self._names[end][0] in self._tensors.shapes]
        # Fine-tunes that train the head apart often leave the flag as it was.
        if not stored or (len(stored) == 2 and not self._are_equal(stored[0][0], stored[1][0])):
            return False
        self._names.update(dict.fromkeys(ends, stored[0]))
        return True

    def _are_equal(self, *names: str) -> bool:
        first, second = map(self._tensors.read, names)
        if isinstance(first, Weight) or isinstance(second, Weight):
            return False
        return np.array_equal(first, second)


def _check_shapes(
    group: list[str], wanted: tuple[int, ...], shapes: Mapping[str, tuple[int, ...]]
) -> None:
    for name in group:
        if name not in shapes:
            raise CheckpointError(f"The weights lack {name}. Download the checkpoint again.")
    found = [shapes[name] for name in group]
    same_width = all(shape and shape[1:] == wanted[1:] for shape in found)
    if not same_width or sum(shape[0] for shape in found) != wanted[0]:
        raise CheckpointError(
            f"{' + '.join(group)} has shape {' + '.join(map(str, found))}, but the configuration "
            f"implies {wanted}. The two belong to different models."
        )
