"""Vocabularies, added tokens, the BOS rule and the stop set, on small tokenizers."""

import json
from unittest.mock import Mock

import numpy as np
import pytest
import sentencepiece
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors

from jaxgen.text import TOKENIZER_FILES, read_tokenizer
from jaxgen_models.formats.files import CheckpointError

BOS, EOS, START, END = 1, 2, 3, 4
TEXT = "Hello  world, café 🦜\n 第一"


def post_processor(pattern):
    def edit(library):
        special = [("<s>", BOS), ("</s>", EOS)]
        library.post_processor = processors.TemplateProcessing(pattern, special_tokens=special)

    return edit


def test_the_library_is_the_truth(write, kind):
    folder = write(kind)
    if kind == "sentencepiece":
        expected = sentencepiece.SentencePieceProcessor(f"{folder}/tokenizer.model").encode(TEXT)
    else:
        expected = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json").encode(TEXT).ids
    tokenizer = read_tokenizer(folder)
    assert tokenizer.encode(TEXT) == expected
    assert tokenizer.decode(expected) == tokenizer.decode(np.int32(expected)) == TEXT
    assert tokenizer.encode("") == []
    assert tokenizer.decode([]) == ""


def test_raw_prompts_parse_control_tokens_and_decoding_hides_them(small, kind):
    tokenizer = small(kind)
    ids = tokenizer.encode("Hello<|end|></s>")
    assert ids[-2:] == [END, EOS]
    assert tokenizer.decode(ids) == "Hello"
    assert tokenizer.decode(ids, control=True) == "Hello<|end|></s>"
    assert (tokenizer.piece(END), tokenizer.spelling(END)) == (b"", "<|end|>")
    assert tokenizer.piece(tokenizer.encode("Hello world")[-1]) == b" world"


@pytest.mark.parametrize(
    ("key", "pattern", "override", "added", "reason"),
    [
        (True, "$A", None, True, "add_bos_token is true"),
        (True, "<s> $A", None, True, "add_bos_token is true"),
        (False, "<s> $A", None, False, "add_bos_token is false"),
        (None, "<s> $A </s>", None, True, "post-processor in tokenizer.json adds"),
        (None, "$A </s>", None, False, "neither"),
        (False, "$A", True, True, "add_bos=True"),
        (True, "<s> $A", False, False, "add_bos=False"),
    ],
)
def test_bos_rule(write, key, pattern, override, added, reason):
    folder = write(edit=post_processor(pattern), add_bos_token=key, add_eos_token=True)
    tokenizer = read_tokenizer(folder, add_bos=override)
    hello = tokenizer.token_id("Hello")
    assert tokenizer.encode("Hello") == [BOS] * added + [hello]
    assert tokenizer.encode("Hello", add_bos=not added) == [BOS] * (not added) + [hello]
    assert (tokenizer.bos.token, tokenizer.bos.added) == (BOS, added)
    assert reason in tokenizer.bos.reason


def test_never_two_bos(small, kind):
    tokenizer = small(kind, add_bos_token=True)
    for text in ("", "<s>", "<s><s>"):
        assert tokenizer.encode(text) == [BOS]
    assert tokenizer.encode("<s>Hello").count(BOS) == 1
    assert tokenizer.encode("Hello<s>").count(BOS) == 2


@pytest.mark.parametrize("bos", ["<s>", {"__type": "AddedToken", "content": "<s>"}, None])
def test_bos_token_as_string_object_or_null(small, bos):
    tokenizer = small(bos_token=bos, add_bos_token=True, chat_template="{{ bos_token }}")
    expected = [] if bos is None else [BOS]
    assert tokenizer.encode("") == expected
    assert tokenizer.encode_chat([{"role": "user", "content": ""}]) == expected


def test_asking_for_a_bos_that_is_not_there(write):
    with pytest.raises(ValueError, match="no BOS token"):
        read_tokenizer(write(bos_token=None), add_bos=True)
    files = {"config.json": {"bos_token_id": BOS}}
    assert read_tokenizer(write(files=files, bos_token=None), add_bos=True).encode("") == [BOS]
    with pytest.raises(ValueError, match="True, False or None"):
        read_tokenizer(write(), add_bos="false")


def test_truncation_padding_and_dropout_are_switched_off(small):
    def edit(library):
        library.enable_truncation(3)
        library.enable_padding(length=64)
        library.model.dropout = 1.0

    assert small(edit=edit).encode(TEXT) == small().encode(TEXT)
    assert not small(edit=edit).bos.added


def test_tokens_that_only_other_files_name(small, kind):
    size = small(kind).size
    numbered = {
        size + 5: {"content": "<|far|>", "special": True, "lstrip": True, "rstrip": True},
        size + 2: {"content": "<think>", "special": False},
    }
    files = {
        "added_tokens.json": {"<|listed|>": size, "<plain>": size + 1},
        "special_tokens_map.json": {"additional_special_tokens": [{"content": "<|listed|>"}]},
    }
    tokenizer = small(kind, files, added_tokens_decoder=numbered)
    ids = tokenizer.encode("<think> <|far|> \n<plain><|listed|>")
    assert ids == [size + 2, size + 5, size + 1, size]
    assert tokenizer.size == size + 6
    assert tokenizer.decode(ids) == "<think><plain>"
    assert tokenizer.decode([size + 3, size + 4], control=True) == ""


def test_a_config_may_rename_a_reserved_token(small, kind):
    tokenizer = small(kind, added_tokens_decoder={END: {"content": "<|eot|>", "special": True}})
    assert tokenizer.encode("<|eot|><|end|>") == [END, END]


