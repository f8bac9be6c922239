"""The adapters that tests exchange with PEFT. make_peft.py stores what PEFT makes of them."""

import jax
import numpy as np

import jaxgen

THEIRS = {
    "llama": {
        "target_modules": ["q_proj", "v_proj", "up_proj", "down_proj"],
        "rank_pattern": {"v_proj": 3, r"layers\.1\..*down_proj": 1},
        "alpha_pattern": {"0.self_attn.q_proj": 9, "q_proj": 5.5},
    },
    "gemma2": {"target_modules": "all-linear", "use_rslora": True},
    "phi3": {"target_modules": ["qkv_proj", "gate_up_proj"], "layers_to_transform": [1]},
    "gpt2": {"target_modules": "all-linear", "fan_in_fan_out": True},
}
"""For each tiny model, what its `LoraConfig` has besides a rank of 2 and an alpha of 3."""
OURS = {
    "llama": ["k_proj", "gate_proj", "0.self_attn.o_proj"],
    "phi3": None,
    "gpt2": ["c_attn", "c_proj"],
}
"""For each tiny model, the targets of `ours`."""


def ours(model, targets=None, seed=0):
    """Random adapters, as if trained. The first has a rank and a scale of its own."""
    rng = np.random.default_rng(seed)
    adapters = jaxgen.new_adapters(model, jax.random.key(0), rank=2, alpha=3, targets=targets)
    first = next(iter(adapters))
    adapters |= jaxgen.new_adapters(model, jax.random.key(0), rank=3, alpha=0.7, targets=first)
    return jax.tree.map(lambda x: np.float32(rng.normal(size=x.shape) / 6), adapters)
