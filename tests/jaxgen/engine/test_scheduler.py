"""Seeded property tests of the scheduler and the output processor against a simulated device."""

import dataclasses
import random
from collections import Counter, deque
from dataclasses import dataclass

import numpy as np
import pytest

import jaxgen
from jaxgen import Sampling
from jaxgen.engine.bucket_selection import ReplicaLoad, select_step_bucket
from jaxgen.engine.output_processor import OutputProcessor
from jaxgen.engine.request import Request
from jaxgen.engine.runner import ModelRunnerOutput
from jaxgen.engine.scheduler import Scheduler, SchedulerConfig
from jaxgen.finish import Finish
from jaxgen.pure.buckets import ACCELERATOR_BUCKETS, CPU_BUCKETS, Bucket

STOP_TOKEN = 5
SMALL_BUCKETS = dataclasses.replace(
    ACCELERATOR_BUCKETS,
    decode_sizes=(1, 4, 8),
    mixed_buckets=(Bucket(2, 24), Bucket(8, 24), Bucket(8, 64)),
    reserved_tokens=32,
    max_decode_steps=2,
)


@pytest.fixture(scope="module")
def tokenizer(tiny_folder):
    return jaxgen.load_tokenizer(tiny_folder)


def create_request(tokenizer, prompt, is_streaming=False, **fields):
    sampling = Sampling(**fields)
    request = Request(prompt, sampling, sampling, tokenizer)
    request.is_streaming = is_streaming
    return request


def sample_token(tokens, request):
    """A deterministic function of the whole prefix, within the request's constraint."""
    digest = hash(tuple(tokens))
    if request.constraint:
        allowed = np.flatnonzero(request.constraint.mask)
        return int(allowed[digest % len(allowed)])
    return STOP_TOKEN + digest % 97


def get_finish_code(tokens, request):
    if tokens[-1] in (request.rules.stop_tokens or ()):
        return Finish.STOP_TOKEN
    return Finish.LENGTH if len(tokens) >= request.max_length else Finish.RUNNING


@dataclass
class Slot:
    request: Request
    tokens: list
    num_cached: int
    pages: list
    is_running: bool = True

    @property
    def num_pending(self):
        return len(self.tokens) - self.num_cached if self.is_running else 0


class SimulatedEngine:
    """Plans each step from its own slots, as the device does, and checks every cache entry read."""

    def __init__(self, config, capacity=64, max_draft_length=0, checks_cache=True, seed=0):
        self.config, self.scheduler = config, Scheduler(config, capacity)
        self.output_processor = OutputProcessor(self.scheduler.running)
        self.slots, self.cache, self.in_flight, self.counts = {}, {}, deque(), Counter()
        self.max_draft_length, self.checks_cache = max_draft_length, checks_cache
        self.rng = random.Random(seed)

    def run_iteration(self, streaming_token_budget=None):
        updates, step = self.scheduler.schedule(streaming_token_budget)
        self.apply_updates(updates)
        if step:
            self.in_flight.append((step, self.run_steps(step)))
        assert step or self.in_flight or not self.scheduler.has_requests(), "deadlock"
        if len(self.in_flight) >= (self.config.buckets.pipeline_depth if step else 1):
            oldest, output = self.in_flight.popleft()
            changed = self.output_processor.process_output(oldest, output)
            self.scheduler.finish_step(changed, output.cached_lengths)
            self.output_processor.notify_queues()
        return step

    def run_until_idle(self):
        while self.in_flight or self.scheduler.has_requests():
            self.run_iteration()

    def apply_updates(self, updates):
        for replica, source, target in updates.page_copies:
            for offset in range(self.config.page_size):
                self.cache[replica, target, offset] = self.cache.get((replica, source, offset))
        for slot in updates.vacated_slots:
            del self.slots[slot]
        for it in updates.admitted:
            assert it.slot not in self.slots
            cached, pages = it.allocation.num_cached_tokens, list(it.allocation.pages)
            self.slots[it.slot] = Slot(it.request, list(it.request.tokens), cached, pages)
        for it in updates.resumed:
            assert not self.slots[it.slot].is_running
            self.slots[it.slot].tokens = list(it.request.tokens)
            self.slots[it.slot].is_running = True
        for it in updates.extended:
            self.slots[it.slot].pages = list(it.allocation.pages)
        self.counts.update(admitted=len(updates.admitted), extended=len(updates.extended))
        self.counts.update(copied=len(updates.page_copies))

    def run_steps(self, step):
        samples = [it for _ in range(step.num_steps) for it in self.run_step(step.bucket)]
        columns = map(list, zip(*samples, strict=True)) if samples else ([], [], [])
        cached_lengths = Counter({index: slot.num_cached for index, slot in self.slots.items()})
        return ModelRunnerOutput(*columns, None, cached_lengths if step.bucket.is_mixed else None)

    def run_step(self, bucket):
        samples, num_slots = [], self.config.buckets.max_num_seqs
        for replica in range(self.config.num_replicas):
            pending = sorted(
                (slot.num_pending, index)
                for index, slot in self.slots.items()
                if index // num_slots == replica
                and (slot.num_pending == 1 or (slot.num_pending and bucket.is_mixed))
            )
            remaining = bucket.num_tokens
            for num_pending, index in pending[: bucket.num_seqs]:
                count = min(num_pending, remaining)
                remaining -= count
                num_drafts = 0 if bucket.is_mixed else self.max_draft_length
                samples += self.advance_slot(replica, index, count, num_drafts)
            self.counts.update(padding=remaining, tokens=bucket.num_tokens - remaining)
        self.counts.update(steps=1)
        return samples

    def advance_slot(self, replica, index, count, num_drafts):
        slot, samples, threshold = self.slots[index], [], self.config.long_rope_threshold
        request = slot.request

        def locate(position):
            assert position < self.scheduler.sequence_capacity - 1
            page, offset = divmod(position, self.config.page_size)
            return replica, slot.pages[page], offset

        def compute_entry(position):
            is_long = threshold is not None and len(slot.tokens) > threshold
            return hash((is_long, *slot.tokens[: position + 1]))

        num_drafts = 0 if request.sampling.constraint else num_drafts
        if self.checks_cache:
            for position in range(slot.num_cached):
                assert self.cache[locate(position)] == compute_entry(position)
            end = min(slot.num_cached + count + num_drafts, request.max_length - 1)
            for position in range(slot.num_cached, end):
                self.cache[locate(position)] = "a rejected draft token"
        for _ in range(1 + self.rng.randint(0, num_drafts)):
            for position in range(slot.num_cached, slot.num_cached + count):
                self.cache[locate(position)] = self.checks_cache and compute_entry(position)
            slot.num_cached += count
            if slot.num_pending:
                break
            slot.tokens.append(sample_token(slot.tokens[0 if self.checks_cache else -1 :], request))
            finish = get_finish_code(slot.tokens, request)
            samples.append((index, slot.tokens[-1], finish))
            if finish or request.sampling.constraint or len(slot.tokens) - 1 == threshold:
                slot.is_running = False
                break
        return samples


