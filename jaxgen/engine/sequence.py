"""A request that holds a slot, and the scheduler's instructions to the model runner."""

from dataclasses import dataclass, field

from jaxgen.engine.pages import PageAllocation
from jaxgen.engine.request import Request
from jaxgen.pure.buckets import Bucket


@dataclass(eq=False, slots=True)
class SequenceState:
    request: Request
    replica: int
    slot: int
    """Counted over all replicas."""
    allocation: PageAllocation
    uses_long_rope: bool
    """Whether its cached keys were rotated with LongRoPE's long frequencies."""
    first_step: int
    """The index of the first step after its slot was written. Earlier outputs are not its own."""
    check_length: int = 0
    """The scheduler need not look at it until it has more tokens than this."""


@dataclass(slots=True)
class SlotUpdates:
    """What changed since the previous dispatch."""

    vacated_slots: list[int] = field(default_factory=list)
    admitted: list[SequenceState] = field(default_factory=list)
    resumed: list[SequenceState] = field(default_factory=list)
    """Constrained sequences with a new mask, and perhaps forced tokens."""
    extended: list[SequenceState] = field(default_factory=list)
    """Sequences with new pages."""
    page_copies: list[tuple[int, int, int]] = field(default_factory=list)
    """Replica, source page and target page, in order."""


@dataclass(slots=True)
class ScheduledStep:
    """One dispatch: a mixed step, or one or more decode steps."""

    index: int
    bucket: Bucket
    num_steps: int
    """At least this many, unless every sequence finishes sooner."""
    token_counts: dict[SequenceState, int]
    """Predicted for the tracked sequences. Every other running sequence decodes."""
    request: Request
    """Any of the step's requests; they share their processor and hooks."""
    has_constraints: bool
    is_fully_constrained: bool
    has_logprobs: bool
    is_streaming: bool
