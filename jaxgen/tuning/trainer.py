"""`Trainer`: fits adapters to conversations, with any Optax optimizer."""

import contextlib
import hashlib
import math
import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgen.engine.engine import reclaim_caches
from jaxgen.lm import LM
from jaxgen.progress import Progress
from jaxgen.prompts import Messages, as_list, encode_prompt
from jaxgen.schema import expect, whole_number
from jaxgen.text import Tokenizer
from jaxgen.tuning.examples import Example, Packed, batches, chat_examples
from jaxgen.tuning.snapshots import Snapshots
from jaxgen.tuning.update import update
from jaxgen_kernels.dispatch import default_device
from jaxgen_kernels.pages import PAGE_SIZE
from jaxgen_models.adapters import Adapters, has_adapters, new_adapters, with_adapters

Item = Messages | Mapping[str, Any] | Example

_BATCH_TOKENS = 512


class _State(NamedTuple):
    adapters: Adapters
    optimizer: Any
    losses: tuple[float, ...]


class Trainer:
    """Each item of `data` is a conversation, whose assistant's turns are learnt, or an `Example`.

    A conversation may come as a dict with `messages`, and perhaps `tools` and `template_args`.

    adapters: Where to start. The default is `new_adapters` with its own defaults.
    batch_tokens: A step takes as many examples as fit. The default is 512, or the longest example.
    seed: Of the examples' order, and of the default adapters.
    remat: Whether the way back computes each layer again, in place of keeping its activations.
    """

    def __init__(
        self,
        lm: LM,
        data: Iterable[Item],
        optimizer: Any,
        *,
        adapters: Adapters | None = None,
        batch_tokens: int | None = None,
        seed: int = 0,
        remat: bool = True,
    ) -> None:
        expect("lm", lm, LM, "Pass what load returns.")
        if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
            raise ValueError(f"optimizer must be like optax.adamw(1e-3), not {optimizer!r:.80}.")
        if adapters is None and has_adapters(lm.model):
            raise ValueError("This model has adapters. To train them on, pass them as adapters=.")
        self._base, self._seed = lm, whole_number("seed", seed, 0)
        self._examples = _checked_examples(lm, data)
        longest = max(len(example.tokens) for example in self._examples)
        if batch_tokens is not None and whole_number("batch_tokens", batch_tokens, 1) < longest:
            raise ValueError(
                f"The longest example has {longest} tokens, but batch_tokens is {batch_tokens}. "
                "Raise that, or leave it out."
            )
        longest += -longest % PAGE_SIZE
        self._size = batch_tokens or max(_BATCH_TOKENS, longest)
        self._options = {"optimizer": optimizer, "longest": longest, "remat": remat}
        if adapters is None:
            adapters = new_adapters(lm.model, jax.random.key(seed))
        with_adapters(lm.model, adapters)  # refuses what does not fit
        if not adapters:
            raise ValueError("adapters is empty, so there is nothing to train.")
        adapters = jax.tree.map(lambda factor: factor.astype(jnp.float32), dict(adapters))
        self._state = _State(adapters, _strongly_typed(optimizer.init(adapters)), ())

    @property
    def adapters(self) -> Adapters:
        return self._state.adapters

    @property
    def losses(self) -> list[float]:
        """Of every step so far, each before its update."""
        return list(self._state.losses)

    @property
    def lm(self) -> LM:
        """The model with the adapters as they are now."""
        return self._base.with_adapters(self.adapters)

    def train(
        self,
        steps: int,
        *,
        checkpoints: str | os.PathLike[str] | None = None,
        save_every: int = 100,
    ) -> LM:
        """Trains until `steps` have been taken in all, and returns `lm`.

        With a folder for `checkpoints`, it goes on from the latest one there, and saves one every
        `save_every` steps and at the end. Ctrl-C leaves the trainer at its last whole step.
        """
        steps, save_every = (
            whole_number("steps", steps, 0),
            whole_number("save_every", save_every, 1),
        )
        reclaim_caches(default_device())
        with contextlib.ExitStack() as stack:
            snapshots = None
            if checkpoints is not None:
                snapshots = stack.enter_context(Snapshots(checkpoints, self._identity()))
                self._resume(snapshots)
            taken = len(self._state.losses)
            progress = stack.enter_context(contextlib.closing(Progress(steps, taken, "steps")))
            source = batches(self._examples, self._size, self._seed, skip=taken)
            for step in range(taken + 1, steps + 1):
                self._step(next(source))
                progress.update(1)
                if snapshots and step % save_every == 0:
                    snapshots.save(self._state[:2], self.losses)
            if snapshots and snapshots.latest_step < len(self.losses):
                snapshots.save(self._state[:2], self.losses)
        return self.lm

    def _step(self, packed: Packed) -> None:
        model, (adapters, optimizer, losses) = self._base.model, self._state
        adapters, optimizer, loss = update(model, adapters, optimizer, packed, **self._options)
        if not math.isfinite(loss):
            raise ValueError(
                f"The loss of step {len(losses) + 1} is {loss}. Start again with a lower learning "
                "rate, or with optax.clip_by_global_norm."
            )
        self._state = _State(adapters, optimizer, (*losses, float(loss)))

    def _resume(self, snapshots: Snapshots) -> None:
        if snapshots.latest_step > len(self._state.losses):
            (adapters, optimizer), losses = snapshots.restore(self._state[:2])
            self._state = _State(adapters, optimizer, tuple(losses))

    def _identity(self) -> dict[str, str]:
        """What a run must share with its checkpoints, as digests."""
        model, (adapters, optimizer, _) = self._base.model, self._state
        scales = {name: adapter.scale for name, adapter in sorted(adapters.items())}
        parts = {
            "model": (model.config.layer_shapes, np.asarray(model.norm.scale).tolist()),
            "data": self._examples,
            "batch_tokens or seed": (self._size, self._seed),
            "adapters": (scales, _outline(adapters)),
            "optimizer": _outline(optimizer),
        }
        return {name: hashlib.sha256(repr(it).encode()).hexdigest() for name, it in parts.items()}


