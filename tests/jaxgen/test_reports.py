"""The five faults that users of other engines reported, end to end on the real tokenizers."""

import jax
import numpy as np
import pytest

import jaxgen

QUESTION = [{"role": "user", "content": "Name a color."}]


def chain(*tokens):
    """A table in which any prompt is followed by these tokens."""
    return {last: {token: 5} for last, token in zip([None, *tokens], tokens, strict=False)}


def replies(lm, **fields):
    """The text through `chat`, `stream` and the pure loop, which must agree."""
    done, prompt = lm.chat(QUESTION, max_tokens=8, **fields), lm.tokenizer.encode_chat(QUESTION)
    assert "".join(p.text for p in lm.stream(QUESTION, max_tokens=8, **fields)) == done.text
    operands = np.array([prompt]), np.array([len(prompt)]), lm.settings(**fields), jax.random.key(0)
    pure = jaxgen.generate(lm.model, *operands, max_tokens=8)
    assert pure.tokens[pure.mask].tolist() == [*done.tokens, done.stop_reason]
    return done


@pytest.fixture
def phi3(table, published):
    blue, period, end, more = 10924, 29889, 32007, 3115
    options = {"tokenizer": published / "phi-3-early", "vocab_size": 32064, "eos_token_id": 32000}
    entries = chain(blue, period, end, more) | {more: {more: 5}}
    entries[blue][32063] = 9  # a padding row of the head
    return table(entries, **options)


def test_a_zero_frequency_penalty_does_not_empty_the_reply(phi3):
    assert replies(phi3, frequency_penalty=0).text == "Blue."
    with pytest.raises(ValueError, match="1 is neutral"):
        phi3.chat(QUESTION, repetition_penalty=0)


def test_phi3_stops_at_the_end_of_its_turn(phi3):
    assert phi3.tokenizer.stop_tokens == {32000, 32007}
    assert replies(phi3).stop_reason == 32007


def test_a_zero_presence_penalty_does_not_run_words_together(table, published):
    a, spaced, unspaced, eos = 330, 3181, 3456, 2  # "▁A", "▁color" (in the prompt), "color"
    entries = chain(a, spaced, eos) | {unspaced: {eos: 5}}
    entries[a][unspaced] = 4
    lm = table(entries, tokenizer=published / "mistral-v0.2", vocab_size=32000, eos_token_id=2)
    assert replies(lm, presence_penalty=0).text == "A color"
    assert replies(lm, presence_penalty=0, repetition_penalty=1.1).text == "A color"
    assert replies(lm, presence_penalty=0, repetition_penalty=2).text == "Acolor"


@pytest.mark.parametrize(
    ("name", "vocab_size", "hello", "stop"),
    [("mistral-v0.2", 32000, 22557, 2), ("yi-6b-chat", 64000, 25102, 7)],
)
def test_the_stopping_token_never_shows(table, published, name, vocab_size, hello, stop):
    options = {"tokenizer": published / name, "vocab_size": vocab_size, "eos_token_id": 2}
    done = replies(table(chain(hello, stop), **options), show_control_tokens=True)
    assert (done.text, done.tokens, done.stop_reason) == ("Hello", [hello], stop)


def test_yi_gets_no_bos(table, published):
    options = {"tokenizer": published / "yi-6b-chat", "vocab_size": 64000, "eos_token_id": 2}
    lm = table(chain(2), **options)
    assert lm.generate("第一章\N{FULLWIDTH COLON}").prompt_tokens == [1913, 60457, 106]
    assert len(lm.logits("Hello world")) == 2
