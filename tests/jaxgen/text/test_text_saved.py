"""A tokenizer that is saved and opened again is the same tokenizer."""

import json

import pytest

from jaxgen.text import TOKENIZER_FILES, read_tokenizer, write_tokenizer
from jaxgen_models.formats.files import CheckpointError

TEXT = "Hello <|start|> world<think>  café<extra> 🦜</s>a"
CHAT = [{"role": "user", "content": TEXT}]
ADDED = {"500": {"content": "<think>", "rstrip": True}, "503": {"content": "<extra>", "special": 1}}


def behaviour(tokenizer):
    pieces = [tokenizer.piece(token) for token in range(tokenizer.size)]
    ids = tokenizer.encode(TEXT), tokenizer.encode_chat(CHAT)
    return pieces, ids, tokenizer.decode(ids[0]), tokenizer.bos, tokenizer.stop_sources


@pytest.fixture
def saved(tmp_path_factory):
    def save(tokenizer):
        folder = tmp_path_factory.mktemp("saved")
        write_tokenizer(tokenizer, folder)
        assert {file.name for file in folder.iterdir()} < set(TOKENIZER_FILES)
        return folder

    return save


@pytest.mark.parametrize("legacy", [False, True])
def test_everything_survives(write, saved, kind, legacy):
    files = {"generation_config.json": {"eos_token_id": [2, 9]}}
    folder = write(kind, files, added_tokens_decoder=ADDED, legacy=legacy)
    tokenizer = read_tokenizer(folder, add_bos=True, stop_tokens=[7])
    assert behaviour(read_tokenizer(saved(tokenizer))) == behaviour(tokenizer)


def test_options_override_a_saved_tokenizer(write, saved):
    template = "{{ bos_token }}{{ messages[-1].content }}<|start|>"
    options = {"add_bos": False, "stop_tokens": [9], "chat_template": template}
    folder = write(add_bos_token=True)
    reopened = read_tokenizer(saved(read_tokenizer(folder)), **options)
    assert reopened.stop_tokens == {2, 3, 9}
    assert behaviour(reopened) == behaviour(read_tokenizer(folder, **options))
    assert behaviour(read_tokenizer(saved(reopened))) == behaviour(reopened)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ({"bos": None}, "TypeError"),
        ({"eos": [[9000, "config.json"]]}, "9000 is not one of"),
        ({"vocabulary": "tokenizer.model"}, "tokenizer.model"),
    ],
)
def test_a_damaged_description(small, saved, damage, cause):
    path = saved(small()) / "jaxgen_tokenizer.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | damage))
    with pytest.raises(CheckpointError, match=f"jaxgen_tokenizer.json does not describe.*{cause}"):
        read_tokenizer(path.parent)
