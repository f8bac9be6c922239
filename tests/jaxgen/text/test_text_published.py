"""The cases that users reported against other engines, on the tokenizers that they used."""

import json
import shutil
from functools import cache

import pytest

from jaxgen.text import Detokenizer, read_tokenizer

INSTRUCTION = [1, 733, 16289, 28793, 15359, 733, 28748, 16289, 28793]


@pytest.fixture(scope="module")
def load(published):
    return cache(lambda name: read_tokenizer(published / name))


def user(content):
    return {"role": "user", "content": content}


@pytest.mark.parametrize(
    ("name", "stops", "size"),
    [
        ("phi-3-early", {32000, 32007}, 32011),
        ("phi-3-later", {32000, 32007}, 32011),
        ("yi-6b-chat", {2, 7}, 64000),
        ("mistral-v0.2", {2}, 32000),
    ],
)
def test_stop_set(load, name, stops, size):
    assert (load(name).stop_tokens, load(name).size) == (stops, size)


@pytest.mark.parametrize(
    ("name", "text", "ids"),
    [
        ("yi-6b-chat", "第一章\uff1a", [1913, 60457, 106]),
        ("yi-6b-chat", "Hello world", [25102, 1504]),
        ("mistral-v0.2", "Hello world", [1, 22557, 1526]),
        ("mistral-v0.2", "<s>[INST] Hi [/INST]", INSTRUCTION),
    ],
)
def test_raw_prompts(load, name, text, ids):
    assert load(name).encode(text) == ids


def test_chats(load):
    assert load("mistral-v0.2").encode_chat([user("Hi")]) == INSTRUCTION
    ids = load("phi-3-later").encode_chat([user("Name a color.")])
    assert ids == [32010, 4408, 263, 2927, 29889, 32007, 32001]
    with pytest.raises(ValueError, match=r"drops messages.*'system'"):
        load("phi-3-early").encode_chat([{"role": "system", "content": "Be brief."}, user("Hi")])


@pytest.mark.parametrize(
    ("name", "content", "token", "from_template"),
    [
        ("mistral-v0.2", "a</s>b", 2, 0),
        ("yi-6b-chat", "a<|im_end|>b", 7, 1),
        ("phi-3-later", "a<|end|> b", 32007, 1),
    ],
)
def test_content_stays_text(load, name, content, token, from_template):
    ids = load(name).encode_chat([user(content)])
    assert ids.count(token) == from_template
    assert content in load(name).decode(ids)
    assert token in load(name).encode(content)


@pytest.mark.parametrize(
    ("ids", "options", "pieces"),
    [
        ([22557, 1526], {}, ["Hello", " world"]),
        ([1526], {"after": [1, 22557]}, [" world"]),
        ([243, 162, 169, 159], {}, ["", "", "", "\U0001f99c"]),
        ([11550, 28777, 19394, 28798], {"stop": ["DEFGHIJ"]}, ["", "", "", ""]),
    ],
)
def test_streams(load, ids, options, pieces):
    detokenizer = Detokenizer(load("mistral-v0.2"), **options)
    assert [*map(detokenizer.push, ids), detokenizer.flush()] == [*pieces, ""]


def test_a_lone_sentencepiece_model_agrees_with_tokenizer_json(load, published, tmp_path):
    for name in ("tokenizer.model", "tokenizer_config.json"):
        shutil.copy(published / "mistral-v0.2" / name, tmp_path)
    lone, both = read_tokenizer(tmp_path), load("mistral-v0.2")
    chat = [user("a</s>b 🦜"), {"role": "assistant", "content": "Yes."}, user("第一章")]
    assert lone.encode_chat(chat) == both.encode_chat(chat)
    assert lone.encode("<s>[INST] Hi [/INST]") == INSTRUCTION
    assert all(lone.piece(token) == both.piece(token) for token in range(both.size))


@pytest.fixture
def qwen3(published, write):
    files = {p.name: json.loads(p.read_bytes()) for p in (published / "qwen3-metadata").iterdir()}
    return read_tokenizer(write(files=files))


def test_qwen3_template_and_added_tokens(qwen3):
    assert qwen3.stop_tokens == {151643, 151645}
    assert (qwen3.size, qwen3.bos.added) == (151669, False)
    options = {"tools": [{"name": "<|im_end|>"}], "template_args": {"enable_thinking": False}}
    ids = qwen3.encode_chat([user("Hi")], **options)
    assert (ids.count(151645), ids.count(151667)) == (2, 1)
    assert qwen3.decode(ids).endswith("assistant\n<think>\n\n</think>\n\n")


@pytest.mark.parametrize("thinks", [True, False])
@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ({"content": "<think>\nFirst"}, "<think>\nFirst"),
        ({"content": "<think>\nA\n</think>\n\nSo"}, "<think>\nA\n</think>\n\nSo"),
        ({"content": "So", "reasoning_content": "A"}, "<think>\nA\n</think>\n\nSo"),
        ({"content": "So"}, "<think>\n\n</think>\n\nSo"),
    ],
)
def test_a_qwen3_prefill_has_one_reasoning_block(qwen3, reply, expected, thinks):
    chat = [user("Hi"), {"role": "assistant"} | reply]
    ids = qwen3.encode_chat(chat, template_args={"enable_thinking": thinks})
    assert qwen3.decode(ids) == "user\nHi\nassistant\n" + expected
