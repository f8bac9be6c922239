"""A model's weights as an Orbax checkpoint, in a layout that belongs to no platform and no mesh.

A tensor is `ROLE.weight` or `ROLE.bias`, after `layers.N.` if it is a layer's. It is made of the
arrays of a `Weight` in the reference layout, or of `values` alone. Int4 codes go two to a byte,
and FP8 values are stored as their bytes.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from operator import attrgetter
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxgen_kernels.fp8 import FP8
from jaxgen_kernels.padding import widened
from jaxgen_kernels.weight import Weight, all_codes
from jaxgen_models.config import Config
from jaxgen_models.families.family import Modules
from jaxgen_models.formats.codes import nibbles, read_columns
from jaxgen_models.formats.config_record import Signed
from jaxgen_models.formats.files import CheckpointError
from jaxgen_models.formats.tensors import ALL
from jaxgen_models.sharding.gather import whole
from jaxgen_models.weights import Model

Arrays = dict[str, np.ndarray | jax.Array]

_FLOATS = ("bfloat16", "float16", "float32")
_NO_GAPS = {"fill_missing_data_reads": False}
_CHUNK_BYTES = 1 << 20
"""A slice is read in whole chunks, which Orbax makes about square."""


@dataclasses.dataclass(frozen=True)
class Entry:
    """What the index says of a tensor."""

    shape: tuple[int, ...]
    bits: Literal[4, 8] | None = None
    group: Literal[16, 32, 64, 128] = 32
    offsets: bool = False
    permutation: bool = False
    levels: tuple[Signed, ...] | None = None
    fp8: bool = False

    def __post_init__(self) -> None:
        if self.fp8 and (self.bits or self.offsets or self.permutation):
            raise ValueError("a tensor with fp8=true cannot have bits, offsets or a permutation")
        if (self.bits or self.fp8) and len(self.shape) != 2:
            raise ValueError(f"a quantized tensor has two axes, not the shape {self.shape}")
        codes = all_codes(self.bits)
        if self.levels and list(self.levels) != [code for code in codes if code in self.levels]:
            raise ValueError(f"levels should be codes of {self.bits} bits, in rising order")

    @property
    def format_version(self) -> int:
        """The oldest version of the saved format that can describe this tensor."""
        return 2 if self.fp8 else 1

    @property
    def bits_per_value(self) -> float:
        """With the scales. The index does not give a dense tensor's type, so it counts as 16."""
        return self.bits + 16 / self.group if self.bits else 8 if self.fp8 else 16

    def to_record(self) -> dict[str, Any]:
        """Omits `fp8` unless it is set, because readers of version 1 reject unknown keys."""
        fields = dataclasses.asdict(self)
        return {key: value for key, value in fields.items() if key != "fp8" or value}

    def arrays(self) -> dict[str, tuple[tuple[int, ...], tuple[str, ...]]]:
        """The shape of each array, and the types that it may have."""
        if self.fp8:
            scales = (self.shape[0], 1), ("float32",)
            return {"values": (self.shape, ("uint8",)), "scales": scales}
        if self.bits is None:
            return {"values": (self.shape, _FLOATS)}
        outputs, inputs = self.shape
        code_type = "uint8" if self.bits == 4 else "int8"
        per_group = (outputs, -(-inputs // self.group)), ("float16",)
        return {
            "values": ((outputs, -(-inputs * self.bits // 8)), (code_type,)),
            "scales": per_group,
            **({"offsets": per_group} if self.offsets else {}),
            **({"permutation": ((inputs,), ("int32",))} if self.permutation else {}),
        }


def modules_of(config: Config) -> Modules:
    return {role: (role if at is None else f"layers.{{}}.{role}",) for role, at in config.shapes}


def stored_tensors(model: Model) -> tuple[dict[str, Entry], dict[str, Arrays]]:
    """The index and the arrays, which come to the host one matrix at a time."""
    modules, index, tree = modules_of(model.config), {}, {}
    for role, layer, node in _nodes(model):
        weight = getattr(node, "scale", node)
        if isinstance(weight, Weight):
            if model.mesh is not None:
                weight = whole(weight, role, model.config, model.mesh)
            arrays, bias = _plain_arrays(weight)
        else:
            arrays, bias = {"values": weight}, getattr(node, "bias", None)
        module = modules[role][0].format(layer)
        tree[f"{module}.weight"] = jax.tree.map(_on_hosts, arrays)
        index[f"{module}.weight"] = Entry(tuple(weight.shape))
        if "scales" in arrays and weight.is_fp8:
            index[f"{module}.weight"] = Entry(weight.shape, fp8=True)
        elif "scales" in arrays:
            optional: Any = "offsets" in arrays, "permutation" in arrays, weight.levels
            index[f"{module}.weight"] = Entry(weight.shape, weight.bits, weight.group, *optional)
        if bias is not None:
            tree[f"{module}.bias"] = {"values": _on_hosts(bias)}
            index[f"{module}.bias"] = Entry(bias.shape)
    return index, tree


def _on_hosts(array: Any) -> np.ndarray | jax.Array:
    """An array that several hosts have is spread over them, so that none keeps the whole model."""
    if not isinstance(array, jax.Array) or array.is_fully_addressable:
        return np.asarray(array)
    devices, ways = np.array(sorted(array.sharding.device_set, key=attrgetter("id"))), list[int]()
    for length in array.shape:
        ways.append(math.gcd(length, len(devices) // math.prod(ways)))
    axes = [f"axis{index}" for index in range(array.ndim)]
    mesh = Mesh(devices.reshape(*ways, -1), (*axes, "copies"))
    spread = NamedSharding(mesh, PartitionSpec(*axes), memory_kind="pinned_host")
    local = np.asarray(array)
    return jax.make_array_from_callback(array.shape, spread, lambda part: local[part].copy())


def _nodes(model: Model) -> Iterator[tuple[str, int | None, Any]]:
    """Each weight, norm or table, with its role and layer."""
    outer = {role: getattr(model, role) for role in ("embedding", "positions", "norm", "head")}
    places: dict[int | None, dict[str, Any]] = {None: outer}
    for index, layer in enumerate(model.layers):
        mixer, feed = layer.mixer, layer.feed_forward
        places[index] = {
            "mixer_norm": mixer.norm,
            "qkv": mixer.qkv,
            **dict(zip(("query_norm", "key_norm"), mixer.qk_norm or (), strict=False)),
            "out": mixer.out,
            "mixer_output_norm": mixer.output_norm,
            "feed_forward_norm": feed.norm,
            "gate_up": feed.gate_up,
            "down": feed.down,
            "feed_forward_output_norm": feed.output_norm,
        }
    for place, nodes in places.items():
        yield from ((role, place, node) for role, node in nodes.items() if node is not None)


@jax.jit
def _plain_arrays(weight: Weight) -> tuple[dict[str, jax.Array], jax.Array | None]:
    plain = weight.unpacked()
    if not plain.is_quantized:
        return {"values": plain.matrix()}, plain.bias
    if plain.is_fp8:
        plain = plain.replace(values=plain.values.view(jnp.uint8))
    if plain.bits == 4:
        inputs = plain.shape[1]
        codes = widened(plain.values.astype(jnp.int8), inputs + inputs % 2).astype(jnp.uint8)
        plain = plain.replace(values=codes[:, ::2] & 15 | codes[:, 1::2] << 4)
    arrays = {name: getattr(plain, name) for name in ("values", "scales", "offsets", "permutation")}
    return {name: array for name, array in arrays.items() if array is not None}, plain.bias


def saving(tree: Mapping[str, Arrays]) -> tuple[Any, Any]:
    """Orbax's handler for these arrays, and its arguments. Compression would slow every load."""
    import orbax.checkpoint as ocp

    types = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, ocp.type_handlers.NumpyHandler(deepcopy_host_arrays=False)),
        (jax.Array, ocp.type_handlers.ArrayHandler()),
    )
    handler = ocp.PyTreeCheckpointHandler(
        use_zarr3=True, use_compression=False, type_handler_registry=types
    )
    chunks = jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES), tree)
    return handler, ocp.args.PyTreeSave(tree, save_args=chunks)


class OrbaxTensors:
    """Orbax restores whole arrays or a mesh's shards, so slices come from its TensorStore."""

    def __init__(self, folder: Any, config: Config, index: Mapping[str, Entry]) -> None:
        """`folder` is one of Orbax's paths. Opening checks the arrays against the index."""
        import tensorstore

        self._folder, self._index, self.modules = folder, index, modules_of(config)
        self.shapes = {name: entry.shape for name, entry in index.items()}
        place = str(folder)
        base = f"{place}/" if "://" in place else {"driver": "file", "path": f"{place}/"}
        store = {"driver": "ocdbt", "base": base, "cache_pool": "cache_pool#index"}
        context = tensorstore.Context({"cache_pool#index": {"total_bytes_limit": 1 << 26}})

        def opened(path: str) -> Any:
            spec = {"driver": "zarr3", "kvstore": {**store, "path": path}}
            return tensorstore.open(spec | _NO_GAPS, read=True, context=context)

        wanted = {
            f"{name}.{array}": form
            for name, entry in index.items()
            for array, form in entry.arrays().items()
        }
        opening = {path: opened(path) for path in wanted}
        self._arrays = {path: self._awaited(future, path) for path, future in opening.items()}
        for path, (shape, types) in wanted.items():
            array = self._arrays[path]
            if array.shape != shape or array.dtype.name not in types:
                raise self._damaged(f"{path} is {array.dtype.name} of shape {array.shape}")

    def read(self, name: str, rows: slice = ALL, columns: slice = ALL) -> np.ndarray | Weight:
        entry = self._index[name]
        if entry.fp8:
            values: Any = self._read(f"{name}.values", rows, columns).view(FP8)
            scales: Any = self._read(f"{name}.scales", rows)
            return Weight(values, scales, shape=values.shape)
        if entry.bits is None:
            return self._read(f"{name}.values", *(rows, columns)[: len(entry.shape)])

        def read(inputs: slice, groups: slice) -> Weight:
            fields: dict[str, Any] = {it: getattr(entry, it) for it in ("bits", "group", "levels")}
            for array in entry.arrays().keys() & {"scales", "offsets"}:
                fields[array] = self._read(f"{name}.{array}", rows, groups)
            if entry.permutation:
                order = fields["permutation"] = self._read(f"{name}.permutation")
                if not np.array_equal(np.sort(order), np.arange(len(order))):
                    raise self._damaged(f"{name}.permutation is not a permutation")
            if entry.bits == 4:
                pairs = slice(inputs.start // 2, -(-inputs.stop // 2))
                codes = nibbles(self._read(f"{name}.values", rows, pairs))
                values: Any = codes[:, : inputs.stop - inputs.start].view(jnp.int4)
            else:
                values = self._read(f"{name}.values", rows, inputs)
            return Weight(values, shape=values.shape, **fields)

        return read_columns(read, columns, entry.shape[1], entry.group, entry.permutation)

    def _read(self, path: str, *slices: slice) -> np.ndarray:
        array = self._arrays[path]
        within = tuple(slice(*it.indices(n)) for it, n in zip(slices, array.shape, strict=False))
        part: np.ndarray = self._awaited(array[within].read(), path)
        return part

    def _awaited(self, future: Any, path: str) -> Any:
        try:
            return future.result()
        except ValueError as error:
            cause = str(error).partition(" [")[0].rpartition(": ")[2]
            raise self._damaged(f"{path} cannot be read ({cause})") from None

    def _damaged(self, cause: str) -> CheckpointError:
        return CheckpointError(
            f"{self._folder} is cut short or damaged: {cause}. Copy or save the model again."
        )
