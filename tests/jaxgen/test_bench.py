import json
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import jaxgen
from jaxgen.bench import benchmark, roofline, verification
from jaxgen.bench.benchmark import Benchmark, Workload
from jaxgen.bench.device_trace import compute_busy_seconds, run_traced
from jaxgen.bench.random_model import RandomCheckpoint
from jaxgen.bench.roofline import DevicePeaks, compute_min_seconds
from jaxgen.bench.table import format_report
from jaxgen.cli import main

SETTINGS = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
LAYER_WEIGHT_COUNT = 2 * (128 * 64 + 64 * 64 + 256 * 64 + 64 * 128)
HEAD_WEIGHT_COUNT = 512 * 64


@pytest.fixture(scope="module")
def random_lm():
    return jaxgen.load(RandomCheckpoint(SETTINGS), kernels="reference")


@pytest.fixture
def small_workloads(monkeypatch):
    monkeypatch.setattr(roofline, "_BANDWIDTH_SHAPE", (64, 64))
    monkeypatch.setattr(roofline, "_MATMUL_SIZE", 64)
    monkeypatch.setattr(benchmark, "SMOLLM2_135M", SETTINGS)
    monkeypatch.setattr(benchmark, "LLAMA_3_8B", SETTINGS)
    monkeypatch.setitem(benchmark.WORKLOADS, "decode", Workload("decode", 4, 65))
    monkeypatch.setitem(benchmark.WORKLOADS, "prefill", Workload("prefill", 100, 1))


def test_random_weights_give_logits_of_unit_variance(random_lm):
    logits = random_lm.logits(list(range(300, 340)))
    assert 0.8 < logits.std() < 1.2
    first, second = (layer.mixer.qkv.matrix() for layer in random_lm.model.layers)
    assert not np.array_equal(first, second)


def test_random_tokenizer_encodes_text_and_decodes_every_id(random_lm):
    tokenizer = random_lm.tokenizer
    assert tokenizer.decode([*tokenizer.encode("Hi é"), 300, 511]) == "Hi é w300 w511"


def test_compute_bound_roofline_counts_every_flop(random_lm):
    peaks = DevicePeaks(bytes_per_second=np.inf, flops_per_second={"bf16": 1.0})
    # 3 requests of 4 prompt tokens and 3 outputs: 6 positions each, which see 1 + ... + 6 keys.
    expected = 3 * 2 * (6 * LAYER_WEIGHT_COUNT + 3 * HEAD_WEIGHT_COUNT + 2 * 21 * 2 * 64)
    assert compute_min_seconds(random_lm.model, peaks, 3, 4, 3) == pytest.approx(expected)


def test_memory_bound_roofline_counts_every_byte(random_lm):
    peaks = DevicePeaks(bytes_per_second=1.0, flops_per_second={"bf16": np.inf})
    weight_bytes = 2 * (LAYER_WEIGHT_COUNT + HEAD_WEIGHT_COUNT) + 4 * (4 * 64)
    # The two decode steps of each request read 5 and 6 keys and values, in 2 layers.
    expected = 3 * weight_bytes + 3 * (5 + 6) * 2 * (2 * 2 * 16 * 2)
    assert compute_min_seconds(random_lm.model, peaks, 3, 4, 3) == pytest.approx(expected)


def test_busy_time_is_the_union_of_kernel_intervals():
    def create_plane(name, lines):
        return SimpleNamespace(name=name, lines=[create_line(*it) for it in lines.items()])

    def create_line(name, intervals):
        events = [SimpleNamespace(start_ns=start, end_ns=end) for start, end in intervals]
        return SimpleNamespace(name=name, events=events)

    lines = {
        "Stream #1(Compute)": [(0, 10), (30, 40), (2, 5)],
        "Stream #2(MemcpyH2D)": [(8, 15)],
        "XLA Modules": [(0, 100)],
    }
    planes = [
        create_plane("/host:CPU", {"Stream #1": [(0, 1000)]}),
        create_plane("/device:GPU:0", lines),
        create_plane("/device:GPU:1", {}),
    ]
    assert compute_busy_seconds(SimpleNamespace(planes=planes)) == pytest.approx(25e-9)


def test_a_trace_has_busy_time_only_on_an_accelerator():
    result, busy_seconds = run_traced(lambda: int(jax.numpy.arange(5).sum()))
    assert result == 10
    assert (busy_seconds is None) == (jax.default_backend() == "cpu")


@pytest.mark.slow
@pytest.mark.usefixtures("small_workloads")
def test_run_compiles_nothing_after_warm_up(compilations):
    workloads = ["offline-128", "decode", "verify", "prefill"]
    prepared = Benchmark(workloads=workloads, num_requests=5, quantize="int4")
    prepared.warm_up()
    compilations.clear()
    report = prepared.run()
    assert compilations == []

    offline, decode, verify, prefill = report.results
    for result, token_count in (offline, 5 * 128), (decode, 64), (prefill, 100):
        rate = result.measured["tokens_per_second"]
        assert rate * result.measured["seconds"] == pytest.approx(token_count)
        roofline_rate = result.computed["roofline_tokens_per_second"]
        assert result.computed["roofline_fraction"] == pytest.approx(rate / roofline_rate)
    assert (verify.computed, report.setup["weights"]) == ({}, "int4")
    text = format_report(report)
    assert all(name in text for name in workloads)
    assert "compilations" not in text


@pytest.mark.usefixtures("small_workloads")
def test_command_prints_one_json_object_per_configuration(capsys):
    assert main(["bench", "--workloads", "prefill", "--num-layers", "1", "--json"]) == 0
    reports = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [report["setup"]["weights"] for report in reports] == ["int4", "bfloat16"]
    for report in reports:
        assert report["setup"]["num_layers"] == 1
        assert [result["workload"] for result in report["results"]] == ["prefill"]


@pytest.mark.usefixtures("small_workloads")
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--num-layers 0", "num_layers"),
        ("--num-requests -1 --workloads offline-128", "num_requests"),
        ("--num-layers 2 --model some/name", "--num-layers applies to random weights"),
        ("--workloads offline-1000 --dtype bfloat16", "context_length (256)"),
    ],
)
def test_command_rejects_bad_flags(capsys, flags, message):
    assert main(["bench", *flags.split()]) == 1
    assert message in capsys.readouterr().err


def test_unknown_workload_is_rejected():
    with pytest.raises(ValueError, match=r"workloads must be among .*, not 'online'"):
        Benchmark(workloads=["online"])


def test_every_timed_verification_step_has_a_full_draft(table):
    lm = table({None: {0: 1}} | {token: {(token + 1) % 16: 1} for token in range(16)})
    output = verification.run_steps(lm, 128, verification.DRAFT_LENGTH, step_count=2)[1]
    assert output.is_valid.sum(1).tolist() == [8, 8]
