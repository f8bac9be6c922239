"""A disk cache of executables, keyed by their arguments' types, so that a hit needs no tracing.

JAX's compilation cache is keyed by the lowered module. On an accelerator, tracing and lowering the
Pallas kernels takes seconds per step shape, and a hit there still pays for both.
"""

import functools
import hashlib
import importlib
import io
import logging
import os
import pickle
import tempfile
import threading
import types
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jaxlib.version
import numpy as np
from jax.experimental import serialize_executable

from jaxgen_kernels.dispatch import default_device, get_ranking_backend
from jaxgen_kernels.folders import cache_folder

CACHED_PLATFORMS = ("gpu", "tpu")
"""CPU executables call native kernels that only tracing registers."""

MAX_CACHE_BYTES = 4 << 30

_PACKAGES = ("jaxgen", "jaxgen_models", "jaxgen_kernels")
_VERSIONED_PACKAGES = (*_PACKAGES, "jax", "jaxlib", "numpy", "ml_dtypes", "builtins", "copyreg")
_ENVIRONMENT_PREFIXES = ("JAX_", "XLA_FLAGS", "LIBTPU_", "MOSAIC_GPU_")
# Later imports define more options, and the key must not depend on their timing.
_JAX_OPTIONS = sorted(jax.config.values.keys() - {"jax_default_device"})

_executables: dict[str, jax.stages.Compiled] = {}
_locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)

log = logging.getLogger("jaxgen")


def compile_cached(jitted: Any, *args: Any) -> jax.stages.Compiled:
    """Returns `jitted.lower(*args).compile()`, from memory or disk if possible.

    Arrays in `args` may be abstract. Concurrent calls with equal types compile once. The cache is
    bypassed on CPU, on several devices, while JAX's persistent cache is off, and if `jitted` or
    `args` refer to code outside jaxgen (a logits processor or a hook), which the key cannot cover.
    """
    device = _get_cached_device(args)
    key = None if device is None else _compute_key(jitted, args, device)
    if key is None or (directory := cache_folder("executables")) is None:
        uncached: jax.stages.Compiled = jitted.lower(*args).compile()
        return uncached
    with _locks[key]:
        if key not in _executables:
            executable = _read_executable(directory / key, device)
            if executable is None:
                executable = jitted.lower(*args).compile()
                _write_executable(directory / key, executable)
            _executables[key] = executable
        return _executables[key]


def _is_persistent_cache_enabled() -> bool:
    options = jax.config.values
    return bool(options["jax_enable_compilation_cache"] and options["jax_compilation_cache_dir"])


def _get_cached_device(args: Sequence[Any]) -> Any:
    """The one device that `args` run on, or None if its executables are not cached."""
    if not _is_persistent_cache_enabled():
        return None
    shardings = {getattr(leaf, "sharding", None) for leaf in jax.tree.leaves(args)} - {None}
    if any(isinstance(it, jax.NamedSharding) for it in shardings):
        return None
    device, *others = {d for it in shardings if it for d in it.device_set} or {default_device()}
    return device if not others and device.platform in CACHED_PLATFORMS else None


class _KeyPickler(pickle.Pickler):
    """Pickle stores code by name, which identifies it only if the key covers its package."""

    def reducer_override(self, value: Any) -> Any:
        is_code = isinstance(value, type | types.FunctionType | types.BuiltinFunctionType)
        module = (value if is_code else type(value)).__module__ or ""
        if module.partition(".")[0] not in _VERSIONED_PACKAGES:
            raise pickle.PicklingError(f"{value!r} is defined outside jaxgen")
        return NotImplemented


def _compute_key(jitted: Any, args: Sequence[Any], device: Any) -> str | None:
    """None if some argument cannot be identified across processes."""

    def describe_leaf(leaf: Any) -> Any:
        if isinstance(leaf, jax.Array | jax.ShapeDtypeStruct | np.ndarray):
            return leaf.shape, str(leaf.dtype), getattr(leaf, "weak_type", False)
        return leaf

    if jitted.__module__.partition(".")[0] not in _PACKAGES or "<" in jitted.__qualname__:
        return None
    leaves, tree = jax.tree.flatten(args)
    options = jax.config.values
    description = (
        (jitted.__module__, jitted.__qualname__, _hash_sources()),
        (tree, [describe_leaf(leaf) for leaf in leaves]),
        (jax.__version__, jaxlib.version.__version__, device.client.platform_version),
        (device.device_kind, device.id, get_ranking_backend()),
        [repr(options[name]) for name in _JAX_OPTIONS],
        sorted(item for item in os.environ.items() if item[0].startswith(_ENVIRONMENT_PREFIXES)),
    )
    pickler = _KeyPickler(buffer := io.BytesIO())
    pickler.fast = True  # no memo, so the bytes depend on values and not on object identity
    try:
        pickler.dump(description)
    except (pickle.PicklingError, AttributeError, TypeError, ValueError):
        return None
    return hashlib.sha256(buffer.getvalue()).hexdigest()


@functools.cache
def _hash_sources() -> str:
    digest = hashlib.sha256()
    for package in _PACKAGES:
        for path in sorted(Path(importlib.import_module(package).__path__[0]).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def _read_executable(path: Path, device: Any) -> jax.stages.Compiled | None:
    try:
        checksum, content = (stored := path.read_bytes())[:32], stored[32:]
        if checksum != hashlib.sha256(content).digest():
            raise ValueError("checksum mismatch")
        serialized, in_tree, out_tree = pickle.loads(content)
        executable: jax.stages.Compiled = serialize_executable.deserialize_and_load(
            serialized, in_tree, out_tree, backend=device.client, execution_devices=[device]
        )
        path.touch()  # eviction goes by modification time
    except Exception as error:  # missing, corrupt or rejected by the runtime: compile it again
        log.debug("Cannot load the executable %s: %s", path, error)
        return None
    return executable


def _write_executable(path: Path, executable: jax.stages.Compiled) -> None:
    """Atomic, so that concurrent processes never read a partial file."""
    try:
        content = pickle.dumps(serialize_executable.serialize(executable))
        with tempfile.TemporaryDirectory(dir=path.parent) as directory:
            staged_path = Path(directory, path.name)
            staged_path.write_bytes(hashlib.sha256(content).digest() + content)
            staged_path.replace(path)
        _evict_least_recently_used(path.parent)
    except Exception as error:  # a full disk, or a runtime that cannot serialize
        log.debug("Cannot store the executable %s: %s", path, error)


def _evict_least_recently_used(directory: Path) -> None:
    entries = [(path, path.stat()) for path in directory.iterdir() if path.is_file()]
    total_bytes = 0
    for path, stat in sorted(entries, key=lambda entry: -entry[1].st_mtime):
        total_bytes += stat.st_size
        if total_bytes > MAX_CACHE_BYTES:
            path.unlink(missing_ok=True)
