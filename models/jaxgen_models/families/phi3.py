"""Phi-3 and Phi-4-mini: Llama with its projections stored already fused."""

from jaxgen_models.families.family import Family
from jaxgen_models.families.llama import LLAMA

PHI3 = Family(
    defaults={
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    },
    tensors={
        **LLAMA.tensors,
        "qkv": ("model.layers.{}.self_attn.qkv_proj",),
        "gate_up": ("model.layers.{}.mlp.gate_up_proj",),
    },
)
