"""Runs llama.cpp's programs on the same checkpoint that jaxgen loads."""

import argparse
import subprocess
import sys
from contextlib import AbstractContextManager
from pathlib import Path

import serve_tools

from jaxgen.text import TOKENIZER_FILES
from jaxgen_kernels.folders import cache_folder
from jaxgen_models.formats.source import Source

TYPES = {"int4": "Q4_0", "int8": "Q8_0", None: "bf16"}
"""llama.cpp's type for each `quantize` of jaxgen. Its own names, such as Q4_K_M, serve too."""


def add_arguments(parser: argparse.ArgumentParser, required: bool = True) -> None:
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument(
        "--llama-cpp", type=Path, required=required, help="a checkout with build/bin"
    )
    parser.add_argument(
        "--gguf",
        type=Path,
        default=cache_folder("gguf"),
        help="where converted models are kept; making them needs PyTorch and transformers",
    )


class LlamaCpp:
    def __init__(self, options: argparse.Namespace) -> None:
        self._model, self._checkout, self._folder = options.model, options.llama_cpp, options.gguf

    def run(self, program: str, quantize: str | None, *arguments: object) -> str:
        return _run(self._checkout / "build/bin" / program, "-m", self.gguf(quantize), *arguments)

    def serving(self, quantize: str | None, *arguments: object) -> AbstractContextManager:
        program = self._checkout / "build/bin/llama-server"
        return serve_tools.serving(program, "-m", self.gguf(quantize), *arguments)

    def gguf(self, quantize: str | None) -> Path:
        kind = TYPES.get(quantize, quantize)
        path = self._folder / f"{Path(self._model).name}-{kind}.gguf"
        if path.exists():
            return path
        if quantize:
            program = self._checkout / "build/bin/llama-quantize"
            _run(program, self.gguf(None), path, kind)
        else:
            files = Source(self._model)
            files.fetch(TOKENIZER_FILES)
            files.fetch_weights()
            script = self._checkout / "convert_hf_to_gguf.py"
            _run(sys.executable, script, files.folder, "--outtype", "bf16", "--outfile", path)
        return path


def _run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout + done.stderr
