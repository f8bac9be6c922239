"""Tokens per second under a constraint, beside free text of the same length.

python benchmarks/serve_constraints.py [--model M] [--rounds 5]
"""

import argparse
import time

import numpy as np
from timing import SAMPLING

import jaxgen

CHAT = [{"role": "user", "content": "Invent a person, and describe them in JSON."}]
PROPERTIES = {
    "first_name": {"type": "string", "maxLength": 20},
    "year_of_birth": {"type": "integer", "minimum": 1900, "maximum": 2020},
    "marital_status": {"enum": ["single", "married", "widowed"]},
    "place_of_residence": {"type": "string", "maxLength": 30},
    "has_driving_licence": {"type": "boolean"},
}
SCHEMA = {
    "type": "object",
    "properties": PROPERTIES,
    "required": list(PROPERTIES),
    "additionalProperties": False,
}
CASES = {
    "free": {},
    "a regex that forces nothing": {"regex": ".{999,}"},
    "a schema": {"json_schema": SCHEMA},
}
ROWS = 1, 16


def rate(lm: jaxgen.LM, rows: int, fields: dict) -> float:
    start = time.perf_counter()
    replies = lm.chat([CHAT] * rows, SAMPLING, max_tokens=48, **fields)
    return sum(len(reply.tokens) for reply in replies) / (time.perf_counter() - start)


def one_round(lm: jaxgen.LM) -> list[list[float]]:
    return [[rate(lm, rows, fields) for fields in CASES.values()] for rows in ROWS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    lm = jaxgen.load(options.model, quantize="int4")
    lm.warmup()
    lm.chat(CHAT, json_schema=SCHEMA, max_tokens=1)
    medians = np.median([one_round(lm) for _ in range(options.rounds)], axis=0)
    for rows, rates in zip(ROWS, medians, strict=True):
        for name, own in zip(CASES, rates, strict=True):
            print(f"{rows:2} rows, {name}: {own:.0f} tokens/s; ratio {own / rates[0]:.2f}")


if __name__ == "__main__":
    main()
