"""Limits, keys, and clients that misbehave."""

import contextlib
import http.client
import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import checkpoints
import openai
import pytest
from serving import HOST, client_for, user

from jaxgen.engine.runner import ModelRunner
from jaxgen.server import guard
from jaxgen.settings import FIELDS

CHAT, JSON = "/v1/chat/completions", {"Content-Type": "application/json"}
SHORT = {"messages": user("Hi"), "max_tokens": 2}
ENDLESS = {"messages": user("Hi"), "ignore_eos": True}


def sent(client, body=None, path=CHAT, headers=JSON, method=None):
    """A connection on which this has been sent, and nothing read yet."""
    connection = http.client.HTTPConnection(HOST, client.base_url.port, timeout=120)
    body = json.dumps(body) if isinstance(body, dict) else body
    connection.request(method or ("GET" if body is None else "POST"), path, body, headers)
    return contextlib.closing(connection)


def answer(*arguments, **options):
    with sent(*arguments, **options) as connection:
        response = connection.getresponse()
        return response.status, json.load(response), response.headers


def wait_for_rows(client, rows):
    deadline = time.monotonic() + 120
    while answer(client, path="/health")[1]["rows"] != rows:
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def gate(monkeypatch):
    """Holds each step until it is set, and notes how many rows the step had."""
    gate, run = threading.Event(), ModelRunner.dispatch
    gate.reached, gate.rows = threading.Event(), []

    def gated(self, spec, step):
        gate.reached.set()
        assert gate.wait(120)
        gate.rows.append(len(step.token_counts))
        return run(self, spec, step)

    monkeypatch.setattr(ModelRunner, "dispatch", gated)
    yield gate
    gate.set()


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b"\xff\xfe{",
        b"[" * 100_000,
        b'{"messages": [{"role": "user", "content": "\\ud800"}]}',
        b'{"messages": [{"role": "user", "content": "a"}], "\\ud800": 1}',
        b'{"messages": [{"role": "user", "content": "a"}], "temperature": NaN}',
        b'{"messages": [{"role": "user", "content": "a"}], "seed": 1%s}' % (b"0" * 5000),
    ],
    ids=range(9),
)
def test_malformed_bodies(client, body):
    status, content, _ = answer(client, body)
    assert (status, content["error"]["type"]) == (400, "invalid_request_error")


def test_no_value_of_any_parameter_is_a_fault_of_the_server(client):
    own = ["n", "stream_options", "response_format", "chat_template_kwargs", "stop_token_ids"]
    values = [True, -1, 1e300, 1e-37, "", "\0", [[]], [None], {"": []}, [{"role": []}]]
    for param in [*FIELDS, *own, "top_logprobs", "messages", "prompt"]:
        base, path = ({"prompt": "a"}, "/v1/completions") if param == "prompt" else (SHORT, CHAT)
        for value in values:
            assert answer(client, base | {param: value}, path)[0] in (200, 400), (param, value)


def test_what_is_refused_unread(client):
    assert answer(client, b"\xef\xbb\xbf" + json.dumps(SHORT).encode())[0] == 200
    assert answer(client, b"", headers=JSON | {"Content-Length": "200001"})[0] == 413
    assert answer(client, iter([b" " * 200_001]))[0] == 413
    assert answer(client, path="/v1/embeddings")[1]["error"]["message"].startswith("Not Found")
    status, _, headers = answer(client, method="OPTIONS", headers={"Origin": "null"})
    assert status == 405
    assert not any(name.lower().startswith("access-control") for name in headers)


def test_only_a_web_page_must_label_its_json(client):
    for label in {}, {"Content-Type": "application/x-www-form-urlencoded"}:  # the second is curl's
        assert answer(client, SHORT, headers=label)[0] == 200
        assert answer(client, SHORT, headers=label | {"Origin": "null"})[0] == 415
    assert answer(client, SHORT, headers=JSON | {"Origin": "null"})[0] == 200


def test_only_names_that_cannot_be_rebound(client):
    def status(host):
        return answer(client, path="/v1/models", headers={"Host": host})[0]

    assert set(map(status, ["localhost:1", "[::1]:1", "host.docker.internal:1"])) == {200}
    assert set(map(status, ["rebound.invalid", "localhost.invalid", "a.notinternal"])) == {403}