def generate_alone(request):
    while not request.is_finished:
        token = sample_token(request.tokens, request)
        request.add_token(token, get_finish_code([*request.tokens, token], request))
    return request.completion


def create_config(buckets, num_pages, page_size=64, max_draft_length=0, **options):
    lookahead = buckets.max_steps_in_flight * (1 + max_draft_length)
    return SchedulerConfig(
        buckets, lambda _: num_pages, num_pages * page_size, page_size, 8192, lookahead, **options
    )


def run_random_workload(tokenizer, seed):
    rng = random.Random(seed)
    page_size, max_draft_length = rng.choice([4, 32]), rng.choice([0, 3])
    config = create_config(
        dataclasses.replace(SMALL_BUCKETS, pipeline_depth=rng.choice([1, 2, 4])),
        rng.choice([192, 384, 4096]) // page_size,
        page_size,
        max_draft_length,
        long_rope_threshold=rng.choice([None, 70]),
        num_replicas=rng.choice([1, 1, 3]),
    )
    engine = SimulatedEngine(config, max_draft_length=max_draft_length, seed=seed)
    prefixes = [[rng.randrange(6, 100) for _ in range(90)] for _ in range(2)]
    requests, expected = [], []
    for _ in range(25):
        prompt = rng.choice(prefixes)[: rng.randrange(90)]
        prompt += [rng.randrange(6, 100) for _ in range(rng.choice([1, 1, 2, 30]))]
        fields = rng.choice([{}, {"stop_tokens": [STOP_TOKEN]}, {"regex": "([x-z]{3}0123)+"}])
        fields |= {"max_tokens": rng.choice([1, 2, 9, 70]), "is_streaming": rng.random() < 0.2}
        requests.append(create_request(tokenizer, prompt, **fields))
        expected.append(generate_alone(create_request(tokenizer, prompt, **fields)))
        engine.scheduler.waiting.append(requests[-1])
        for _ in range(rng.choice([0, 0, 1, 12])):
            engine.run_iteration(streaming_token_budget=30)
        if rng.random() < 0.15:
            rng.choice(requests).is_cancelled = True
    engine.run_until_idle()
    for request, completion in zip(requests, expected, strict=True):
        assert request.completion == completion or (request.is_cancelled and not request.outcome)
    assert all(pool.num_free_pages == pool.num_pages for pool in engine.scheduler.pools)
    return engine.counts


