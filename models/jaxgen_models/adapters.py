"""Low-rank adapters (LoRA): small trainable changes to a frozen model's matrices."""

import math
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, PRNGKeyArray

from jaxgen_kernels.backend import Backend
from jaxgen_kernels.weight import Weight
from jaxgen_models.config import Config
from jaxgen_models.families import FAMILIES
from jaxgen_models.projection import Adapted
from jaxgen_models.weights import Layer, Model, check_model


class Adapter(struct.PyTreeNode):
    """Adds `scale * b @ a` to a module's matrix. Float32, since bfloat16 loses small updates."""

    a: Float[Array, "rank inputs"]
    b: Float[Array, "outputs rank"]
    scale: float = struct.field(pytree_node=False, default=1.0)


Adapters = Mapping[str, Adapter]
"""By the checkpoint's name for each module, such as `model.layers.0.self_attn.q_proj`."""


class Module(NamedTuple):
    """One of the checkpoint's matrices, and where it lies in one of the decoder's."""

    layer: int
    role: str
    first: int
    outputs: int
    inputs: int


def modules(config: Config) -> dict[str, Module]:
    """All that can take an adapter."""
    found, keys = {}, config.kv_heads * config.head_dim
    for role, (outputs, inputs) in config.layer_shapes.items():
        names, first = FAMILIES[config.family].tensors[role], 0
        sizes = [outputs // len(names)] * len(names)
        if role == "qkv" and len(names) > 1:
            sizes = [outputs - 2 * keys, keys, keys]
        for name, size in zip(names, sizes, strict=True):
            for layer in range(config.layers):
                found[name.format(layer)] = Module(layer, role, first, size, inputs)
            first += size
    return found


def short_name(module: str) -> str:
    return module.rpartition(".")[2]


def new_adapters(
    model: Model,
    key: PRNGKeyArray,
    *,
    rank: int = 8,
    alpha: float = 16,
    targets: str | Iterable[str] | None = None,
) -> dict[str, Adapter]:
    """Adapters of scale `alpha / rank` that change nothing until they are trained.

    `targets` are the ends of modules' names, such as `q_proj`. The default is all the matrices in
    the layers.
    """
    check_model(model)
    if isinstance(rank, bool) or not isinstance(rank, int) or rank < 1:
        raise ValueError(f"rank must be an integer of at least 1, not {rank!r}.")
    if not isinstance(alpha, int | float) or not 0 < alpha < math.inf:
        raise ValueError(f"alpha must be a positive number, not {alpha!r}.")
    known = modules(model.config)
    ends = [targets] if isinstance(targets, str) else list(known if targets is None else targets)
    for end in ends or [""]:
        if not any(f".{name}".endswith(f".{end}") for name in known):
            raise ValueError(f"targets names {end!r}, {_no_such_module(known)}")
    suffixes = tuple(f".{end}" for end in ends)
    return {
        name: _new(key, index, module.outputs, module.inputs, rank, alpha / rank)
        for index, (name, module) in enumerate(known.items())
        if f".{name}".endswith(suffixes)
    }


@partial(jax.jit, static_argnums=(2, 3, 4, 5))
def _new(key: Array, index: int, outputs: int, inputs: int, rank: int, scale: float) -> Adapter:
    key, bound = jax.random.fold_in(key, index), inputs**-0.5
    a = jax.random.uniform(key, (rank, inputs), jnp.float32, -bound, bound)
    return Adapter(a, jnp.zeros((outputs, rank), jnp.float32), scale)


def with_adapters(model: Model, adapters: Adapters) -> Model:
    """`model` with these adapters, in place of any that it had. It shares the frozen weights.

    This is pure and differentiable, so it can stand inside a loss function.
    """
    check_model(model)
    check_adapters(adapters, model.config)
    if adapters and (model.mesh is not None or model.shards > 1):
        raise ValueError(
            'Adapters need a model on one device. Load it with mesh={"data": 1, "model": 1}.'
        )
    groups: dict[tuple[int, str], dict[Module, Adapter]] = {}
    for name, module in modules(model.config).items():
        if name in adapters:
            groups.setdefault((module.layer, module.role), {})[module] = adapters[name]

    def adapted(index: int, role: str, weight: Weight | Adapted) -> Weight | Adapted:
        base = weight.base if isinstance(weight, Adapted) else weight
        if not (parts := groups.get((index, role))):
            return base
        layout = tuple(module.first for module in parts), base.shape[0], model.kernels.linear
        return Adapted(base, *_joined(list(parts.values()), *layout))

    def block(index: int, weights: Any) -> Any:
        own = model.config.layer_shapes.keys() & vars(weights)
        return weights.replace(**{r: adapted(index, r, getattr(weights, r)) for r in sorted(own)})

    layers = [
        Layer(block(index, layer.mixer), block(index, layer.feed_forward))
        for index, layer in enumerate(model.layers)
    ]
    return model.replace(layers=tuple(layers))


@partial(jax.jit, static_argnums=(1, 2, 3))
def _joined(
    parts: list[Adapter], firsts: tuple[int, ...], outputs: int, backend: Backend
) -> tuple[Weight, Weight]:
    """The adapters of a fused matrix's parts as one, whose `up` is zero outside their blocks."""
    down = jnp.concatenate([part.a.astype(jnp.float32) for part in parts])
    blocks = [
        jnp.pad(part.scale * part.b.astype(jnp.float32), ((at, outputs - at - len(part.b)), (0, 0)))
        for part, at in zip(parts, firsts, strict=True)
    ]
    return Weight.dense(down).packed(backend), Weight.dense(jnp.hstack(blocks)).packed(backend)


def has_adapters(model: Model) -> bool:
    def is_adapted(node: object) -> bool:
        return isinstance(node, Adapted)

    return any(map(is_adapted, jax.tree.leaves(model.layers, is_leaf=is_adapted)))


def check_adapters(adapters: Adapters, config: Config) -> None:
    """That they fit a model of this configuration."""
    if not isinstance(adapters, Mapping) or not all(
        isinstance(adapter, Adapter) for adapter in adapters.values()
    ):
        raise ValueError(
            "adapters must be a dict of Adapters, as new_adapters and load_adapters return."
        )
    known = modules(config)
    for name, adapter in adapters.items():
        if name not in known:
            raise ValueError(f"There is an adapter for {name}, {_no_such_module(known)}")
        module, (a, b) = known[name], (adapter.a.shape, adapter.b.shape)
        if 0 in a or (a, b) != ((*a[:1], module.inputs), (module.outputs, *a[:1])):
            raise ValueError(
                f"The adapter for {name} has shapes {b} and {a}, but that matrix has "
                f"{module.outputs} outputs and {module.inputs} inputs. It is for another model."
            )


def _no_such_module(known: Mapping[str, Module]) -> str:
    kinds = ", ".join(dict.fromkeys(map(short_name, known)))
    layers = len({module.layer for module in known.values()})
    return f"but adapters go only on {kinds} in this model's {layers} layers."
