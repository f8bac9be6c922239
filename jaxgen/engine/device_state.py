"""The engine's `DecodeState` and constraint masks, which stay on the device between dispatches."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from jaxgen.engine import slots
from jaxgen.engine.sequence import SequenceState, SlotUpdates
from jaxgen.pure.buckets import BucketConfig
from jaxgen.pure.drafts import Proposer, create_cache
from jaxgen.pure.rows import Settings
from jaxgen.pure.step import DecodeState, TokenMasks
from jaxgen.settings import Sampling
from jaxgen_models.cache import Cache, copy_page, grown
from jaxgen_models.sharding.spmd import SAME, replicas
from jaxgen_models.weights import Model

_VACANT_SAMPLING = Sampling(seed=0)

SettingsFactory = Callable[[Sequence[Sampling]], Settings]
"""`Settings.of`, for one model's vocabulary."""


class DeviceState:
    """Creating one allocates nothing; `resize` does."""

    arrays: DecodeState
    """Donated to every dispatch and update. It has no `keys` and no `masks`."""

    def __init__(
        self,
        model: Model,
        proposer: Proposer | None,
        buckets: BucketConfig,
        create_settings: SettingsFactory,
        device: Any,
    ) -> None:
        self._model, self._proposer, self._buckets = model, proposer, buckets
        self._create_settings, self._device = create_settings, device
        self._vacant_settings = create_settings([_VACANT_SAMPLING])
        self._row_shapes = _get_row_shapes(self._vacant_settings)
        self._num_pages = self._capacity = 0
        self._masks: TokenMasks | None = None
        self._masked_slots: set[int] = set()

    @property
    def layout(self) -> tuple[Any, ...]:
        """Changes whenever the shape of any of the arrays does."""
        return self._num_pages, self._capacity, *self._row_shapes.values()

    def create_abstract(self, num_pages: int, capacity: int) -> DecodeState:
        """The types that `arrays` would have after `resize`, on one device."""

        def create_state(model: Model, proposer: Proposer | None) -> DecodeState:
            num_slots, settings = self._buckets.max_num_seqs, self._vacant_settings
            state: DecodeState = slots.create_slots(None, num_slots, capacity, settings)
            return state.replace(cache=create_cache(model, proposer, num_pages))

        sharding = self.replicate(np.zeros(())).sharding
        abstract: DecodeState = jax.tree.map(
            lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding),
            jax.eval_shape(create_state, self._model, self._proposer),
        )
        return abstract

    def reset_slots(self) -> None:
        """Vacates every slot, and compiles the programs that update them."""
        self._create_slots(_get_row_shapes(self._vacant_settings), keeps_contents=False)
        self.arrays = slots.warm_up_updates(self._model.mesh, self.arrays)

    def delete(self) -> None:
        """Frees the arrays now, even if a traceback still refers to them."""
        for array in jax.tree.leaves(vars(self).pop("arrays", None)):
            array.delete()

    def resize(self, num_pages: int, capacity: int) -> None:
        """Grows the KV cache to `num_pages` per replica, and each slot to `capacity` tokens."""
        if capacity != self._capacity:
            keeps_contents, self._capacity = self._capacity > 0, capacity
            self._create_slots(self._row_shapes, keeps_contents)
        if num_pages != self._num_pages:
            self._grow_cache(num_pages)
            self._copy_page(0, 0, 0)  # compiled now, and not in the middle of some later call

    def apply_updates(self, updates: SlotUpdates, num_running: int) -> None:
        """Queues the uploads and page copies in `updates` behind the steps in flight."""
        for copy in updates.page_copies:
            self._copy_page(*copy)
        if updates.admitted:
            self._write_settings(updates.admitted, is_alone=num_running == len(updates.admitted))
        if updates.admitted or updates.vacated_slots or updates.resumed or updates.extended:
            self.arrays = slots.write_progress(self._model.mesh, self.arrays, updates)
            self._write_masks(updates)

    def replicate(self, arrays: Any) -> Any:
        """Commits NumPy arrays, so that programs see the same placement on every call."""
        if self._model.mesh is None:
            return jax.device_put(arrays, self._device)
        sharding = NamedSharding(self._model.mesh, SAME)
        # Unlike `device_put`, this does not compare the arrays between hosts.
        return jax.tree.map(
            lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__), arrays
        )

    def _create_slots(self, row_shapes: dict[str, tuple[int, ...]], keeps_contents: bool) -> None:
        per_row = {
            name: slots.pad_array(row, (1, *row_shapes[name]))
            for name, row in self._vacant_settings.per_row.items()
        }
        settings = self.replicate(self._vacant_settings.replace(per_row=per_row))
        cache = self.arrays.cache if self._num_pages else ()
        previous = self.arrays.replace(cache=()) if keeps_contents else None
        layout = self._model.mesh, self._buckets.max_num_seqs, self._capacity
        self.arrays = slots.create_slots(*layout, settings, previous).replace(cache=cache)
        self._row_shapes = row_shapes

    def _grow_cache(self, num_pages: int) -> None:
        mesh, layers = self._model.mesh, list(self.arrays.cache)
        self.arrays = self.arrays.replace(cache=())
        is_lazy = self._device.platform == "cpu"  # `grown` leaves its new pages unwritten there
        layers = layers or list(
            create_cache(self._model, self._proposer, 1 if is_lazy else num_pages)
        )
        if self._num_pages or is_lazy:
            try:
                for index in range(len(layers)):  # so that only one layer exists twice
                    layers[index] = jax.block_until_ready(grown(mesh, layers[index], num_pages))
            except BaseException:
                layers.clear()  # the traceback would keep them allocated
                raise
        cache: Cache = tuple(layers) if mesh else jax.device_put(tuple(layers), self._device)
        self.arrays, self._num_pages = self.arrays.replace(cache=cache), num_pages

    def _copy_page(self, replica: int, source: int, target: int) -> None:
        mesh = self._model.mesh
        is_selected = np.arange(replicas(mesh)) == replica  # the others copy page 0 onto itself
        cache = copy_page(mesh, self.arrays.cache, is_selected * source, is_selected * target)
        self.arrays = self.arrays.replace(cache=cache)

    def _write_settings(self, sequences: Sequence[SequenceState], is_alone: bool) -> None:
        """Widens the lists of stop tokens and biases as needed, and narrows them when idle."""
        settings = self._create_settings([sequence.request.rules for sequence in sequences])
        current, required = self._row_shapes, _get_row_shapes(settings)
        if not is_alone:
            required = {name: max(shape, current[name]) for name, shape in required.items()}
        if required != current:
            self._create_slots(required, keeps_contents=not is_alone)
        indices = [sequence.slot for sequence in sequences]
        written = slots.write_rows(self._model.mesh, self.arrays.settings, indices, settings)
        self.arrays = self.arrays.replace(settings=written)

    def get_masks(self) -> TokenMasks:
        if self._masks is None:
            mesh, vocab_size = self._model.mesh, self._model.config.vocab_size
            masks = slots.create_masks(mesh, self._buckets.max_num_seqs, vocab_size)
            masks = masks if mesh else jax.device_put(masks, self._device)
            self._masks = slots.write_masks(mesh, masks, {0: None})  # compiles the update too
        return self._masks

    def _write_masks(self, updates: SlotUpdates) -> None:
        changed: dict[int, SequenceState | None] = {}
        changed |= dict.fromkeys(self._masked_slots.intersection(updates.vacated_slots))
        self._masked_slots -= changed.keys()
        for sequence in updates.admitted + updates.resumed:
            if sequence.request.constraint:
                changed[sequence.slot] = sequence
                self._masked_slots.add(sequence.slot)
        if changed and (self._masked_slots or self._buckets.has_cheap_branches):
            self._masks = slots.write_masks(self._model.mesh, self.get_masks(), changed)
        elif changed:
            self._masks = None


def _get_row_shapes(settings: Settings) -> dict[str, tuple[int, ...]]:
    return {name: array.shape[1:] for name, array in settings.per_row.items()}
