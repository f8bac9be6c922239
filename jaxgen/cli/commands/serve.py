"""Serve OpenAI's chat and completions API."""

import logging
import os
import signal
import sys
from argparse import ArgumentParser, Namespace

from jaxgen.cli.flags import load_model

log = logging.getLogger("jaxgen")


def add_flags(command: ArgumentParser) -> None:
    command.set_defaults(maximizes_kv_cache=True)
    add = command.add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (%(default)s)")
    add("--port", type=int, default=8000, metavar="N", help="0 takes a free one (%(default)s)")
    add("--api-key", metavar="KEY", help="what clients must send; or set JAXGEN_API_KEY")
    add("--name", help="the model's name in replies, if not --model")
    add("--queue", type=int, default=256, metavar="N", help="rows that may wait (%(default)s)")
    add("--largest-body", type=int, default=2 << 20, metavar="N", help="in bytes (%(default)s)")


def run(options: Namespace) -> int:
    try:
        from jaxgen.server.guard import Guard
        from jaxgen.server.listener import bound_socket, is_loopback, ready_server
    except ModuleNotFoundError as error:
        raise ValueError(f'The server needs {error.name}: pip install "jaxgen[serve]".') from None

    key = os.environ.get("JAXGEN_API_KEY") if options.api_key is None else options.api_key
    if key is not None and not key.strip():  # as from a variable that was never set
        raise ValueError("The API key is empty. Give one, or leave it out to ask for none.")
    if options.queue < 0 or options.largest_body < 1:
        raise ValueError("--queue must be at least 0, and --largest-body at least 1.")
    with bound_socket(options.host, options.port) as bound:
        guard = Guard(key and key.strip(), is_loopback(bound), options.largest_body)
        if key is None and not guard.is_local:
            log.warning("jaxgen: anyone who can reach this port can use it. Set --api-key.")
        lm = load_model(options, stop_tokens=options.stop_tokens or ())
        log.info("Warming up.")
        server = ready_server(lm, options.name or options.model, bound, guard, options.queue)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # uvicorn calls this once it is done
        server.run([bound])
    return 0
