"""Tokenizers from GGUF metadata, against the files that they were converted from."""

import json

import checkpoints
import gguf_files
import numpy as np
import pytest
import tokenizers
from sentencepiece import SentencePieceProcessor

import jaxgen
from jaxgen.text import read_tokenizer, write_tokenizer

TEXTS = ["Hello world", "  two  spaces\n\n\tcafé 🦜 第一章 1234", "a</s> b<s>", " ", ""]


def user(content):
    return [{"role": "user", "content": content}]


def prefixed(**keys):
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


@pytest.fixture
def load(tmp_path):
    def load(metadata, **options):
        return jaxgen.load_tokenizer(gguf_files.write(tmp_path / "x.gguf", metadata), **options)

    return load


@pytest.fixture
def bpe():
    return gguf_files.byte_level_keys()


@pytest.fixture
def spm(vocabularies):
    library = SentencePieceProcessor(model_proto=vocabularies["sentencepiece"][1])
    return gguf_files.sentencepiece_keys(library)


def appended(metadata, *tokens):
    """With these pairs of a spelling and a type at the end of the vocabulary."""
    spellings, kinds = zip(*tokens, strict=True)
    extra = prefixed(tokens=spellings, token_type=kinds, scores=[-1000.0] * len(tokens))
    return metadata | {key: [*metadata[key], *it] for key, it in extra.items() if key in metadata}


@pytest.fixture(scope="module")
def vocab_file(published):
    return lambda name: published.parent / "gguf-vocab" / f"ggml-vocab-{name}.gguf"


@pytest.mark.parametrize("name", ["gpt-2", "phi-3", "starcoder"])
def test_listed_ids(vocab_file, name):
    path, tokenizer = vocab_file(name), jaxgen.load_tokenizer(vocab_file(name))
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(lines) > 40
    for text, line in zip(texts[:-1], lines, strict=True):
        ids = list(map(int, line.split()))
        assert (tokenizer.encode(text, add_bos=False), tokenizer.decode(ids)) == (ids, text)


def test_phi3(vocab_file, published):
    ours, original = map(jaxgen.load_tokenizer, (vocab_file("phi-3"), published / "phi-3-later"))
    assert (ours.stop_tokens, ours.size) == ({32000, 32007}, 32011)
    assert ours.stop_sources[32007] == ("chat template",)
    for content in ("Name a color.", "a<|end|> b</s> c"):
        assert ours.encode_chat(user(content)) == [1, *original.encode_chat(user(content))]


@pytest.fixture(scope="module")
def yi(published):
    folder = published / "yi-6b-chat"
    keys = gguf_files.sentencepiece_keys(SentencePieceProcessor(str(folder / "tokenizer.model")))
    settings = json.loads((folder / "tokenizer_config.json").read_bytes())
    return keys | {"tokenizer.chat_template": settings["chat_template"]}


def test_yi_without_the_key_gets_no_bos(load, yi, published, caplog):
    tokenizer, original = load(yi), read_tokenizer(published / "yi-6b-chat")
    assert tokenizer.encode("第一章\uff1a") == [1913, 60457, 106]
    assert tokenizer.encode("Hello world") == [25102, 1504]
    assert (tokenizer.stop_tokens, caplog.messages) == ({2, 7}, [])
    assert tokenizer.encode_chat(user("a<|im_end|>b")).count(7) == 1
    for text in (TEXTS[1], "<h1>to the top</h1><fim_prefix>"):
        assert tokenizer.encode_chat(user(text)) == original.encode_chat(user(text))
    assert load(yi | prefixed(add_bos_token=True)).encode("Hello") == [1, 25102]


@pytest.mark.slow
def test_yi_gets_no_bos_in_generation_or_perplexity(yi, tmp_path):
    metadata, tensors = gguf_files.converted("llama")
    table = np.float16(np.random.default_rng(0).normal(size=(64000, 64)))
    tensors |= {"token_embd.weight": table, "output.weight": None}
    metadata = {key: it for key, it in metadata.items() if not key.startswith("tokenizer")}
    lm = jaxgen.load(gguf_files.write(tmp_path / "yi.gguf", metadata | yi, tensors))
    assert lm.generate("Hello world", max_tokens=1).prompt_tokens == [25102, 1504]
    default, without, with_bos = (
        jaxgen.perplexity(lm, "Hello world, and so on. " * 8, context=16, add_bos=add).perplexity
        for add in (None, False, True)
    )
    assert default == without != with_bos


