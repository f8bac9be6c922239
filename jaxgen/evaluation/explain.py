"""What each rule of the sampler did at one step of a completion.

A neutral value changes no bit. So the sampler itself, run with one more rule switched on each time,
gives the distribution after each of them.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import Bool, Float

from jaxgen.constraints import Constraint
from jaxgen.evaluation import scores
from jaxgen.pure.rows import NOTHING, History
from jaxgen.pure.sample import RULES, Processor, adjust
from jaxgen.results import Completion, Explanation, pieces_of
from jaxgen.schema import expect, whole_number
from jaxgen.settings import Sampling
from jaxgen_models.hooks import Hooks

if TYPE_CHECKING:
    from jaxgen.lm import LM

_CANDIDATES = 8
"""It follows this many of the model's leading tokens, and this many that lead at the end."""
_CONTEXT_TOKENS = 8
_SHORTEST_HISTORY = 512

_adjust = jax.jit(adjust, static_argnames="processor")


def explain(
    lm: "LM",
    completion: Completion,
    step: int,
    changes: Sampling,
    processor: Processor | None,
    hooks: Hooks,
) -> Explanation:
    expect("completion", completion, Completion, "Generate one first.")
    reason, sampling = completion.stop_reason, completion.sampling.under(changes)
    drawn: list[int | None] = list(completion.tokens)
    if reason is not None:  # the token that completed a stop string is not kept
        drawn.append(reason if isinstance(reason, int) else None)
    step = whole_number("step", step, -len(drawn), len(drawn) - 1) % len(drawn)
    tokens = completion.prompt_tokens + completion.tokens[:step]
    token = None if changes.given() else drawn[step]

    logits = scores.logits(lm.model, tokens, hooks, first=len(tokens) - 1)
    history = _history(tokens, len(completion.prompt_tokens))
    given = {"mask": _mask(lm, completion, sampling, step), "processor": processor}
    shares, remaining = {}, {}
    for label, rules, options in _one_more_each_time(sampling, given):
        adjusted, is_sound = _adjust(logits, lm.settings(rules), history, **options)
        if not is_sound:
            raise ValueError(f"After {label}, every token is banned or a logit is not finite.")
        shares[label] = _probabilities(np.asarray(adjusted)[0], is_greedy=rules.temperature == 0)
        remaining[label] = int(np.count_nonzero(shares[label]))

    shown = dict.fromkeys([*_leading(shares["model"]), *_leading(shares[label])])
    shown |= {} if token is None else {token: None}
    return Explanation(
        step=step,
        context=lm.tokenizer.decode(tokens[-_CONTEXT_TOKENS:], control=True),
        probabilities={k: {it: float(v[it]) for it in shown} for k, v in shares.items()},
        remaining=remaining,
        drawn=token,
        pieces=pieces_of(lm.tokenizer, shown),
    )


def _history(tokens: list[int], prompt_length: int) -> History:
    room = max(_SHORTEST_HISTORY, 1 << len(tokens).bit_length()) - len(tokens)
    arrays = [tokens + [0] * room], [len(tokens)], [prompt_length]
    return History(*(jax.device_put(np.array(array, np.int32)) for array in arrays))


def _one_more_each_time(
    sampling: Sampling, given: dict[str, Any]
) -> Iterator[tuple[str, Sampling, dict[str, Any]]]:
    """A label, the fields so far, and the options of `adjust` so far."""
    neutral = Sampling.neutral()
    values = {name: getattr(neutral, name) for name in RULES if name not in given}
    rules, options = sampling.unconstrained().replace(**values, stop=()), dict[str, Any]()
    yield "model", rules, options
    for name in RULES:
        if given.get(name) is not None:
            options = options | {name: given[name]}
            yield name if name != "mask" else str(sampling.constraint), rules, options
        elif name in values and (value := getattr(sampling, name)) != values[name]:
            rules = rules.replace(**{name: value})
            yield f"{name} {value:g}" if isinstance(value, int | float) else name, rules, options


def _mask(
    lm: "LM", completion: Completion, sampling: Sampling, step: int
) -> Bool[np.ndarray, " vocab"] | None:
    if not sampling.constraint:
        return None
    padded = lm.settings(sampling.unconstrained())["stop_tokens"]
    stops = padded[padded != NOTHING].tolist()
    constraint = Constraint(
        lm.tokenizer, sampling, stop_tokens=stops, continues_text=completion.continues_text
    )
    for token in completion.tokens[:step]:
        constraint.advance(token)
    return constraint.mask


def _probabilities(
    scores: Float[np.ndarray, " vocab"], is_greedy: bool
) -> Float[np.ndarray, " vocab"]:
    weights = np.exp(scores.astype(np.float64) - scores.max())
    if is_greedy:
        weights = 1.0 * (np.arange(len(scores)) == scores.argmax())
    shares: np.ndarray = weights / weights.sum()
    return shares


def _leading(shares: Float[np.ndarray, " vocab"]) -> list[int]:
    return [it for it in np.argsort(-shares, kind="stable")[:_CANDIDATES].tolist() if shares[it]]
