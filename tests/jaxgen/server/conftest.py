import contextlib
import threading

import pytest
from serving import HOST, client_for, free_port

from jaxgen import LM
from jaxgen.server.guard import Guard
from jaxgen.server.listener import bound_socket, ready_server


@contextlib.contextmanager
def _serving(like, api_key=None, queue=256, recommended=None, tokenizer=None):
    # At the pool's usual first size, the steps are those that other tests compile.
    lm = LM(like.model, tokenizer or like.tokenizer, recommended, cache_tokens=1 << 16)
    port = free_port()
    with bound_socket(HOST, port) as bound:
        server = ready_server(lm, "tiny", bound, Guard(api_key, True, 200_000), queue)
        thread = threading.Thread(target=server.run, args=[[bound]])
        thread.start()
        try:
            with client_for(port, api_key or "none") as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="session")
def client(tiny_int4):
    """The official client, for a real server on loopback."""
    with _serving(tiny_int4) as client:
        yield client


@pytest.fixture
def serve(tiny_int4):
    """Starts another such server, with other options."""
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(_serving(tiny_int4, **options))
