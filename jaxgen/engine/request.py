"""One request, from its prompt to its completion."""

from collections.abc import Sequence
from itertools import islice
from typing import Any, Protocol

from jaxgen.constraints import Constraint
from jaxgen.finish import Finish
from jaxgen.results import Completion, FinishReason, GenerationError, TokenLogprob, pieces_of
from jaxgen.settings import Sampling
from jaxgen.text import Detokenizer, Tokenizer

_MAX_FORCED_TOKENS = 32
"""Per step, so that a long run of forced tokens does not delay the other sequences."""


class OutputQueue(Protocol):
    def put(self, requests: list["Request"], /) -> None:
        """Takes the requests that a step advanced: one entry per sampled token or per error.

        The engine's thread calls this, so it must not block.
        """


class Request:
    def __init__(
        self,
        prompt: Sequence[int],
        sampling: Sampling,
        rules: Sampling,
        tokenizer: Tokenizer,
        continues_text: bool = True,
        processor: Any = None,
        hooks: Any = None,
    ) -> None:
        """`sampling` is what the completion reports, and `rules` what the device applies.

        A raw prompt's output continues its text; a fresh chat reply does not.
        """
        self.sampling, self.processor, self.hooks = sampling, processor, hooks
        self.rules = rules.replace(stop=()).unconstrained()  # the host applies these
        self.tokens, self.prompt_length = list(prompt), len(prompt)
        self.text: list[str] = []
        self.logprobs: list[TokenLogprob] = []
        self.outcome: Completion | Exception | None = None
        self.is_cancelled = False
        self.is_streaming = True
        """Whether its text may be read before it finishes."""
        self.output_queue: OutputQueue | None = None
        self.constraint: Constraint | None = None
        if sampling.constraint:
            stop_tokens = list(map(tokenizer.token_id, rules.stop_tokens or ()))
            self.constraint = Constraint(
                tokenizer, sampling, stop_tokens=stop_tokens, continues_text=continues_text
            )
        self._tokenizer, self._continues_text = tokenizer, continues_text
        self._min_length = len(prompt) + (sampling.min_tokens or 0)
        self._detokenizer = Detokenizer(
            tokenizer,
            after=prompt if continues_text else (),
            stop=tuple(sampling.stop or ()),
            control=bool(sampling.show_control_tokens),
        )
        if self.constraint and self.constraint.is_complete:
            self.finish("stop")

    @property
    def output_length(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def max_length(self) -> int:
        """Of the prompt and the output together. `Engine.validate_request` sets the limit."""
        assert self.rules.max_tokens is not None
        return self.prompt_length + self.rules.max_tokens

    @property
    def is_finished(self) -> bool:
        return self.outcome is not None or self.is_cancelled

    @property
    def completion(self) -> Completion | None:
        return self.outcome if isinstance(self.outcome, Completion) else None

    def add_token(self, token: int, finish: int, logprob: TokenLogprob | None = None) -> None:
        """Takes a sampled token with its `Finish` code, and checks for stop strings."""
        if not finish or finish == Finish.LENGTH:
            self._append_token(token, logprob)
            if finish and self.outcome is None:
                self.finish("length")
            if self.constraint:
                for forced in islice(iter(self._get_forced_token, None), _MAX_FORCED_TOKENS):
                    self._append_token(forced, None)
        elif finish == Finish.STOP_TOKEN:
            self.finish("stop", token)
        else:
            self.outcome = GenerationError(
                f"No token could be sampled at position {self.output_length} of the output: the "
                "logits hold NaN or infinity, or every token is banned. Check the weights, "
                "logit_bias, the penalties and any processor or constraint."
            )

    def finish(self, finish_reason: FinishReason, stop_reason: int | str | None = None) -> None:
        self.text.append(self._detokenizer.flush())
        self.constraint = None  # a finished request may be kept long, and a matcher is large
        named = [token for entry in self.logprobs for token in (entry.token, *entry.top)]
        named += [stop_reason] if isinstance(stop_reason, int) else []
        self.outcome = Completion(
            text="".join(self.text),
            tokens=self.tokens[self.prompt_length :],
            finish_reason=finish_reason,
            stop_reason=stop_reason,
            prompt_tokens=self.tokens[: self.prompt_length],
            logprobs=None if self.sampling.logprobs is None else self.logprobs,
            sampling=self.sampling,
            seed=self.sampling.seed,
            continues_text=self._continues_text,
            pieces=pieces_of(self._tokenizer, named),
        )

    def _append_token(self, token: int, logprob: TokenLogprob | None) -> None:
        may_stop = len(self.tokens) >= self._min_length
        self.text.append(self._detokenizer.push(token, may_stop=may_stop))
        if self._detokenizer.stopped_by is not None:
            self.finish("stop", self._detokenizer.stopped_by)
            return
        self.tokens.append(token)
        if logprob is not None:
            self.logprobs.append(logprob)
        if self.constraint:
            self.constraint.advance(token)
            if self.constraint.is_complete:
                self.finish("stop")

    def _get_forced_token(self) -> int | None:
        """The only token that the constraint allows next, if it needs no step of its own."""
        if self.is_finished or not self.constraint or len(self.tokens) + 1 == self.max_length:
            return None
        needs_logits = self.sampling.logprobs is not None or self.processor is not None
        token = None if needs_logits else self.constraint.forced
        return None if token in (self.sampling.logit_bias or ()) else token
