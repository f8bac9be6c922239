"""The flags that commands share, and the library's arguments that they stand for."""

import argparse
import inspect
import re
import sys
from pathlib import Path
from typing import Any

from jaxgen.lm import LM
from jaxgen.loading import DTYPES, KERNELS, QUANTIZATIONS, load
from jaxgen.schema import Bias, Flag, Number
from jaxgen.settings import FIELDS, Sampling
from jaxgen_kernels.pages import KV_CACHE_DTYPES

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def add_model_flags(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("model").add_argument
    add(
        "-m",
        "--model",
        default=DEFAULT_MODEL,
        help="a hub id, a folder or a GGUF file (%(default)s)",
    )
    add("--adapter", metavar="FOLDER", help="a LoRA adapter in PEFT's format, or its hub id")
    add("--revision", help="a branch, tag or commit on the hub")
    add("--quantize", choices=QUANTIZATIONS, help="round the weights as they load")
    add("--dtype", choices=DTYPES, help="the type of dense weights")
    add("--mesh", type=_mesh, metavar="data=N,model=N", help="how to split the work over devices")
    add("--add-bos", action=argparse.BooleanOptionalAction, help="override the BOS rule")
    add("--chat-template", metavar="FILE", help="a Jinja file, or Jinja source")
    add("--kernels", choices=KERNELS, default="auto", help="what a failed kernel self-test does")
    add("--cache-tokens", type=int, metavar="N", help="the most tokens that the cache may hold")
    add("--kv-cache-dtype", choices=KV_CACHE_DTYPES, help="store the KV cache in 8 bits")
    add("--max-num-seqs", type=int, metavar="N", help="the most sequences that run at once")
    add("--no-speculate", dest="speculate", action="store_false", help="no speculative decoding")
    add("--draft-model", metavar="MODEL", help="a smaller model, for speculative decoding")
    add(
        "--stop-tokens",
        **_TEXT_FLAGS["stop_tokens"],
        help="an id or a token to add to the stop set",
    )


def load_model(options: argparse.Namespace, **changes: Any) -> LM:
    return load(options.model, **load_options(options) | changes)


def load_options(options: argparse.Namespace) -> dict[str, Any]:
    # A command's --stop-tokens belong to its sampling.
    names = inspect.signature(load).parameters.keys() - {"source", "stop_tokens"}
    return {name: getattr(options, name) for name in names}


def read_text(file: str) -> str:
    """`-` is standard input. A final newline is dropped, as llama.cpp drops it."""
    content = sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()
    try:
        return content.decode("utf-8-sig").replace("\r\n", "\n").removesuffix("\n")
    except UnicodeDecodeError as error:
        name = "The input" if file == "-" else file
        raise ValueError(f"{name} is not text in UTF-8: {error}. Save it as UTF-8.") from None


def add_sampling_flags(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("sampling").add_argument
    for name, field in FIELDS.items():
        if name == "stop_tokens":  # a flag of the model too, so it is there already
            continue
        match field.kind:
            case Number(type=kind):
                how: dict[str, Any] = {"type": kind, "metavar": "N" if kind is int else "X"}
            case Flag():
                how = {"action": "store_true", "default": None}
            case Bias():
                how = {"action": "append", "type": _bias, "metavar": "ID=X"}
            case _:
                how = _TEXT_FLAGS[name]
        add(f"--{name.replace('_', '-')}", **how, help=field.meaning)


def sampling(options: argparse.Namespace) -> Sampling:
    fields = {name: getattr(options, name) for name in FIELDS}
    if options.json_schema and not options.json_schema.lstrip().startswith("{"):
        fields["json_schema"] = read_text(options.json_schema)
    return Sampling(**{**fields, "logit_bias": options.logit_bias and dict(options.logit_bias)})


def _mesh(text: str) -> dict[str, int]:
    """Also takes the mapping as JSON or Python writes it, and 2x4."""
    named = re.sub(r"^(\d+)x(\d+)$", r"data=\1,model=\2", re.sub(r"[\s{}'\"]", "", text))
    try:
        return {axis: int(size) for axis, size in (re.split("[=:]", it) for it in named.split(","))}
    except ValueError:
        raise argparse.ArgumentTypeError(f"write it as data=2,model=4, not {text!r}") from None


def _token(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


def _bias(text: str) -> tuple[int, float]:
    token, _, bias = text.partition("=")
    try:
        return int(token), float(bias)
    except ValueError:
        raise argparse.ArgumentTypeError(f"write ID=NUMBER, as in 42=-1.5, not {text!r}") from None


_TEXT_FLAGS: dict[str, dict[str, Any]] = {
    "choices": {"action": "append", "metavar": "TEXT"},
    "json_schema": {"metavar": "JSON|FILE"},
    "regex": {"metavar": "PATTERN"},
    "stop": {"action": "append", "metavar": "TEXT"},
    "stop_tokens": {"action": "append", "type": _token, "metavar": "TOKEN"},
}