def _outline(tree: Any) -> list[tuple[str, tuple[int, ...], str]]:
    leaves = jax.tree.leaves_with_path(tree)
    return [(jax.tree_util.keystr(path), leaf.shape, str(leaf.dtype)) for path, leaf in leaves]


def _strongly_typed(tree: Any) -> Any:
    """Python numbers in an optimizer's first state would make the second step compile again."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), tree)


def _checked_examples(lm: LM, data: Iterable[Item]) -> list[Example]:
    if not isinstance(items := as_list(data), list):
        raise ValueError(f"data must be a list of conversations, not {data!r:.80}.")
    if not items:
        raise ValueError("data is empty. Give a list of conversations.")
    examples = []
    for index, item in enumerate(items):
        try:
            for tokens, mask in _examples_of(lm.tokenizer, item):
                ids = encode_prompt(list(tokens), lm.tokenizer, lm.model.config)
                if np.shape(mask) != (len(ids),) or not any(mask[1:]):
                    raise ValueError(
                        "Its mask needs a flag per token, and a true one past the first."
                    )
                examples.append(Example(ids, list(map(bool, mask))))
        except ValueError as error:
            raise ValueError(f"Example {index}: {error}") from None
    return examples


def _examples_of(tokenizer: Tokenizer, item: Item) -> list[Example]:
    if isinstance(item, Example):
        return [item]
    if isinstance(item, Mapping) and "messages" in item:
        options = {name: item.get(name) for name in ("tools", "template_args")}
        return chat_examples(tokenizer, item["messages"], **options)
    if isinstance(item, str | Mapping):
        raise ValueError(
            'It must be a list of messages, a dict with such a list as "messages", or for other '
            f"text an Example(tokens, mask), not {item!r:.80}."
        )
    return chat_examples(tokenizer, item)
