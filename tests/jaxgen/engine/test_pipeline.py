"""The engine as it runs on an accelerator: many slots, steps in flight, and few transfers."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import abstract
import checkpoints
import jax
import numpy as np
import pytest
from pipelining import use_pipelined_buckets

import jaxgen
from jaxgen import LM, Sampling
from jaxgen.engine import device_state, slots
from jaxgen.engine.device_state import DeviceState
from jaxgen.engine.input_processor import InputProcessor
from jaxgen.engine.memory import create_memory_plan
from jaxgen.engine.runner import ModelRunner
from jaxgen.engine.timing import StepTimer
from jaxgen.pure.step import StepShape
from jaxgen_kernels.backend import Backend
from jaxgen_kernels.dispatch import Kernels
from jaxgen_kernels.pages import PAGE_SIZE

on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="a promise of the CPU kernels")


def create_lm(lm, **options):
    return LM(lm.model, lm.tokenizer, **options)


def create_workload(count, max_prompt_length, max_output_length):
    rng = np.random.default_rng(0)
    lengths = rng.integers(2, max_prompt_length, count)
    prompts = [rng.integers(5, checkpoints.VOCAB, length).tolist() for length in lengths]
    samplings = [
        Sampling(
            seed=index,
            temperature=rng.choice([0, 1]),
            top_k=rng.choice([0, 20]),
            repetition_penalty=rng.choice([0.3, 1, 1.2]),
            max_tokens=rng.integers(max_output_length // 2, max_output_length),
            ignore_eos=True,
        )
        for index in range(count)
    ]
    return prompts, samplings


@on_cpu
def test_2048_concurrent_sequences_give_the_same_tokens_as_one_at_a_time(tiny_int4, monkeypatch):
    prompts, samplings = create_workload(2048, 6, 14)
    expected = list(map(tiny_int4.generate, prompts, samplings))
    batch_sizes, collect = [], ModelRunner.collect

    def record_batch_size(self, pending):
        output = collect(self, pending)
        batch_sizes.append(len(set(output.slots)))
        return output

    monkeypatch.setattr(ModelRunner, "collect", record_batch_size)
    monkeypatch.setattr("jaxgen.jobs._SUBMIT_BATCH_SIZE", len(prompts))
    assert create_lm(tiny_int4, max_num_seqs=2048).generate(prompts, samplings) == expected
    assert max(batch_sizes) == 2048


@on_cpu
def test_preemption_with_steps_in_flight_changes_no_token(tiny_int4, monkeypatch):
    prompts, samplings = create_workload(8, 40, 330)
    expected = tiny_int4.generate(prompts, samplings)
    use_pipelined_buckets(monkeypatch)
    admitted, apply_updates = [], DeviceState.apply_updates

    def record_admissions(self, updates, num_running):
        admitted.extend(updates.admitted)
        apply_updates(self, updates, num_running)

    monkeypatch.setattr(DeviceState, "apply_updates", record_admissions)
    assert create_lm(tiny_int4, cache_tokens=512).generate(prompts, samplings) == expected
    assert len(admitted) > len(prompts)


@on_cpu
@pytest.mark.slow
def test_a_draft_model_changes_no_token_under_preemption(tiny_int4, tiny):
    prompts, samplings = create_workload(6, 100, 150)
    lm = create_lm(tiny_int4, cache_tokens=384, max_num_seqs=4, draft_model=tiny.model)
    assert lm.generate(prompts, samplings) == tiny_int4.generate(prompts, samplings)


@on_cpu
def test_a_step_in_flight_does_not_recompute_long_rope_in_shared_pages(tmp_path, monkeypatch):
    use_pipelined_buckets(monkeypatch)
    directory = checkpoints.write_tiny(tmp_path, "longrope", original_max_position_embeddings=80)
    lm, prompt = jaxgen.load(directory, dtype="float32"), list(range(10, 89))
    expected = lm.generate(prompt, max_tokens=1, logprobs=0)
    # The other prompts keep mixed steps in flight while the first crosses the threshold.
    prompts = [prompt, *([token] * 400 for token in range(5, 8))]
    lm.generate(prompts, max_tokens=4, ignore_eos=True, logprobs=0)
    assert lm.generate(prompt, max_tokens=1, logprobs=0) == expected


def test_steady_decoding_uploads_nothing_and_reads_only_new_tokens(tiny_int4, monkeypatch):
    use_pipelined_buckets(monkeypatch)
    lm, num_seqs, num_steps = create_lm(tiny_int4, speculate=False), 8, 200
    run_iteration, collect, read_sizes = lm.engine._run_iteration, ModelRunner.collect, []

    def run_guarded_iteration():
        if 10 <= len(read_sizes) < num_steps - 10:
            assert len(lm.engine._in_flight) == 3
            assert lm.engine._runner.device_state._masks is None
            with jax.transfer_guard_host_to_device("disallow_explicit"):
                return run_iteration()
        return run_iteration()

    def count_read_bytes(self, pending):
        read_sizes.append(sum(array.nbytes for array in jax.tree.leaves(pending.arrays)))
        return collect(self, pending)

    monkeypatch.setattr(lm.engine, "_run_iteration", run_guarded_iteration)
    monkeypatch.setattr(ModelRunner, "collect", count_read_bytes)
    lm.generate([[5 + i, 6] for i in range(num_seqs)], max_tokens=num_steps, ignore_eos=True)
    assert read_sizes[1:] == [num_seqs * 3 * 4] * (num_steps - 1), "slot, token and finish code"


def test_admission_uploads_far_less_than_the_state(tiny_int4, monkeypatch):
    uploaded_sizes = []

    def count_bytes(program):
        def run_program(mesh, arrays, *update):
            uploaded_sizes.extend(array.nbytes for array in jax.tree.leaves(update))
            return program(mesh, arrays, *update)

        return run_program

    for name in "_scatter_entries", "_scatter_rows":
        monkeypatch.setattr(slots, name, count_bytes(getattr(slots, name)))
    monkeypatch.setattr(ModelRunner, "dispatch", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        create_lm(tiny_int4, max_num_seqs=2048).generate([5] * 100)
    assert 0 < sum(uploaded_sizes) < 2048 * 512 * 4 / 20


@on_cpu
@pytest.mark.slow
def test_a_long_list_of_stop_tokens_joins_a_running_batch(tiny_int4):
    prompts, samplings = create_workload(3, 9, 20)
    samplings[0] = samplings[0].replace(max_tokens=60)
    samplings[2] = samplings[2].replace(stop_tokens=range(100, 200), ignore_eos=False)
    expected = list(map(tiny_int4.generate, prompts, samplings))
    assert create_lm(tiny_int4, max_num_seqs=2).generate(prompts, samplings) == expected


def test_generation_starts_before_every_prompt_is_tokenized(tiny_int4, monkeypatch):
    lm, has_started = create_lm(tiny_int4), threading.Event()
    encode, dispatch = lm.tokenizer.encode, ModelRunner.dispatch

    def encode_after_start(text):
        assert text != "last" or has_started.wait(120)
        return encode(text)

    monkeypatch.setattr(ModelRunner, "dispatch", lambda *it: has_started.set() or dispatch(*it))
    monkeypatch.setattr(lm.tokenizer, "encode", encode_after_start)
    with pytest.raises(ValueError, match="Prompt 101: The prompt is empty"):
        lm.generate([*["first"] * 100, "last", ""], ignore_eos=True)
    assert len(lm.generate("next", max_tokens=2, ignore_eos=True).tokens) == 2


@pytest.mark.parametrize("value", [0, -1, 1.5, "8", True])
def test_an_invalid_max_num_seqs_is_refused(tiny_int4, value):
    with pytest.raises(ValueError, match="max_num_seqs must be a whole number"):
        create_lm(tiny_int4, max_num_seqs=value)


@pytest.mark.parametrize(("limit", "num_seqs"), [(75e9, 2048), (12e9, 768)])
def test_an_accelerators_pool_has_three_sizes_and_fills_its_memory(limit, num_seqs):
    model, _ = abstract.model_and_state(Kernels.of("gpu", Backend("gpu", "sm90")))
    weight_bytes = sum(it.size * it.dtype.itemsize for it in jax.tree.leaves(model))
    device = SimpleNamespace(memory_stats=lambda: {"bytes_limit": limit, "bytes_in_use": 0})
    plan, token_bytes = create_memory_plan(model, None, device, None, None), 2 * 2 * 8 * 128 * 2
    assert plan.buckets.max_num_seqs == num_seqs
    assert 0.65 < plan.max_pages * PAGE_SIZE * token_bytes / (limit - weight_bytes) < 0.95
    assert {plan.select_pool_size(2**n) for n in range(30)} == {1024, 4096, plan.max_pages}
    explicit = create_memory_plan(model, None, device, 200 * PAGE_SIZE, None)
    assert (explicit.select_pool_size(1), explicit.buckets.max_num_seqs) == (200, 256)
    capped = create_memory_plan(model, None, device, 5000 * PAGE_SIZE, None)
    assert [capped.select_pool_size(n) for n in (1, 10**6)] == [1024, 5000]


def test_the_streaming_token_budget_follows_the_measured_step_time():
    timer, shape = StepTimer(8e9, uses_clock=True), StepShape(128, 1024)
    for token_seconds in 10e-6, 200e-6:
        for _ in range(50):
            timer.record_step(shape, 1024 * token_seconds)
        assert 0.04 < timer.streaming_token_budget * token_seconds < 0.05
    timer = StepTimer(8e9, uses_clock=False)
    budget = timer.streaming_token_budget
    timer.record_step(shape, 1.0)
    assert timer.streaming_token_budget == budget


@pytest.fixture
def device_memory(monkeypatch):
    """Gives new engines an accelerator's memory plan, over statistics that the test can change."""
    stats = {"bytes_limit": 64 << 20, "bytes_in_use": 0}
    device = SimpleNamespace(memory_stats=lambda: stats)
    monkeypatch.setattr("jaxgen.engine.memory._INITIAL_TOKENS", 2 * PAGE_SIZE)
    monkeypatch.setattr(
        "jaxgen.engine.engine.create_memory_plan",
        lambda model, proposer, _, *options: create_memory_plan(model, proposer, device, *options),
    )
    use_pipelined_buckets(monkeypatch)
    return stats


