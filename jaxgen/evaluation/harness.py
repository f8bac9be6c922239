"""jaxgen as a model of EleutherAI's lm-evaluation-harness.

Importing this registers it as `jaxgen`. Run as a module, it is the harness's own command.
"""

import hashlib
import random
from collections.abc import Sequence
from itertools import islice
from typing import Any

from jaxgen.checkpoints import Location
from jaxgen.evaluation.scores import Pair, score_pairs
from jaxgen.lm import LM
from jaxgen.loading import load
from jaxgen.results import Score
from jaxgen.schema import whole_number
from jaxgen.settings import Sampling
from jaxgen.text.template import ChatTemplate

try:
    from lm_eval.__main__ import cli_evaluate
    from lm_eval.api.instance import Instance
    from lm_eval.api.model import TemplateLM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import normalize_gen_kwargs
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
except ModuleNotFoundError as error:
    failure = SystemExit if __name__ == "__main__" else ModuleNotFoundError
    raise failure(f'The harness needs {error.name}: pip install "jaxgen[eval]".') from None

_IGNORED = ("batch_size", "max_batch_size", "device", "trust_remote_code")
"""The harness adds these. jaxgen sizes its batches, on JAX's device, and runs no remote code."""
_RENAMED = {"add_bos_token": "add_bos"}
"""From the name that the harness's other models take, to that of `load`."""


@register_model("jaxgen")
class Harness(TemplateLM):  # type: ignore[misc]
    """It tokenizes, and cuts long texts, as the harness's transformers model does.

    `pretrained` is an `LM`, or a source for `jaxgen.load`, which takes the other `options`.
    `max_length` is a context shorter than the model's own.
    """

    def __init__(
        self, pretrained: LM | Location, max_length: int | None = None, **options: Any
    ) -> None:
        super().__init__()
        options = {_RENAMED.get(k, k): value for k, value in options.items() if k not in _IGNORED}
        if isinstance(pretrained, LM) and options:
            raise ValueError(f"This model is loaded already: give {', '.join(options)} to load.")
        self.lm = pretrained if isinstance(pretrained, LM) else load(pretrained, **options)
        context = self.lm.model.config.context_length
        length = context if max_length is None else max_length
        self.max_length = whole_number("max_length", length, 1, context)

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], **_: Any
    ) -> list[tuple[float, bool]]:
        scores = self._score([(prompt, more) for _, prompt, more in requests])
        return [(score.logprob, score.is_greedy) for score in scores]

    def loglikelihood_rolling(self, requests: Sequence[Instance], **_: Any) -> list[float]:
        windows = [self._windows(request.args[0]) for request in requests]
        scores = iter(self._score([pair for text in windows for pair in text]))
        return [sum(score.logprob for score in islice(scores, len(text))) for text in windows]

    def generate_until(self, requests: Sequence[Instance], **_: Any) -> list[str]:
        prompts, samplings = [], []
        for text, options in (request.args for request in requests):
            fields = dict(normalize_gen_kwargs(options))
            most, stop = fields.pop("max_gen_toks"), filter(None, fields.pop("until"))
            if (beams := fields.pop("num_beams", 1)) != 1:
                raise ValueError(
                    f"num_beams is {beams}, but jaxgen has no beam search. Pass "
                    "--gen_kwargs num_beams=1."
                )
            if most >= self.max_length:
                raise ValueError(
                    f"max_gen_toks is {most}, which leaves no room for a prompt in a context of "
                    f"{self.max_length}. Lower it."
                )
            # The harness seeds Python's generator, so its seed replays a sampled run.
            chance = (
                {"seed": random.getrandbits(53)} if fields.pop("do_sample") else {"temperature": 0}
            )
            samplings.append(Sampling.neutral(**chance | fields, max_tokens=most, stop=stop))
            prompts.append(self._last(self.max_length - most, self.tok_encode(text)))
        return [completion.text for completion in self.lm.generate(prompts, samplings)]

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        return self.lm.tokenizer.encode(
            string, add_bos=False if add_special_tokens is False else None
        )

    @property
    def eot_token_id(self) -> int:
        if not self.lm.tokenizer.parts.eos:
            raise ValueError("This tokenizer has no BOS or EOS to begin a text. Give stop_tokens=.")
        return self.lm.tokenizer.parts.eos[0][0]

    @property
    def prefix_token_id(self) -> int:
        bos = self.lm.tokenizer.bos.token
        return self.eot_token_id if bos is None else bos

    def apply_chat_template(
        self, chat_history: list[Any], add_generation_prompt: bool = True
    ) -> str:
        """The harness asks for no generation prompt just when the assistant has the last word."""
        parts = self.lm.tokenizer.parts
        if not parts.templates:
            raise ValueError("This model has no chat template. Give one as chat_template=.")
        return ChatTemplate(parts.templates, parts.token_names).prompt(chat_history, None, {})

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self.lm.tokenizer.parts.templates.get("default") if chat_template else None

    @property
    def tokenizer_name(self) -> str:
        """The harness names its cache of rendered chats after this."""
        parts = self.lm.tokenizer.parts
        return hashlib.sha256(repr((parts.templates, parts.token_names)).encode()).hexdigest()[:16]

    def _windows(self, text: str) -> list[Pair]:
        tokens = self.tok_encode(text)
        windows = get_rolling_token_windows(tokens, self.prefix_token_id, self.max_length, 1)
        return list(map(make_disjoint_window, windows))

    def _score(self, pairs: Sequence[Pair]) -> list[Score]:
        """A prompt loses its start if it must. The last token is not fed, so it takes no room."""
        if (longest := max((len(more) for _, more in pairs), default=0)) > self.max_length:
            raise ValueError(
                f"A continuation has {longest} tokens, but the context holds {self.max_length}."
            )
        cut = [
            (self._last(self.max_length + 1 - len(more), prompt), more) for prompt, more in pairs
        ]
        return score_pairs(self.lm.model, cut)

    def _last(self, count: int, prompt: list[int]) -> list[int]:
        return prompt[-count:] or [self.prefix_token_id]


if __name__ == "__main__":
    cli_evaluate()
