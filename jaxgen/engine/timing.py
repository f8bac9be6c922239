"""Sizes dispatches from measured step times, so that streams arrive at a steady rate."""

import math

from jaxgen.engine.bucket_selection import MEMORY_BOUND_TOKENS
from jaxgen.pure.drafts.cost import CostModel
from jaxgen.pure.step import StepShape
from jaxgen_models.weights import Model

STREAM_INTERVAL_SECONDS = 0.05
_NON_STREAMING_INTERVAL_FACTOR = 6
_BUDGET_MARGIN = 0.9
_ASSUMED_FLOPS = 4e14
"""Until a mixed step has been timed."""
_SMOOTHING = 0.25
_MAX_MEMORY_READ_SECONDS = 0.08
"""Accelerators read all their memory within this: an L4 just does, and an H100 takes a third."""


def limit_decode_steps(model: Model, max_steps: int, memory_bytes: int) -> int:
    """How many steps of one sequence fit in the stream interval, estimated without a clock."""
    step_bytes = CostModel.from_model(model).estimate_forward(1)
    step_seconds = _MAX_MEMORY_READ_SECONDS * step_bytes / memory_bytes
    return max(1, min(int(STREAM_INTERVAL_SECONDS / step_seconds), max_steps))


class StepTimer:
    """With `uses_clock` false, as on several hosts, it ignores the measurements."""

    def __init__(self, num_parameters: float, uses_clock: bool) -> None:
        self._uses_clock = uses_clock
        self._step_seconds: dict[StepShape, float] = {}
        self._token_seconds = 2 * num_parameters / _ASSUMED_FLOPS

    @property
    def streaming_token_budget(self) -> int:
        """The tokens that a mixed step can compute within the stream interval."""
        return int(_BUDGET_MARGIN * STREAM_INTERVAL_SECONDS / self._token_seconds)

    def record_step(self, shape: StepShape, seconds: float) -> None:
        if self._uses_clock:
            self._step_seconds[shape] = seconds
            if shape.is_prefill and shape.num_tokens > MEMORY_BOUND_TOKENS:
                # One stall, such as a garbage collection, must not collapse the budget.
                measured = min(seconds / shape.num_tokens, 2 * self._token_seconds)
                self._token_seconds += _SMOOTHING * (measured - self._token_seconds)

    def select_num_tokens(self, shape: StepShape, max_steps: int, is_streaming: bool) -> int:
        """How many tokens per sequence a multi-step decode should sample before it returns."""
        if not self._uses_clock:
            return max_steps
        interval = STREAM_INTERVAL_SECONDS * (1 if is_streaming else _NON_STREAMING_INTERVAL_FACTOR)
        return max(1, int(min(interval / self._step_seconds.get(shape, math.inf), max_steps)))
