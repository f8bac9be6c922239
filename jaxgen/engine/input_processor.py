"""From prompts and `Sampling`s to validated requests, and to the arrays of the pure functions."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax

from jaxgen import prompts as inputs
from jaxgen.engine.engine import Engine
from jaxgen.engine.request import Request
from jaxgen.prompts import Samplings
from jaxgen.pure.rows import Pieces, Settings
from jaxgen.settings import Sampling
from jaxgen.text import Tokenizer
from jaxgen_models.weights import Model

Tools = Sequence[Mapping[str, Any]] | None
RequestFactory = Callable[[Any, Sampling], Request]


@dataclass(frozen=True)
class LazyRequests:
    """Tokenizes each prompt when it is read, so that the device can start on the first ones."""

    create_request: RequestFactory
    prompts: Sequence[Any]
    samplings: Sequence[Sampling]

    def __len__(self) -> int:
        return len(self.prompts)

    def __iter__(self) -> Iterator[Request]:
        for index, (prompt, sampling) in enumerate(zip(self.prompts, self.samplings, strict=True)):
            try:
                request = self.create_request(prompt, sampling)
            except ValueError as error:
                raise ValueError(f"Prompt {index}: {error}") from None
            yield request
            time.sleep(0)  # or the engine's thread waits 5 ms for the GIL after every JAX call


class InputProcessor:
    """Its requests are ready for `engine.submit`. `steering` is their `processor` and `hooks`."""

    def __init__(
        self, model: Model, tokenizer: Tokenizer, recommended: Sampling, **engine_options: Any
    ) -> None:
        self._config, self._tokenizer, self.recommended = model.config, tokenizer, recommended
        self._vocab_size = min(tokenizer.size, model.config.vocab_size)
        self._create_arrays = partial(Settings.of, vocab_size=self._vocab_size, gaps=tokenizer.gaps)
        self.engine = Engine(model, self._create_arrays, **engine_options)
        self._seeds = self.engine.hosts.randomness()

    def create_prompt_request(self, prompt: Any, sampling: Sampling, **steering: Any) -> Request:
        tokens = inputs.encode_prompt(prompt, self._tokenizer, self._config)
        return self._create_request(tokens, sampling, True, **steering)

    def create_chat_request(
        self,
        messages: Any,
        sampling: Sampling,
        tools: Tools = None,
        template_args: Mapping[str, Any] | None = None,
        **steering: Any,
    ) -> Request:
        options = {"tools": tools, "template_args": template_args}
        tokens = inputs.encode_chat(messages, self._tokenizer, self._config, **options)
        continues_text = messages[-1]["role"] == "assistant"
        return self._create_request(tokens, sampling, continues_text, **steering)

    def create_requests(
        self,
        create_request: RequestFactory,
        prompts: Any,
        is_single: bool,
        sampling: Samplings,
        fields: dict[str, Any],
    ) -> list[Request] | LazyRequests:
        """The requests of one call. Several hosts create and compare all of them in advance."""
        hosts = self.engine.hosts
        self._seeds = hosts.randomness()  # a call that failed may have used seeds on some hosts
        with hosts.agreeing("prompts or settings") as values:
            samplings = inputs.merged_samplings(sampling, fields, 1 if is_single else len(prompts))
            if is_single:
                requests = [create_request(prompts, samplings[0])]
            elif hosts.are_several:
                requests = list(LazyRequests(create_request, prompts, samplings))
            else:
                return LazyRequests(create_request, prompts, samplings)
            values += ((request.tokens, request.sampling, request.rules) for request in requests)
        return requests

    def create_settings(self, samplings: Sequence[Sampling]) -> Settings:
        rules = [self._create_rules(sampling.resolved(self.recommended)) for sampling in samplings]
        return self._create_arrays(rules, pieces=lambda: self._pieces)

    @cached_property
    def _pieces(self) -> Pieces:
        # It is cached, so it must not belong to a caller's trace.
        with jax.ensure_compile_time_eval():
            return Pieces.of([self._tokenizer.piece(token) for token in range(self._vocab_size)])

    def _create_rules(self, sampling: Sampling) -> Sampling:
        """`sampling` as the device applies it, with every id that stops it in `stop_tokens`."""
        for token in sampling.logit_bias or ():
            if token >= self._vocab_size:
                raise ValueError(
                    f"logit_bias names token {token}, but ids end at {self._vocab_size - 1}."
                )
        requested = set(map(self._tokenizer.token_id, sampling.stop_tokens or ()))
        stop_set = requested if sampling.ignore_eos else requested | self._tokenizer.stop_tokens
        return sampling.replace(stop_tokens=sorted(stop_set))

    def _create_request(
        self, tokens: list[int], sampling: Sampling, continues_text: bool, **steering: Any
    ) -> Request:
        resolved = sampling.resolved(self.recommended).seeded(self._seeds)
        rules = self._create_rules(resolved)
        request = Request(tokens, resolved, rules, self._tokenizer, continues_text, **steering)
        self.engine.validate_request(request)
        return request
