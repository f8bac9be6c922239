"""Llama 2 and 3, and so Yi and SmolLM2; Mistral differs only in its defaults."""

from jaxgen_models.families.family import Family

LLAMA = Family(
    defaults={"max_position_embeddings": 2048, "rms_norm_eps": 1e-6},
    tensors={
        "embedding": ("model.embed_tokens",),
        "mixer_norm": ("model.layers.{}.input_layernorm",),
        "qkv": tuple(f"model.layers.{{}}.self_attn.{part}_proj" for part in "qkv"),
        "out": ("model.layers.{}.self_attn.o_proj",),
        "feed_forward_norm": ("model.layers.{}.post_attention_layernorm",),
        "gate_up": ("model.layers.{}.mlp.gate_proj", "model.layers.{}.mlp.up_proj"),
        "down": ("model.layers.{}.mlp.down_proj",),
        "norm": ("model.norm",),
        "head": ("lm_head",),
    },
)

MISTRAL = Family(
    defaults={
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-6,
        "sliding_window": 4096,
    },
    tensors=LLAMA.tensors,
)
