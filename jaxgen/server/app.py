"""The routes, as an ASGI application."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator, Iterator
from functools import partial
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from jaxgen.lm import LM
from jaxgen.server.errors import ApiError
from jaxgen.server.guard import Guard
from jaxgen.server.job import Job
from jaxgen.server.parameters import Order, read_order
from jaxgen.server.replies import ChatReply, Reply, TextReply

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


def application(lm: LM, name: str, guard: Guard, queue: int) -> Starlette:
    """`queue` is how many rows may wait, beyond those that the engine runs at once."""
    api = _Api(lm, name, guard, lm.engine.num_slots + queue)
    routes = [
        Route("/health", api.health),
        Route("/v1/models", api.models),
        Route("/v1/models/{name:path}", api.model),
        Route("/v1/chat/completions", partial(api.complete, is_chat=True), methods=["POST"]),
        Route("/v1/completions", partial(api.complete, is_chat=False), methods=["POST"]),
    ]
    handled = ApiError, ClientDisconnect, HTTPException, Exception
    return Starlette(routes=routes, exception_handlers=dict.fromkeys(handled, _refusal))


class _Api:
    def __init__(self, lm: LM, name: str, guard: Guard, most_rows: int) -> None:
        self._lm, self._name, self._guard, self._most_rows = lm, name, guard, most_rows
        self._card = {"id": name, "object": "model", "created": int(time.time())}
        self._card |= {"owned_by": "jaxgen", "max_model_len": lm.model.config.context_length}
        self._jobs: set[Job] = set()

    async def health(self, http: HttpRequest) -> Response:
        return _json({"status": "ok", "rows": self._load()})

    async def models(self, http: HttpRequest) -> Response:
        self._guard.check_sender(http)
        return _json({"object": "list", "data": [self._card]})

    async def model(self, http: HttpRequest) -> Response:
        self._guard.check_sender(http)
        return _json(self._card)

    async def complete(self, http: HttpRequest, is_chat: bool) -> ASGIApp:
        self._guard.check_sender(http)
        return partial(self._answer, read_order(await self._guard.body(http), is_chat))

    async def _answer(self, order: Order, scope: Scope, receive: Receive, send: Send) -> None:
        with self._admitted(order) as job:
            await job.start()
            kind = ChatReply if order.is_chat else TextReply
            reply = kind(self._name, self._lm.tokenizer, order, job.requests)
            with _cancelling_on_disconnect(job, receive):
                if order.stream:
                    events = _events(job, reply, order.include_usage)
                    response = StreamingResponse(events, 200, _STREAM_HEADERS, "text/event-stream")
                    await response.stream_response(send)
                elif await job.finishes():
                    whole = await asyncio.to_thread(lambda: _json(reply.whole()))  # it may be large
                    await whole(scope, receive, send)

    @contextlib.contextmanager
    def _admitted(self, order: Order) -> Iterator[Job]:
        if order.rows > self._most_rows:  # so that no client retries in vain
            raise ApiError(f"This server takes {self._most_rows} choices at a time at most.", "n")
        if self._load() + order.rows > self._most_rows:
            message = "The queue is full. Try again shortly."
            raise ApiError(message, status=429, code="rate_limit_exceeded")
        self._jobs.add(job := Job(self._lm, order))
        try:
            yield job
        finally:
            self._jobs.remove(job)
            job.cancel()

    def _load(self) -> int:
        return sum(job.load for job in self._jobs)


@contextlib.contextmanager
def _cancelling_on_disconnect(job: Job, receive: Receive) -> Iterator[None]:
    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        job.cancel()

    watcher = asyncio.create_task(watch())
    try:
        with contextlib.suppress(OSError):  # how some servers tell a sender of it
            yield
    finally:
        watcher.cancel()


async def _events(job: Job, reply: Reply, include_usage: bool) -> AsyncIterator[str]:
    try:
        async for advance in job.advances():
            yield "".join(map(_event, reply.chunks(advance)))
    except ApiError as error:  # too late for a status
        yield _event(error.body)
    else:
        yield (_event(reply.usage_chunk()) if include_usage else "") + "data: [DONE]\n\n"


async def _refusal(http: HttpRequest, error: Exception) -> Response:
    match error:
        case ApiError():
            refusal = error
        case HTTPException():
            message = f"{error.detail}. Try POST /v1/chat/completions, or /v1/completions."
            refusal = ApiError(message, status=error.status_code)
        case ClientDisconnect():
            refusal = ApiError("The body was cut short.")
        case _:
            refusal = ApiError("The server failed. Its log says why.", status=500)
    return _json(refusal.body, refusal.status)


def _json(content: Any, status: int = 200) -> Response:
    return Response(_dumped(content), status, _HEADERS.get(status), "application/json")


def _event(content: Any) -> str:
    return f"data: {_dumped(content)}\n\n"


def _dumped(content: Any) -> str:
    """In ASCII, since some clients split lines at Unicode's separators too."""
    return json.dumps(content, separators=(",", ":"))
