"""Waits for requests: for many as they finish, or for the text of one as it is generated."""

from collections.abc import Generator, Iterable
from contextlib import closing
from itertools import islice
from queue import SimpleQueue
from typing import Protocol

from jaxgen.engine.engine import Engine
from jaxgen.engine.request import Request
from jaxgen.progress import Progress
from jaxgen.results import Completion, GenerationError, Piece

_SUBMIT_BATCH_SIZE = 64
"""Requests are submitted in batches, so that the device starts while the rest are tokenized."""


class SizedRequests(Iterable[Request], Protocol):
    def __len__(self) -> int: ...


def as_finished(
    engine: Engine, requests: Iterable[Request], progress: Progress, max_pending: int | None = None
) -> Generator[Request, None, None]:
    """Yields requests as they finish. Raises any error that is not one request's own.

    It reads `requests` at most `max_pending` ahead, by default twice the engine's slots.
    """
    unread, output_queue = iter(requests), SimpleQueue[list[Request]]()
    max_pending, num_tokens = max_pending or 2 * engine.num_slots, 0
    pending: set[Request] = set()
    try:
        while True:
            batch = list(islice(unread, min(_SUBMIT_BATCH_SIZE, max_pending - len(pending))))
            # The same messages can give other tokens, where a chat template reads the clock.
            engine.hosts.agree("prompts, as tokens", [request.tokens for request in batch])
            advanced = [request for request in batch if request.is_finished]
            if batch:
                for request in batch:
                    request.output_queue, request.is_streaming = output_queue, False
                pending.update(batch)
                engine.submit(batch)
            elif not pending:
                return
            else:
                advanced += engine.wait_for_output(output_queue)
            while not output_queue.empty():
                advanced += output_queue.get()
            finished = [it for it in dict.fromkeys(advanced) if it.is_finished and it in pending]
            pending.difference_update(finished)
            num_tokens += len(advanced)
            progress.update(len(finished), num_tokens)
            for request in finished:
                request.output_queue = None  # a reference cycle, while the queue has its entries
                if not isinstance(request.outcome, Completion | GenerationError | None):
                    raise request.outcome
                yield request
    finally:
        for request in pending:
            request.is_cancelled = True
        progress.close()


def run_all(engine: Engine, requests: SizedRequests) -> list[Completion]:
    """Any exception, Ctrl-C included, carries the finished completions in its `results`.

    All of `requests` is read without waiting for the engine, so an invalid one raises promptly.
    """
    started: list[Request] = []

    def record_requests() -> Generator[Request, None, None]:
        for request in requests:
            started.append(request)
            yield request

    count = len(requests)
    try:
        with closing(as_finished(engine, record_requests(), Progress(count), count)) as finished:
            failed = [request for request in finished if request.completion is None]
        if failed:
            prefix = f"Prompt {started.index(failed[0])}: " if count > 1 else ""
            raise GenerationError(f"{prefix}{failed[0].outcome}")
    except BaseException as error:
        results = [request.completion for request in started]
        vars(error)["results"] = results + [None] * (count - len(started))
        raise
    return [completion for request in started if (completion := request.completion)]


def stream_one(engine: Engine, request: Request) -> Generator[Piece, None, None]:
    num_sent = 0
    request.output_queue = output_queue = SimpleQueue[list[Request]]()
    try:
        engine.submit([request])
        while True:
            # The engine may be adding text, but it sets the outcome last.
            is_finished, texts = request.is_finished, request.text[num_sent:]
            num_sent += len(texts)
            yield from map(Piece, filter(None, texts))
            if is_finished:
                break
            engine.wait_for_output(output_queue)
    finally:
        request.is_cancelled, request.output_queue = True, None
    if isinstance(request.outcome, Exception):
        raise request.outcome
    yield Piece("", request.completion)
