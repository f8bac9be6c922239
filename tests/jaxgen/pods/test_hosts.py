"""Two real processes on loopback, with two CPU devices each."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import checkpoints
import numpy as np
import pytest

import jaxgen
from jaxgen.cli import main

pytestmark = pytest.mark.slow


@pytest.fixture
def start():
    started = []

    def start(command):
        """`command(address, index)` gives each host's arguments to Python."""
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
        environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
        options = {"stderr": subprocess.PIPE, "text": True}
        for index, zone in enumerate(["UTC", "UTC-5"]):
            arguments = [sys.executable, *map(str, command(address, index))]
            started.append(subprocess.Popen(arguments, env=environment | {"TZ": zone}, **options))
        return started[-2:]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def finish(hosts, status=0):
    errors = [host.communicate(timeout=400)[1] for host in hosts]
    assert [host.returncode for host in hosts] == [status] * 2, errors
    return errors


def test_a_script(start, tiny, tiny_folder, tmp_path):
    script = Path(checkpoints.__file__).with_name("pod_script.py")
    finish(start(lambda address, index: [script, address, index, tiny_folder, tmp_path]))
    first, second = (json.loads((tmp_path / f"{index}.json").read_text()) for index in range(2))
    assert "Host 1 and host 0 differ in their prompts" in first.pop("one bad prompt")
    assert "Prompt 0" in second.pop("one bad prompt")
    assert first == second

    prompts = checkpoints.prompts(5)
    expected = [it.tokens for it in tiny.generate(prompts, seed=1, max_tokens=20)]
    assert first["seeded"] == first["restored"] == first["after errors"] == expected
    seed, tokens = first["fresh"]
    assert tiny.generate(prompts[0], seed=seed, max_tokens=20).tokens == tokens
    assert first["streamed"] == tiny.generate(prompts[1], max_tokens=20).text
    assert first["score"] == pytest.approx(tiny.score("a", " b c").logprob, abs=1e-4)
    assert "differ in their prompts" in first["other prompts"]
    assert first["one bad score"]
    assert "differ in their pairs" in first["one empty score"]
    assert "differ in their cache_tokens or speculate" in first["other options"]
    assert "differ in their checkpoints" in first["other weights"]
    assert "leaves some of the hosts out" in first["too small a mesh"]
    assert first["kernels after one host's fault"] == ["reference"] * 2
    alone = jaxgen.load(tmp_path / "saved", dtype="float32")
    np.testing.assert_array_equal(alone.logits(prompts[-1]), tiny.logits(prompts[-1]))


@pytest.mark.parametrize("victim", [0, 1])
def test_a_batch_job_outlives_a_host(start, tiny_folder, tmp_path, victim):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    # A mesh sums in another order, which changes a token whose random number lies within about
    # 1e-7 of a step of the CDF. With `top_k` there are three steps, and not one per token id.
    sampling = {"temperature": 0.8, "top_k": 4}
    lines = [{"prompt": f"line {n}", "max_tokens": 4 + n % 9} | sampling for n in range(900)]
    source.write_text("".join(json.dumps(line) + "\n" for line in lines))
    job = ["batch", str(source), "--model", str(tiny_folder), "--dtype", "float32", "-o"]

    def on(mesh):
        cluster = ["--distributed", "--processes", 2, "--mesh", mesh, "--coordinator"]
        return start(
            lambda address, i: ["-m", "jaxgen", *job, output, *cluster, address, "--process-id", i]
        )

    def records(path):
        return sorted(map(json.loads, path.read_text().splitlines()), key=lambda it: it["line"])

    hosts = on("data=1,model=4")
    while hosts[0].poll() is None and not (output.exists() and output.stat().st_size > 5000):
        time.sleep(0.005)
    hosts[victim].kill()
    hosts[1 - victim].communicate(timeout=120)
    assert hosts[1 - victim].returncode != 0
    assert 0 < output.read_bytes().count(b"\n") < len(lines)

    assert all("Resuming after" in error for error in finish(on("data=2,model=2")))
    assert main([*job, str(tmp_path / "alone.jsonl")]) == 0
    assert records(output) == records(tmp_path / "alone.jsonl")


@pytest.mark.parametrize(
    ("content", "template", "cause"),
    [("host {}", "", "input"), ("same", "{{ strftime_now('%H') }}", "prompts, as tokens")],
)
def test_batch_jobs_that_differ(start, tiny_folder, tmp_path, content, template, cause):
    def command(address, index):
        line = {"messages": [{"role": "user", "content": content.format(index)}]}
        (source := tmp_path / f"{index}.jsonl").write_text(json.dumps(line))
        model = "-m", tiny_folder, "--chat-template", template + checkpoints.TEMPLATE
        cluster = "--distributed", "--coordinator", address, "--processes", 2, "--process-id", index
        return ["-m", "jaxgen", "batch", source, "-o", tmp_path / "out", *model, *cluster]

    assert all(f"differ in their {cause}" in error for error in finish(start(command), status=1))
