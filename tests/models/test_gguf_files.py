"""Finding GGUF files, and refusing those that are cut short, mislabelled or inconsistent."""

import random
import struct

import gguf
import gguf_files
import numpy as np
import pytest

import jaxgen
from jaxgen.checkpoints import open_checkpoint
from jaxgen_models.formats.tensors import Roles

TERA = 1 << 40


@pytest.fixture
def path(tmp_path):
    return gguf_files.write_tiny(tmp_path / "tiny.gguf")


@pytest.fixture
def parts(tmp_path):
    gguf_files.write_tiny(tmp_path / "split.gguf", split_max_tensors=8)
    return sorted(tmp_path.glob("split-*"))


def opened(source):
    checkpoint = open_checkpoint(source)
    return (
        checkpoint.recommended,
        checkpoint.tokenizer(),
        Roles(checkpoint.config, checkpoint.tensors()),
    )


def refused(source, message):
    with pytest.raises(jaxgen.CheckpointError, match=message):
        jaxgen.load(source)


def patched(path, after, skip, code, value):
    """Overwrites the number that comes `skip` bytes past the first `after`."""
    content = bytearray(path.read_bytes())
    struct.pack_into(f"<{code}", content, content.index(after) + len(after) + skip, value)
    path.write_bytes(content)
    return path


@pytest.mark.parametrize("name", ["sha256-0123", "MODEL.GGUF", "my modèle (1).gguf"])
def test_any_name(path, name):
    assert opened(str(path.rename(path.with_name(name))))[1].stop_tokens == {1, 2}


def test_any_part_opens_a_split_model(path, parts):
    assert len(parts) == 3
    for part in parts:
        assert open_checkpoint(part).files() == parts
        for role in ("qkv", "down"):
            found, wanted = (opened(it)[2].matrix(role, 1).values for it in (part, path))
            np.testing.assert_array_equal(found, wanted)


def test_wrong_parts(parts):
    parts[2].write_bytes(parts[1].read_bytes())
    refused(parts[0], r"00003\.gguf is part 2 of 3")
    parts[2].unlink()
    refused(parts[0], "Cannot read .*00003-of-00003")
    assert jaxgen.load_tokenizer(parts[0]).size == 268
    refused(parts[0].rename(parts[0].with_name("x.gguf")), "part 1 of 3.*NAME-00001-of-00003")


def test_a_folder_names_its_choices(path, parts):
    refused(path.parent, r"holds GGUF files: split-00001-of-00003\.gguf, tiny\.gguf\. Name one")
    (path.parent / "small").mkdir()
    path.rename(path.parent / "small" / path.name)
    refused(path.parent, r"as in .*/small/tiny\.gguf")


