import io
import itertools
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import abstract
import checkpoints
import jax
import numpy as np
import psutil
import pytest
from pipelining import use_pipelined_buckets
from tqdm import tqdm

import jaxgen
from jaxgen import LM, Sampling
from jaxgen.engine import memory
from jaxgen.engine.programs import ProgramSpec, StepOperands, get_jitted_steps
from jaxgen.engine.runner import ModelRunner
from jaxgen.engine.timing import StepTimer
from jaxgen.progress import Progress
from jaxgen.pure.drafts import create_proposer
from jaxgen.pure.step import StepShape, TokenMasks
from jaxgen_kernels.dispatch import Kernels, backend_for
from jaxgen_models.hooks import NO_HOOKS

on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="a promise of the CPU kernels")


def fresh(lm, **options):
    return LM(lm.model, lm.tokenizer, **options)


def workload(seed, count):
    """Prompts of all lengths that share some prefixes, with settings that often loop."""
    rng = np.random.default_rng(seed)
    stems = rng.integers(5, checkpoints.VOCAB, (3, 200)).tolist()
    prompts = [
        stems[rng.integers(3)][: rng.integers(200)]
        + rng.integers(5, 99, rng.integers(1, 99)).tolist()
        for _ in range(count)
    ]
    samplings = [
        Sampling(
            seed=row,
            temperature=rng.choice([0, 0.3, 1]),
            top_p=rng.choice([0.8, 1]),
            repetition_penalty=rng.choice([0.3, 1, 1.2]),
            frequency_penalty=rng.choice([-0.5, 0, 0.1]),
            max_tokens=rng.integers(1, 150),
            logprobs=1,
        )
        for row in range(count)
    ]
    return prompts, samplings


@pytest.fixture
def steps(monkeypatch):
    """For each step: how many tokens it computed, and how many it sampled."""
    monkeypatch.setattr(StepTimer, "select_num_tokens", lambda *_: 1)
    records, dispatch = [], ModelRunner.dispatch

    def record_dispatch(self, spec, step):
        before = np.array(self.device_state.arrays.cached_lengths)
        pending = dispatch(self, spec, step)
        num_computed = np.maximum(
            np.array(self.device_state.arrays.cached_lengths) - before, 0
        ).sum()
        records.append((num_computed, np.sum(np.asarray(pending.arrays.samples)[:, 0] >= 0)))
        return pending

    monkeypatch.setattr(ModelRunner, "dispatch", record_dispatch)
    return records


@on_cpu
@pytest.mark.slow
def test_a_request_gives_the_same_bits_whatever_else_happens(tiny_int4, steps, monkeypatch):
    prompts, samplings = workload(0, 40)
    alone = [
        fresh(tiny_int4, speculate=False).generate(prompt, sampling)
        for prompt, sampling in zip(prompts, samplings, strict=True)
    ]
    assert max(drawn for _, drawn in steps) == 1
    steps.clear()
    lm = fresh(tiny_int4)
    assert list(map(lm.generate, prompts, samplings)) == alone
    assert max(drawn for _, drawn in steps) == 8, "guesses were accepted"
    with monkeypatch.context() as patch:
        patch.setattr(StepTimer, "select_num_tokens", lambda *_: 16)
        assert lm.generate(prompts, samplings) == alone
        assert list(map(lm.generate, prompts[:9], samplings)) == alone[:9]

    steps.clear()
    assert fresh(tiny_int4).generate(prompts[::-1], samplings[::-1]) == alone[::-1]
    roomy = sum(fed for fed, _ in steps)
    steps.clear()
    assert fresh(tiny_int4, cache_tokens=512).generate(prompts, samplings) == alone
    assert sum(fed for fed, _ in steps) > roomy, "rows were computed again"


