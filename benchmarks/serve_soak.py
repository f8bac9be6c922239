"""Many clients, some of which hang up or send nonsense: counts the outcomes and watches memory.

python benchmarks/serve_soak.py MODEL [--clients 64] [--minutes 10] [--pause 2] [SERVE FLAGS]
"""

import argparse
import json
import random
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
from serve_tools import JAXGEN, events, sent, serving

NONSENSE = [None, True, -1, 1e99, "", "\ud800", [[]], {"a": None}, "x" * 2000]
PARAMS = "messages n seed stop logit_bias top_p response_format max_tokens tools stream colour"


def some_chat(rng: random.Random) -> dict:
    number = rng.randrange(10**6)
    schema = {"type": "object", "properties": {str(number): {"type": "string", "maxLength": 9}}}
    extras = [
        {},
        {"n": 4},
        {"logprobs": True, "top_logprobs": 5},
        {"stop": ["e", str(number)], "repetition_penalty": 1.1},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}},
    ]
    messages = [{"role": "user", "content": f"{number} " * rng.randrange(1, 30)}]
    return {"messages": messages, "max_tokens": rng.randrange(1, 48), **rng.choice(extras)}


def status_of(port: int, body: dict | bytes | None, **options: str) -> int:
    with sent(port, body, **options) as connection:
        response = connection.getresponse()
        response.read()
        return response.status


def whole(port: int, rng: random.Random) -> int:
    return status_of(port, some_chat(rng))


def streamed(port: int, rng: random.Random) -> int:
    with sent(port, some_chat(rng) | {"stream": True}) as connection:
        response = connection.getresponse()
        return 500 if any("error" in event for event in events(response)) else response.status


def leaves_midway(port: int, rng: random.Random) -> int:
    with sent(port, some_chat(rng) | {"stream": True, "max_tokens": None}) as connection:
        response = connection.getresponse()
        response.readline()
        response.close()
        return response.status


def leaves_unanswered(port: int, rng: random.Random) -> int:
    with sent(port, some_chat(rng) | {"max_tokens": None, "ignore_eos": True}):
        time.sleep(rng.uniform(0, 0.02))
    return 0


def leaves_mid_body(port: int, rng: random.Random) -> int:
    with sent(port, b'{"mess', **{"Content-Length": "99"}):
        return 0


def bad_value(port: int, rng: random.Random) -> int:
    return status_of(port, some_chat(rng) | {rng.choice(PARAMS.split()): rng.choice(NONSENSE)})


def bad_json(port: int, rng: random.Random) -> int:
    body = json.dumps(some_chat(rng)).encode()
    return status_of(port, body[: rng.randrange(len(body))] + rng.randbytes(2))


def oversized(port: int, rng: random.Random) -> int:
    return status_of(port, b"", **{"Content-Length": str(1 << 30)})


ACTS = [whole, streamed] * 2 + [leaves_midway, leaves_unanswered, leaves_mid_body]
ACTS += [bad_value, bad_json, oversized]


def client(port: int, seed: int, until: float, pause: float) -> Counter:
    rng, outcomes = random.Random(seed), Counter()
    while time.monotonic() < until:
        act = rng.choice(ACTS)
        outcomes[act.__name__, act(port, rng)] += 1
        time.sleep(rng.uniform(0, 2 * pause))
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--minutes", type=int, default=10)
    parser.add_argument("--pause", type=float, default=2, help="mean seconds between requests")
    options, flags = parser.parse_known_args()
    with (
        tempfile.TemporaryFile("w+") as log,
        serving(*JAXGEN, "-m", options.model, *flags, log=log) as (port, pid),
        ThreadPoolExecutor(options.clients) as pool,
    ):
        server, until = psutil.Process(pid), time.monotonic() + 60 * options.minutes
        runs = pool.map(lambda n: client(port, n, until, options.pause), range(options.clients))
        for minute in range(1, options.minutes + 1):
            time.sleep(60)
            megabytes = server.memory_info().rss / 1e6
            print(f"minute {minute:2}: {megabytes:.1f} MB, {server.num_fds()} files", flush=True)
        outcomes = sum(runs, Counter())
        time.sleep(1)
        with sent(port, None, "/health") as connection:
            rows = json.load(connection.getresponse())["rows"]
        log.seek(0)
        print(f"The server's log:\n{log.read()}")

    for (act, status), count in sorted(outcomes.items()):
        print(f"{act:18}{status or '':4}{count:7}")
    faults = sum(count for (_, status), count in outcomes.items() if status >= 500)
    print(f"{outcomes.total()} requests, {faults} with a 5xx, {rows} rows left in the engine")
    raise SystemExit(bool(faults or rows))


if __name__ == "__main__":
    main()
