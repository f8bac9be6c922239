"""From a program's text to machine code in this process, by way of a cache on disk."""

import contextlib
import functools
import hashlib
import tempfile
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from jaxgen_kernels.folders import cache_folder
from jaxgen_kernels.native.targets import Target

_OPTIMIZATION = 2
_DIGEST_BYTES = hashlib.sha256().digest_size

lock = threading.RLock()
"""Held while code is built and loaded, so that each program is linked once."""


def fingerprint(text: str, target: Target) -> str:
    """Changes with anything that changes the machine code."""
    parts = text, target, _triple(target), llvm.llvm_version_info, _OPTIMIZATION
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def load(
    text: str, target: Target, exports: Sequence[str], imports: Mapping[str, int]
) -> dict[str, int]:
    """The addresses of `exports`. The code is never unloaded: a worker may run it until exit."""
    builder = llvm.JITLibraryBuilder().add_object_img(object_code(text, target))
    builder.add_current_process()
    for name, address in imports.items():
        builder.import_symbol(name, address)
    for name in exports:
        builder.export_symbol(name)
    library = builder.link(_linker(), fingerprint(text, target))
    library.detach()
    return {name: library[name] for name in exports}


def object_code(text: str, target: Target) -> bytes:
    """A file in the cache is the code followed by its digest. A bad one is written anew."""
    folder = cache_folder("kernels")
    if folder is None:
        return _compile(text, target)
    path = folder / fingerprint(text, target)
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored == _with_digest(stored[:-_DIGEST_BYTES]):
            return stored[:-_DIGEST_BYTES]
    code = _compile(text, target)
    with contextlib.suppress(OSError):
        _write_atomically(path, _with_digest(code))
    return code


def _compile(text: str, target: Target) -> bytes:
    machine, module = _optimized(text, target)
    return bytes(machine.emit_object(module))


def assembly(text: str, target: Target) -> str:
    """For reading. The target need not be one that this machine runs."""
    machine, module = _optimized(text, target)
    return str(machine.emit_assembly(module))


def _with_digest(code: bytes) -> bytes:
    return code + hashlib.sha256(code).digest()


def _write_atomically(path: Path, content: bytes) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder) / path.name
        draft.write_bytes(content)
        draft.replace(path)


def _triple(target: Target) -> str:
    return "-".join([target.architecture, *llvm.get_process_triple().split("-")[1:]])


def _optimized(text: str, target: Target) -> tuple[Any, Any]:
    _initialize()
    machine = llvm.Target.from_triple(_triple(target)).create_target_machine(
        features=",".join(f"+{feature}" for feature in target.features),
        opt=_OPTIMIZATION,
        reloc="pic",
        codemodel="small",
    )
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # Kernels are already unrolled and vectorized as they should be.
    options = llvm.create_pipeline_tuning_options(_OPTIMIZATION)
    options.loop_unrolling = options.loop_interleaving = False
    options.loop_vectorization = options.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return machine, module


@functools.cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


@functools.cache
def _linker() -> Any:
    _initialize()
    return llvm.create_lljit_compiler(use_jit_link=True)
