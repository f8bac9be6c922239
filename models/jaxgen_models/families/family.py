"""What sets one family of checkpoints apart from another."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from jaxgen_models.families.stated import Stated

Modules = Mapping[str, tuple[str, ...]]
"""For each of the decoder's weights, the modules that stack to make it. `{}` is the layer."""


@dataclass(frozen=True)
class Family:
    defaults: Mapping[str, Any]
    """The values of the keys that a `config.json` may leave out."""
    tensors: Modules
    fields: Callable[[Stated], Mapping[str, Any]] = lambda _: {}
    """The fields of `Config` that it reads otherwise than Llama does."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Its own keys in `config.json`, and Llama's for the same thing."""
    prefixes: Mapping[str, str] = field(default_factory=dict)
    """Other beginnings that its tensors' names can have, and what `tensors` has in their place."""
    ignored: str = r".*rotary_emb\.inv_freq"
    """Matches the tensors that play no part in generating text."""
    transposed: bool = False
    """Whether its layers' matrices are stored as `[inputs, outputs]`."""
    norm_offset: float = 0
    """What it adds to the stored scale of each norm."""

    def renamed(self, stored: str) -> str:
        """A tensor's or a module's name as `tensors` has it."""
        for prefix, usual in self.prefixes.items():
            if stored.startswith(prefix):
                return usual + stored.removeprefix(prefix)
        return stored
