"""One step of training: the loss of a packed batch, and what an optimizer makes of it."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxgen.pure.score import target_logprobs
from jaxgen.tuning.examples import Packed
from jaxgen_kernels.batch import Batch
from jaxgen_kernels.pages import PAGE_SIZE
from jaxgen_models.adapters import Adapters, with_adapters
from jaxgen_models.cache import empty_cache
from jaxgen_models.decoder import decoder
from jaxgen_models.weights import Model


def packed_loss(model: Model, packed: Packed, longest: int, remat: bool) -> Float[Array, ""]:
    """The mean cross-entropy of the tokens in the mask. No example has over `longest` tokens."""
    tokens, mask, lengths = map(jnp.asarray, packed)
    pages = -(-lengths // PAGE_SIZE)
    pool = (len(tokens) + len(lengths) * (PAGE_SIZE - 1)) // PAGE_SIZE
    table = (jnp.cumsum(pages) - pages)[:, None] + jnp.arange(-(-longest // PAGE_SIZE))
    batch = Batch.of(0 * lengths, lengths, jnp.minimum(table, pool - 1), len(tokens))
    hidden, *_ = decoder(model, tokens, batch, empty_cache(model, pool), remat=remat)
    (learnt,), count = jnp.nonzero(mask, size=len(tokens)), mask.sum()
    return -target_logprobs(model, hidden[learnt - 1], tokens[learnt], count).sum() / count


@partial(jax.jit, static_argnames=("optimizer", "longest", "remat"))
def update(
    model: Model,
    adapters: Adapters,
    state: Any,
    packed: Packed,
    *,
    optimizer: Any,
    longest: int,
    remat: bool,
) -> tuple[Adapters, Any, Float[Array, ""]]:
    """The next adapters and optimizer state, and the loss before the step."""
    import optax

    def loss_of(adapters: Adapters) -> Float[Array, ""]:
        return packed_loss(with_adapters(model, adapters), packed, longest, remat)

    loss, gradients = jax.value_and_grad(loss_of)(adapters)
    # Line searches, and schedules that watch the loss, need these.
    changes, state = optax.with_extra_args_support(optimizer).update(
        gradients, state, adapters, value=loss, grad=gradients, value_fn=loss_of
    )
    return optax.apply_updates(adapters, changes), state, loss
