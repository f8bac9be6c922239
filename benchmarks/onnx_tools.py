"""Runs ONNX Runtime GenAI on the same checkpoint that jaxgen loads, greedily, which favours it."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from jaxgen.text import TOKENIZER_FILES
from jaxgen_kernels.folders import cache_folder
from jaxgen_models.formats.source import Source

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # it reports to its maker unless told not to

import onnxruntime_genai as genai


class Onnx:
    def __init__(self, model: str, quantize: str, threads: int) -> None:
        """Converting a model for the first time needs PyTorch, transformers and onnx_ir."""
        folder = cache_folder("onnx") / f"{Path(model).name}-{quantize}"
        if not (folder / "genai_config.json").exists():
            _convert(model, quantize, folder)
        config, options = genai.Config(str(folder)), {"intra_op_num_threads": threads}
        config.overlay(json.dumps({"model": {"decoder": {"session_options": options}}}))
        self._model = genai.Model(config)
        settings = json.loads((folder / "genai_config.json").read_bytes())
        self._padding = settings["model"]["pad_token_id"]

    def seconds(self, prompts: np.ndarray, decoded: int) -> tuple[float, float]:
        """To each row's first token, and for `decoded` more."""
        rows, length = prompts.shape
        search, total = genai.GeneratorParams(self._model), length + decoded + 1
        search.set_search_options(batch_size=rows, min_length=total, max_length=total)
        generator, start = genai.Generator(self._model, search), time.perf_counter()
        generator.append_tokens(prompts.astype(np.int32))
        generator.generate_next_token()
        first = time.perf_counter()
        for _ in range(decoded):
            generator.generate_next_token()
        return first - start, time.perf_counter() - first

    def generate(self, prompts: list[list[int]], decoded: int) -> None:
        """One static batch, padded on the left."""
        longest = max(map(len, prompts))
        rows = [[self._padding] * (longest - len(prompt)) + prompt for prompt in prompts]
        self.seconds(np.array(rows), decoded - 1)

    def logits(self, tokens: list[int]) -> np.ndarray:
        search = genai.GeneratorParams(self._model)
        search.set_search_options(max_length=len(tokens) + 1)
        generator = genai.Generator(self._model, search)
        generator.append_tokens(np.array([tokens], np.int32))
        return generator.get_output("logits")[0]


def _convert(model: str, quantize: str, folder: Path) -> None:
    files = Source(model)
    files.fetch(TOKENIZER_FILES)
    files.fetch_weights()
    with tempfile.TemporaryDirectory() as scratch:
        places = "-i", files.folder, "-o", folder, "-c", scratch
        options = "block_size=32", "accuracy_level=4", "hf_token=false"
        builder = "-m", "onnxruntime_genai.models.builder", "-e", "cpu", "-p", quantize
        subprocess.run([sys.executable, *builder, *places, "--extra_options", *options], check=True)