def get_cache_size(lm):
    return lm.engine._runner.device_state.arrays.cache[0].count if lm.engine._runner else 0


@on_cpu
@pytest.mark.slow
def test_a_full_size_cache_fits_the_free_memory_and_yields_to_another_engine(tiny, device_memory):
    first, (prompts, samplings) = create_lm(tiny, speculate=False), create_workload(8, 60, 9)
    planned_pages = first.engine._memory.max_pages
    expected = first.generate(prompts[0], samplings[0])
    assert get_cache_size(first) == 2
    device_memory["bytes_in_use"] = 32 << 20
    assert first.generate(prompts[:4], samplings[:4])[0] == expected
    assert get_cache_size(first) == 8
    first.generate([[token] * 300 for token in range(5, 9)], max_tokens=1)
    assert 8 < get_cache_size(first) < 0.6 * planned_pages

    device_memory["bytes_in_use"] = device_memory["bytes_limit"] - (1 << 20)
    second = create_lm(tiny, speculate=False)
    assert second.engine._memory.max_pages > 0.5 * get_cache_size(first)
    assert second.generate(prompts[0], samplings[0]) == expected
    assert (get_cache_size(first), get_cache_size(second)) == (0, 2)
    assert first.generate(prompts[0], samplings[0]) == expected


