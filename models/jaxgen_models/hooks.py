"""Named points in the decoder, at which a value can be captured or replaced."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase

from flax import struct
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int

from jaxgen_models.config import Config

LAYER_POINTS = (
    "attention_weights",  # [tokens, heads, positions]
    "heads",  # [tokens, heads * head_dim], what the output projection reads
    "attention",  # [tokens, width], what attention adds to the stream
    "middle",  # [tokens, width], the stream between the two blocks
    "neurons",  # [tokens, hidden_width], what the down projection reads
    "mlp",  # [tokens, width], what the feed-forward adds to the stream
    "residual",  # [tokens, width], the stream after the layer
)

Replacements = Mapping[str, Callable[..., Array]]
Captured = dict[str, Float[Array, "tokens ..."]]


def point_names(config: Config) -> list[str]:
    layers = range(config.layers)
    return ["embedding", *(f"layers.{index}.{point}" for index in layers for point in LAYER_POINTS)]


class Hooks(struct.PyTreeNode):
    """A pytree, so the arrays bound in a `jax.tree_util.Partial` change with no compilation."""

    replacements: dict[str, Partial] = struct.field(default_factory=dict)
    captures: tuple[str, ...] = struct.field(pytree_node=False, default=())

    @staticmethod
    def of(
        config: Config, replace: Replacements | None = None, capture: str | Iterable[str] = ()
    ) -> "Hooks":
        """Checks the names, in which `*` stands for anything."""
        replacements = {}
        if not isinstance(replace, Mapping | None):
            raise ValueError(
                f"hooks should map the names of points to functions, not be {replace!r}."
            )
        for pattern, function in (replace or {}).items():
            if not callable(function):
                raise ValueError(f"The hook at {pattern} should be a function, not {function!r}.")
            for name in _matching(pattern, config):
                if name in replacements:
                    raise ValueError(f"Two hooks replace {name}. Compose them into one.")
                replacements[name] = (
                    function if isinstance(function, Partial) else Partial(function)
                )
        patterns = [capture] if isinstance(capture, str) else capture
        captures = dict.fromkeys(
            name for pattern in patterns for name in _matching(pattern, config)
        )
        return Hooks(replacements, tuple(captures))

    def within(self, prefix: str) -> "Hooks":
        """Those whose names have this prefix, without it."""
        names = [name for name in (*self.replacements, *self.captures) if name.startswith(prefix)]
        short = {name: name.removeprefix(prefix) for name in names}
        replacements = {short[name]: f for name, f in self.replacements.items() if name in short}
        return Hooks(replacements, tuple(short[name] for name in self.captures if name in short))


NO_HOOKS = Hooks()


class Taps:
    """Applies hooks as one trace passes their points, and collects what they capture."""

    def __init__(self, hooks: Hooks, positions: Int[Array, " tokens"]) -> None:
        self.hooks, self._positions = hooks, positions
        self.captured: Captured = {}

    def __contains__(self, point: str) -> bool:
        return point in self.hooks.replacements or point in self.hooks.captures

    def __call__(self, point: str, value: Float[Array, "tokens ..."]) -> Float[Array, "tokens ..."]:
        if function := self.hooks.replacements.get(point):
            asks = "positions" in inspect.signature(function).parameters
            result = function(value, positions=self._positions) if asks else function(value)
            if (shape := getattr(result, "shape", result)) != value.shape:
                raise ValueError(
                    f"A hook at {point} should return shape {value.shape}, not {shape}."
                )
            value = result.astype(value.dtype)
        if point in self.hooks.captures:
            self.captured[point] = value
        return value


def _matching(pattern: str, config: Config) -> list[str]:
    if names := [name for name in point_names(config) if fnmatchcase(name, str(pattern))]:
        return names
    raise ValueError(
        f"There is no point {pattern!r}. The points are embedding and layers.N.POINT, with N from "
        f"0 to {config.layers - 1} and POINT among {', '.join(LAYER_POINTS)}."
    )