@pytest.mark.parametrize("scores", ["its own", "all alike"])
def test_mistral(load, published, scores):
    folder = published / "mistral-v0.2"
    keys = gguf_files.sentencepiece_keys(SentencePieceProcessor(str(folder / "tokenizer.model")))
    if scores == "all alike":  # as the converter writes them when it has only a tokenizer.json
        keys |= prefixed(scores=[-1000.0] * 32000)
    ours, original = load(keys), read_tokenizer(folder)
    prose = (published.parent / "text" / "wikitext-2-test.txt").read_text("utf-8")[:20000]
    for text in (*TEXTS, prose, "<s>[INST] Hi [/INST]"):
        assert ours.encode(text) == original.encode(text)


def test_sentencepiece_is_rebuilt_as_it_was(load, spm, small):
    ours, original = (
        load(spm),
        small("sentencepiece", add_bos_token=True, additional_special_tokens=["<|end|>"]),
    )
    for text in TEXTS:
        assert ours.encode(text) == original.encode(text)
    assert [*map(ours.piece, range(ours.size))] == [*map(original.piece, range(original.size))]


def test_spaces_before_text(load, spm):
    def spelled(**keys):
        tokenizer = load(spm | prefixed(add_bos_token=False, **keys))
        return "".join(map(tokenizer.spelling, tokenizer.encode("a</s>b")))

    assert spelled() == "▁a</s>▁b"
    assert spelled(add_space_prefix=False) == "a</s>b"
    assert spelled(**{"metaspace.prepend_scheme": "first"}) == "▁a</s>b"


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("gpt-2", "I|'|M| McCoy|'s| 1234|!/|\n|e|\u0301"),
        ("smollm", "I|'|M| McCoy|'s| |1|2|3|4|!/|\n|e|\u0301"),
        ("llama-bpe", "I|'M| McCoy|'s| |123|4|!/\n|e|\u0301"),
        ("qwen2", "I|'M| McCoy|'s| |1|2|3|4|!/\n|é"),
        ("tekken", "I|'M| Mc|Coy|'s| |1|2|3|4|!/\n|e\u0301"),
        ("gpt-4o", "I'M| Mc|Coy's| |123|4|!/\n|e\u0301"),
    ],
)
def test_pre_tokenizers(load, bpe, name, words):
    tokenizer = load(bpe | prefixed(pre=name))
    library = tokenizers.Tokenizer.from_buffer(tokenizer.parts.vocabulary.content)
    text = "I'M McCoy's 1234!/\ne\u0301"
    text = library.normalizer.normalize_str(text) if library.normalizer else text
    spans = [span for _, span in library.pre_tokenizer.pre_tokenize_str(text)]
    assert "|".join(text[start:end] for start, end in spans) == words


@pytest.mark.parametrize(
    ("kind", "pre", "added"),
    [("spm", None, True), ("bpe", "qwen2", False), ("bpe", "llama3", True)],
)
def test_the_default_bos_is_announced_once(request, load, caplog, kind, pre, added):
    keys = request.getfixturevalue(kind) | prefixed(pre=pre, add_bos_token=None)
    tokenizer = load(keys)
    assert [len(tokenizer.encode("")) for _ in range(2)] == [added] * 2
    for stated in (False, True):
        assert load(keys | prefixed(add_bos_token=stated)).bos.added == stated
        assert load(keys, add_bos=stated).bos.added == stated
    (line,) = caplog.messages
    assert f"it gets {'one' if added else 'none'}" in line
    assert "add_bos" in line


@pytest.mark.parametrize(("pre", "whole"), [("smaug-bpe", True), ("qwen2", False)])
def test_a_word_that_no_merge_makes(load, bpe, pre, whole):
    keys = appended(bpe, ("xyz", 1)) | prefixed(pre=pre, add_bos_token=False)
    assert (len(load(keys).encode("xyz")) == 1) == whole


def test_the_stop_set(load, bpe):
    keys = appended(bpe, ("<|im_end|>", 3), ("<|eot_id|>", 3)) | prefixed(
        eot_token_id=7, eom_token_id=9
    )
    assert load(keys, stop_tokens=["<|user|>"]).stop_sources == {
        checkpoints.EOS: ("tokenizer.ggml.eos_token_id",),
        checkpoints.END: ("chat template",),
        checkpoints.USER: ("stop_tokens",),
        7: ("tokenizer.ggml.eot_token_id",),
        9: ("tokenizer.ggml.eom_token_id",),
    }


