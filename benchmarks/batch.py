"""A mixed batch of chats through `lm.chat`, beside llama.cpp's server and other engines.

    python benchmarks/batch.py TEXT --llama-cpp CHECKOUT [--onnx] [--chats 256]

Each chat holds a passage of TEXT (20 to 1,000 tokens) and gets a reply of a set length (10 to 300).
All but ONNX Runtime sample at temperature 0.8 and top_p 0.95. Throughput counts replies' tokens.
"""

import argparse
import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import llama_cpp_tools
import numpy as np
from serve_tools import sent
from timing import SAMPLING, THREADS

import jaxgen

PARALLEL = 16
ONNX_ROWS = 8


def workload(tokenizer, text: str, count: int) -> tuple[list, list[int]]:
    rng, tokens, chats, lengths = np.random.default_rng(0), tokenizer.encode(text), [], []
    for _ in range(count):
        start, size = rng.integers(len(tokens) - 1000), rng.integers(20, 1001)
        chats.append([{"role": "user", "content": tokenizer.decode(tokens[start : start + size])}])
        lengths.append(int(rng.integers(10, 301)))
    return chats, lengths


def jaxgen_seconds(lm: jaxgen.LM, chats: list, lengths: list[int]) -> float:
    """Includes compiling whatever `warmup` could not foresee, such as longer rows."""
    lm.warmup()
    start = time.perf_counter()
    done = lm.chat(chats, [SAMPLING.replace(max_tokens=length) for length in lengths], seed=0)
    assert [len(completion.tokens) for completion in done] == lengths
    return time.perf_counter() - start


def llama_cpp_seconds(peer: llama_cpp_tools.LlamaCpp, prompts: list, lengths: list[int]) -> float:
    def complete(prompt: list[int], length: int) -> int:
        fields = {"temperature": 0.8, "top_p": 0.95, "ignore_eos": True, "n_predict": length}
        with sent(port, {"prompt": prompt, **fields}, "/completion") as connection:
            connection.sock.settimeout(None)  # it may queue for many minutes
            return json.load(connection.getresponse())["tokens_predicted"]

    with peer.serving("int4", "-np", PARALLEL, "-c", PARALLEL * 1536) as (port, _):
        complete(prompts[0][:4], 1)
        start = time.perf_counter()
        with ThreadPoolExecutor(2 * PARALLEL) as pool:
            assert list(pool.map(complete, prompts, lengths)) == lengths
        return time.perf_counter() - start


def onnx_seconds(name: str, prompts: list, lengths: list[int]) -> float:
    """Static batches of prompts of like length, which need the least padding."""
    from onnx_tools import Onnx

    peer = Onnx(name, "int4", THREADS)
    rows = sorted(zip(prompts, lengths, strict=True), key=lambda row: len(row[0]))
    start = time.perf_counter()
    for first in range(0, len(rows), ONNX_ROWS):
        batch, wanted = zip(*rows[first : first + ONNX_ROWS], strict=True)
        peer.generate(list(batch), max(wanted))
    return time.perf_counter() - start


def transformers_seconds(name: str, prompts: list, lengths: list[int]) -> float:
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    start = time.perf_counter()
    for first in range(0, len(prompts), PARALLEL):
        batch = tokenizer.pad({"input_ids": prompts[first : first + PARALLEL]}, return_tensors="pt")
        longest = max(lengths[first : first + PARALLEL])
        fields = {"min_new_tokens": longest, "max_new_tokens": longest}
        model.generate(**batch, **fields, do_sample=True, temperature=0.8, top_p=0.95)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--chats", type=int, default=256)
    parser.add_argument("--transformers-chats", type=int, default=32, help="it is slow; 0 skips it")
    parser.add_argument("--onnx", action="store_true")
    llama_cpp_tools.add_arguments(parser)
    options = parser.parse_args()
    lm = jaxgen.load(options.model, quantize="int4")
    chats, lengths = workload(lm.tokenizer, options.text.read_text(), options.chats)
    prompts = list(map(lm.tokenizer.encode_chat, chats))

    ours = sum(lengths) / jaxgen_seconds(lm, chats, lengths)
    print(f"{len(chats)} chats, {sum(map(len, prompts)):,} tokens in, {sum(lengths):,} out")
    print(f"jaxgen int4: {ours:.0f} tokens/s", flush=True)
    theirs = sum(lengths) / llama_cpp_seconds(llama_cpp_tools.LlamaCpp(options), prompts, lengths)
    print(f"llama.cpp Q4_0: {theirs:.0f} tokens/s; ratio {ours / theirs:.2f}", flush=True)
    if options.onnx:
        theirs = sum(lengths) / onnx_seconds(options.model, prompts, lengths)
        print(f"ONNX Runtime: {theirs:.0f} tokens/s; ratio {ours / theirs:.2f}", flush=True)
    if few := options.transformers_chats:
        theirs = sum(lengths[:few]) / transformers_seconds(
            options.model, prompts[:few], lengths[:few]
        )
        print(f"transformers bf16, first {few}: {theirs:.0f} tokens/s; ratio {ours / theirs:.2f}")


if __name__ == "__main__":
    main()
