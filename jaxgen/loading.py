"""`load`: from a name or a folder to a model that is ready to run."""

import dataclasses
import logging
import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxgen.checkpoints import Checkpoint, Location, open_checkpoint
from jaxgen.checkpoints.saved import SavedCheckpoint
from jaxgen.checkpoints.transformers import TransformersCheckpoint
from jaxgen.engine.engine import reclaim_caches
from jaxgen.engine.input_processor import InputProcessor
from jaxgen.executables import CACHED_PLATFORMS
from jaxgen.lm import LM
from jaxgen.meshes import MeshOption, assembled_on, fitting_mesh, given_mesh
from jaxgen.pure.drafts import check_draft_tokenizer, create_proposer
from jaxgen.schema import expect, whole_number
from jaxgen.text import Tokenizer
from jaxgen_kernels.backend import REFERENCE
from jaxgen_kernels.dispatch import Kernels, backend_for, default_device
from jaxgen_kernels.folders import cache_folder
from jaxgen_kernels.pages import KV_CACHE_DTYPES
from jaxgen_kernels.self_test import KernelSelfTest
from jaxgen_models.adapters import with_adapters
from jaxgen_models.assemble import assemble
from jaxgen_models.config import Config
from jaxgen_models.formats.peft import open_adapters, read_adapters
from jaxgen_models.formats.tensors import DeviceTensors, Roles
from jaxgen_models.sharding.spmd import outside_any_mesh
from jaxgen_models.weights import Model

QUANTIZATIONS = {"int4": 4, "int8": 8, "fp8": 8}
DTYPES = ("float32", "bfloat16", "float16")
KERNELS = ("auto", "strict", "reference")

_MAX_LOAD_THREADS = 8
_LOAD_MEMORY_FRACTION = 0.1
"""Of an accelerator's memory, for the temporary copies of the matrices in flight."""
_TEMPORARY_BYTES_PER_WEIGHT = 5
"""The uploaded 16-bit tensors, their concatenation, and its quantized values."""
_MIN_PRECOMPILE_BYTES = 1 << 30
"""A smaller checkpoint loads too quickly for compilation to overlap with it."""

log = logging.getLogger("jaxgen")


@outside_any_mesh()
def load(
    source: Location | Checkpoint,
    *,
    quantize: str | None = None,
    dtype: Any = None,
    mesh: MeshOption = None,
    adapter: Location | None = None,
    revision: str | None = None,
    add_bos: bool | None = None,
    stop_tokens: Iterable[int | str] = (),
    chat_template: Location | None = None,
    kernels: str = "auto",
    cache_tokens: int | None = None,
    kv_cache_dtype: str | None = None,
    max_num_seqs: int | None = None,
    speculate: bool = True,
    draft_model: Location | Checkpoint | None = None,
) -> LM:
    """Opens a hub id or a path: a transformers checkpoint, a GGUF file, or a saved model.

    quantize: "int4", "int8" or "fp8". By default weights keep their stored precision.
    dtype: The type of dense weights. "float32" also means the cache and every matmul.
    mesh: A `jax.sharding.Mesh`, or sizes such as `{"data": 2, "model": 4}`. With several
        accelerators and none given, one is chosen.
    adapter: A folder or a hub id with a LoRA adapter in PEFT's format. It needs one device.
    revision: A branch, tag or commit. Giving one also checks the hub for changes.
    add_bos: Whether a raw prompt gets a BOS, in place of what the checkpoint says.
    stop_tokens: Ids or token strings to add to the stop set.
    chat_template: Jinja source, or a file, in place of the checkpoint's.
    kernels: "auto" gives up a kernel that fails its self-test, "strict" raises instead, and
        "reference" uses plain XLA throughout.
    cache_tokens: The most tokens that the cache may grow to hold, for all rows of a replica.
    kv_cache_dtype: "int8" or "fp8" stores keys and values in 8 bits. By default they have 16.
    max_num_seqs: The most sequences that a replica runs at once. By default, as many as the
        device and its memory can use.
    speculate: Whether to use speculative decoding: with `draft_model`, or else n-gram drafts. The
        output is the same.
    draft_model: A smaller checkpoint with the same vocabulary. `quantize`, `dtype`, `kernels` and
        `kv_cache_dtype` apply to it too.
    """
    dtype = jnp.dtype(dtype).name if dtype and not isinstance(dtype, str) else dtype
    _check_choice("quantize", quantize, (*QUANTIZATIONS, None))
    _check_choice("dtype", dtype, (*DTYPES, None))
    _check_choice("kernels", kernels, KERNELS)
    _check_choice("kv_cache_dtype", kv_cache_dtype, (*KV_CACHE_DTYPES, None))
    if cache_tokens is not None:
        cache_tokens = whole_number("cache_tokens", cache_tokens, 1)
    if max_num_seqs is not None:
        max_num_seqs = whole_number("max_num_seqs", max_num_seqs, 1)
    expect("speculate", speculate, bool, "Pass True or False.")
    if draft_model is not None and not speculate:
        raise ValueError(f"draft_model={draft_model!r} needs speculate=True, not False.")
    given_mesh(mesh)
    mesh = {"model": 1} if adapter is not None and mesh is None else mesh

    # The small files come first, so that a bad checkpoint is refused before a long download.
    with ThreadPoolExecutor(1) as executor:
        backend_started = executor.submit(jax.devices)  # an accelerator's runtime takes seconds
        checkpoint = open_checkpoint(source, revision)
        config, sampling = checkpoint.config, checkpoint.recommended
        tokenizer = checkpoint.tokenizer(
            add_bos=add_bos, stop_tokens=stop_tokens, chat_template=chat_template
        )
    backend_started.result()
    draft_checkpoint = None if draft_model is None else _open_draft(draft_model, tokenizer)
    adapters = {} if adapter is None else read_adapters(open_adapters(adapter), config)
    enable_compilation_cache()
    roles = _open_roles(checkpoint)

    device, bits = default_device(), QUANTIZATIONS.get(quantize or "")
    reclaim_caches(device)
    self_test = KernelSelfTest(device, strict=kernels == "strict")
    build = partial(
        assemble,
        kernels=choose_kernels(quantize, dtype, kernels, kv_cache_dtype),
        bits=bits,
        fp8=quantize == "fp8",
        dtype=dtype,
        self_test=self_test,
        num_threads=count_load_threads(config, device),
    )
    weight_bytes = _estimate_weight_bytes(checkpoint, bits, dtype)
    devices = fitting_mesh(mesh, weight_bytes)
    self_test.check_ranking(config.vocab_size)  # a failure must precede the tracing of any step
    draft = None if draft_checkpoint is None else build(_open_roles(draft_checkpoint))
    engine_options = {"cache_tokens": cache_tokens, "max_num_seqs": max_num_seqs}

    def precompile_steps(abstract_model: Model) -> None:
        proposer = create_proposer(abstract_model, speculate, draft)
        InputProcessor(
            abstract_model, tokenizer, sampling, device=device, proposer=proposer, **engine_options
        ).engine.precompile()

    if devices is not None:
        model = assembled_on(devices, checkpoint, roles, build, dtype)
    elif not adapters and _should_precompile(checkpoint, device):
        model = build(roles, on_first_layer=partial(_start_background_task, precompile_steps))
    else:
        model = build(roles)
    model = with_adapters(model, adapters) if adapters else model
    return LM(model, tokenizer, sampling, speculate=speculate, draft_model=draft, **engine_options)