@pytest.mark.parametrize("kind", ["spm", "bpe"])
def test_types_of_token_and_saving(request, load, kind, tmp_path):
    keys = request.getfixturevalue(kind) | prefixed(add_bos_token=False)
    keys["tokenizer.chat_template"] = "{{ messages[-1].content }}<|stop|>"
    n = len(keys["tokenizer.ggml.tokens"])
    fillers = [
        (f"[PAD{n + 3}]", 5),
        (f"[PAD{n + 4}]", 4),
        (f"[PAD{n + 5}]", 2),
        ("<dummy00001>", 4),
    ]
    ours = load(appended(keys, ("<think>", 4), (f"[PAD{n + 1}]", 5), ("<|stop|>", 3), *fillers))
    write_tokenizer(ours, tmp_path)
    for tokenizer in (ours, read_tokenizer(tmp_path)):
        assert (tokenizer.size, tokenizer.gaps) == (n + 3, (range(n + 1, n + 2),))
        assert tokenizer.encode("<think><|stop|>") == [n, n + 2]
        assert tokenizer.decode([n, n + 1, n + 2]) == "<think>"
        assert n + 1 not in tokenizer.encode(f"[PAD{n + 1}]")
        ids = tokenizer.encode_chat(user("<think><|stop|>"))
        assert (ids.count(n), ids.count(n + 2), n + 2 in tokenizer.stop_tokens) == (1, 1, True)


@pytest.mark.parametrize("kind", ["spm", "bpe"])
@pytest.mark.parametrize("stated", [1, 4], ids=["ordinary", "user-defined"])
def test_a_mistyped_end_of_turn_still_stops(request, load, kind, stated):
    keys = appended(request.getfixturevalue(kind), ("<end_of_turn>", stated))
    keys["tokenizer.chat_template"] = "{{ messages[-1].content }}<end_of_turn>"
    tokenizer, end = load(keys), len(keys["tokenizer.ggml.tokens"]) - 1
    assert end in tokenizer.stop_tokens
    assert tokenizer.encode_chat(user("a<end_of_turn>b")).count(end) == 1


def test_a_filler_among_sentencepieces(load, spm):
    tokenizer = load(appended(spm, ("[PAD400]", 5), ("🦜", 1)))
    assert tokenizer.gaps == (range(400, 401),)
    assert tokenizer.decode([400, *tokenizer.encode("🦜")]) == "🦜"


def test_named_templates(load, bpe):
    named = {"tokenizer.chat_templates": ["tool_use"]}
    named["tokenizer.chat_template.tool_use"] = "{{ tools | length }}{{ messages[0].content }}"
    tokenizer = load(bpe | named)
    assert tokenizer.decode(tokenizer.encode_chat(user("a"), tools=[{}])) == "1a"
    assert tokenizer.encode_chat(user("ab")) == [3, checkpoints.AB, 2, 4]
    assert not load(bpe | {"tokenizer.chat_template": None}).has_chat_template


def test_fillers_are_never_drawn(bpe, tmp_path):
    metadata, tensors = gguf_files.converted("llama")
    tensors = {name: np.zeros_like(tensor) for name, tensor in tensors.items()}
    head = np.zeros((272, 64), np.float32)
    head[checkpoints.AB], head[[268, 269, 271]] = 1, 2
    ones = {"token_embd.weight": np.ones_like(head), "output_norm.weight": np.ones_like(head[0])}
    metadata |= appended(bpe, ("[PAD268]", 5), ("[PAD269]", 5), ("<x>", 3), ("[PAD271]", 5))
    path = gguf_files.write(tmp_path / "x.gguf", metadata, tensors | ones | {"output.weight": head})
    lm = jaxgen.load(path, dtype="float32")
    assert lm.generate("a", temperature=1, max_tokens=3).text == "ababab"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"pre": "chameleon"}, "has the pre-tokenizer 'chameleon', and a guess"),
        ({"pre": "default"}, "has the pre-tokenizer 'default'"),
        ({"pre": None}, "names no pre-tokenizer"),
        ({"model": "bert"}, "of the kind 'bert'"),
        ({"model": "llama"}, r"tokenizer\.ggml\.scores is missing"),
        ({"tokens": ["a", "a"]}, "tokens repeat 'a'"),
        ({"tokens": [1, 2]}, "tokens should hold values of type str"),
        ({"token_type": [1]}, "token_type should have 268 entries, not 1"),
        ({"token_type": [-7] * 268}, "a token has the unknown type -7"),
        ({"merges": ["no such"]}, "The vocabulary in .* is not a tokenizer"),
        ({"eos_token_id": 268}, "eos_token_id is 268, but there are 268 tokens"),
        ({"add_bos_token": 1}, "add_bos_token should be of type bool"),
    ],
)
def test_refusals(load, bpe, keys, message):
    with pytest.raises(jaxgen.CheckpointError, match=message):
        load(bpe | prefixed(**keys))
