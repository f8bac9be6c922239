"""A model that is split over files named like `model-00001-of-00003.gguf`."""

import re
from collections.abc import Sequence
from pathlib import Path

from jaxgen_models.formats.files import CheckpointError
from jaxgen_models.formats.gguf.header import Header, Stored, read_header

_PART = re.compile(r"(.*)-\d{5}-of-(?!00000)(\d{5})\.gguf", re.DOTALL)


def part_names(name: str) -> list[str]:
    """The names of all the files of a model, in order, from the name of any one."""
    match = _PART.fullmatch(name)
    if not match:
        return [name]
    return [f"{match[1]}-{n + 1:05}-of-{match[2]}.gguf" for n in range(int(match[2]))]


def joined(first: Header, others: Sequence[Path]) -> Header:
    """The metadata of the first file, with the tensors of them all."""
    metadata, count = first.metadata, 1 + len(others)
    tensors: dict[str, Stored] = {}
    for number, header in enumerate([first, *map(read_header, others)]):
        place = header.metadata.get("split.no", int) or 0
        stated = header.metadata.get("split.count", int) or 1
        if (place, stated) != (number, count):
            raise CheckpointError(
                f"{header.metadata.path} is part {place + 1} of {stated}, which its name does not "
                f"say. Keep all parts in one folder, named like NAME-00001-of-{stated:05}.gguf."
            )
        if repeated := tensors.keys() & header.tensors.keys():
            raise header.metadata.error(f"{min(repeated)} repeats a tensor of an earlier part")
        tensors |= header.tensors
    if (total := metadata.get("split.tensors.count", int)) not in (None, len(tensors)):
        raise metadata.error(f"the parts should hold {total} tensors, not {len(tensors)}")
    return Header(metadata, tensors)
