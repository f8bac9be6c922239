import io
import os
import re
import subprocess
import sys

import checkpoints
import pytest
from checkpoints import ASSISTANT, END, token

from jaxgen.cli import main
from jaxgen.cli.reply import given_text
from jaxgen.settings import FIELDS

A, B, C = map(token, "abc")


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    entries = {None: {A: 2, B: 1.1, C: 0}, ASSISTANT: {token("H"): 1}, token("H"): {END: 1}}
    folder = checkpoints.write_table(tmp_path, entries)

    def run(command, *arguments, stdin=""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(os.fsencode(stdin))))
        status = main([command, "--model", str(folder), "--dtype", "float32", *arguments])
        return status, *capsys.readouterr()

    return run


def test_generate_with_sampling_flags(run):
    penalties = ["--frequency-penalty", "0.5", "--presence-penalty", "0.25"]
    status, out, err = run("generate", "x", "--max-tokens", "5", *penalties)
    assert (status, out) == (0, "aabab\n")
    assert "5 tokens, cut off" in err
    assert run("generate", "-", "--stop", "ba", "--stop", "z", *penalties, stdin="x")[1] == "aa\n"
    assert run("generate", "x", "--stop-tokens", "b", *penalties)[1] == "aa\n"
    assert run("generate", "x", "--logit-bias", f"{C}=9", "--max-tokens", "2")[1] == "cc\n"


@pytest.mark.parametrize("piped", ["xa", "xa\n", "\ufeffxa\r\n"])
def test_a_piped_prompt_is_the_same_as_a_typed_one(piped, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(piped.encode())))
    assert given_text("-", "prompt") == "xa"


def test_every_command_reads_standard_input_alike(run):
    for command in ["generate"], ["chat"], ["perplexity"], ["quantize", "-o", "new", "--text"]:
        status, _, err = run(*command, "-", stdin="\udcff")
        assert (status, "The input is not text in UTF-8" in err) == (1, True)


def test_a_schema_comes_as_text_or_in_a_file(run, tmp_path):
    (file := tmp_path / "schema.json").write_text('{"const": "cab"}\n', encoding="utf-8-sig")
    for schema in '{"const": "cab"}', str(file):
        assert run("generate", "x", "--json-schema", schema)[1] == '"cab"\n'


def test_logprobs_show_tokens_as_text(run):
    _, _, err = run("generate", "x", "--choices", " ", "--logprobs", "1")
    assert re.search(r"^' ' -[\d.]+ \| 'a' -[\d.]+$", err, re.M)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("generate x --max-new-tokens 4", "Did you mean --max-tokens?"),
        ("generate --temp 0.5 x", "Did you mean --temperature?"),
        ("chat x --top_p=0.5", "no flag --top_p here. Did you mean --top-p?"),
        ("chat x --quantise int4", "Did you mean --quantize?"),
        ("serve --temperature 1", "See jaxgen serve --help."),
        ("generate Once upon", "Put a text in quotes"),
        ("inspect owner/name", "a model after --model"),
        ("chat --template-args thinking=false", '{"enable_thinking": false}'),
        ("chat --template-args [1]", '{"enable_thinking": false}'),
    ],
)
def test_a_mistyped_line_gets_its_remedy(capsys, line, message):
    with pytest.raises(SystemExit, match="2"):
        main(line.split())
    assert message in capsys.readouterr().err


def test_without_a_command(capsys, monkeypatch):
    assert (main([]), "perplexity" in capsys.readouterr().out) == (0, True)
    monkeypatch.setattr("importlib.metadata.version", {"jaxgen": "1.2", "jax": "3.4"}.get)
    assert (main(["--version"]), capsys.readouterr().out) == (0, "jaxgen 1.2, on JAX 3.4\n")


def test_every_field_has_a_flag(capsys):
    with pytest.raises(SystemExit):
        main(["chat", "--help"])
    usage = capsys.readouterr().out
    assert [name for name in FIELDS if f"--{name.replace('_', '-')}" not in usage] == []


def test_chat(run):
    assert run("chat", "Hi", "--system", "Be brief.")[:2] == (0, "H\n")


def test_a_conversation_keeps_its_history(run):
    assert run("chat", stdin="one\n\ntwo\n")[:2] == (0, "H\nH\n")
    assert run("chat", stdin=("x" * 300 + "\n/clear\n") * 2)[:2] == (0, "H\nH\n")
    status, out, err = run("chat", stdin=("x" * 300 + "\n") * 2)  # the context holds only one
    assert (status, out) == (1, "H\n")
    assert f"{302 + 3 + 302 + 1} tokens" in err


def test_inspect_needs_no_weights(run, tmp_path):
    (tmp_path / "model.safetensors").unlink()
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [0], "temperature": 0.6}')
    status, out, _ = run("inspect")
    assert status == 0
    for part in (
        "llama, 1 layers",
        "512 tokens",
        "0 <s>, from generation_config.json",
        "2 <|end|>, from chat template",
        "none before a raw prompt",
        "temperature=0.6",
        "<|user|> N a m e",
        "float32 cache",
    ):
        assert part in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([""], "is empty"),
        (["x", "--repetition-penalty", "0"], "1 is neutral"),
        (["x", "--model", "./absent"], "no folder"),
        (["x", "--chat-template", "chatml"], "neither Jinja source nor a file"),
    ],
)
@pytest.mark.parametrize("command", ["generate", "chat"])
def test_an_error_is_one_line(run, command, arguments, message):
    status, out, err = run(command, *arguments)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert message in err


def test_a_truncated_file_gives_no_traceback(tmp_path):
    file = checkpoints.write_tiny(tmp_path) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:5000])
    command = [sys.executable, "-m", "jaxgen", "generate", "x", "-m", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert "cut short" in done.stderr
    assert "Traceback" not in done.stderr