def test_only_unfinished_requests_keep_the_pool_above_the_free_memory(tiny, device_memory):
    lm = create_lm(tiny)
    plan, request = lm.engine._memory, lm.input_processor.create_prompt_request([5], Sampling())
    device_memory["bytes_in_use"] = device_memory["bytes_limit"]
    assert plan.select_pool_size(10**6) * PAGE_SIZE >= request.max_length > 2 * PAGE_SIZE
    request.finish("length")
    plan.select_pool_size(1)
    assert plan.select_pool_size(10**6) == 1


@on_cpu
def test_a_failed_growth_frees_the_layers_that_had_grown(tiny, device_memory, monkeypatch):
    grow, references = device_state.grown, []

    def grow_or_fail(mesh, pages, count):
        if len(references) == len(tiny.model.layers) - 1:
            raise MemoryError
        larger = grow(mesh, pages, count)
        references.append(weakref.ref(jax.tree.leaves(larger)[0]))
        return larger

    monkeypatch.setattr(device_state, "grown", grow_or_fail)
    with pytest.raises(MemoryError) as raised:
        create_lm(tiny).warmup()
    assert raised.value.__traceback__
    assert {reference() is None for reference in references} == {True}


@on_cpu
@pytest.mark.slow
def test_at_most_one_grown_cache_is_allocated(tiny_folder, tiny, device_memory, monkeypatch):
    lms, resize, grown_counts = [create_lm(tiny) for _ in range(2)], DeviceState.resize, []

    def count_grown_caches(self, num_pages, capacity):
        resize(self, num_pages, capacity)
        states = [runner.device_state for lm in lms if (runner := lm.engine._runner)]
        grown_counts.append(sum(state._num_pages > 2 for state in states))

    monkeypatch.setattr(DeviceState, "resize", count_grown_caches)
    with ThreadPoolExecutor(2) as executor:
        first, second = executor.map(lambda lm: lm.generate([5] * 200, max_tokens=2, seed=0), lms)
    assert (first, max(grown_counts)) == (second, 1)
    assert sorted(map(get_cache_size, lms)) == [0, 8]
    jaxgen.load(tiny_folder, dtype="float32")
    assert list(map(get_cache_size, lms)) == [0, 0]


@on_cpu
@pytest.mark.slow
def test_precompile_covers_a_short_request(tiny, device_memory, compilations):
    abstract_model, options = jax.eval_shape(lambda: tiny.model), {"device": jax.devices()[0]}
    InputProcessor(
        abstract_model, tiny.tokenizer, Sampling(), max_num_seqs=1, **options
    ).engine.precompile()
    assert compilations.count("jit(run_steps)") == 2
    create_lm(tiny, speculate=False, max_num_seqs=1).generate([5, 6], max_tokens=3, ignore_eos=True)
    assert compilations.count("jit(run_steps)") == 2
