"""Tiny checkpoints, written as real ones are. This needs neither JAX nor PyTorch."""

import json
import shutil

import ml_dtypes
import numpy as np
import tokenizers
from safetensors.numpy import save_file

BOS, EOS, END, USER, ASSISTANT = range(5)
CONTROL = ["<s>", "</s>", "<|end|>", "<|user|>", "<|assistant|>"]
MERGES = [("Ġ", "a"), ("Ġ", "b"), ("a", "b"), ("ab", "c"), ("Ċ", "Ċ"), (".", "ĊĊ"), ("Ġ", "c")]
VOCAB = len(CONTROL) + 256 + len(MERGES)
TEMPLATE = (
    "{% for m in messages %}<|{{ 'assistant' if m.role == 'assistant' else 'user' }}|>"
    "{{ m.content }}<|end|>{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)

LLAMA = {
    "model_type": "llama",
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "eos_token_id": EOS,
    "pad_token_id": EOS,
}
PHI3 = {**LLAMA, "model_type": "phi3", "original_max_position_embeddings": 512}
GEMMA = {**LLAMA, "head_dim": 24, "query_pre_attn_scalar": 7, "sliding_window": 5}
GEMMA3 = {
    **GEMMA,
    "model_type": "gemma3_text",
    "num_hidden_layers": 3,
    "sliding_window_pattern": 3,
    "rope_theta": 900.0,
    "rope_local_base_freq": 40.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
TINY = {
    "llama": LLAMA,
    "llama3": {
        **LLAMA,
        "tie_word_embeddings": True,
        "rope_theta": 500.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    },
    "linear": {
        **LLAMA,
        "attention_bias": True,
        "mlp_bias": True,
        "num_key_value_heads": None,
        "hidden_act": "gelu_pytorch_tanh",
        "rope_scaling": {"type": "linear", "factor": 3.0},
    },
    "yarn": {
        **LLAMA,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 300.0,
            "factor": 4.0,
            "original_max_position_embeddings": 128,
        },
    },
    "mistral": {**LLAMA, "model_type": "mistral", "sliding_window": 4, "head_dim": 24},
    "phi3": {**PHI3, "sliding_window": 11},
    "longrope": {
        **PHI3,
        "original_max_position_embeddings": 8,
        "partial_rotary_factor": 0.75,
        "rope_scaling": {
            "type": "longrope",
            "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
            "long_factor": [1.5, 2.0, 4.0, 8.0, 16.0, 32.0],
        },
    },
    "phi4": {**PHI3, "partial_rotary_factor": 0.75, "tie_word_embeddings": True},
    "qwen2": {
        **LLAMA,
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 6,
        "max_window_layers": 1,
    },
    "qwen3": {**LLAMA, "model_type": "qwen3", "head_dim": 32, "sliding_window": 6},
    "gemma2": {
        **GEMMA,
        "model_type": "gemma2",
        "attn_logit_softcapping": 3.0,
        "final_logit_softcapping": 4.0,
    },
    "gemma3": GEMMA3,
    "gemma3-vision": {
        "model_type": "gemma3",
        "architectures": ["Gemma3ForConditionalGeneration"],
        "text_config": GEMMA3,
        "vision_config": {
            "model_type": "siglip_vision_model",
            "hidden_size": 8,
            "intermediate_size": 8,
            "num_attention_heads": 1,
            "num_hidden_layers": 1,
        },
    },
    "smollm3": {
        **LLAMA,
        "model_type": "smollm3",
        "no_rope_layer_interval": 2,
        "use_sliding_window": True,
        "sliding_window": 6,
    },
    "gpt2": {
        "model_type": "gpt2",
        "vocab_size": VOCAB,
        "n_embd": 64,
        "n_head": 4,
        "n_layer": 2,
        "n_positions": 128,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
    },
}
STORED_AS = {"llama3": ml_dtypes.bfloat16, "mistral": np.float16}
SHARDED = {"llama3", "phi3"}
COLUMNS = slice(None, None, 5)
"""The logits that are stored as expected values."""


def prompts(count=20):
    rng = np.random.default_rng(0)
    return [rng.integers(len(CONTROL), VOCAB, 1 + 2 * n).tolist() for n in range(count)]


def write_tiny(folder, name="llama", **changes):
    config = {**TINY[name], **changes}
    tensors = {k: v.astype(STORED_AS.get(name, np.float32)) for k, v in random_tensors(config)}
    write_tokenizer(folder)
    return write_weights(folder, config, tensors, shards=2 if name in SHARDED else 1)


def write_table(folder, table, *, tokenizer=None, **changes):
    """A model whose logits depend on the last token alone: `table[token]` or else `table[None]`.

    Each entry maps tokens to their logits; the other tokens get -30.
    """
    if tokenizer is None:
        write_tokenizer(folder)
    else:
        shutil.copytree(tokenizer, folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
        folder.chmod(0o700)
    config = {**LLAMA, "num_hidden_layers": 1, "rms_norm_eps": 1e-12, **changes}
    tensors = {name: np.zeros(x.shape, np.float32) for name, x in random_tensors(config)}
    embedding, head = tensors["model.embed_tokens.weight"], tensors["lm_head.weight"]
    tensors["model.norm.weight"][:] = config["hidden_size"] ** -0.5
    embedding[:, 0], head[:] = 1, -30
    for state, last in enumerate([None, *(token for token in table if token is not None)]):
        if last is not None:
            embedding[last] = np.arange(config["hidden_size"]) == state
        for token, logit in table[last].items():
            head[token, state] = logit
    return write_weights(folder, config, tensors)


def random_tensors(config):
    if config["model_type"] == "gpt2":
        return _gpt2_tensors(config)
    if config["model_type"] == "gemma3":
        text = _llama_tensors(config["text_config"])
        image = ("multi_modal_projector.mm_soft_emb_norm.weight", np.ones(8))
        return [image, *((f"language_model.{name}", tensor) for name, tensor in text)]
    return _llama_tensors(config)


def _gpt2_tensors(config):
    rng, width = np.random.default_rng(0), config["n_embd"]
    yield "transformer.wte.weight", rng.normal(size=(config["vocab_size"], width)) / 4
    yield "transformer.wpe.weight", rng.normal(size=(config["n_positions"], width)) / 4
    shapes = {"ln_f": (width,)}
    for layer in range(config["n_layer"]):
        shapes |= {f"h.{layer}.ln_{index}": (width,) for index in (1, 2)}
        factors = {
            "attn.c_attn": (1, 3),
            "attn.c_proj": (1, 1),
            "mlp.c_fc": (1, 4),
            "mlp.c_proj": (4, 1),
        }
        shapes |= {f"h.{layer}.{name}": (a * width, b * width) for name, (a, b) in factors.items()}
    for module, shape in shapes.items():
        is_norm = len(shape) == 1
        weight = (
            rng.uniform(0.5, 1.5, shape) if is_norm else rng.normal(size=shape) / shape[0] ** 0.5
        )
        yield f"transformer.{module}.weight", weight
        yield f"transformer.{module}.bias", rng.normal(0.1, 0.25, shape[-1])


def _llama_tensors(config):
    rng, width, family = np.random.default_rng(0), config["hidden_size"], config["model_type"]
    heads, hidden = config["num_attention_heads"], config["intermediate_size"]
    dim = config.get("head_dim", width // heads)
    q, kv = heads * dim, (config["num_key_value_heads"] or heads) * dim
    if family == "phi3":
        fused = {"self_attn.qkv": q + 2 * kv, "mlp.gate_up": 2 * hidden}
    else:
        fused = {"self_attn.q": q, "self_attn.k": kv, "self_attn.v": kv}
        fused |= {"mlp.gate": hidden, "mlp.up": hidden}
    matrices = {name: (outputs, width) for name, outputs in fused.items()}
    matrices |= {"self_attn.o": (width, q), "mlp.down": (width, hidden)}

    norms = {"input_layernorm": width, "post_attention_layernorm": width}
    if family.startswith("gemma"):
        norms |= {"pre_feedforward_layernorm": width, "post_feedforward_layernorm": width}
    if family in ("qwen3", "gemma3_text"):
        norms |= {"self_attn.q_norm": dim, "self_attn.k_norm": dim}
    biased = {"self_attn.q", "self_attn.k", "self_attn.v"} if family == "qwen2" else ()

    yield "model.embed_tokens.weight", rng.normal(size=(config["vocab_size"], width)) / 4
    yield "model.norm.weight", rng.uniform(0.5, 1.5, width)
    if not config.get("tie_word_embeddings", family.startswith(("gemma", "smollm"))):
        yield "lm_head.weight", rng.normal(size=(config["vocab_size"], width)) / 4
    for layer in range(config["num_hidden_layers"]):
        for norm, size in norms.items():
            yield f"model.layers.{layer}.{norm}.weight", rng.uniform(0.5, 1.5, size)
        for name, shape in matrices.items():
            module = f"model.layers.{layer}.{name}_proj"
            yield f"{module}.weight", rng.normal(size=shape) / shape[1] ** 0.5
            if name in biased or config.get("mlp_bias" if "mlp" in name else "attention_bias"):
                yield f"{module}.bias", rng.normal(size=shape[0]) / 4


def write_weights(folder, config, tensors, shards=1):
    (folder / "config.json").write_text(json.dumps(config))
    if shards == 1:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return folder
    files = {name: f"model-{i % shards}.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        part = {name: tensor for name, tensor in tensors.items() if files[name] == file}
        save_file(part, folder / file, {"format": "pt"})
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def write_tokenizer(folder):
    """Byte-level BPE with a few merges. Its files name only `</s>`; its turns end in `<|end|>`."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    spellings = [*CONTROL, *alphabet, *map("".join, MERGES)]
    model = tokenizers.models.BPE({spelling: i for i, spelling in enumerate(spellings)}, MERGES)
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(CONTROL)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def token(character):
    """The id of a printable ASCII character."""
    return len(CONTROL) + ord(character) - ord("!")


SPACE_A, SPACE_B, AB, ABC, BLANK_LINE, STOP_AND_BLANK_LINE, SPACE_C = range(VOCAB - 7, VOCAB)