@pytest.mark.parametrize(("legacy", "piece"), [(None, b" "), (True, b" "), (False, b"\n")])
def test_sentencepiece_space_after_an_added_token(small, legacy, piece):
    tokenizer = small("sentencepiece", legacy=legacy)
    assert tokenizer.piece(tokenizer.encode("<|end|>\n")[1]) == piece
    assert tokenizer.piece(tokenizer.encode("\n")[0]) == b" "


@pytest.mark.parametrize("decoder", [None, decoders.WordPiece(), decoders.Metaspace()])
def test_other_decoders_and_gaps_in_the_ids(tmp_path, decoder):
    library = tokenizers.Tokenizer(models.WordLevel({"▁a": 0, "##b": 1, "c": 7}))
    library.pre_tokenizer, library.decoder = pre_tokenizers.WhitespaceSplit(), decoder
    library.save(str(tmp_path / "tokenizer.json"))
    tokenizer = read_tokenizer(tmp_path)
    assert (tokenizer.size, tokenizer.gaps) == (8, (range(2, 7),))
    assert tokenizer.decode([0, 1, 3, 7, 0]) == library.decode([0, 1, 3, 7, 0])


def test_finding_the_gaps_reads_no_whole_vocabulary(small, kind, monkeypatch):
    size = small(kind).size
    tokenizer = small(kind, added_tokens_decoder={size + 2: {"content": "<far>"}})
    vocabulary = tokenizer.parts.vocabulary
    monkeypatch.setattr(vocabulary, "spelling", Mock(wraps=vocabulary.spelling))
    assert tokenizer.gaps == (range(size, size + 2),)
    assert vocabulary.spelling.call_count <= 3


def test_the_stop_set_is_a_union(write):
    files = {
        "config.json": {"eos_token_id": 10},
        "generation_config.json": {"eos_token_id": [11, 2]},
    }
    tokenizer = read_tokenizer(write(files=files), stop_tokens=["<|start|>", np.int64(10)])
    assert tokenizer.stop_tokens == {EOS, START, END, 10, 11}
    assert tokenizer.stop_sources == {
        EOS: ("tokenizer_config.json", "generation_config.json"),
        START: ("stop_tokens",),
        END: ("chat template",),
        10: ("config.json", "stop_tokens"),
        11: ("generation_config.json",),
    }


def test_no_token_stops_by_its_name_or_number(small):
    files = {"config.json": {"eos_token_id": -1}}
    assert small(files=files, eos_token=None, chat_template=None).stop_tokens == set()


@pytest.mark.parametrize(
    ("turn", "expected"),
    [
        ("{{ m.content | trim }} \n<|end|><|start|>", {END}),
        ("<|start|>{{ m.content }}", set()),
        ("{{ m.content }} Over.<|end|>", set()),
        ("<|end|>", set()),
        ("{{ raise_exception('no') }}{{ m.content }}<|end|>", set()),
        ("{% broken %}", set()),
        ("{{ m.content }}{{ '<|end|>' if loop.last else '<|start|>' }}", {END}),
        ("{% if m.thinking %}{{ m.thinking }}<|end|>{% endif %}{{ m.content }}<|end|>", set()),
        ("{{ m.content.replace('</think>', '<|end|>') }}<|end|>", set()),
        ("{{ m.reasoning_content }}<|start|>{{ m.content }}<|end|>", {END}),
    ],
)
def test_the_stop_token_that_the_template_implies(small, turn, expected):
    tokenizer = small(chat_template="{% for m in messages %}" + turn + "{% endfor %}")
    assert tokenizer.stop_tokens == {EOS} | expected


@pytest.mark.parametrize("token", ["<|nothing|>", -1, 10**6, 1.0, True, None, "\ud800"])
def test_bad_tokens(write, kind, token):
    with pytest.raises(ValueError, match=r"not one token|not a token id|surrogate"):
        read_tokenizer(write(kind), stop_tokens=[token])
    with pytest.raises(ValueError, match="not a token id"):
        read_tokenizer(write(kind)).decode([token])


@pytest.mark.parametrize(("text", "cause"), [("a\udc80", "surrogate"), (b"a", "must be a string")])
def test_bad_prompts(small, text, cause):
    with pytest.raises(ValueError, match=cause):
        small().encode(text)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("tokenizer.json", "{", "not a tokenizer"),
        ("tokenizer.model", "version https://git-lfs", "not a SentencePiece model"),
        ("tokenizer.model", "", "not a SentencePiece model"),
        ("tokenizer_config.json", {"add_bos_token": "false"}, "true or false"),
        ("tokenizer_config.json", {"eos_token": 2}, "eos_token is 2"),
        ("tokenizer_config.json", {"added_tokens_decoder": {"x": {}}}, "should be an id"),
        ("tokenizer_config.json", {"chat_template": ["x"]}, '"name" and a "template"'),
        ("added_tokens.json", {"<x>": "3"}, "should be an id"),
        ("config.json", {"eos_token_id": "</s>"}, "an id or a list of ids"),
        ("config.json", {"eos_token_id": 32000}, "names 32000 as an EOS"),
    ],
)
def test_bad_files(write, name, content, cause):
    assert name in TOKENIZER_FILES
    with pytest.raises(CheckpointError, match=f"{name}.*{cause}"):
        read_tokenizer(write("sentencepiece", {name: content}))


def test_missing_files(tmp_path):
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({}))
    with pytest.raises(CheckpointError, match=r"neither a tokenizer\.json nor a tokenizer\.model"):
        read_tokenizer(tmp_path)
