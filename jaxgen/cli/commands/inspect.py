"""Say what jaxgen makes of a checkpoint, and why, without reading its weights."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator

from jaxgen.checkpoints import Checkpoint, open_checkpoint
from jaxgen.loading import choose_kernels
from jaxgen.settings import Sampling
from jaxgen.text import Tokenizer
from jaxgen_kernels.dispatch import default_device
from jaxgen_kernels.self_test import KernelSelfTest
from jaxgen_models.formats.files import CheckpointError

Lines = Iterator[tuple[str, str]]

_SAMPLE_CHAT = [{"role": "user", "content": "Name a color."}]


def add_flags(command: ArgumentParser) -> None:
    """It has only the model's."""


def run(options: Namespace) -> int:
    checkpoint = open_checkpoint(options.model, options.revision)
    tokenizer = checkpoint.tokenizer(
        add_bos=options.add_bos,
        stop_tokens=options.stop_tokens or (),
        chat_template=options.chat_template,
    )
    lines = [
        ("Model", options.model),
        *_architecture(checkpoint),
        *_tokens(tokenizer),
        _sampling(checkpoint.recommended),
        *_chat(tokenizer),
        *_kernels(options),
    ]
    for label, text in lines:
        print(f"{label:<14}{text}")
    return 0


def _architecture(checkpoint: Checkpoint) -> Lines:
    try:
        config = checkpoint.config
    except CheckpointError as error:  # the tokenizer's rules are still worth seeing
        yield "Architecture", f"will not load. {error}"
        return
    windows = sorted({window for window in config.windows if window})
    yield "Architecture", f"{config.family}, {config.layers} layers of width {config.width}"
    yield "Heads", f"{config.heads} of size {config.head_dim}, {config.kv_heads} for the cache"
    yield "Vocabulary", f"{config.vocab_size:,}"
    megabytes = 2 * config.parameters / 1e6
    yield "Size", f"{config.parameters:,} weights, {megabytes:,.0f} MB at 16 bits"
    sliding = "".join(f", sliding window {window:,}" for window in windows)
    yield "Context", f"{config.context_length:,} tokens{sliding}"


def _tokens(tokenizer: Tokenizer) -> Lines:
    def named(token: int) -> str:
        return f"{token} {tokenizer.spelling(token)}"

    for token, sources in tokenizer.stop_sources.items():
        yield "Stop token", f"{named(token)}, from {', '.join(sources)}"
    if not tokenizer.stop_sources:
        yield "Stop token", "none: output ends only at a stop string or a length"
    bos = tokenizer.bos
    added = named(bos.token) if bos.added and bos.token is not None else "none"
    yield "BOS", f"{added} before a raw prompt: {bos.reason}"


def _sampling(recommended: Sampling) -> tuple[str, str]:
    values = ", ".join(f"{name}={value}" for name, value in recommended.given().items())
    is_greedy = Sampling().resolved(recommended).temperature == 0
    return "Sampling", f"{values or 'nothing is recommended'}{'; greedy by default' * is_greedy}"


def _chat(tokenizer: Tokenizer) -> Lines:
    try:
        tokens = tokenizer.encode_chat(_SAMPLE_CHAT)
    except ValueError as error:
        yield "Sample chat", f"none. {error}"
        return
    yield "Sample chat", " ".join(map(tokenizer.spelling, tokens)).replace("\n", "\\n")
    yield "", str(tokens)


def _kernels(options: Namespace) -> Lines:
    device = default_device()
    kernels = choose_kernels(
        options.quantize, options.dtype, options.kernels, options.kv_cache_dtype
    )
    yield "Device", device.device_kind
    yield (
        "Kernels",
        f"matmul {kernels.linear}, attention {kernels.attention}, {kernels.cache_dtype} cache",
    )
    for failure in sorted(KernelSelfTest(device).get_recorded_failures()):
        yield "", f"{failure}; the reference stands in at the shapes where it failed"
