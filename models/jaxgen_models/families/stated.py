"""The values in a `config.json`, checked as they are asked for."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

from jaxgen_models import rope

SLIDING, FULL = "sliding_attention", "full_attention"

_MOST_LAYERS = 4096
_LARGEST_HEAD = 8192
_ROTATIONS: dict[str, Callable[..., rope.Rotation]] = {
    kind.__name__: kind
    for kind in (rope.default, rope.linear, rope.llama3, rope.yarn, rope.longrope)
}


class Stated(dict[str, Any]):
    """A key whose value is null counts as absent."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__({key: value for key, value in settings.items() if value is not None})

    def size(self, key: str, default: int | None = None, most: int = 2**31 - 1) -> int:
        value = self.get(key, default)
        if type(value) is not int or not 1 <= value <= most:
            raise ValueError(f"{key} should be a whole number from 1 to {most}, not {value!r}")
        return value

    def positive(self, key: str, default: float | None = None) -> float:
        value: Any = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise ValueError(f"{key} should be a positive number, not {value!r}")
        return float(value)

    def optional(self, key: str) -> float | None:
        return self.positive(key) if key in self else None

    @property
    def layers(self) -> int:
        return self.size("num_hidden_layers", most=_MOST_LAYERS)

    @property
    def head_dim(self) -> int:
        usual = self.size("hidden_size") // self.size("num_attention_heads")
        return self.size("head_dim", usual, _LARGEST_HEAD)

    def per_layer(self, key: str, default: Callable[[int], Any]) -> list[Any]:
        values = list(self.get(key, map(default, range(self.layers))))
        if len(values) != self.layers:
            raise ValueError(f"{key} should name {self.layers} layers, not {len(values)}")
        return values

    def windows(self, slides: Callable[[int], bool]) -> tuple[int | None, ...]:
        """`slides` says which layers have the window, where `layer_types` does not."""
        has_window = "sliding_window" in self and self.get("use_sliding_window", True)
        windows = {SLIDING: self.size("sliding_window") if has_window else None, FULL: None}
        kinds = self.per_layer("layer_types", lambda index: SLIDING if slides(index) else FULL)
        return tuple(one_of(windows, "layer_types", kind) for kind in kinds)

    def rotation(self) -> tuple[rope.Rotation, int]:
        """The rotation, and the context length that it allows."""
        context = self.size("max_position_embeddings")
        options = Stated({**self.get("rope_parameters", {}), **self.get("rope_scaling", {})})
        theta = options.positive("rope_theta", self.get("rope_theta", 10000))
        share = options.positive("partial_rotary_factor", self.get("partial_rotary_factor", 1))
        kind = options.get("rope_type", options.get("type", "default"))
        if kind in ("su", "yarn") and "long_factor" in options:  # Phi-3's earlier names for it
            kind = "longrope"
        build = one_of(_ROTATIONS, "the RoPE type", kind)

        key = "original_max_position_embeddings"
        original = options.get(key, context)
        # "finetuned" is a remark on how the model was trained.
        for read in ("rope_theta", "partial_rotary_factor", "rope_type", "type", "finetuned", key):
            options.pop(read, None)
        if kind in ("llama3", "yarn", "longrope"):
            options[key] = self.size(key, original)
            options.setdefault("factor", context / options[key])
        factor = options.positive("factor", 1)
        if kind == "yarn":  # its users often add it without raising max_position_embeddings
            context = max(context, int(factor * options[key]))
        try:
            dim = int(self.head_dim * min(share, 1))
            arguments = inspect.signature(build).bind(dim, theta, **options)
        except TypeError as error:
            raise ValueError(f"the RoPE type {kind!r} {error}") from None
        return build(*arguments.args, **arguments.kwargs), context


def one_of[Choice](choices: Mapping[str, Choice], key: str, name: Any) -> Choice:
    if name not in choices:
        raise ValueError(f"{key} {name!r} is not implemented; jaxgen has {', '.join(choices)}")
    return choices[name]
