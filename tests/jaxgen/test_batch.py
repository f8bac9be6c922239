import fcntl
import json
import os
import subprocess
import sys
import time
from unittest.mock import Mock, call

import checkpoints
import jax
import numpy as np
import pytest

from jaxgen.batch.records import Tally
from jaxgen.cli import main

ROWS = [
    {"id": "first", "prompt": "ab c", "topic": {"kept": ["as it is", "é\u2028"]}},
    {"messages": [{"role": "user", "content": "hi"}], "temperature": 0, "max_tokens": 3},
    {"prompt": [9, 10], "seed": 4, "logit_bias": {"70": 50}, "stop": "bbb", "logprobs": 1},
    {"prompt": "ab c", "top_p": None, "messages": None},
]
CLEAN = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


class Job:
    def __init__(self, folder, model):
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self.input.write_text(CLEAN)
        self.command = ["batch", self.input, "-o", self.output, "-m", model, "--dtype", "float32"]
        self.command = [*map(str, self.command), "--temperature", "1", "--max-tokens", "9"]

    def run(self, *flags):
        return main([*self.command, *map(str, flags)])

    def records(self):
        records = map(json.loads, self.output.read_bytes().splitlines())
        return sorted(records, key=lambda record: record["line"])


@pytest.fixture
def job(tmp_path, tiny_folder):
    return Job(tmp_path, tiny_folder)


def test_records(job, tiny, capsys):
    assert job.run() == 0
    assert capsys.readouterr().err.endswith("1 row stopped, 3 hit their limit, 0 failed.\n")
    records = job.records()
    assert [(r["id"], r["line"], r["input"]) for r in records] == [
        (row.get("id"), line, row) for line, row in enumerate(ROWS, 1)
    ]
    first, chat, biased, repeated = (record["output"] for record in records)
    assert first["text"] == tiny.generate("ab c", seed=first["seed"], max_tokens=9).text
    assert first["text"] != repeated["text"]
    assert chat["tokens"] == tiny.chat(ROWS[1]["messages"], max_tokens=3).tokens
    assert (biased["stop_reason"], biased["seed"], len(biased["logprobs"])) == ("bbb", 4, 2)


def test_files_as_people_save_them(job):
    job.run()
    clean = [record["output"] for record in job.records()]
    job.output.unlink()
    job.input.write_text("\n" + CLEAN.replace("\n", "\n \n").rstrip(), "utf-8-sig", newline="\r\n")
    assert job.run() == 0
    assert [(r["line"], r["output"]) for r in job.records()] == list(
        zip((2, 4, 6, 8), clean, strict=True)
    )


def test_a_dash_is_standard_input_and_never_an_output_file(job, capsys):
    job.command[1], kept, (reader, writer) = "-", os.dup(0), os.pipe()
    with open(writer, "w", encoding="utf-8") as pipe:
        pipe.write(CLEAN)
    os.dup2(reader, 0)
    try:
        assert job.run() == 0
    finally:
        os.dup2(kept, 0)
        os.close(kept)
        os.close(reader)
    assert [record["input"] for record in job.records()] == ROWS
    with pytest.raises(SystemExit):
        job.run("-o", "-")
    assert "name a file" in capsys.readouterr().err


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array_is_refused_whole(job, capsys, indent):
    job.input.write_text(json.dumps(ROWS, indent=indent))
    assert job.run() == 1
    assert "in.jsonl begins with a JSON array" in capsys.readouterr().err
    assert job.records() == []


def test_bad_lines_get_error_records_and_the_rest_go_on(job, monkeypatch, capsys):
    monkeypatch.setattr("jaxgen.batch.lines.LONGEST_LINE", 9000)
    bad = {
        b'{"prompt": "a"': "not JSON",
        b'"a"': "JSON object",
        b'{"text": "a"}': 'either "prompt" or "messages"',
        b'{"prompt": "a", "max_new_tokens": 3}': "Did you mean max_tokens",
        b'{"prompt": "a", "temprature": 3}': "Did you mean temperature",
        b'{"prompt": "a", "topP": 3}': "Did you mean top_p",
        b'{"prompt": "a", "stop_sequences": []}': "Did you mean stop? If it is your own data",
        b'{"prompt": "a", "num_beams": 3}': "no num_beams",
        b'{"prompt": "a", "repetition_penalty": 0}': "1 is neutral",
        b'{"prompt": ""}': "empty",
        b'{"prompt": "caf\xe9"}': "surrogate",
        b'{"prompt": "%s"}' % (b"x" * 600): "600 tokens",
        b'{"prompt": "%s"}' % (b"x" * 20000): "longer than 9,000",
        b"[" * 8000: "not JSON",
    }
    job.input.write_bytes(b"\n".join([*bad, b'{"prompt": "a"}']))
    assert job.run() == 3
    assert capsys.readouterr().err.count("is the first to fail: This is not JSON") == 1
    *failed, last = job.records()
    for line, (record, message) in enumerate(zip(failed, bad.values(), strict=True), 1):
        assert record["line"] == line
        assert message in record["error"]
    assert "output" in last
    assert job.run() == 3, "a resumed job still tells"
    assert job.records() == [*failed, last]


