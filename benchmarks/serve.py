"""Streaming clients of `jaxgen serve`, beside `lm.chat` and llama.cpp's server, on one GGUF.

python benchmarks/serve.py MODEL.gguf --llama-cpp CHECKOUT [--clients 16] [--rounds 5]
"""

import argparse
import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from serve_tools import JAXGEN, events, sent, serving

import jaxgen

TOKENS = 128
# Every field is given, since the servers' defaults differ.
FIELDS = {"temperature": 0.8, "top_p": 0.95, "top_k": 40, "min_p": 0, "ignore_eos": True}
REQUEST = "Write a long story about a lighthouse keeper who finds a message in a bottle."

_numbers = itertools.count(1000)


def fresh_chats(count: int) -> list[list[dict]]:
    """They share what the template puts first, and nothing after it."""
    return [
        [{"role": "user", "content": f"{next(_numbers)}"[::-1] + REQUEST}] for _ in range(count)
    ]


def through_library(lm: jaxgen.LM, chats: list, tokens: int) -> tuple[float, float]:
    start = time.perf_counter()
    written = sum(len(done.tokens) for done in lm.chat(chats, max_tokens=tokens, **FIELDS))
    return written / (time.perf_counter() - start), np.nan


def through_server(port: int, chats: list, tokens: int) -> tuple[float, float]:
    """Tokens per second, and the median wait for the first."""

    def client(chat: list) -> tuple[int, float]:
        body = {"messages": chat, "max_tokens": tokens, "stream": True, **FIELDS}
        asked, first = time.perf_counter(), None
        with sent(port, body | {"stream_options": {"include_usage": True}}) as connection:
            for event in events(connection.getresponse()):
                if first is None and any(c["delta"].get("content") for c in event["choices"]):
                    first = time.perf_counter() - asked
        return event["usage"]["completion_tokens"], first

    start = time.perf_counter()
    with ThreadPoolExecutor(len(chats)) as pool:
        counts, waits = zip(*pool.map(client, chats), strict=True)
    return sum(counts) / (time.perf_counter() - start), np.median(waits)


def one_round(ways: list, clients: int) -> list[list[float]]:
    """For each way: the rate, and the wait for the first token in a crowd and alone."""
    return [[*way(fresh_chats(clients), TOKENS), way(fresh_chats(1), 4)[1]] for way in ways]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf")
    parser.add_argument("--llama-cpp", type=Path, required=True, help="a checkout with build/bin")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    clients, threads = options.clients, len(psutil.Process().cpu_affinity())

    lm, model, room = jaxgen.load(options.gguf), ("-m", options.gguf), 512 * clients
    lm.warmup()
    peer = options.llama_cpp / "build/bin/llama-server", "-t", threads, "-np", clients, "-c", room
    with (
        serving(*JAXGEN, *model, "--cache-tokens", room) as (ours, _),
        serving(*peer, *model) as (theirs, _),
    ):
        ways = {
            "lm.chat": partial(through_library, lm),
            "jaxgen serve": partial(through_server, ours),
            "llama-server": partial(through_server, theirs),
        }
        for way in ways.values():
            way(fresh_chats(clients), 4)
        rounds = [one_round(list(ways.values()), clients) for _ in range(options.rounds)]

    medians = dict(zip(ways, np.median(rounds, axis=0), strict=True))
    print(f"{len(lm.tokenizer.encode_chat(fresh_chats(1)[0]))} tokens in, {TOKENS} out")
    for name, (rate, crowded, alone) in medians.items():
        print(f"{name}: {rate:.0f} tokens/s; ratio {medians['jaxgen serve'][0] / rate:.2f}")
        if not np.isnan(alone):
            print(f"  first token after {crowded:.3f} s, or {alone:.3f} s for a client alone")


if __name__ == "__main__":
    main()
