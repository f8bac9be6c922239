"""What keeps the hosts of a mesh in step. With one host, all of it does nothing.

Every host runs the same script, so its steps match the others' as long as nothing of its own
decides them: not its clock, its memory, its random numbers or a different input.
"""

import contextlib
import hashlib
import json
import random
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxgen_models.weights import AnyMesh


class DisagreementError(ValueError):
    """Every host raises this at once."""


class Hosts:
    """Each method waits for the other hosts to call it too."""

    def __init__(self, mesh: AnyMesh | None) -> None:
        self.are_several = isinstance(mesh, Mesh) and mesh.is_multi_process
        self.is_first = not self.are_several or jax.process_index() == 0

    def agree(self, subject: str, value: object) -> None:
        """Raises on every host, unless all have a value with the same `repr`."""
        if self.are_several:
            digest = hashlib.sha256(repr((subject, value)).encode()).digest()
            digests = self.gathered(np.frombuffer(digest, np.uint8))
            if others := np.flatnonzero((digests != digests[0]).any(1)).tolist():
                raise DisagreementError(
                    f"Host {others[0]} and host 0 differ in their {subject}, or one of them has "
                    "failed. Every host must make the same calls with the same arguments."
                )

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """If the block fails here, the hosts that are waiting to `agree` get an error too."""
        try:
            yield
        except DisagreementError:
            raise
        except Exception:
            with contextlib.suppress(DisagreementError):
                self.agree("failure", None)
            raise

    @contextlib.contextmanager
    def agreeing(self, subject: str) -> Iterator[list[object]]:
        """`agree`s on the list that the block fills."""
        values: list[object] = []
        with self.failing_together():
            yield values
        self.agree(subject, values)

    def gathered(self, array: Any) -> np.ndarray:
        """Each host's array, stacked."""
        if not self.are_several:
            return np.asarray(array)[None]
        from jax.experimental import multihost_utils

        return np.asarray(multihost_utils.process_allgather(np.asarray(array)))

    def firsts(self, value: Any) -> Any:
        """The first host's value, which JSON must be able to hold."""
        text = np.frombuffer(json.dumps(value if self.is_first else None).encode(), np.uint8)
        size = self.gathered(np.int32(len(text)))[0]
        return json.loads(self.gathered(np.resize(text, size))[0].tobytes())

    def randomness(self) -> random.Random:
        """A source of fresh seeds that gives every host the same ones."""
        fresh = random.SystemRandom()
        return random.Random(self.firsts(fresh.getrandbits(128))) if self.are_several else fresh
