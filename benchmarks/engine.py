"""The engine on CPU: host throughput, overhead, prefix sharing and speculation."""

import argparse
import dataclasses
import inspect
import statistics
import textwrap
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from itertools import cycle
from queue import SimpleQueue
from unittest import mock

import jax
import numpy as np
from timing import SAMPLING, STORY

import jaxgen
from jaxgen.engine.output_processor import OutputProcessor
from jaxgen.engine.runner import ModelRunner, ModelRunnerOutput
from jaxgen.engine.scheduler import Scheduler, SchedulerConfig
from jaxgen.engine.sequence import ScheduledStep, SlotUpdates
from jaxgen.finish import Finish
from jaxgen.pure.buckets import ACCELERATOR_BUCKETS
from jaxgen_kernels.pages import PAGE_SIZE

SMALL, MEDIUM = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
STOP_STRINGS = ["THE END", "\n\n\n\n\n\n"]
rng = np.random.default_rng(0)


def time_call(function: Callable, *arguments, **options) -> float:
    start = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start


class ReplayDevice:
    """Stands in for the model runner: it follows the scheduler's plan and samples from `tokens`."""

    def __init__(self, tokens: Iterator[int], num_slots: int) -> None:
        self._tokens, self._cached_lengths = tokens, np.zeros(num_slots, int)

    def run_step(
        self, updates: SlotUpdates, step: ScheduledStep, scheduler: Scheduler
    ) -> ModelRunnerOutput:
        for sequence in updates.admitted:
            self._cached_lengths[sequence.slot] = sequence.allocation.num_cached_tokens
        output = ModelRunnerOutput([], [], [], None, None)
        for slot, sequence in scheduler.running.items():
            count = step.token_counts.get(sequence, 1)
            self._cached_lengths[slot] += count
            if count and self._cached_lengths[slot] >= sequence.request.prompt_length:
                is_last = self._cached_lengths[slot] + 1 == sequence.request.max_length
                output.slots.append(slot)
                output.tokens.append(next(self._tokens))
                output.finish_codes.append(int(Finish.LENGTH if is_last else Finish.RUNNING))
        cached_lengths = self._cached_lengths.tolist() if step.bucket.is_mixed else None
        return output._replace(cached_lengths=cached_lengths)


def measure_host_throughput(num_seqs: int = 1024, num_requests: int = 4096) -> None:
    """Host time alone, with an accelerator's buckets, 128/128 tokens and two stop strings."""
    lm, seconds = jaxgen.load(SMALL), Counter[str]()

    def run_stage(name: str, function: Callable, *arguments):
        start = time.perf_counter()
        result = function(*arguments)
        seconds[name] += time.perf_counter() - start
        return result

    corpus = lm.tokenizer.encode(inspect.getsource(argparse) + inspect.getsource(statistics))
    starts = rng.choice(len(corpus) - 128, num_requests, replace=False)
    prompts = [lm.tokenizer.decode(corpus[start : start + 128]) for start in starts]
    sampling = SAMPLING.replace(max_tokens=128, stop=STOP_STRINGS)
    create_request, output_queue = lm.input_processor.create_prompt_request, SimpleQueue()
    requests = [run_stage("input processor", create_request, it, sampling) for it in prompts]
    for request in requests:
        request.output_queue, request.is_streaming = output_queue, False

    buckets = dataclasses.replace(ACCELERATOR_BUCKETS.limit_sequences(num_seqs), max_decode_steps=1)
    num_pages, context_length, lookahead = 8 * num_seqs, 8192, buckets.pipeline_depth
    config = SchedulerConfig(
        buckets, lambda _: num_pages, num_pages * PAGE_SIZE, PAGE_SIZE, context_length, lookahead
    )
    scheduler, device = Scheduler(config, 4096), ReplayDevice(cycle(corpus), num_seqs)
    output_processor, in_flight = OutputProcessor(scheduler.running), deque()
    scheduler.waiting.extend(requests)
    while in_flight or scheduler.has_requests():
        updates, step = run_stage("scheduler", scheduler.schedule)
        if step:
            in_flight.append((step, device.run_step(updates, step, scheduler)))
        if not step or len(in_flight) == buckets.pipeline_depth:
            step, output = in_flight.popleft()
            changed = run_stage("output processor", output_processor.process_output, step, output)
            run_stage("scheduler", scheduler.finish_step, changed, output.cached_lengths)
            run_stage("output processor", output_processor.notify_queues)

    num_tokens = sum(len(request.completion.tokens) for request in requests)
    for name, total in seconds.items():
        print(f"{name}: {1e6 * total / num_tokens:.2f} us per output token")
    rate = num_tokens / (seconds["scheduler"] + seconds["output processor"])
    print(f"scheduler and output processor at {num_seqs} sequences: {rate:,.0f} output tokens/s")


def measure_overhead() -> None:
    """Everything outside the compiled step counts as overhead."""
    lm, dispatch, step_seconds = jaxgen.load(SMALL, quantize="int4"), ModelRunner.dispatch, []
    lm.warmup()

    def time_dispatch(*arguments):
        start = time.perf_counter()
        pending = dispatch(*arguments)
        jax.block_until_ready(pending.arrays)
        step_seconds.append(time.perf_counter() - start)
        return pending

    for count in (1, 100, 1000):
        prompts = [f"{rng.integers(10**9)}. {STORY}" for _ in range(count)]
        fields = {"max_tokens": 200 if count == 1 else 24, "stop": STOP_STRINGS}
        step_seconds.clear()
        with mock.patch.object(ModelRunner, "dispatch", time_dispatch):
            total = time_call(lm.generate, prompts, SAMPLING, **fields)
        print(f"{count:5} prompts: {total:5.1f} s, {1 - sum(step_seconds) / total:.1%} on the host")


def measure_prefix_sharing() -> None:
    lm = jaxgen.load(MEDIUM, quantize="int4")
    lm.warmup()

    def time_first_tokens(num_samples: int) -> float:
        prompt = rng.integers(1000, 20000, 1000).tolist()
        return time_call(lm.generate, [prompt] * num_samples, SAMPLING, max_tokens=1)

    rounds = [(time_first_tokens(1), time_first_tokens(16)) for _ in range(5)]
    one, sixteen = np.median(rounds, axis=0)
    print(f"16 samples of a 1,000-token prompt start in {sixteen / one:.2f} times one prefill")


def measure_speculation() -> None:
    speculative = jaxgen.load(MEDIUM, quantize="int4")
    plain = jaxgen.LM(speculative.model, speculative.tokenizer, speculate=False)
    code = inspect.getsource(textwrap.indent)
    edit = f"Rename `prefix` to `margin` in this code, and print all of it.\n```python\n{code}```"
    for name, message, sampling in [
        ("editing code", edit, jaxgen.Sampling(temperature=0)),
        ("a sampled story", "Write a long story about a clockmaker.", SAMPLING.replace(seed=0)),
    ]:
        chat, sampling = [{"role": "user", "content": message}], sampling.replace(max_tokens=128)
        assert speculative.chat(chat, sampling) == plain.chat(chat, sampling)
        speedups = [
            time_call(plain.chat, chat, sampling) / time_call(speculative.chat, chat, sampling)
            for _ in range(7)
        ]
        print(f"speculation on {name}: {statistics.median(speedups):.2f} times as fast")


BENCHMARKS = {
    "host": measure_host_throughput,
    "overhead": measure_overhead,
    "sharing": measure_prefix_sharing,
    "speculation": measure_speculation,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    for name in parser.parse_args().only:
        BENCHMARKS[name]()