@pytest.mark.slow
def test_the_pool_and_the_rows_grow(tiny, monkeypatch):
    prompts, samplings = workload(1, 1)
    sampling = samplings[0].replace(max_tokens=150, ignore_eos=True, logprobs=None)
    expected = tiny.generate(prompts[0][:40], sampling)
    monkeypatch.setattr(memory, "_INITIAL_TOKENS", 128)
    monkeypatch.setattr(memory, "_RESERVED_TOKENS", 128)
    monkeypatch.setattr("jaxgen.engine.engine._INITIAL_CAPACITY", 128)
    lm = fresh(tiny)
    assert lm.generate(prompts[0][:40], sampling).tokens == expected.tokens
    assert lm.engine._runner.device_state.arrays.cache[0].count == 8


@on_cpu
def test_the_pool_grows_within_its_arrays(tiny, monkeypatch, compilations):
    monkeypatch.setattr(memory, "_INITIAL_TOKENS", 128)
    lm = fresh(tiny)
    lm.generate([5] * 20, max_tokens=2)
    compilations.clear()
    lm.generate([6] * 300, max_tokens=2)
    assert lm.engine._scheduler.pools[0].num_pages == 8
    assert [name for name in compilations if "run_steps" in name] == []


@on_cpu
@pytest.mark.parametrize(
    ("kernels", "tokens", "pool", "arrays"),
    [("auto", None, 8, 4096), ("auto", 6400, 100, 100), ("reference", None, 8, 8)],
)
def test_a_servers_pool_keeps_prefixes(tiny_folder, monkeypatch, kernels, tokens, pool, arrays):
    monkeypatch.setattr(memory, "_INITIAL_TOKENS", 128)
    model = jaxgen.load(tiny_folder, dtype="float32", kernels=kernels).model
    sizes = memory.create_memory_plan(model, None, jax.devices()[0], tokens, None)
    assert sizes.fix_size(for_serving=True) == arrays
    assert (
        sizes.select_pool_size(1),
        sizes.get_array_size(pool),
        sizes.select_pool_size(10**6),
    ) == (pool, *[arrays] * 2)


@pytest.mark.skipif(not psutil.LINUX, reason="reads Linux's limits")
def test_the_pool_stays_within_the_address_space(monkeypatch):
    limit = psutil.Process().memory_info().vms + (100 << 20)
    monkeypatch.setattr(psutil.Process, "rlimit", lambda *_: (limit, limit))
    assert all(50 << 20 < size < 150 << 20 for size in memory._get_host_bytes())


def test_unused_pages_do_not_trip_the_check_for_nan(tiny):
    lm, expected = fresh(tiny, cache_tokens=512), tiny.generate([5, 6], max_tokens=3, seed=0)
    runner = lm.engine._get_runner()
    cache = jax.tree.map(lambda array: array * np.nan, runner.device_state.arrays.cache)
    runner.device_state.arrays = runner.device_state.arrays.replace(cache=cache)
    jax.config.update("jax_debug_nans", True)
    try:
        assert lm.generate([5, 6], max_tokens=3, seed=0).tokens == expected.tokens
    finally:
        jax.config.update("jax_debug_nans", False)


def test_a_prompt_is_computed_once(tiny, steps):
    lm, prompt = fresh(tiny), np.random.default_rng(0).integers(5, 200, 420).tolist()
    samples = lm.generate([prompt] * 16, seed=0, max_tokens=1)
    assert sum(fed for fed, _ in steps) == 420 + 15
    assert len({tuple(done.tokens) for done in samples}) > 4

    reply = lm.generate(prompt, max_tokens=30, ignore_eos=True)
    steps.clear()
    lm.generate([*prompt, *reply.tokens[:29], 7, 8, 9], max_tokens=1)
    assert sum(fed for fed, _ in steps) == 3 + (420 + 29) % 64  # too few to be worth a copy
    steps.clear()
    lm.with_model(lm.model).generate(prompt, max_tokens=1)
    assert sum(fed for fed, _ in steps) == 420


