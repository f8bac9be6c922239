"""Streaming text, against each library's own decoding."""

import random
import sys

import pytest
import sentencepiece
import tokenizers

from jaxgen.text import Detokenizer, read_tokenizer


def stream(tokenizer, ids, **options):
    detokenizer = Detokenizer(tokenizer, **options)
    return [*map(detokenizer.push, ids), detokenizer.flush()], detokenizer.stopped_by


def cut(text, stops):
    matches = [(text.find(s) + len(s), text.find(s), s) for s in stops if s in text]
    _, start, stop = min(matches, default=(0, len(text), None))
    return text[:start], stop


def test_pieces_join_to_the_decoding_cut_at_the_stop_string(write, kind):
    folder, rng = write(kind), random.Random(0)
    tokenizer = read_tokenizer(folder)
    if kind == "sentencepiece":
        decode = sentencepiece.SentencePieceProcessor(f"{folder}/tokenizer.model").decode
    else:
        decode = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json").decode
    runs = [
        tokenizer.encode(text) for text in ("a", "aab", "b", "Hello world.", "é🦜", "\n", "</s>")
    ]
    runs += [run[1:] for run in runs if tokenizer.piece(run[0]) == b" "]
    if kind == "byte_level":  # the other libraries replace invalid bytes in their own ways
        runs += [[token] for token in rng.sample(range(tokenizer.size), 10)]
    stopped = 0
    for _ in range(500):
        ids = [token for run in rng.choices(runs, k=rng.randint(0, 12)) for token in run]
        text = decode(ids)
        source = rng.choice([text.rstrip("\ufffd"), "aabaab🦜a b"]).replace("\ufffd", "") or "a"
        starts = rng.choices(range(len(source)), k=rng.randint(0, 3))
        stops = [source[start : start + rng.randint(1, 6)] for start in starts]
        pieces, stopped_by = stream(tokenizer, ids, stop=stops)
        assert tokenizer.decode(ids) == text
        assert ("".join(pieces), stopped_by) == cut(text, stops)
        stopped += stopped_by is not None
    assert 100 < stopped < 400


def test_any_tokens_stream_as_they_decode(small, kind):
    tokenizer, rng = small(kind), random.Random(1)
    for control in (False, True) * 50:
        ids = rng.choices([*range(tokenizer.size), *range(5)] * 2, k=20)
        pieces, _ = stream(tokenizer, ids, control=control)
        assert "".join(pieces) == tokenizer.decode(ids, control=control)


def test_text_continues_its_prompt_wherever_that_ends(small, kind):
    tokenizer = small(kind, add_bos_token=True)
    ids = tokenizer.encode("Hello world 🦜é")
    for end in range(len(ids)):
        pieces, _ = stream(tokenizer, ids[end:], after=ids[:end])
        assert tokenizer.decode(ids[:end]).rstrip("\ufffd") + "".join(pieces) == "Hello world 🦜é"


def test_only_what_is_undecided_is_held_back(small):
    tokenizer = small()
    assert stream(tokenizer, tokenizer.encode("🦜"))[0] == ["", "", "", "🦜", ""]
    assert stream(tokenizer, tokenizer.encode("🦜")[:2])[0] == ["", "", "\ufffd"]
    ids = [tokenizer.token_id(letter) for letter in "aaaca"]
    assert stream(tokenizer, ids, stop=["aab"]) == (["", "", "a", "aac", "", "a"], None)


def test_the_stop_string_that_completes_first_wins(small):
    tokenizer = small()
    for ids in ([tokenizer.token_id("Hello")], list(map(tokenizer.token_id, "Hello"))):
        pieces, stopped_by = stream(tokenizer, ids, stop=["Hello", "l", "el"])
        assert ("".join(pieces), stopped_by) == ("H", "el")


def test_more_stop_strings_add_no_python_calls(small):
    tokenizer = small()
    ids = tokenizer.encode("Hello world. " * 5)

    def calls(count):
        detokenizer, events = Detokenizer(tokenizer, stop=[f"o w{n}" for n in range(count)]), []
        sys.setprofile(lambda *event: events.append(event))
        try:
            list(map(detokenizer.push, ids))
        finally:
            sys.setprofile(None)
        return len(events)

    assert calls(256) < 2 * calls(1)


def test_a_match_before_min_tokens_is_ignored(small):
    tokenizer = small()
    detokenizer, a = Detokenizer(tokenizer, stop="aa"), tokenizer.token_id("a")
    assert [detokenizer.push(a, may_stop=False) for _ in range(2)] == ["", "a"]
    assert detokenizer.stopped_by is None
    assert (detokenizer.push(a), detokenizer.stopped_by, detokenizer.flush()) == ("", "aa", "")


def test_the_prompt_is_not_searched_and_empty_stop_strings_are_refused(small):
    tokenizer = small()
    a, b = map(tokenizer.token_id, "ab")
    assert stream(tokenizer, [b], after=[a], stop=["ab"]) == (["b", ""], None)
    with pytest.raises(ValueError, match="cannot be empty"):
        Detokenizer(tokenizer, stop=[""])
