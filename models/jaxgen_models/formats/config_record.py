"""A `Config` as plain JSON values, and back.

The record has every field under its own name. Saved models must keep opening, so a new field needs
a default that means what came before, and a field that is renamed must be renamed here on reading.
"""

import dataclasses
import math
import types
import typing
from typing import Any, Literal, NewType, get_args, get_origin

from jaxgen_models.config import Config
from jaxgen_models.rope import Rotation

Signed = NewType("Signed", int)


def config_record(config: Config) -> dict[str, Any]:
    """Layers name their rotation by its index, since most of them share one."""
    distinct = list(dict.fromkeys(config.rotations))
    return {
        **dataclasses.asdict(config),
        "rotations": [distinct.index(rotation) for rotation in config.rotations],
        "distinct_rotations": [rotation and dataclasses.asdict(rotation) for rotation in distinct],
    }


def recorded_config(record: dict[str, Any]) -> Config:
    """Raises a ValueError that names the field at fault."""
    fields = dict(record)
    distinct = fields.pop("distinct_rotations", None)
    typed(tuple[Rotation | None, ...], distinct, "distinct_rotations")
    indices = typed(tuple[int, ...], fields.get("rotations"), "rotations")
    if any(index >= len(distinct) for index in indices):
        raise ValueError("rotations has an index beyond distinct_rotations")
    config: Config = typed(
        Config, {**fields, "rotations": [distinct[i] for i in indices]}, "config"
    )
    if len(config.rotations) != config.layers:
        raise ValueError("rotations and windows should each have an entry for every layer")
    return config


def typed(kind: Any, value: Any, name: str) -> Any:
    """A JSON value as the type `kind`, in which only a `Signed` whole number may be negative."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (types.UnionType, typing.Union):  # with None
        return None if value is None else typed(arguments[0], value, name)
    if origin is tuple and isinstance(value, list):
        return tuple(typed(arguments[0], item, name) for item in value)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        hints, fields = typing.get_type_hints(kind), dataclasses.fields(kind)
        required = {field.name for field in fields if field.default is dataclasses.MISSING}
        if unknown := sorted(value.keys() - hints.keys()):
            raise ValueError(f"{name} has {unknown[0]}, which may need a newer jaxgen")
        if missing := sorted(required - value.keys()):
            raise ValueError(f"{name} lacks {missing[0]}")
        return kind(**{key: typed(hints[key], item, key) for key, item in value.items()})
    if kind is float and type(value) in (int, float) and math.isfinite(value):
        return float(value)
    if (
        (origin is Literal and value in arguments)
        or (kind in (bool, str) and type(value) is kind)
        or (kind is Signed and type(value) is int)
        or (kind is int and type(value) is int and value >= 0)
    ):
        return value
    raise ValueError(f"{name} cannot be {value!r:.80}")
