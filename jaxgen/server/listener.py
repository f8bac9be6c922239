"""The socket, and uvicorn on it."""

import asyncio
import ipaddress
import logging
import socket

import jax
import uvicorn

from jaxgen.constraints import Constraint
from jaxgen.lm import LM
from jaxgen.server.app import application
from jaxgen.server.guard import PATIENCE_SECONDS, Guard
from jaxgen.settings import Sampling

_BACKLOG = 2048

log = logging.getLogger("jaxgen")


def bound_socket(host: str, port: int) -> socket.socket:
    """Bound, so that a bad address fails before a model loads, but refusing connections as yet."""
    if not 0 <= port < 1 << 16:
        raise ValueError(f"The port must be from 0 to 65535, not {port}.")
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        bound = socket.socket(family, kind, protocol)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(address)
    except OSError as error:
        raise OSError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another --host or "
            "--port."
        ) from None
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # Linux then drops a client that stops reading
        bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * PATIENCE_SECONDS)
    return bound


def is_loopback(bound: socket.socket) -> bool:
    return ipaddress.ip_address(bound.getsockname()[0]).is_loopback


def ready_server(
    lm: LM, name: str, bound: socket.socket, guard: Guard, queue: int
) -> uvicorn.Server:
    """Warms up, then listens. `.run([bound])` serves until a signal, then finishes its work."""
    if jax.process_count() > 1:
        raise ValueError("A server runs on one host. Start one on each, behind a load balancer.")
    lm.engine.warmup(for_serving=True)
    Constraint(lm.tokenizer, Sampling(regex="."))  # has llguidance index the vocabulary
    # Access logs stay off, since a client may put anything in a URL.
    config = uvicorn.Config(
        application(lm, name, guard, queue),
        backlog=_BACKLOG,
        log_level="warning",
        access_log=False,
        server_header=False,
        lifespan="off",
        ws="none",
    )
    logging.getLogger("uvicorn.error").addFilter(_is_no_cancellation)
    bound.listen(_BACKLOG)
    host, port = bound.getsockname()[:2]
    log.info("Ready: %s at http://%s:%s/v1", name, f"[{host}]" if ":" in host else host, port)
    return uvicorn.Server(config)


def _is_no_cancellation(record: logging.LogRecord) -> bool:
    """A second Ctrl-C would otherwise log a traceback for every open request."""
    return not (record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError))