def test_names_that_are_no_gguf(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    (path.parent / "models").mkdir()
    for name in ("absent.gguf", "models/absent.gguf", path.with_name("absent.gguf")):
        refused(name, r"There is no file .*absent\.gguf")
    path.with_name("model.bin").write_text("ggjt")
    refused("model.bin", "neither a folder nor a GGUF file")
    with pytest.raises(jaxgen.CheckpointError, match="is a file, so it has no revision"):
        jaxgen.load(path, revision="main")


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs", b"<!DOCTYPE html>"])
def test_another_kind_of_file(path, content):
    path.write_bytes(content)
    refused(path, f"is not a GGUF file: it starts with {content!r}")


def test_every_truncation(path):
    content = path.read_bytes()
    for length in [*range(4, 120), *range(120, 7000, 97), len(content) // 2, len(content) - 1]:
        path.write_bytes(content[:length])
        refused(path, "cut short or damaged")


@pytest.mark.parametrize(
    ("after", "skip", "code", "value", "message"),
    [
        (b"GGUF", 0, "I", 1, "version 1 of GGUF"),
        (b"GGUF", 4, "Q", TERA, "claims 1,099,511,627,776 tensors"),
        (b"GGUF", 12, "Q", TERA, "claims 1,099,511,627,776 keys"),
        (b"GGUF", 20, "Q", TERA, "claims a string that ends at byte 1,099,511,"),
        (
            b"ggml.tokens",
            8,
            "Q",
            TERA,
            r"claims 1,099,511,627,776 entries in tokenizer\.ggml\.tokens",
        ),
        (b"ggml.token_type", 8, "Q", 1 << 21, "ends within its header"),
        (b"ggml.tokens", 4, "I", 9, "unknown type 9"),
        (b"1.ffn_down.weight", 0, "I", 99, "has 99 axes"),
        (b"1.ffn_down.weight", 12, "Q", TERA, "need 422,212,465,[0-9,]+ bytes, and it has"),
        (b"1.ffn_down.weight", 12, "Q", 0, r"of shape \(0, 96\)"),
        (b"1.ffn_down.weight", 20, "I", 12, "not made of Q4_K blocks"),
        (b"1.ffn_down.weight", 20, "I", 999, "has the type 999"),
        (b"1.ffn_down.weight", 24, "Q", TERA, "does not begin where"),
        (b"0.ffn_down.weight", 20, "I", 1, r"does not begin where blk\.0\.ffn_down\.weight \(F16"),
        (b"0.ffn_down.weight", 20, "I", 26, "has the type I32, which jaxgen cannot read"),
        (b"blk.1.ffn_u", -7, "B", ord("0"), "comes twice"),
    ],
)
def test_a_header_that_lies(path, after, skip, code, value, message):
    refused(patched(path, after, skip, code, value), message)


def test_big_endian(tmp_path):
    refused(gguf_files.write_tiny(tmp_path / "x.gguf", endianess=gguf.GGUFEndian.BIG), "big-endian")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"general.architecture": "mamba"}, "architecture 'mamba', which is not implemented"),
        ({"general.architecture": "qwen2"}, r"qwen2\.block_count is missing"),
        ({"general.type": "adapter"}, "of the type 'adapter'"),
        ({"general.alignment": 48}, "alignment of 48"),
        ({"general.sampling.top_p": 1.5}, r"general\.sampling.*top_p"),
        ({"llama.expert_count": 8}, r"llama\.expert_count=8 is not implemented"),
        ({"llama.attention.causal": False}, "causal=False is not implemented"),
        ({"llama.block_count": "2"}, r"llama\.block_count should be of type int, not '2'"),
        ({"llama.block_count": 2**31 - 1}, "num_hidden_layers should be"),
        ({"llama.block_count": 3}, r"lack blk\.2\."),
        ({"llama.block_count": 1}, r"hold blk\.1\."),
        ({"llama.attention.key_length": 2**31 - 1}, "head_dim should be"),
        ({"llama.attention.head_count": 0}, "should be a whole number"),
        ({"llama.attention.head_count_kv": 4}, r"attn_k\.weight should have 64 rows"),
        ({"llama.embedding_length": 2**31 - 1}, r"token_embd\.weight has shape \(268, 64\)"),
        ({"llama.rope.dimension_count": 18}, "dimension_count should be even and at most 16"),
        ({"llama.rope.scaling.type": "dynamic"}, "'dynamic' is not implemented"),
        ({"llama.rope.scaling.type": "longrope"}, r"rope_factors_short\.weight should hold 8"),
        ({"llama.rope.scaling.attn_factor": float("nan")}, "attn_factor should be"),
    ],
)
def test_wrong_metadata(tmp_path, keys, message):
    refused(gguf_files.write_tiny(tmp_path / "x.gguf", keys=keys), message)


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("blk.1.attn_k", None, r"lack blk\.1\.attn_k\.weight"),
        ("blk.0.ffn_down", (96, 64), r"ffn_down\.weight has shape \(96, 64\)"),
        ("blk.0.attn_q", (64, 8, 8), r"has shape \(64, 8, 8\)"),
        ("blk.0.ffn_gate_exps", (4,), "ffn_gate_exps.*has no use for"),
        ("rope_freqs", (8,), r"rope_freqs\.weight should hold 8 positive numbers"),
    ],
)
def test_wrong_tensors(tmp_path, name, shape, message):
    tensors = {f"{name}.weight": shape and np.zeros(shape, np.float32)}
    refused(gguf_files.write_tiny(tmp_path / "x.gguf", tensors=tensors), message)


def test_queries_and_keys_of_each_others_shape(tmp_path):
    _, own = gguf_files.converted("llama")
    swapped = {f"blk.0.attn_{a}.weight": own[f"blk.0.attn_{b}.weight"] for a, b in ("qk", "kq")}
    refused(gguf_files.write_tiny(tmp_path / "x.gguf", tensors=swapped), "should have 64 rows")


def test_a_vocabulary_alone(tmp_path):
    path = gguf_files.write(tmp_path / "x.gguf", gguf_files.converted("llama")[0])
    refused(path, "holds no weights.*load_tokenizer")


@pytest.mark.parametrize("name", ["longrope", "gemma3"])
def test_random_damage_to_a_header_is_harmless_or_explained(tmp_path, name):
    path, rng = gguf_files.write_tiny(tmp_path / "x.gguf", name), random.Random(0)
    content, errors = path.read_bytes(), 0
    settings_end, tensors_start = content.index(b"<s>"), content.index(b"add_bos_token")
    places = [*range(settings_end), *range(tensors_start, tensors_start + 800)]
    for place in rng.sample(places, 150):
        path.write_bytes(content[:place] + rng.randbytes(1) + content[place + 1 :])
        try:
            opened(path)
        except jaxgen.CheckpointError:
            errors += 1
    assert errors > 75
