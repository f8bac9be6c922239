"""`LM`: a model with its tokenizer. Its methods are thin drivers of the one pure step."""

from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from jaxgen import prompts as inputs
from jaxgen.checkpoints import Location
from jaxgen.checkpoints.saved import save
from jaxgen.display import Shown
from jaxgen.engine.input_processor import InputProcessor, Tools
from jaxgen.engine.request import Request
from jaxgen.evaluation import scores
from jaxgen.evaluation.activations import capture
from jaxgen.evaluation.explain import explain
from jaxgen.jobs import run_all, stream_one
from jaxgen.prompts import Messages, Prompt, Samplings
from jaxgen.pure.drafts import create_proposer
from jaxgen.pure.rows import Settings
from jaxgen.pure.sample import Processor
from jaxgen.results import Completion, Explanation, Piece
from jaxgen.settings import Sampling
from jaxgen.text import Tokenizer
from jaxgen_models.adapters import Adapters, with_adapters
from jaxgen_models.hooks import Hooks, Replacements
from jaxgen_models.weights import Model, check_model


class LM(Shown):
    """What `jaxgen.load` returns. Any number of threads may call it at once.

    `sampling` is one `Sampling`, or one per prompt, and keywords override its fields.
    `processor` is a pure function of logits and history, applied after the penalties.
    `hooks` map named points in the decoder to pure functions that replace the values there.
    """

    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer,
        recommended: Sampling | None = None,
        *,
        cache_tokens: int | None = None,
        speculate: bool = True,
        max_num_seqs: int | None = None,
        draft_model: Model | None = None,
    ) -> None:
        check_model(model)
        self._model = jax.device_put(model) if model.mesh is None else model
        self.tokenizer = tokenizer
        self._options: dict[str, Any] = {
            "cache_tokens": cache_tokens,
            "speculate": speculate,
            "max_num_seqs": max_num_seqs,
            "draft_model": draft_model,
        }
        self.input_processor = InputProcessor(
            self._model,
            tokenizer,
            recommended or Sampling(),
            cache_tokens=cache_tokens,
            max_num_seqs=max_num_seqs,
            proposer=create_proposer(self._model, speculate, draft_model),
        )
        self.engine = self.input_processor.engine

    @property
    def recommended(self) -> Sampling:
        """The checkpoint's values for the fields that a request leaves out."""
        return self.input_processor.recommended

    @property
    def model(self) -> Model:
        """The weights. To change them, make another `LM` with `with_model`."""
        model: Model = self._model
        return model

    @property
    def draft_model(self) -> Model | None:
        """The weights of `load`'s `draft_model`, which `jaxgen.generate` also takes."""
        draft_model: Model | None = self._options["draft_model"]
        return draft_model

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling: Samplings = None,
        *,
        processor: Processor | None = None,
        hooks: Replacements | None = None,
        **fields: Any,
    ) -> Any:
        """A `Completion` for one prompt (a string or a list of ids), or a list for a list."""
        given = inputs.as_list(prompts)
        make = partial(
            self.input_processor.create_prompt_request,
            processor=processor,
            hooks=self._hooks(hooks),
        )
        return self._complete(make, given, inputs.is_one_prompt(given), sampling, fields)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling: Samplings = None,
        *,
        tools: Tools = None,
        template_args: Mapping[str, Any] | None = None,
        processor: Processor | None = None,
        hooks: Replacements | None = None,
        **fields: Any,
    ) -> Any:
        """The assistant's reply to one conversation, or a list of replies to a list of them."""
        given = inputs.as_list(messages)
        make = partial(
            self.input_processor.create_chat_request,
            tools=tools,
            template_args=template_args,
            processor=processor,
            hooks=self._hooks(hooks),
        )
        return self._complete(make, given, inputs.is_one_chat(given), sampling, fields)

    def stream(
        self,
        prompt: Prompt | Messages,
        sampling: Sampling | None = None,
        *,
        tools: Tools = None,
        template_args: Mapping[str, Any] | None = None,
        processor: Processor | None = None,
        hooks: Replacements | None = None,
        **fields: Any,
    ) -> Generator[Piece, None, None]:
        """One prompt's or conversation's text as it comes. Closing the iterator cancels it."""
        given, make = inputs.as_list(prompt), self.input_processor.create_prompt_request
        if inputs.is_chat(given):
            make = partial(
                self.input_processor.create_chat_request, tools=tools, template_args=template_args
            )
        else:
            inputs.refuse_chat_options(tools, template_args)
        make = partial(make, processor=processor, hooks=self._hooks(hooks))
        (request,) = self.input_processor.create_requests(make, given, True, sampling, fields)
        return stream_one(self.engine, request)

    def score(
        self,
        prompts: Prompt | Messages | Sequence[Prompt | Messages],
        continuations: Prompt | Sequence[Prompt],
        *,
        hooks: Replacements | None = None,
    ) -> Any:
        """A `Score` for one continuation of one prompt, or a list if either side is a list.

        A token that spans the join of two strings counts as the continuation's.
        """
        with self.engine.hosts.failing_together():
            checked = Hooks.of(self.model.config, hooks)
            return scores.score(self.model, self.tokenizer, prompts, continuations, checked)

    def logits(
        self, prompt: Prompt | Messages, *, hooks: Replacements | None = None
    ) -> Float[np.ndarray, "length vocab"]:
        """The float32 logits after each token of the prompt."""
        with self.engine.hosts.failing_together():
            tokens = inputs.encode_either(prompt, self.tokenizer, self.model.config)
            return scores.logits(self.model, tokens, Hooks.of(self.model.config, hooks))

    def activations(
        self,
        prompt: Prompt | Messages,
        points: str | Iterable[str],
        *,
        hooks: Replacements | None = None,
    ) -> dict[str, Float[np.ndarray, "length ..."]]:
        """The float32 values at these points, by name. In a name, `*` stands for anything."""
        with self.engine.hosts.failing_together():
            tokens = inputs.encode_either(prompt, self.tokenizer, self.model.config)
            return capture(self.model, tokens, Hooks.of(self.model.config, hooks, points))

    def explain(
        self,
        completion: Completion,
        step: int = 0,
        *,
        processor: Processor | None = None,
        hooks: Replacements | None = None,
        **fields: Any,
    ) -> Explanation:
        """What each penalty and filter did to the candidates for one of a completion's tokens.

        Pass the `processor` and `hooks` that it had. `fields` show what other values would do.
        """
        with self.engine.hosts.failing_together():
            checked = Hooks.of(self.model.config, hooks)
            return explain(self, completion, step, Sampling(**fields), processor, checked)

    def settings(self, sampling: Samplings = None, **fields: Any) -> Settings:
        """The arrays for the pure functions, with the recommendations and the stop set applied."""
        return self.input_processor.create_settings(inputs.merged_samplings(sampling, fields))

    def with_model(self, model: Model) -> "LM":
        """The same tokenizer and settings with other weights. Equal shapes compile nothing."""
        return LM(model, self.tokenizer, self.recommended, **self._options)

    def with_adapters(self, adapters: Adapters) -> "LM":
        """The same model with these LoRA adapters. New values in them compile nothing."""
        return self.with_model(with_adapters(self.model, adapters))

    def save(self, folder: Location) -> None:
        """Writes a folder that `load` opens on any platform. It may replace an earlier save."""
        save(folder, self.model, self.tokenizer, self.recommended)

    def warmup(self) -> None:
        """Compiles the engine's steps. On an accelerator, the KV cache takes its final size."""
        self.engine.warmup()

    def __repr__(self) -> str:
        config, kernels = self.model.config, self.model.kernels
        return f"<jaxgen.LM {config.family}, {config.parameters / 1e6:,.0f}M, on {kernels.linear}>"

    def _hooks(self, hooks: Replacements | None) -> Hooks | None:
        checked = Hooks.of(self.model.config, hooks)
        return checked if checked.replacements else None

    def _complete(
        self,
        make: Callable[[Any, Sampling], Request],
        given: Any,
        is_one: bool,
        sampling: Samplings,
        fields: dict[str, Any],
    ) -> Completion | list[Completion]:
        completions = run_all(
            self.engine, self.input_processor.create_requests(make, given, is_one, sampling, fields)
        )
        return completions[0] if is_one else completions
