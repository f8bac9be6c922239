"""Starts a server on loopback, and talks to it with as little CPU as a client can."""

import contextlib
import http.client
import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator

HOST, CHAT = "127.0.0.1", "/v1/chat/completions"
JAXGEN = sys.executable, "-m", "jaxgen", "serve"


@contextlib.contextmanager
def serving(*command: object, log: object = subprocess.DEVNULL) -> Iterator[tuple[int, int]]:
    """The port and the process id, once `/health` says that it is ready."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    command = list(map(str, [*command, "--host", HOST, "--port", port]))
    with subprocess.Popen(command, stdout=log, stderr=log) as server:
        try:
            while not _is_ready(port):
                if server.poll() is not None:
                    raise SystemExit(f"This ended before it was ready: {' '.join(command)}")
                time.sleep(0.2)
            yield port, server.pid
        finally:
            server.terminate()


@contextlib.contextmanager
def sent(
    port: int, body: dict | bytes | None, path: str = CHAT, **headers: str
) -> Iterator[http.client.HTTPConnection]:
    with contextlib.closing(http.client.HTTPConnection(HOST, port, timeout=300)) as connection:
        method, body = "GET" if body is None else "POST", _encoded(body)
        connection.request(method, path, body, {"Content-Type": "application/json", **headers})
        yield connection


def events(response: http.client.HTTPResponse) -> Iterator[dict]:
    return (json.loads(line[6:]) for line in response if line.startswith(b"data: {"))


def _encoded(body: dict | bytes | None) -> bytes | None:
    return json.dumps(body).encode() if isinstance(body, dict) else body


def _is_ready(port: int) -> bool:
    with contextlib.suppress(OSError), sent(port, None, "/health") as connection:
        return connection.getresponse().status == 200
    return False
