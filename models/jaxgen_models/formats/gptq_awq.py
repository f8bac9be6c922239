"""GPTQ and AWQ: safetensors in which a matrix is `(qweight - qzeros) * scales`, group by group.

Eight 4-bit codes share an int32. Each module has

    qweight   GPTQ: [inputs / 8, outputs]    AWQ: [inputs, outputs / 8]
    qzeros    [groups, outputs / 8]
    scales    [groups, outputs]
    g_idx     GPTQ: [inputs], each input's group
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Int, UInt8, UInt32

from jaxgen_kernels.weight import Weight
from jaxgen_models.config import Config
from jaxgen_models.formats.codes import nibbles, read_columns
from jaxgen_models.formats.files import FORMATS, CheckpointError
from jaxgen_models.formats.tensors import ALL, Tensors

_LAYOUTS = {"gptq": ("gptq", "gptq_v2"), "awq": ("gemm",)}
"""By method. The first is the default."""
_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)
"""The place in a word of each of its eight outputs."""
_PARTS = ("qweight", "qzeros", "scales", "g_idx")
_IDLE = {"pack_dtype": "int32", "is_marlin_format": False, "rotation": None}


@dataclass(frozen=True)
class Packing:
    layout: str
    group: int
    """-1 for one group of all the inputs."""

    @staticmethod
    def of(settings: Mapping[str, Any]) -> "Packing | None":
        """From `config.json`. What it cannot read it refuses by name."""
        if not (stated := dict(settings.get("quantization_config") or {})):
            return None

        def refusal(what: str) -> ValueError:
            return ValueError(f"quantization_config with {what} is not implemented. {FORMATS}")

        method = str(stated.get("quant_method")).lower()
        if method not in _LAYOUTS:
            raise refusal(f"the method {method}")
        named = (stated.get(key) for key in ("checkpoint_format", "version", "format"))
        layout = str(next(filter(None, named), _LAYOUTS[method][0])).lower()
        if layout not in _LAYOUTS[method] or stated.get("backend") == "llm-awq":
            raise refusal(f"the layout {layout if layout != 'gemm' else 'llm-awq'}")
        if (bits := stated.get("bits", 4)) != 4:
            raise refusal(f"{bits} bits")
        group = stated.get("group_size", 128)
        if type(group) is not int or (group != -1 and (group < 1 or group % 16)):
            raise refusal(f"group_size={group!r}")
        for key, idle in _IDLE.items():
            if stated.get(key) not in (None, idle):
                raise refusal(f"{key}={stated[key]!r}")
        # A pattern that begins with "-:" only leaves modules as floats.
        if any(not pattern.startswith("-:") for pattern in stated.get("dynamic") or ()):
            raise refusal("dynamic settings for single modules")
        return Packing(layout, group)


class PackedTensors:
    """`stored`, with each packed module as one `.weight`. Its codes and scales are unchanged."""

    def __init__(self, stored: Tensors, packing: Packing, config: Config) -> None:
        self._stored, self._packing, self.modules = stored, packing, stored.modules
        self._is_awq = packing.layout in _LAYOUTS["awq"]
        self.shapes = dict(stored.shapes)
        biased = {
            module.format(layer)
            for role, layer in config.shapes
            if role in config.biased
            for module in self.modules[role]
        }
        for module in [
            it.removesuffix(".qweight") for it in self.shapes if it.endswith(".qweight")
        ]:
            self.shapes[f"{module}.weight"] = self._checked_shape(module)
            for part in _PARTS:
                self.shapes.pop(f"{module}.{part}", None)
            # Older programs gave every module a bias of zeros.
            is_spare = f"{module}.bias" in self.shapes and module not in biased
            if is_spare and not self._read(module, "bias").any():
                del self.shapes[f"{module}.bias"]

    def read(self, name: str, rows: slice = ALL, columns: slice = ALL) -> Any:
        module = name.removesuffix(".weight")
        if f"{module}.qweight" not in self._stored.shapes:
            return self._stored.read(name, rows, columns)
        outputs, inputs = self.shapes[name]
        rows, span = slice(*rows.indices(outputs)), self._span(inputs)
        group = 128 if span >= inputs else math.gcd(span, 128)
        # These are small. They are read whole so that every slice comes out in the same form.
        order, zeros = self._order(module, inputs), self._zeros(module)
        scales = self._read(module, "scales").astype(np.float32)
        with np.errstate(over="ignore"):
            factors = np.stack([scales, (8 - zeros.astype(np.int8)) * scales]).astype(np.float16)
        if not np.isfinite(factors).all():
            raise _damaged(module, "has scales that are not finite in float16")
        factors = factors[: 1 + (zeros != 8).any(), np.arange(0, inputs, group) // span]

        def read(wanted: slice, groups: slice) -> Weight:
            codes = self._codes(module, rows, wanted)
            codes = codes if order is None else codes.take(order, 1)
            values: Any = (codes ^ 8).view(jnp.int4)  # from 0..15 to -8..7
            own = (np.ascontiguousarray(it[groups, rows].T) for it in factors)
            fields: dict[str, Any] = dict(zip(("scales", "offsets"), own, strict=False))
            fields["permutation"] = order
            return Weight(values, **fields, shape=values.shape, bits=4, group=group)

        return read_columns(read, columns, inputs, group, order is not None)

    def _codes(self, module: str, rows: slice, inputs: slice) -> UInt8[np.ndarray, "rows inputs"]:
        if not self._is_awq:
            words = self._words(module, "qweight", slice(inputs.start // 8, inputs.stop // 8), rows)
            return nibbles(np.ascontiguousarray(words.T).view(np.uint8))
        words = self._words(module, "qweight", inputs, slice(rows.start // 8, -(-rows.stop // 8)))
        return _by_output(words, _AWQ_PLACES)[rows.start % 8 :][: rows.stop - rows.start]

    def _zeros(self, module: str) -> UInt8[np.ndarray, "groups outputs"]:
        words = self._words(module, "qzeros")
        if self._packing.layout == "gptq":  # it stores each zero less one, with borrows
            words = words + np.uint32(0x11111111)
        return _by_output(words, _AWQ_PLACES if self._is_awq else range(8)).T

    def _order(self, module: str, inputs: int) -> Int[np.ndarray, " inputs"] | None:
        """The inputs sorted by group, if activation order has scattered them."""
        if f"{module}.g_idx" not in self._stored.shapes:
            return None
        groups, plain = self._read(module, "g_idx"), np.arange(inputs) // self._span(inputs)
        order = np.argsort(groups, kind="stable").astype(np.int32)
        if not np.array_equal(groups[order], plain):
            raise _damaged(module, "has a g_idx that does not fit group_size")
        return None if np.array_equal(groups, plain) else order

    def _span(self, inputs: int) -> int:
        return inputs if self._packing.group == -1 else self._packing.group

    def _checked_shape(self, module: str) -> tuple[int, int]:
        found = {part: self._stored.shapes.get(f"{module}.{part}") for part in _PARTS}
        packed = found["qweight"] or ()
        if len(packed) != 2 or 0 in packed:
            raise _damaged(module, f"has a qweight of shape {packed}")
        outputs, inputs = (8 * packed[1], packed[0]) if self._is_awq else (packed[1], 8 * packed[0])
        groups = -(-inputs // self._span(inputs))
        wanted = {"qzeros": (groups, outputs // 8), "scales": (groups, outputs)}
        for part, shape in (wanted | ({"g_idx": (inputs,)} if found["g_idx"] else {})).items():
            if found[part] != shape or outputs % 8:
                has = f"{part} of shape {found[part]}" if found[part] else f"no {part}"
                raise _damaged(module, f"has {has}, where quantization_config implies {shape}")
        return outputs, inputs

    def _words(self, module: str, part: str, *slices: slice) -> UInt32[np.ndarray, "rows columns"]:
        words = self._read(module, part, *slices)
        if words.dtype not in (np.int32, np.uint32):
            raise _damaged(module, f"has {part} of type {words.dtype}, not int32")
        return words.view(np.uint32)

    def _read(self, module: str, part: str, *slices: slice) -> np.ndarray:
        return np.asarray(self._stored.read(f"{module}.{part}", *slices))


def _by_output(
    words: UInt32[np.ndarray, "columns words"], places: tuple[int, ...] | range
) -> UInt8[np.ndarray, "8*words columns"]:
    """Turning the words is several times faster than turning their codes."""
    turned = np.ascontiguousarray(words.T)
    codes = np.stack([(turned >> 4 * place).astype(np.uint8) & 15 for place in places], 1)
    return codes.reshape(-1, len(words))


def _damaged(module: str, fault: str) -> CheckpointError:
    return CheckpointError(
        f"{module} {fault}. The weights are damaged, or config.json belongs to other weights."
    )