def test_random_workloads_give_each_requests_own_tokens(tokenizer):
    num_workloads = 60
    counts = sum((run_random_workload(tokenizer, seed) for seed in range(num_workloads)), Counter())
    assert counts["admitted"] > 25 * num_workloads, "some sequences were preempted"
    assert counts["extended"] > 100
    assert counts["copied"] > 20


def run_offline(tokenizer, prompts, output_length, num_pages, max_num_seqs=2048):
    config = create_config(ACCELERATOR_BUCKETS.limit_sequences(max_num_seqs), num_pages)
    engine = SimulatedEngine(config, capacity=4096, checks_cache=False)
    requests = [create_request(tokenizer, prompt, max_tokens=output_length) for prompt in prompts]
    engine.scheduler.waiting.extend(requests)
    engine.run_until_idle()
    assert {request.output_length for request in requests} == {output_length}
    return engine.counts


def create_prompts(count, length):
    return np.random.default_rng(0).integers(6, 100, (count, length)).tolist()


@pytest.mark.parametrize(("num_pages", "max_num_seqs"), [(4096, 1024), (1100, 2048)])
def test_an_offline_job_computes_little_padding(tokenizer, num_pages, max_num_seqs):
    counts = run_offline(tokenizer, create_prompts(3072, 48), 48, num_pages, max_num_seqs)
    assert counts["tokens"] == 3072 * (48 + 47), "no token was computed twice"
    assert counts["padding"] < 0.05 * counts["tokens"]
    assert counts["extended"] == 0


def test_no_step_is_dispatched_past_max_tokens(tokenizer):
    assert run_offline(tokenizer, create_prompts(1, 10), 1, 64)["steps"] == 1
    assert run_offline(tokenizer, create_prompts(3, 10), 41, 64)["steps"] == 41
    assert run_offline(tokenizer, create_prompts(9, 10), 40, 64)["steps"] == 40


def test_repeated_prompts_do_not_block_the_queue(tokenizer):
    prompts = [prompt for prompt in create_prompts(16, 129) for _ in range(8)]
    counts = run_offline(tokenizer, prompts, 1, 4096)
    assert counts["tokens"] == 16 * (129 + 7)
    assert counts["steps"] <= 4


def test_steady_decoding_visits_no_sequence(tokenizer):
    engine = SimulatedEngine(create_config(ACCELERATOR_BUCKETS, 4096), 4096, checks_cache=False)
    prompts = create_prompts(300, 8)
    engine.scheduler.waiting.extend(create_request(tokenizer, it, max_tokens=99) for it in prompts)
    steps = [engine.run_iteration() for _ in range(20)]
    assert [(it.bucket, it.token_counts) for it in steps[10:]] == [(Bucket(384, 384), {})] * 10


def test_a_stream_limits_the_token_budget(tokenizer):
    def get_largest_step(is_streaming):
        engine = SimulatedEngine(create_config(ACCELERATOR_BUCKETS, 4096), 4096, checks_cache=False)
        engine.scheduler.waiting.append(create_request(tokenizer, [7], is_streaming, max_tokens=99))
        engine.run_iteration()
        prompts = create_prompts(8, 1000)
        engine.scheduler.waiting.extend(
            create_request(tokenizer, it, max_tokens=1) for it in prompts
        )
        return max(engine.run_iteration(1500).bucket.num_tokens for _ in range(10))

    assert (get_largest_step(True), get_largest_step(False)) == (1024, 4096)


def test_cancelled_requests_do_not_accumulate_behind_a_full_batch(tokenizer):
    engine = SimulatedEngine(create_config(SMALL_BUCKETS, 4096), 4096, checks_cache=False)
    engine.scheduler.waiting.extend(
        create_request(tokenizer, [7], max_tokens=999) for _ in range(9)
    )
    for _ in range(300):
        engine.scheduler.waiting.append(request := create_request(tokenizer, [7], max_tokens=1))
        request.is_cancelled = True
        engine.run_iteration()
    assert len(engine.scheduler.waiting) < 100


@pytest.mark.parametrize("base", [CPU_BUCKETS, ACCELERATOR_BUCKETS], ids=["cpu", "accelerator"])
def test_every_load_has_a_bucket_that_holds_its_decode_tokens(base):
    rng = random.Random(0)
    for _ in range(2000):
        max_num_seqs = rng.choice([1, 3, 32, 200, 2048, 5000])
        config, num_decoding = base.limit_sequences(max_num_seqs), rng.randrange(max_num_seqs)
        num_prefills = rng.randint(1, min(max_num_seqs - num_decoding, 300))
        lengths = sorted(rng.choice([2, 100, 9000]) for _ in range(num_prefills))
        load = ReplicaLoad(num_decoding, lengths)
        bucket = select_step_bucket(config, [load], rng.randrange(5000), rng.random() < 0.5, False)
        assert bucket in config.mixed_buckets
        assert num_decoding < bucket.num_seqs <= max_num_seqs
        assert num_decoding < bucket.num_tokens
