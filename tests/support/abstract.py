"""The whole generation step over abstract weights, for devices that are not at hand."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jaxgen import History, Sampling, Settings
from jaxgen.engine.programs import ProgramSpec, StepOperands, get_jitted_steps
from jaxgen.engine.slots import create_masks, create_slots
from jaxgen.pure.buckets import BucketConfig
from jaxgen.pure.drafts import create_proposer
from jaxgen.pure.step import DecodeState, step
from jaxgen_models.assemble import assemble
from jaxgen_models.cache import empty_cache
from jaxgen_models.families import FAMILIES
from jaxgen_models.formats.config_json import parse_config
from jaxgen_models.formats.tensors import ALL, Roles
from jaxgen_models.hooks import NO_HOOKS
from jaxgen_models.sharding.load import Shard
from jaxgen_models.sharding.spmd import PAGES, ROWS, weight_specs

LLAMA_3_8B = {
    "model_type": "phi3",  # for its names, which are those of the fused matrices
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 2,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
LLAMA_3_70B = LLAMA_3_8B | {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
}


class Zeros:
    def __init__(self, config):
        self.modules = FAMILIES["phi3"].tensors
        self.shapes = {
            f"{self.modules[role][0].format(layer)}.weight": shape
            for (role, layer), shape in config.shapes.items()
            if role != "head" or not config.tied_head
        }

    def read(self, name, rows=ALL, columns=ALL):
        shape = self.shapes[name]
        return jnp.zeros(shape, jnp.bfloat16)[(rows, columns)[: len(shape)]]


def model_and_state(kernels, *, slots=16, pages=512, tied=False, **precision):
    config = parse_config(LLAMA_3_8B | {"tie_word_embeddings": tied})

    def build():
        model = assemble(Roles(config, Zeros(config)), kernels, **precision)
        counts, table = jnp.zeros(slots, jnp.int32), jnp.zeros((slots, 16), jnp.int32)
        history = History(jnp.zeros((slots, 1024), jnp.int32), counts, counts)
        settings, keys = (
            Settings.of([Sampling()] * slots),
            jax.random.split(jax.random.key(0), slots),
        )
        return model, DecodeState(
            history, settings, keys, counts, counts, table, empty_cache(model, pages)
        )

    return jax.eval_shape(build)


def sharded_model(settings, kernels, mesh, **precision):
    """Abstract weights for a mesh, which may be abstract too."""
    config, shards = parse_config(settings), mesh.shape["model"]
    parts = Shard(Roles(config, Zeros(config)), shards, 0)
    shard = jax.eval_shape(lambda: assemble(parts, kernels, **precision))

    def spread(spec, array):
        shape = len(array) * (shards if spec else 1), *array.shape[1:]
        return jax.ShapeDtypeStruct(shape, array.dtype, sharding=NamedSharding(mesh, spec))

    model = jax.tree.map(spread, weight_specs(shard), shard)
    return model.replace(config=config, shards=shards, mesh=mesh)


def trace_engine_program(model, shape, num_pages=64, capacity=1024):
    """Traces what the engine dispatches, for an abstract or a real model on a mesh."""
    buckets = BucketConfig.for_model(model)
    num_slots = max(shape.num_seqs, buckets.default_num_seqs)

    def create_abstract(spec, function):
        sharding = NamedSharding(model.mesh, spec)
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
            jax.eval_shape(function, model),
        )

    settings = Settings.of([Sampling()])
    slots = create_abstract(ROWS, lambda it: create_slots(it.mesh, num_slots, capacity, settings))
    masks = create_abstract(ROWS, lambda it: create_masks(it.mesh, num_slots, it.config.vocab_size))
    cache = create_abstract(PAGES, lambda it: empty_cache(it, num_pages))
    spec = ProgramSpec(shape, 1 if shape.is_prefill else buckets.max_decode_steps, has_masks=True)
    max_new_tokens = np.int32(1) if buckets.has_cheap_branches else None
    operands = StepOperands(model, create_proposer(model, True), NO_HOOKS, masks, max_new_tokens)
    return get_jitted_steps("cpu").trace(spec, slots.replace(cache=cache), operands)


def traced_step(model, state, shape):
    return jax.jit(step, static_argnums=2, donate_argnums=1).trace(model, state, shape)
