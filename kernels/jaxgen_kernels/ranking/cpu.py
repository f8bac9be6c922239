"""The ranking operations on CPU: the calls of their kernels."""

import math

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxgen_kernels.native.call import padded, run
from jaxgen_kernels.native.targets import Target
from jaxgen_kernels.ranking.cpu_kernels import CHUNK, Draw, Keep, Summarize
from jaxgen_kernels.ranking.reference import Logits, Summary


def summarize(target: Target, logits: Logits) -> Summary:
    results = _per_row(logits, best=jnp.int32, peak=jnp.float32, log_total=jnp.float32)
    return Summary(**run(Summarize(target), {"logits": _whole_chunks(logits)}, results))


def keep_count(target: Target, logits: Logits, count: Int[Array, " rows"]) -> Logits:
    return _keep(Keep(target, by_mass=False), logits, count)


def keep_mass(target: Target, logits: Logits, share: Float[Array, " rows"]) -> Logits:
    return _keep(Keep(target, by_mass=True), logits, share)


def draw(
    target: Target, logits: Logits, uniform: Float[Array, " rows"]
) -> tuple[Int[Array, " rows"], Float[Array, " rows"]]:
    operands = {"logits": _whole_chunks(logits), "uniform": _setting(uniform, logits)}
    results = _per_row(logits, token=jnp.int32, logprob=jnp.float32)
    token, logprob = run(Draw(target), operands, results).values()
    return token, logprob


def _keep(kernel: Keep, logits: Logits, limit: Array) -> Logits:
    whole = _whole_chunks(logits)
    results = {"logits": jax.ShapeDtypeStruct(whole.shape, whole.dtype)}
    kept = run(kernel, {"logits": whole, "limit": _setting(limit, logits)}, results)["logits"]
    return kept[:, : logits.shape[1]].astype(logits.dtype)


def _whole_chunks(logits: Logits) -> Logits:
    return padded(logits.astype(jnp.float32), CHUNK, fill=-math.inf)


def _setting(values: Array, logits: Logits) -> Float[Array, " rows"]:
    return jnp.broadcast_to(values.astype(jnp.float32), len(logits))


def _per_row(logits: Logits, **dtypes: DTypeLike) -> dict[str, jax.ShapeDtypeStruct]:
    return {name: jax.ShapeDtypeStruct((len(logits),), dtype) for name, dtype in dtypes.items()}