def test_a_request_that_can_never_fit_is_refused(tiny_int4):
    lm = fresh(tiny_int4, cache_tokens=128)
    with pytest.raises(ValueError, match=r"\(100\) \+ max_tokens \(50\) exceeds .*\(128\)"):
        lm.generate([7] * 100, max_tokens=50)


@on_cpu
def test_a_pipelined_engine_gives_the_same_results(tiny_int4, monkeypatch):
    prompts, samplings = workload(4, 3)
    expected = tiny_int4.generate(prompts, samplings)
    use_pipelined_buckets(monkeypatch)
    assert fresh(tiny_int4).generate(prompts, samplings) == expected


@on_cpu
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        (StepShape(1, 8, 20, 7), {"bits": 4}),
        (StepShape(16, 256, 20), {"bits": 4, "tied": True}),
        (StepShape(16, 16, 20), {"tied": True}),
    ],
    ids=["int4 decoding", "int4 prefill", "bfloat16 decoding"],
)
def test_steps_copy_no_weights_and_no_cache(shape, options):
    kernels = Kernels.of("cpu", backend_for(jax.devices()[0]))
    model, state = abstract.model_and_state(kernels, **options)
    masks = TokenMasks(np.zeros(16, bool), np.zeros((16, 128256 // 8), np.uint8))
    operands = StepOperands(model, create_proposer(model, True), NO_HOOKS, masks, np.int32(1))
    spec = ProgramSpec(shape, 1 if shape.is_prefill else 16, has_masks=True)
    compiled = get_jitted_steps("cpu").lower(spec, state.replace(keys=None), operands).compile()
    activations = 4 * (shape.num_tokens * (3 * 4096 + 2 * 14336) + shape.num_seqs * 3 * 128256)
    smallest_matrix_as_int4 = 4096 * 4096 / 2  # a layer's cache is larger still
    assert compiled.memory_analysis().temp_size_in_bytes < activations + smallest_matrix_as_int4


def test_threads_and_interleaved_streams(tiny):
    prompts, samplings = workload(2, 8)
    expected = [done.text for done in tiny.generate(prompts, samplings)]

    def streamed(prompt, sampling):
        return "".join(piece.text for piece in tiny.stream(prompt, sampling))

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(streamed, prompts, samplings)) == expected
    rounds = itertools.zip_longest(*map(tiny.stream, prompts, samplings))
    assert ["".join(p.text for p in row if p) for row in zip(*rounds, strict=True)] == expected


@pytest.fixture
def gate(monkeypatch):
    """Each run of the step waits for a permit."""
    permits, run = threading.Semaphore(0), ModelRunner.dispatch

    def gated(self, spec, step):
        assert permits.acquire(timeout=600)
        return run(self, spec, step)

    monkeypatch.setattr(ModelRunner, "dispatch", gated)
    yield permits
    permits.release(10**4)


def test_closing_a_stream_frees_its_row(tiny, steps, gate):
    lm = fresh(tiny)
    stream = lm.stream("a", ignore_eos=True, logit_bias={checkpoints.token("a"): 99})
    gate.release()
    next(stream)
    stream.close()
    gate.release(1000)
    lm.generate("b", max_tokens=1)
    assert len(steps) <= 3, "its first, one that may have been under way, and the new row's"


def test_ctrl_c_keeps_finished_rows_and_leaves_the_model_usable(tiny, gate, monkeypatch):
    lm, samplings = fresh(tiny), [Sampling(max_tokens=n, ignore_eos=True) for n in (1, 90)]

    def interrupt_once_a_row_is_done(self, rows, tokens):
        if rows:
            # A process that a shell started in the background ignores SIGINT.
            previous = signal.signal(signal.SIGINT, signal.default_int_handler)
            try:
                signal.raise_signal(signal.SIGINT)
            finally:
                signal.signal(signal.SIGINT, previous)

    gate.release()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as raised:  # noqa: PT012
        patch.setattr(Progress, "update", interrupt_once_a_row_is_done)
        lm.generate(["a", "b"], samplings)
    gate.release(1000)
    first, second = lm.generate(["a", "b"], samplings)
    assert raised.value.results == [first, None]
    assert second.tokens == tiny.generate("b", samplings[1]).tokens


def test_a_faulty_processor_fails_only_its_own_call(tiny):
    def faulty(logits, history):
        raise RuntimeError("my own fault")

    lm, (prompts, samplings) = fresh(tiny), workload(2, 8)
    with ThreadPoolExecutor(1) as pool:
        bystander = pool.submit(lm.generate, prompts, samplings)
        while not bystander.done():
            with pytest.raises(RuntimeError, match="my own fault"):
                lm.generate("a", processor=faulty)
    assert [c.tokens for c in bystander.result()] == [
        c.tokens for c in lm.generate(prompts, samplings)
    ]


def test_shared_prompts_do_not_grow_the_pool(tiny, monkeypatch):
    monkeypatch.setattr(memory, "_INITIAL_TOKENS", 128 * 64)
    lm = fresh(tiny)
    lm.generate([list(range(5, 205)) * 2] * 32, max_tokens=2)
    assert lm.engine._scheduler.pools[0].num_pages == 128


def test_python_exits_with_a_stream_still_running(tiny_folder):
    program = (
        "import jaxgen, sys; s = jaxgen.load(sys.argv[1]).stream('a', ignore_eos=True); next(s)"
    )
    assert subprocess.run([sys.executable, "-c", program, tiny_folder]).returncode == 0


def test_a_row_that_crosses_longrope_leaves_shared_pages_alone(tmp_path):
    folder = checkpoints.write_tiny(tmp_path, "longrope", original_max_position_embeddings=80)
    lm, prompt = jaxgen.load(folder, dtype="float32"), list(range(10, 80))
    short = lm.generate(prompt, max_tokens=5, ignore_eos=True)
    crossing = lm.generate(prompt, max_tokens=20, ignore_eos=True)
    assert lm.generate(prompt, max_tokens=5, ignore_eos=True) == short
    tokens = prompt + crossing.tokens
    assert [lm.logits(tokens[:n])[-1].argmax() for n in range(70, 90)] == crossing.tokens


def test_after_warmup_nothing_compiles(tiny, compilations):
    lm = fresh(tiny)
    lm.warmup()
    compilations.clear()
    prompts, samplings = workload(3, 40)
    lm.generate(prompts, samplings)
    lm.generate(prompts[0])
    assert compilations == []


@pytest.mark.parametrize(("terminal", "quiet", "shown"), [(1, 0, 1), (0, 0, 0), (1, 1000, 0)])
def test_progress_shows_for_a_long_job_in_a_terminal(tiny, monkeypatch, terminal, quiet, shown):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr("sys.stderr", screen)
    monkeypatch.setattr("jaxgen.progress._QUIET_SECONDS", quiet)
    monkeypatch.setattr("jaxgen.progress.tqdm", partial(tqdm, mininterval=0))
    tiny.generate(["a", "b"], max_tokens=3)
    assert bool(re.search(r"2/2 \[.*<00:00.* tokens/s", screen.getvalue())) == shown
    assert bool(screen.getvalue()) == shown


def test_a_cache_of_final_size_cuts_a_generous_limit(tiny, monkeypatch):
    lm = jaxgen.LM(tiny.model, tiny.tokenizer, cache_tokens=128)
    monkeypatch.setattr("jaxgen.engine.runner.ModelRunner.warmup", lambda *_, **__: None)
    lm.engine.warmup(for_serving=True)
    assert (
        lm.input_processor.create_prompt_request(
            [5] * 100, jaxgen.Sampling(max_tokens=400)
        ).rules.max_tokens
        == 28
    )
    with pytest.raises(ValueError, match=r"prompt_length \(128\) \+ max_tokens \(1\)"):
        lm.input_processor.create_prompt_request([5] * 128, jaxgen.Sampling(max_tokens=400))
