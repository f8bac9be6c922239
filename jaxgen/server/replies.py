"""The protocol's shapes: a whole reply or its chunks, for a chat or for a raw prompt."""

import codecs
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

from jaxgen.engine.request import Request
from jaxgen.results import Completion, TokenLogprob
from jaxgen.server.job import Advance
from jaxgen.server.parameters import Order
from jaxgen.text import Tokenizer

Json = dict[str, Any]

_IMPOSSIBLE = -9999.0
"""The protocol's stand-in for -inf, which JSON lacks."""


class Reply(ABC):
    id_prefix: str
    whole_name: str
    chunk_name: str

    def __init__(
        self, model: str, tokenizer: Tokenizer, order: Order, requests: Sequence[Request]
    ) -> None:
        self._tokenizer, self._order, self._requests = tokenizer, order, requests
        identity = f"{self.id_prefix}-{uuid.uuid4().hex}"
        self._head = {"id": identity, "created": int(time.time()), "model": model}
        self._begun: set[int] = set()

    def whole(self) -> Json:
        """Once every request has its completion."""
        choices = []
        for index, request in enumerate(self._requests):
            done = request.completion
            assert done is not None
            choice = self._choice(Advance(index, done.text, request.logprobs, done), is_first=True)
            choices.append(choice | self._ending(done))
        return self._head | {"object": self.whole_name, "choices": choices, "usage": self._usage()}

    def chunks(self, advance: Advance) -> Iterator[Json]:
        """The ending has a chunk of its own, since some clients read no text from that one."""
        index, is_first = advance.index, advance.index not in self._begun
        self._begun.add(index)
        if is_first or advance.text or advance.logprobs:
            yield self._chunk([self._choice(advance, is_first) | {"finish_reason": None}])
        if advance.completion:
            empty = self._choice(Advance(index, "", [], None), is_first=False)
            yield self._chunk([empty | self._ending(advance.completion)])

    def usage_chunk(self) -> Json:
        return self._chunk([]) | {"usage": self._usage()}

    @abstractmethod
    def _text(self, index: int, text: str, is_first: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, index: int, entries: list[TokenLogprob]) -> Json: ...

    def _choice(self, advance: Advance, is_first: bool) -> Json:
        index, is_wanted = advance.index, self._order.sampling.logprobs is not None
        logprobs = self._logprobs(index, advance.logprobs) if is_wanted else None
        return {"index": index, **self._text(index, advance.text, is_first), "logprobs": logprobs}

    def _ending(self, completion: Completion) -> Json:
        return {"finish_reason": completion.finish_reason, "seed": completion.seed}

    def _chunk(self, choices: list[Json]) -> Json:
        usage = {"usage": None} if self._order.include_usage else {}
        return self._head | {"object": self.chunk_name, "choices": choices} | usage

    def _usage(self) -> Json:
        read = sum(request.prompt_length for request in self._requests[:: self._order.n])
        written = sum(request.output_length for request in self._requests)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}

    def _described(self, token: int, logprob: float) -> Json:
        is_padding = token >= self._tokenizer.size
        piece = b"" if is_padding else self._tokenizer.piece(token, control=True)
        name = piece.decode(errors="backslashreplace")
        return {"token": name, "logprob": max(logprob, _IMPOSSIBLE), "bytes": list(piece)}


class ChatReply(Reply):
    id_prefix, whole_name, chunk_name = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _text(self, index: int, text: str, is_first: bool) -> Json:
        if not self._order.stream:
            return {"message": {"role": "assistant", "content": text, "refusal": None}}
        if is_first:
            return {"delta": {"role": "assistant", "content": text}}
        return {"delta": {"content": text} if text else {}}

    def _logprobs(self, index: int, entries: list[TokenLogprob]) -> Json:
        content = [
            self._described(entry.token, entry.logprob)
            | {"top_logprobs": [self._described(*other) for other in entry.top.items()]}
            for entry in entries
        ]
        return {"content": content, "refusal": None}


class TextReply(Reply):
    id_prefix, whole_name, chunk_name = "cmpl", "text_completion", "text_completion"

    def __init__(
        self, model: str, tokenizer: Tokenizer, order: Order, requests: Sequence[Request]
    ) -> None:
        super().__init__(model, tokenizer, order, requests)
        self._offsets: dict[int, _Offset] = {}

    def _text(self, index: int, text: str, is_first: bool) -> Json:
        return {"text": self._prompt(index) + text if is_first and self._order.echo else text}

    def _logprobs(self, index: int, entries: list[TokenLogprob]) -> Json:
        if index not in self._offsets:
            self._offsets[index] = _Offset(len(self._prompt(index)))
        drawn = [self._described(entry.token, entry.logprob) for entry in entries]
        likeliest = [[self._described(*other) for other in e.top.items()] for e in entries]
        return {
            "tokens": [one["token"] for one in drawn],
            "token_logprobs": [one["logprob"] for one in drawn],
            "top_logprobs": [
                {one["token"]: one["logprob"] for one in (*top, own)}
                for top, own in zip(likeliest, drawn, strict=True)
            ],
            "text_offset": [
                self._offsets[index].passing(self._tokenizer.piece(entry.token))
                for entry in entries
            ],
        }

    def _prompt(self, index: int) -> str:
        prompt = self._order.prompts[index // self._order.n]
        return prompt if isinstance(prompt, str) else self._tokenizer.decode(prompt)


class _Offset:
    """Counts the characters in pieces that may split them."""

    def __init__(self, start: int) -> None:
        self._count, self._utf8 = start, codecs.getincrementaldecoder("utf-8")(errors="replace")

    def passing(self, piece: bytes) -> int:
        """Where the piece starts."""
        start, self._count = self._count, self._count + len(self._utf8.decode(piece))
        return start
