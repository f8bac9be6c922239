"""One row that mostly repeats its prompt, where guesses from the context pay.

    python benchmarks/grounded.py TEXT --llama-cpp CHECKOUT [--model ID] [--onnx]

Rates are for the tokens after the first. jaxgen and llama.cpp's server sample at temperature 0.2
and top_p 0.95; ONNX Runtime GenAI is greedy, and has no such guessing.
"""

import argparse
import inspect
import json
import textwrap
from functools import partial
from pathlib import Path

import llama_cpp_tools
import numpy as np
from serve_tools import sent
from timing import SAMPLING, THREADS, decoding_rate, seconds

import jaxgen

TOKENS = 96
FOCUSED = SAMPLING.replace(temperature=0.2)


def tasks(text: str) -> dict[str, tuple[str, str]]:
    """A request, and the start of its reply, which keeps a small model to the task."""
    code, passage = inspect.getsource(textwrap.indent), " ".join(text.split()[4000:4150])
    edit = f"Rename `prefix` to `margin` in this code, and print all of it.\n```python\n{code}```"
    quote = f"Quote this passage word for word.\n\n{passage}"
    return {
        "editing code": (edit, "```python\ndef"),
        "quoting": (quote, " ".join(passage.split()[:4])),
    }


def jaxgen_rate(lm: jaxgen.LM, prompt: list[int]) -> float:
    seconds(lm, [prompt], 2, FOCUSED)
    return decoding_rate(lm, [prompt], TOKENS, FOCUSED)


def server_rate(port: int, prompt: list[int]) -> float:
    fields = {"temperature": 0.2, "top_p": 0.95, "ignore_eos": True, "n_predict": TOKENS}
    with sent(port, {"prompt": prompt, **fields}, "/completion") as connection:
        return json.load(connection.getresponse())["timings"]["predicted_per_second"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    llama_cpp_tools.add_arguments(parser)
    parser.add_argument("--onnx", action="store_true")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    lm, llama_cpp = jaxgen.load(options.model, quantize="int4"), llama_cpp_tools.LlamaCpp(options)
    server = partial(llama_cpp.serving, "int4", "-t", THREADS, "-c", 1024, "-np", 1)
    # Its other kinds of guessing remember earlier replies, which a repeated round would reward.
    guesses = (
        "--spec-type",
        "ngram-simple",
        "--spec-ngram-simple-size-n",
        3,
        "--spec-ngram-simple-size-m",
        8,
    )
    with server() as (plain, _), server(*guesses) as (guessing, _):
        engines = {
            "jaxgen": partial(jaxgen_rate, lm),
            "llama.cpp": partial(server_rate, plain),
            "llama.cpp, guessing": partial(server_rate, guessing),
        }
        if options.onnx:
            from onnx_tools import Onnx

            peer = Onnx(options.model, "int4", THREADS)
            engines["ONNX Runtime"] = lambda prompt: (
                TOKENS / peer.seconds(np.array([prompt]), TOKENS)[1]
            )
        for name, (request, opening) in tasks(options.text.read_text()).items():
            prompt = lm.tokenizer.encode_chat([{"role": "user", "content": request}])
            prompt += lm.tokenizer.encode(opening, add_bos=False)
            rounds = [[run(prompt) for run in engines.values()] for _ in range(options.rounds)]
            rates = dict(zip(engines, np.median(rounds, 0), strict=True))
            for engine, rate in rates.items():
                print(f"{name}, {engine}: {rate:.0f} tokens/s; ratio {rates['jaxgen'] / rate:.2f}")


if __name__ == "__main__":
    main()
