import json

import checkpoints
import pytest
from checkpoints import LLAMA, PHI3, TINY

from jaxgen_models.formats.config_json import parse_config, read_config


def test_llama3_scaling():
    scaling = TINY["llama3"]["rope_scaling"] | {
        "factor": 32,
        "original_max_position_embeddings": 8192,
    }
    config = parse_config(LLAMA | {"head_dim": 64, "rope_theta": 500000, "rope_scaling": scaling})
    assert config.rotations[0].frequencies[-1] == pytest.approx(9.41831e-8, rel=1e-5)


def test_yarn_attention_factor_and_context():
    scaling = {"type": "yarn", "factor": 128, "original_max_position_embeddings": 512}
    config = parse_config(LLAMA | {"rope_scaling": scaling})
    assert config.rotations[0].attention_factor == pytest.approx(1.485203, rel=1e-6)
    assert config.context_length == 128 * 512
    explicit = parse_config(LLAMA | {"rope_scaling": scaling | {"attention_factor": 1.25}})
    assert explicit.rotations[0].attention_factor == 1.25


@pytest.mark.parametrize("name", ["llama3", "linear", "longrope"])
def test_old_and_new_spellings_agree(name):
    old = TINY[name]
    moved = {key: old[key] for key in ("rope_theta", "partial_rotary_factor") if key in old}
    parameters = {"rope_type" if k == "type" else k: v for k, v in old["rope_scaling"].items()}
    new = {k: v for k, v in old.items() if k not in moved and k != "rope_scaling"}
    assert parse_config(new | {"rope_parameters": parameters | moved}) == parse_config(old)


@pytest.mark.parametrize("alias", ["su", "yarn"])
def test_phi3s_earlier_names_for_longrope(alias):
    config = TINY["longrope"]
    renamed = config | {"rope_scaling": config["rope_scaling"] | {"type": alias}}
    assert parse_config(renamed) == parse_config(config)


def test_windows():
    mistral = LLAMA | {"model_type": "mistral"}
    assert parse_config(mistral).windows == (4096, 4096)
    assert parse_config(mistral | {"sliding_window": None}).windows == (None, None)
    kinds = ["full_attention", "sliding_attention"]
    assert parse_config(PHI3 | {"sliding_window": 9, "layer_types": kinds}).windows == (None, 9)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "mamba"}, "model_type 'mamba'.*llama, mistral, phi3"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_scaling": {"type": "linear", "factor": 2, "alpha": 3}}, "alpha"),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
        ({"rope_scaling": {"type": "linear", "factor": 0}}, "factor"),
        ({"rope_scaling": {"type": "longrope", "short_factor": [1], "long_factor": [1]}}, "8 num"),
        ({"rope_theta": "high"}, "rope_theta"),
        ({"rms_norm_eps": None}, "rms_norm_eps"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        ({"hidden_act": "relu2"}, "relu2"),
        ({"layer_types": ["linear_attention"] * 2}, "linear_attention"),
        ({"hidden_size": None}, "hidden_size"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"quantization": {"bits": 4, "group_size": 64}}, "MLX.*safetensors"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
    ],
)
def test_refuses_by_name(tmp_path, change, named):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | change))
    with pytest.raises(ValueError, match=rf"config\.json.*{named}"):
        read_config(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_file_as_windows_saves_it(tmp_path, encoding):
    text = json.dumps(checkpoints.LLAMA, indent=2)
    (tmp_path / "config.json").write_text(text, encoding, newline="\r\n")
    assert read_config(tmp_path) == parse_config(LLAMA)


def test_gemma3s_old_and_new_spellings_agree():
    old = TINY["gemma3"]
    new = {
        key: value for key, value in old.items() if not key.startswith(("rope", "sliding_window_"))
    }
    new["layer_types"] = ["sliding_attention", "sliding_attention", "full_attention"]
    new["rope_parameters"] = {
        "sliding_attention": {"rope_type": "default", "rope_theta": 40.0},
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 900.0},
    }
    assert parse_config(new) == parse_config(old) == parse_config(TINY["gemma3-vision"])


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
        ("gemma3", {"use_bidirectional_attention": True}),
        ("gemma3", {"rope_parameters": {"rope_theta": 5.0}}),
        ("smollm3", {"no_rope_layers": [1]}),
        ("qwen2", {"num_hidden_layers": 10**12}),
    ],
)
def test_what_a_family_refuses(name, change):
    with pytest.raises(ValueError, match=next(iter(change))):
        parse_config(TINY[name] | change)
