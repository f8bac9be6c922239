"""`jaxgen serve` as a process, and the requests in the reports that the project began with."""

import contextlib
import json
import re
import signal
import socket
import subprocess
import sys
from unittest.mock import Mock

import jsonschema
import openai
import pytest
import smollm
from serving import HOST, client_for, free_port, streamed_text, user

from jaxgen.cli import main, parser
from jaxgen.server import listener


@contextlib.contextmanager
def running(model, *flags):
    port = free_port()
    command = "-m", "jaxgen", "serve", "-m", model, "--host", HOST, "--port", str(port), *flags
    with subprocess.Popen([sys.executable, *command], stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any(line.startswith("Ready") for line in process.stderr)
            with client_for(port) as client:
                yield process, client
        finally:
            process.kill()


def test_it_listens_on_loopback_unless_told():
    assert parser().parse_args(["serve"]).host == "127.0.0.1"


def test_bad_flags_fail_before_a_model_loads(capsys):
    with socket.create_server((HOST, 0)) as taken:
        command = ["serve", "-m", "./none", "--host", HOST, "--port", str(taken.getsockname()[1])]
        for flags, message in [
            ([], "Cannot listen on 127.0.0.1"),
            (["--api-key", ""], "API key is empty"),
            (["--queue", "-1"], "--queue must be"),
            (["--port", "70000"], "0 to 65535"),
        ]:
            assert main([*command, *flags]) == 1
            assert message in capsys.readouterr().err


def test_the_stop_tokens_flag_reaches_the_server(tiny_folder, monkeypatch):
    monkeypatch.setattr(listener, "ready_server", ready := Mock())
    monkeypatch.setattr(signal, "signal", Mock())
    flags = ["--quantize", "int4", "--host", HOST, "--port", "0", "--stop-tokens", "70"]
    assert main(["serve", "-m", str(tiny_folder), *flags]) == 0
    assert 70 in ready.call_args.args[0].tokenizer.stop_tokens


@pytest.mark.slow
def test_sigterm_finishes_what_is_running_and_no_prompt_is_logged(tiny_folder):
    with running(tiny_folder, "--quantize=int4", "--cache-tokens=65536") as (process, client):
        asked = {"model": "", "messages": user("my secret"), "n": 64, "stream": True}
        with pytest.raises(openai.BadRequestError):
            client.chat.completions.create(**asked, temperature=-1)
        # Under a constraint each token is a step of its own, so this takes a while.
        stream = client.chat.completions.create(**asked, extra_body={"regex": "[0-9]{480}"})
        process.send_signal(signal.SIGTERM)
        assert len(streamed_text(stream, 63)) == 480
        assert process.wait(120) == 0
        assert "secret" not in process.stderr.read()


@pytest.fixture(scope="module")
def ask():
    with running(smollm.NAME, "--quantize=int8", "--cache-tokens=8192") as (_, client):

        def ask(question, **body):
            """The reply, which must be the same streamed, and hold no end token either way."""
            asked = {"model": "gpt-4o", "messages": user(question), "extra_body": body}
            reply = client.chat.completions.create(**asked)
            chunks = list(client.chat.completions.create(**asked, stream=True))
            assert streamed_text(chunks) == reply.choices[0].message.content
            assert not any("<|" in one.to_json() for one in [reply, *chunks])
            assert reply.model == smollm.NAME
            return reply.choices[0]

        ask.client = client
        yield ask


@pytest.mark.hub
@pytest.mark.slow
def test_a_zero_frequency_penalty_gives_a_real_answer(ask):
    question, base = "Whats the golden ratio", {"seed": 0, "temperature": 0.2, "max_tokens": 64}
    reply = ask(question, frequency_penalty=0, **base).message.content
    assert "1.618" in reply
    assert reply == ask(question, **base).message.content


@pytest.mark.hub
@pytest.mark.slow
def test_zero_penalties_leave_the_spaces_and_a_repetition_penalty_is_applied(ask):
    base = {"temperature": 0.01, "top_p": 0.95, "frequency_penalty": 0, "presence_penalty": 0}
    base |= {"seed": 0, "max_tokens": 100}
    plain, penalized = (
        ask("What is deep learning?", **base, **more).message.content
        for more in ({}, {"repetition_penalty": 1.03})
    )
    assert plain != penalized
    for words in (re.findall("[A-Za-z]+", reply) for reply in (plain, penalized)):
        assert len(words) > 30
        assert max(map(len, words)) < 18
    with pytest.raises(openai.BadRequestError, match="1 is neutral"):
        ask("Hi", repetition_penalty=0)


@pytest.mark.hub
@pytest.mark.slow
def test_a_reply_that_ends_by_itself_holds_no_end_token(ask):
    assert ask("What is the capital of France?", temperature=0).finish_reason == "stop"


@pytest.mark.hub
@pytest.mark.slow
def test_a_hundred_real_replies_under_a_schema(ask):
    properties = {"city": {"type": "string"}, "millions": {"type": "integer", "maximum": 50}}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    form = {"type": "json_schema", "json_schema": {"name": "city", "schema": schema}}
    asked = {"model": "", "messages": user("Name a city, in JSON."), "n": 50, "max_tokens": 32}
    create = ask.client.chat.completions.create
    choices = [c for s in (0, 1) for c in create(**asked, seed=s, response_format=form).choices]
    stopped = [choice.message.content for choice in choices if choice.finish_reason != "length"]
    assert len(set(stopped)) >= 30
    for content in stopped:
        jsonschema.validate(json.loads(content), schema)