def load_tokenizer(
    source: Location,
    *,
    revision: str | None = None,
    add_bos: bool | None = None,
    stop_tokens: Iterable[int | str] = (),
    chat_template: Location | None = None,
) -> Tokenizer:
    """The tokenizer alone, with the options of `load`. It needs no weights."""
    checkpoint = open_checkpoint(source, revision)
    return checkpoint.tokenizer(
        add_bos=add_bos, stop_tokens=stop_tokens, chat_template=chat_template
    )


def choose_kernels(
    quantize: str | None, dtype: str | None, kernels: str, kv_cache_dtype: str | None = None
) -> Kernels:
    """What `load` starts from on this machine, before any self-test."""
    device = default_device()
    backend = REFERENCE if kernels == "reference" else backend_for(device)
    chosen = Kernels.of(
        device.platform, backend, float32=dtype == "float32", quantized=bool(quantize)
    )
    if kv_cache_dtype is None:
        return chosen
    return dataclasses.replace(chosen, cache_dtype=KV_CACHE_DTYPES[kv_cache_dtype])


def count_load_threads(config: Config, device: Any) -> int:
    """0 on CPU, where XLA already uses every core and each matrix in flight costs host memory."""
    if device.platform == "cpu":
        return 0
    budget = _LOAD_MEMORY_FRACTION * (device.memory_stats() or {}).get("bytes_limit", 0)
    max_weight_count = max(outputs * inputs for outputs, inputs in config.layer_shapes.values())
    affordable_count = int(budget / (_TEMPORARY_BYTES_PER_WEIGHT * max_weight_count))
    return max(1, min(affordable_count, _MAX_LOAD_THREADS, os.cpu_count() or 1))


def _open_roles(checkpoint: Checkpoint) -> Roles:
    config, tensors = checkpoint.config, checkpoint.tensors()
    is_threaded = count_load_threads(config, default_device()) > 0
    return Roles(config, DeviceTensors(tensors) if is_threaded else tensors)


def _open_draft(source: Location | Checkpoint, tokenizer: Tokenizer) -> Checkpoint:
    if not isinstance(source, str | os.PathLike | Checkpoint):
        raise ValueError(f"draft_model must be a hub id or a path, not {source!r:.80}.")
    checkpoint = open_checkpoint(source)
    _ = checkpoint.config  # raises for an unsupported architecture
    check_draft_tokenizer(tokenizer, checkpoint.tokenizer(), source)
    return checkpoint


def _should_precompile(checkpoint: Checkpoint, device: Any) -> bool:
    """Layer 0 must predict the others, which it does not in GGUF's mixed quantization types."""
    is_uniform = isinstance(checkpoint, TransformersCheckpoint | SavedCheckpoint)
    is_accelerator = device.platform in CACHED_PLATFORMS
    return is_uniform and is_accelerator and checkpoint.stored_bytes() >= _MIN_PRECOMPILE_BYTES


def _start_background_task(task: Callable[[Model], None], model: Model) -> None:
    """The thread is no daemon, since Python aborts if it exits while a thread is inside XLA."""

    def run_task() -> None:
        try:
            task(model)
        except Exception:  # the first request compiles the same steps, and raises the error
            log.debug("Precompilation failed.", exc_info=True)

    threading.Thread(target=run_task, name="jaxgen-precompile").start()


def _estimate_weight_bytes(checkpoint: Checkpoint, bits: int | None, dtype: str | None) -> float:
    """About what the weights will take, once loaded."""
    stored, count = checkpoint.stored_bytes(), checkpoint.config.parameters
    if bits:
        return min(stored, count * (bits + 0.5) / 8)
    is_dense = stored >= 2 * count
    return count * jnp.dtype(dtype).itemsize if dtype and is_dense else stored


def _check_choice(name: str, value: Any, choices: tuple[str | None, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def enable_compilation_cache() -> None:
    """Turns JAX's cache on disk on, unless the user has set it up."""
    if jax.config.values["jax_compilation_cache_dir"] is None and (
        folder := cache_folder("programs")
    ):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
