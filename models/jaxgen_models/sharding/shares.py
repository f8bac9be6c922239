"""The mesh's axes, and the part of each matrix that one shard holds.

Shards must be equal in size, and counts such as 9 heads seldom divide. So a share is padded with
entries that belong to its neighbour, and the matrix that sums over them has zeros in their place.
"""

import dataclasses
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from jaxgen_models.config import Config

DATA = "data"
"""The axis that splits rows, and their pages."""
MODEL = "model"
"""The axis that splits heads, neurons and the vocabulary."""

SPLIT_OUTPUTS = ("embedding", "head", "qkv", "gate_up")
SPLIT_INPUTS = ("out", "down")


class Span(NamedTuple):
    """`size` entries from `start`, of which the first `padding` belong to earlier shards."""

    start: int
    size: int
    padding: int

    @staticmethod
    def of(total: int, shards: int, shard: int) -> "Span":
        size = -(-total // shards)
        start = min(shard * size, total - size)
        return Span(start, size, min(shard * size - start, size))

    def times(self, factor: int) -> "Span":
        return Span(*(number * factor for number in self))

    def after(self, offset: int) -> "Span":
        return self._replace(start=offset + self.start)

    @property
    def slice(self) -> slice:
        return slice(self.start, self.start + self.size)


@dataclass(frozen=True)
class Share:
    whole: Config
    shards: int
    shard: int = 0

    @property
    def config(self) -> Config:
        """Of a model that has only this share."""
        queries, keys = self._heads()
        sizes = {
            "hidden_width": self.spans("down")[0].size,
            "vocab_size": self.spans("head")[0].size,
        }
        return dataclasses.replace(self.whole, heads=queries.size, kv_heads=keys.size, **sizes)  # type: ignore[arg-type]

    def spans(self, role: str) -> list[Span]:
        """Along the axis of this matrix that is split: the runs that the shard holds, in order."""
        config = self.whole
        if role in ("embedding", "head"):
            return [Span.of(config.vocab_size, self.shards, self.shard)]
        unit = self.unit(role)
        if role in ("gate_up", "down"):
            neurons = Span.of(config.hidden_width // unit, self.shards, self.shard).times(unit)
            has_gate = role == "gate_up" and config.gated
            return [neurons, neurons.after(config.hidden_width)] if has_gate else [neurons]
        queries, keys = self._heads()
        fused = [queries, keys.after(config.heads), keys.after(config.heads + config.kv_heads)]
        return [span.times(unit) for span in (fused if role == "qkv" else [queries])]

    def unit(self, role: str) -> int:
        """What the bounds of a layer's spans are multiples of: whole heads, or whole groups."""
        if role in ("qkv", "out"):
            return self.whole.head_dim
        neurons = self.whole.hidden_width
        return math.gcd(neurons, 128 if neurons >= 1024 * self.shards else 32)

    def sources(self, role: str) -> Int[np.ndarray, " whole"]:
        """For each entry of the split axis, where its owner has it when shares lie end to end."""
        shares = [Share(self.whole, self.shards, shard) for shard in range(self.shards)]
        spans = [span for share in shares for span in share.spans(role)]
        sources, offset = np.empty(max(span.slice.stop for span in spans), np.int32), 0
        for start, size, padding in spans:
            sources[start + padding : start + size] = offset + np.arange(padding, size)
            offset += size
        return sources

    def _heads(self) -> tuple[Span, Span]:
        """Query heads, and key heads. Where key heads are too few, shards hold copies of one."""
        kv_heads, group = self.whole.kv_heads, self.whole.heads // self.whole.kv_heads
        copies = max(self.shards // kv_heads, 1)
        keys = Span.of(kv_heads, -(-self.shards // copies), self.shard // copies)
        if copies == 1 or keys.padding:
            queries = keys.times(group)
            size = -(-queries.size // copies)
            return Span(queries.start, size, min(queries.padding, size)), keys
        return Span.of(group, copies, self.shard % copies).after(keys.start * group), keys
