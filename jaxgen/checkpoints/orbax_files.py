"""Plain files as an item of an Orbax checkpoint, so that they are committed with its arrays."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import orbax.checkpoint as ocp


class FilesHandler(ocp.CheckpointHandler):  # type: ignore[misc]
    def save(self, directory: Any, args: "Files") -> None:
        if ocp.multihost.is_primary_host(0):
            for name, content in args.contents.items():
                (directory / name).write_bytes(content)

    def restore(self, directory: Any, args: "Files | None" = None) -> dict[str, bytes]:
        return {file.name: file.read_bytes() for file in directory.iterdir()}


@ocp.args.register_with_handler(FilesHandler, for_save=True, for_restore=True)
@dataclass
class Files(ocp.args.CheckpointArgs):  # type: ignore[misc]
    contents: Mapping[str, bytes]
