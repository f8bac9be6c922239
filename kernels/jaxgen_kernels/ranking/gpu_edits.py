"""`LogitEdits` on a GPU: writes a row's overlay, at a cost proportional to the listed tokens."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array

from jaxgen_kernels.mosaic.ptx import Ref
from jaxgen_kernels.mosaic.simt import BLOCK_SIZE
from jaxgen_kernels.ranking.edits import penalize_logit
from jaxgen_kernels.ranking.gpu_row import VECTOR_SIZE, Overlay, Row, locate_flag
from jaxgen_kernels.ranking.operands import LogitEdits

MASK_WORD_BITS = 32

_TokenVisitor = Callable[[Array, Array, Array], None]
"""Takes a position in a list, the token there, and whether that token is valid."""


@dataclass(frozen=True)
class RowEditor:
    row: Row
    overlay: Overlay
    counts: Ref
    """In global memory, indexed by token. Only the entries of the window's tokens are accessed."""
    edits: LogitEdits
    """For this row: references in place of lists, scalars in place of per-row arrays, and the mask
    packed into words."""

    def write_overlay(self) -> None:
        block, flags = self.row.block, self.overlay.flags
        has_tokens = self._has_listed_tokens()
        block.for_each_index(0, flags.shape[0], lambda i, where: block.store(flags, i, 0, where))
        block.when(block.count_threads(has_tokens) > 0)(self._apply_lists)
        if self.edits.mask is not None:
            vector_count = -(-self.row.vocab_size // VECTOR_SIZE)
            block.for_each_index(0, vector_count, self._apply_mask)
            block.synchronize()

    def _has_listed_tokens(self) -> Array:
        """Conservative, and different in each thread."""
        block, (_, bias, penalties, banned_tokens, padding_tokens) = self.row.block, self.edits
        has_tokens = jnp.bool(padding_tokens is not None)
        if penalties is not None:
            has_tokens |= penalties.stops > 0
        lists: list[Ref] = [x for x in (bias and bias.tokens, banned_tokens) if x is not None]
        for tokens in lists:
            for start in range(0, tokens.shape[0], BLOCK_SIZE):
                index = start + block.thread
                has_tokens |= block.load(tokens, index, index < tokens.shape[0], -1) >= 0
        return has_tokens

    def _apply_lists(self) -> None:
        block, (_, bias, _, banned_tokens, padding_tokens) = self.row.block, self.edits
        bans = [tokens for tokens in (banned_tokens, padding_tokens) if tokens is not None]
        for tokens in [*bans, bias.tokens] if bias else bans:
            self._for_each_token(tokens, self._copy_vector)
        self._for_each_window_token(self._copy_vector, self._clear_count)
        block.synchronize()
        if bias is not None:
            self._for_each_token(bias.tokens, partial(self._add_bias, bias.values))
        self._for_each_window_token(self._count_token)
        block.synchronize()
        self._for_each_window_token(self._penalize_token)
        block.synchronize()
        for tokens in bans:
            self._for_each_token(tokens, self._ban_token)
        block.synchronize()

    def _for_each_token(
        self, tokens: Ref, *visitors: _TokenVisitor, start: ArrayLike = 0, stop: Array | None = None
    ) -> None:
        def visit(position: Array, is_in_range: Array) -> None:
            token = self.row.block.load(tokens, position, is_in_range, -1)
            for visitor in visitors:
                visitor(position, token, (token >= 0) & (token < self.row.vocab_size))

        self.row.block.for_each_index(start, tokens.shape[0] if stop is None else stop, visit)

    def _for_each_window_token(self, *visitors: _TokenVisitor) -> None:
        if (penalties := self.edits.penalties) is not None:
            start = jnp.maximum(penalties.starts, 0)
            stop = jnp.minimum(penalties.stops, penalties.tokens.shape[0])
            self._for_each_token(penalties.tokens, *visitors, start=start, stop=stop)

    def _store_vector(self, first_token: Array, logits: list[Array], where: Array) -> None:
        self.row.block.store_vector(self.overlay.values, first_token, logits, where)
        self.row.block.update_atomically("or", self.overlay.flags, *locate_flag(first_token), where)

    def _copy_vector(self, _: Array, token: Array, where: Array) -> None:
        """Threads that copy the same vector write the same values."""
        first_token, unedited = token & -VECTOR_SIZE, dataclasses.replace(self.row, overlay=None)
        self._store_vector(first_token, unedited.load_vector(first_token, where), where)

    def _clear_count(self, _: Array, token: Array, where: Array) -> None:
        self.row.block.store(self.counts, token, 0, where)

    def _add_bias(self, values: Ref, position: Array, token: Array, where: Array) -> None:
        block = self.row.block
        logit = block.load(self.overlay.values, token, where) + block.load(values, position, where)
        block.store(self.overlay.values, token, logit, where)

    def _count_token(self, position: Array, token: Array, where: Array) -> None:
        """A prompt token sets the lowest bit, and an output token adds 2."""
        assert self.edits.penalties is not None
        block, is_output = self.row.block, position >= self.edits.penalties.prompt_lengths
        block.update_atomically("or", self.counts, token, 1, where & ~is_output)
        block.update_atomically("add", self.counts, token, 2, where & is_output)

    def _penalize_token(self, _: Array, token: Array, where: Array) -> None:
        """Of the threads that hold the same token, one receives its nonzero count."""
        block, penalties = self.row.block, self.edits.penalties
        assert penalties is not None
        count = block.update_atomically("exch", self.counts, token, 0, where)
        logit = block.load(self.overlay.values, token, where)
        strengths = penalties.repetition, penalties.frequency, penalties.presence
        logit = penalize_logit(logit, count >> 1, *strengths)
        block.store(self.overlay.values, token, logit, count > 0)

    def _ban_token(self, _: Array, token: Array, where: Array) -> None:
        self.row.block.store(self.overlay.values, token, -math.inf, where)

    def _apply_mask(self, vector: Array, is_in_range: Array) -> None:
        block, first_token = self.row.block, vector * VECTOR_SIZE
        word = block.load(self.edits.mask, first_token >> 5, is_in_range, -1)
        banned_bits = (~word >> (first_token & (MASK_WORD_BITS - 1))) & (2**VECTOR_SIZE - 1)
        has_bans = banned_bits != 0

        @block.when(has_bans)
        def _() -> None:
            logits = enumerate(self.row.load_vector(first_token, has_bans))
            masked = [jnp.where((banned_bits & (1 << n)) != 0, -math.inf, x) for n, x in logits]
            self._store_vector(first_token, masked, has_bans)
