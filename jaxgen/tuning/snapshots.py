"""A training run's Orbax checkpoints. Each appears whole or not at all. The last two are kept.

The arrays share one file. There are thousands of small ones, which Orbax's own handler is slow at,
and when one is damaged it leaves the other reads to fail in the background.
"""

import contextlib
import os
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import serialization

from jaxgen_models.formats.files import CheckpointError, local_folder

_FILE = "leaves.msgpack"


class Snapshots:
    def __init__(self, folder: str | os.PathLike[str], identity: Mapping[str, str]) -> None:
        """Refuses a folder whose checkpoints have another `identity`."""
        import orbax.checkpoint as ocp

        from jaxgen.checkpoints.orbax_files import Files

        self._args, self._files, self._identity = ocp.args, Files, dict(identity)
        self._folder = local_folder(folder).resolve()
        # With a prefix, no folder of the user's is taken for an old step and deleted.
        options = ocp.CheckpointManagerOptions(
            max_to_keep=2, step_prefix="step", enable_async_checkpointing=False
        )
        try:
            self._manager = ocp.CheckpointManager(self._folder, options=options)
        except OSError as error:
            raise CheckpointError(f"Cannot keep checkpoints in {folder} ({error}).") from None
        with self._reading():
            self._run = self._item("run", self._args.JsonRestore()) if self.latest_step else {}
        for part, digest in self._run.get("identity", {}).items():
            if digest != identity.get(part):
                raise CheckpointError(
                    f"The checkpoints in {folder} are of another run: the {part} changed. Undo "
                    "that, or name another folder to start afresh."
                )

    @property
    def latest_step(self) -> int:
        return int(self._manager.latest_step() or 0)

    def save(self, arrays: Any, losses: list[float]) -> None:
        content = serialization.to_bytes(list(map(_plain, jax.tree.leaves(arrays))))
        notes = {"identity": self._identity, "losses": losses, "crc32": zlib.crc32(content)}
        run = self._args.JsonSave(notes)
        items = self._args.Composite(arrays=self._files({_FILE: content}), run=run)
        self._manager.save(len(losses), args=items)

    def restore(self, like: Any) -> tuple[Any, list[float]]:
        """The latest arrays, and the loss of each step that led to them."""
        leaves, tree = jax.tree.flatten(like)
        with self._reading():
            content = self._item("arrays", self._files({}))[_FILE]
            if zlib.crc32(content) != self._run["crc32"]:
                raise ValueError("its arrays do not match their checksum")
            stored = serialization.from_bytes(leaves, content)
        return jax.tree.unflatten(tree, map(_like, leaves, stored)), self._run["losses"]

    def _item(self, name: str, how: Any) -> Any:
        items = self._args.Composite(**{name: how})
        return self._manager.restore(self.latest_step, args=items)[name]

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax and msgpack raise many types
            raise CheckpointError(
                f"{self._folder / f'step_{self.latest_step}'} is damaged ({error!s:.200}). Delete "
                "it to go on from the checkpoint before."
            ) from None

    def __enter__(self) -> "Snapshots":
        return self

    def __exit__(self, *_: object) -> None:
        self._manager.close()


def _plain(leaf: jax.Array) -> jax.Array:
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf


def _like(leaf: jax.Array, stored: Any) -> jax.Array:
    array: jax.Array = jax.device_put(stored)
    return (
        jax.random.wrap_key_data(array, impl=jax.random.key_impl(leaf)) if _is_key(leaf) else array
    )


def _is_key(leaf: jax.Array) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
