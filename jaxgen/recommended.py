"""The sampling values that a checkpoint recommends in `generation_config.json`."""

from pathlib import Path

from jaxgen.settings import Sampling
from jaxgen_models.formats.files import CheckpointError, read_json

FILE = "generation_config.json"

# Lengths are left out: they are mostly a training script's leftovers, and would cut replies short.
_TAKEN = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "frequency_penalty",
    "presence_penalty",
)


def read_recommended(folder: Path) -> Sampling:
    stated = read_json(folder / FILE)
    fields = {name: stated[name] for name in _TAKEN if stated.get(name) is not None}
    if stated.get("do_sample"):
        fields.setdefault("temperature", 1)
    try:
        return Sampling(**fields)
    except ValueError as error:
        raise CheckpointError(f"Cannot use {folder / FILE}: {error}") from None
