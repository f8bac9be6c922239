"""Chooses the draft length of each decode dispatch, and suspends speculation that loses time."""

from typing import Any

import numpy as np
from jaxtyping import Bool

from jaxgen.pure.drafts.cost import CostModel
from jaxgen.pure.drafts.proposer import Proposer
from jaxgen.pure.state import StepShape
from jaxgen_models.weights import Model

INITIAL_BUDGET = 1.0
"""The time that speculation may lose before it is first suspended, in plain steps."""
_MAX_BUDGET = 8.0
_BUDGET_PER_STEP = 0.02
"""Below the promised 3%, which leaves a margin for errors of the cost model."""

_DRAFT_LENGTHS = (1, 3, 7)
"""A step then verifies 2, 4 or 8 tokens per sequence."""
_MAX_NUM_SEQS = {True: 4, False: 16}
"""By `CostModel.skips_padding`. Larger batches are compute-bound."""
_ACCEPTANCE_RATES = (0.5, 0.7, 0.9)
"""The observed rate is rounded to one of these, which bounds the number of compiled shapes."""
_PRIOR_RATE, _PRIOR_WEIGHT = 0.7, 256
"""The acceptance rate is a moving average over about `_PRIOR_WEIGHT` draft tokens."""
_MIN_SPEEDUP = 1.1


def update_budget(budget: Any, gain: Any, num_steps: Any) -> Any:
    """A token bucket: speculation runs while it is positive. The operands are JAX or NumPy arrays.

    `gain` is the time that speculation saved in `num_steps` steps, in plain steps.
    """
    return (budget + gain + _BUDGET_PER_STEP * num_steps).clip(max=_MAX_BUDGET)


class DraftLengthPolicy:
    """Host-side state. It depends only on the recorded outputs, so all hosts decide alike."""

    def __init__(self, model: Model, proposer: Proposer | None) -> None:
        self._cost, self._proposer = CostModel.from_model(model), proposer
        self._budget, self._acceptance_rate = INITIAL_BUDGET, _PRIOR_RATE
        self._lengths_by_num_seqs: dict[int, dict[float, int]] = {}
        self.max_draft_length = 0 if proposer is None else _DRAFT_LENGTHS[-1]

    def get_draft_lengths(self, num_seqs: int) -> tuple[int, ...]:
        """Every value that `select_draft_length(num_seqs)` can return."""
        return tuple(sorted({0, *self._get_lengths_by_rate(num_seqs).values()}))

    def select_draft_length(self, num_seqs: int) -> int:
        """For a decode step compiled for `num_seqs` sequences; 0 means a plain step."""
        lengths = self._get_lengths_by_rate(num_seqs)
        if not lengths or self._budget <= 0:
            return 0
        return lengths[min(lengths, key=lambda rate: abs(rate - self._acceptance_rate))]

    def record_output(
        self, shape: StepShape, is_valid: Bool[np.ndarray, " outputs"], gain: float
    ) -> None:
        """`StepOutput.is_valid` and the sum of `.gain`, over any number of steps of `shape`."""
        is_valid = np.reshape(is_valid, (-1, 1 + shape.draft_length, shape.num_seqs))
        num_steps = is_valid[:, 0].any(1).sum()
        self._budget = update_budget(self._budget, np.float64(gain), num_steps)
        num_verified, num_accepted = is_valid[:, :-1].sum(), is_valid[:, 1:].sum()
        weighted_rate = self._acceptance_rate * _PRIOR_WEIGHT + num_accepted
        self._acceptance_rate = weighted_rate / (_PRIOR_WEIGHT + num_verified)

    def _get_lengths_by_rate(self, num_seqs: int) -> dict[float, int]:
        """The best draft length for each acceptance rate at which speculation is faster."""
        if num_seqs not in self._lengths_by_num_seqs:
            lengths = {rate: self._find_best_length(num_seqs, rate) for rate in _ACCEPTANCE_RATES}
            self._lengths_by_num_seqs[num_seqs] = {r: n for r, n in lengths.items() if n}
        return self._lengths_by_num_seqs[num_seqs]

    def _find_best_length(self, num_seqs: int, rate: float) -> int:
        proposer, cost = self._proposer, self._cost
        if proposer is None or num_seqs > _MAX_NUM_SEQS[cost.skips_padding]:
            return 0
        if cost.skips_padding:  # the proposer shortens each draft within the step
            return self.max_draft_length

        def estimate_speedup(length: int) -> float:
            expected_tokens = sum(rate**index for index in range(1 + length))
            draft_cost = length * proposer.estimate_token_cost(num_seqs)
            step_cost = cost.estimate_relative_cost(num_seqs, num_seqs * (1 + length), draft_cost)
            return float(expected_tokens / step_cost)

        best_length = max(_DRAFT_LENGTHS, key=estimate_speedup)
        return best_length if estimate_speedup(best_length) > _MIN_SPEEDUP else 0
