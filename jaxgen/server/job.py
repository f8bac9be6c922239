"""One order's rows in the engine, as the event loop sees them."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from dataclasses import dataclass

from jaxgen.engine.request import Request
from jaxgen.lm import LM
from jaxgen.results import Completion, GenerationError, TokenLogprob
from jaxgen.server.errors import ApiError, blaming
from jaxgen.server.parameters import Order
from jaxgen.settings import Sampling

_LAST_RESORT = Sampling(temperature=1)
"""The protocol's default, where the library's is greedy."""
_AT_A_TIME = 128
"""Tokens. A slow reader's backlog is written in parts, with other clients' turns between."""

log = logging.getLogger("jaxgen")


@dataclass(frozen=True)
class Advance:
    """What a choice has gained since it was last looked at."""

    index: int
    text: str
    logprobs: list[TokenLogprob]
    completion: Completion | None


class Job:
    """The engine never waits for it: text piles up in the requests until it is asked for."""

    def __init__(self, lm: LM, order: Order) -> None:
        self._lm, self._order = lm, order
        self._loop, self._has_output = asyncio.get_running_loop(), asyncio.Event()
        self.requests: list[Request] = []
        self._is_cancelled = False

    @property
    def load(self) -> int:
        """The rows that are waiting or running."""
        return self._order.rows - sum(request.is_finished for request in self.requests)

    async def start(self) -> None:
        self.requests = await asyncio.to_thread(self._checked_requests)  # tokenizing takes a while
        for request in self.requests:
            request.output_queue = self
        self._lm.engine.submit(self.requests)

    def put(self, requests: list[Request], /) -> None:
        """Implements `OutputQueue`. The engine's thread calls it."""
        if self._order.stream or any(request.is_finished for request in requests):
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._has_output.set)

    def cancel(self) -> None:
        for request in self.requests:
            request.is_cancelled = True
        self._is_cancelled = True
        self.requests = []  # breaks the reference cycle through their `output_queue`
        self._has_output.set()

    async def advances(self) -> AsyncIterator[Advance]:
        """What is new, whenever there is some, until every choice has ended."""
        unread = {index: (request, 0, 0) for index, request in enumerate(self.requests)}
        while unread and not self._is_cancelled:
            self._has_output.clear()
            for index, (request, pieces, entries) in list(unread.items()):
                outcome = request.outcome  # read first, since the engine sets it last
                if isinstance(outcome, Exception):
                    raise self._failure(outcome)
                text = request.text[pieces : pieces + _AT_A_TIME]
                logprobs = request.logprobs[entries : entries + _AT_A_TIME]
                unread[index] = request, pieces + len(text), entries + len(logprobs)
                if _AT_A_TIME in (len(text), len(logprobs)):
                    outcome = None
                    self._has_output.set()
                elif outcome:
                    del unread[index]
                if outcome or logprobs or any(text):
                    yield Advance(index, "".join(text), logprobs, outcome)
                    await asyncio.sleep(0)
            if unread:
                await self._has_output.wait()

    async def finishes(self) -> bool:
        """Waits until every choice has ended, or else the job is cancelled."""
        async for _ in self.advances():
            pass
        return not self._is_cancelled

    def _checked_requests(self) -> list[Request]:
        lm, order = self._lm, self._order
        with blaming("stop_token_ids"):
            for token in order.sampling.stop_tokens or ():
                lm.tokenizer.token_id(token)
        sampling = _LAST_RESORT.under(lm.recommended).under(order.sampling)
        prompts = [prompt for prompt in order.prompts for _ in range(order.n)]
        try:
            return [self._request(one, sampling.for_row(row)) for row, one in enumerate(prompts)]
        except ValueError as error:
            # The library's messages open with the name of the argument that is at fault.
            subject = str(error).split()[0].partition("[")[0]
            param = order.params.get(subject, "messages" if order.is_chat else "prompt")
            code = "context_length_exceeded" if "context holds" in str(error) else None
            raise ApiError(str(error), param, code=code) from None

    def _request(self, prompt: object, sampling: Sampling) -> Request:
        if self._order.is_chat:
            return self._lm.input_processor.create_chat_request(
                prompt, sampling, template_args=self._order.template_args
            )
        return self._lm.input_processor.create_prompt_request(prompt, sampling)

    def _failure(self, error: Exception) -> ApiError:
        if isinstance(error, GenerationError):
            sampling = self._order.sampling
            suspect = "logit_bias" if sampling.logit_bias else sampling.constraint
            return ApiError(str(error), suspect and self._order.params[suspect])
        log.error("A step failed.", exc_info=error)
        return ApiError("The model failed to run. The server's log says why.", status=500)