def test_a_body_that_never_comes(client, monkeypatch):
    monkeypatch.setattr(guard, "PATIENCE_SECONDS", 0)
    assert answer(client, b"{", headers=JSON | {"Content-Length": "9"})[0] == 408


def test_the_api_key(serve):
    client = serve(api_key="sesame")
    assert client.chat.completions.create(model="", **SHORT).choices
    with client_for(client.base_url.port, "sesam") as wrong:
        with pytest.raises(openai.AuthenticationError):
            wrong.chat.completions.create(model="", **SHORT)
        with pytest.raises(openai.AuthenticationError):
            wrong.models.list()
    assert answer(client, SHORT)[0] == 401
    assert answer(client, SHORT, headers=JSON | {"Authorization": "Bearer é"})[0] == 401
    assert answer(client, path="/health")[0] == 200


def test_a_full_queue(serve, tiny_int4, gate):
    client, room = serve(queue=0), tiny_int4.engine.num_slots
    with ThreadPoolExecutor(1) as pool:
        admitted = pool.submit(answer, client, SHORT | {"n": room})
        wait_for_rows(client, room)
        status, content, headers = answer(client, SHORT)
        assert (status, headers["Retry-After"]) == (429, "1")
        assert content["error"]["type"] == "rate_limit_error"
        gate.set()
    assert admitted.result()[0] == answer(client, SHORT)[0] == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_the_rows(client, gate, stream):
    with sent(client, ENDLESS | {"n": 3, "stream": stream}):
        assert gate.reached.wait(120)
    wait_for_rows(client, 0)
    gate.set()
    assert answer(client, SHORT | {"max_tokens": 1})[0] == 200
    assert gate.rows == [3, 1], "the step that was under way, and the new row's"


def test_a_reader_that_stalls_holds_up_nobody(client, gate):
    verbose = ENDLESS | {"n": 16, "stream": True, "logprobs": True, "top_logprobs": 20}
    with sent(client, verbose) as stalled:
        stalled.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        wait_for_rows(client, 16)
        gate.set()
        wait_for_rows(client, 0)
        assert answer(client, SHORT)[0] == 200
        events = stalled.getresponse().read()
    assert len(events) > 8 << 20, "more than the sockets' buffers hold"
    assert events.count(b'"top_logprobs"') == 16 * (512 - 5), "the context, less the prompt"
    assert events.count(b'"finish_reason":"length"') == 16
    assert events.endswith(b"data: [DONE]\n\n")


def test_a_row_that_fails_spares_its_neighbours(client, gate):
    doomed = SHORT | {"choices": ["x"], "logit_bias": {checkpoints.token("x"): float("-inf")}}
    with ThreadPoolExecutor(2) as pool:
        bodies = [ENDLESS | {"max_tokens": 50}, doomed]
        answers = pool.map(lambda body: answer(client, body), bodies)
        wait_for_rows(client, 2)
        gate.set()
    (_, spared, _), (status, content, _) = answers
    assert spared["usage"]["completion_tokens"] == 50
    assert (status, content["error"]["param"]) == (400, "logit_bias")


def test_a_step_that_fails(serve, monkeypatch):
    client = serve()
    with monkeypatch.context() as patch:
        patch.setattr(ModelRunner, "dispatch", lambda *_: 1 / 0)
        with pytest.raises(openai.InternalServerError, match="log says why"):
            client.chat.completions.create(model="", **SHORT)
        with pytest.raises(openai.APIError, match="log says why"):
            list(client.chat.completions.create(model="", stream=True, **SHORT))
    assert answer(client, SHORT)[0] == 200


def test_once_ready_nothing_compiles(client, compilations):
    most = {"logit_bias": dict.fromkeys(range(checkpoints.VOCAB), 1), "stop": ["x" * 1024]}
    most |= {"stop_token_ids": list(range(32)), "logprobs": True, "top_logprobs": 20}
    for n in (1, 3, 9, 40):
        for more in ({}, most | {"regex": "a+"}):
            assert answer(client, SHORT | {"n": n, "max_tokens": 4} | more)[0] == 200
    assert compilations == []