def test_work_that_is_not_done_for_each_line(job, monkeypatch):
    checksum, search = Mock(), Mock(return_value=None)
    monkeypatch.setattr("jaxgen.cli.commands.batch.zlib", checksum)
    monkeypatch.setattr("jaxgen.batch.lines.field_meant_by", search)
    job.input.write_text('{"prompt": "a", "a key of my own": 1}\n' * 3)
    assert job.run() == 0
    assert not checksum.mock_calls, "one host has no other to compare its input with"
    assert search.mock_calls.count(call("a key of my own")) == 1


def test_resumes_from_any_byte(job):
    job.run()
    whole, records = job.output.read_bytes(), job.records()
    ends = [0, 3, whole.index(b"\n"), whole.index(b"\n") + 1, len(whole) - 1, len(whole)]
    for size in [*ends, *np.random.default_rng(0).integers(len(whole), size=4)]:
        job.output.write_bytes(whole[:size])
        assert job.run() == 0
        assert job.records() == records


def test_a_slow_row_holds_up_no_record(job):
    job.input.write_text('{"prompt": "a", "max_tokens": 400, "ignore_eos": true}\n' + CLEAN)
    job.run()
    *quick, slow = job.output.read_bytes().splitlines(keepends=True)
    assert json.loads(slow)["line"] == 1
    job.output.write_bytes(b"".join(quick))
    job.run()
    assert job.output.read_bytes() == b"".join([*quick, slow])


def test_refuses_the_output_of_another_job(job, tmp_path, capsys):
    def refused(cause, *flags):
        before = job.output.read_bytes()
        assert job.run(*flags) == 1
        assert cause in capsys.readouterr().err
        assert job.output.read_bytes() == before

    job.run()
    refused("in its sampling settings", "--top-p", 0.5)
    refused("in its precision", "--quantize", "int8", "--kernels", "reference")
    refused("in its precision", "--kv-cache-dtype", "int8", "--kernels", "reference")
    refused("in its tokenizer or template", "--chat-template", "{{ messages[0].content }}")
    tensors = {name: np.float32(x) for name, x in checkpoints.random_tensors(checkpoints.LLAMA)}
    tensors["model.layers.1.self_attn.v_proj.weight"] *= 1.01
    tuned = checkpoints.write_weights(
        checkpoints.write_tokenizer(tmp_path / "tuned"), checkpoints.LLAMA, tensors
    )
    refused("in its model", "-m", tuned)
    with job.output.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        refused("Another process")
    for changed in (CLEAN.replace("hi", "ho"), CLEAN[: CLEAN.index("\n")]):
        job.input.write_text(changed)
        refused("in its input")
    for foreign in ("my notes", CLEAN):
        job.output.write_text(foreign)
        refused("did not write")


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the limit would stop a GPU's compiler")
@pytest.mark.slow
def test_survives_kill_and_a_full_disk(job):
    job.input.write_text(CLEAN * 150)
    job.run()
    whole, records = job.output.read_bytes(), job.records()
    job.output.unlink()

    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))"
    program = "import sys, jaxgen.cli; {}; sys.exit(jaxgen.cli.main(sys.argv[1:]))"
    command = [sys.executable, "-c", program.format(limit), *job.command]
    environment = {**os.environ, "JAX_ENABLE_COMPILATION_CACHE": "false"}  # the limit would cut it
    full = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert (full.returncode, job.output.stat().st_size) == (1, 5000)
    assert "Make room, then run the same command again" in full.stderr

    for size in sorted(np.random.default_rng(0).integers(5001, len(whole) // 2, 2)):
        with subprocess.Popen([sys.executable, "-m", "jaxgen", *job.command]) as process:
            while process.poll() is None and job.output.stat().st_size < size:
                time.sleep(0.001)
            process.kill()
    assert job.run() == 0
    assert job.records() == records


def test_a_host_that_does_not_write_resumes_the_lines_that_finished_out_of_order():
    tally = Tally()
    remaining = tally.remaining(Mock(number=number) for number in range(1, 6))
    tally.reached, tally.passed = 4, [2]  # the first host sends these after that call
    assert [line.number for line in remaining] == [2, 5]
