"""Tokens per second through `lm.generate`."""

import itertools
import os
import time

import numpy as np

import jaxgen

THREADS = int(os.environ.get("JAXGEN_THREADS") or len(os.sched_getaffinity(0)))
GREEDY = jaxgen.Sampling(temperature=0, ignore_eos=True)
SAMPLING = jaxgen.Sampling(temperature=0.8, top_p=0.95, ignore_eos=True)
STORY = "Once upon a time, in a village by the sea,"

_seeds = itertools.count()


def fresh_prompts(lm: jaxgen.LM, rows: int, length: int) -> list[list[int]]:
    """They begin with random ids, so that no cached prefix helps, and end as a story begins."""
    story = lm.tokenizer.encode(STORY)[:8]
    noise = np.random.default_rng(next(_seeds)).integers(1000, 20000, (rows, length - len(story)))
    return [[*row, *story] for row in noise.tolist()]


def seconds(lm: jaxgen.LM, prompts: list[list[int]], tokens: int, sampling=SAMPLING) -> float:
    start = time.perf_counter()
    lm.generate(prompts, sampling, seed=next(_seeds), max_tokens=tokens)
    return time.perf_counter() - start


def decoding_rate(lm: jaxgen.LM, prompts: list[list[int]], tokens: int, sampling=SAMPLING) -> float:
    """Less the time to the first token. The prompts must have run, so both find them cached."""
    longer, first = (seconds(lm, prompts, count, sampling) for count in (1 + tokens, 1))
    return len(prompts) * tokens / (longer - first)


def rate(lm: jaxgen.LM, rows: int, prompt: int, decoded: int, sampling=SAMPLING) -> float:
    """Of decoding, or of the prompts if `decoded` is 0."""
    prompts = fresh_prompts(lm, rows, prompt)
    prefill = rows * prompt / seconds(lm, prompts, 1, sampling)
    return decoding_rate(lm, prompts, decoded, sampling) if decoded else prefill
