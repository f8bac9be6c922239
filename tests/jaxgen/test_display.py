import json
import pickle
import re
import sys
from dataclasses import asdict
from xml.etree import ElementTree

import numpy as np
import pytest
from checkpoints import ASSISTANT, END, STOP_AND_BLANK_LINE, token

import jaxgen
from jaxgen import Sampling

A, B, C, D, X = map(token, "abcdx")
P = {A: np.log(0.5), B: np.log(0.3), C: np.log(0.15), D: np.log(0.05)}
HOSTILE = '<img src=x onerror="go()">&\x1b]0;title\x07\r\x9b\u202e'


def spans(completion):
    """Each one's text, shade and hint."""
    found = ElementTree.fromstring(completion._repr_html_()).iter("span")
    return [(it.text, it.get("style"), it.get("title")) for it in found if it.text]


def text_of(thing):
    return " ".join(ElementTree.fromstring(thing._repr_html_()).itertext())


def test_tokens_are_shaded_by_probability_with_alternatives_on_hover(table):
    lm = table({None: P, A: {B: 0}, B: {END: 0}})
    completion = lm.generate("x", logprobs=2)
    (first, shade, hint), (second, no_shade, _) = spans(completion)
    assert (first, second, hint.split()) == ("a", "b", ["50.0%", "'a'", "<", "30.0%", "'b'"])
    assert shade.endswith(",0.07)")
    assert no_shade is None or no_shade.endswith(",0.00)")
    assert f"2 tokens, stopped at token {END}, '<|end|>'" in text_of(completion)
    assert "stopped at the string 'b'" in text_of(lm.generate("x", stop="b"))
    assert "1 token, cut off by max_tokens" in text_of(lm.generate("x", max_tokens=1))
    assert "no room left in the context" in text_of(lm.generate("x" * 511))
    assert pickle.loads(pickle.dumps(completion)) == completion
    assert json.loads(json.dumps(asdict(completion)))["text"] == "ab"


def test_the_spans_join_to_the_text(table, tiny):
    first, second = tiny.tokenizer.encode("é")
    chain = X, first, second, ASSISTANT, A, STOP_AND_BLANK_LINE, B
    lm = table({None: {END: 0}} | {chain[i]: {chain[i + 1]: 0} for i in range(6)})
    for stop, texts in {"b": "é|a|.\n\n", "\n": "é|a|.", "\nb": "é|a|.\n"}.items():
        found = spans(lm.generate("x", stop=stop, logprobs=0))
        assert [text for text, _, _ in found] == texts.split("|")
        assert found[0][2].split() == ["100.0%", r"b'\xc3'", "<", "100.0%", r"b'\xa9'", "<"]


@pytest.mark.parametrize("logprobs", [None, 1])
def test_model_text_is_escaped(tiny, capsys, monkeypatch, logprobs):
    completion = tiny.generate("x", choices=[HOSTILE], logprobs=logprobs)
    assert completion.text == HOSTILE
    safe = r'<img src=x onerror="go()">&\x1b]0;title\x07\r\x9b\u202e'
    assert "".join(text for text, _, _ in spans(completion)) == safe

    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.delenv("NO_COLOR", raising=False)
    others = Sampling(stop=HOSTILE), tiny.explain(completion, 28)
    jaxgen.show([completion], *others)
    out = capsys.readouterr().out
    uncolored = re.sub(r"\x1b\[[\d;]+m", "", out)
    assert out != uncolored
    assert safe in uncolored
    assert uncolored.replace("\n", "").isprintable()
    for thing in completion, *others:
        assert not ElementTree.fromstring(thing._repr_html_()).findall(".//img")


def test_a_model_and_a_sampling(tiny_int4, capsys):
    for fact in ("llama", "2 of width 64", "int4", "1 '</s>', 2 '<|end|>'", "512 tokens"):
        assert fact in text_of(tiny_int4)
    jaxgen.show(Sampling(top_k=3, top_p=1))
    assert re.match(
        r"Sampling\n  top_k  3  Keeps .*\nNeutral: top_p\. Other", capsys.readouterr().out
    )
    with pytest.raises(ValueError, match="show takes an LM"):
        jaxgen.show("text")


def test_each_rule_in_turn(table):
    lm, rules = table({None: P}), {"temperature": 0.5, "top_k": 3, "top_p": 0.8, "min_p": 0.9}
    completion = lm.generate("d", max_tokens=3)
    assert completion.text == "aaa"
    penalties = {"repetition_penalty": 2, "frequency_penalty": np.log(2), "presence_penalty": -1}
    explained = lm.explain(completion, 2, logit_bias={C: np.log(1.5)}, **penalties, **rules)

    after_penalties = np.array([0.25 / 4 * np.e, 0.3, 0.225, 0.0025])
    weights = {
        "model": [0.5, 0.3, 0.15, 0.05],
        "logit_bias": [0.5, 0.3, 0.225, 0.05],
        "repetition_penalty 2": [0.25, 0.3, 0.225, 0.0025],
        "frequency_penalty 0.693147": [0.25 / 4, 0.3, 0.225, 0.0025],
        "presence_penalty -1": after_penalties,
        "temperature 0.5": after_penalties**2,
        "top_k 3": after_penalties**2 * [1, 1, 1, 0],
        "top_p 0.8": after_penalties**2 * [0, 1, 1, 0],
        "min_p 0.9": [0, 1, 0, 0],
    }
    assert list(explained.probabilities) == list(weights)
    for rule, wanted in weights.items():
        found = [explained.probabilities[rule][token] for token in P]
        np.testing.assert_allclose(found, wanted / np.sum(wanted), atol=1e-5, err_msg=rule)
    assert list(explained.remaining.values())[-3:] == [3, 2, 1]
    assert re.search(r"'b' +30\.0% +27\.9% .* 100\.0%\n", repr(explained))


def test_the_steps_of_a_completion(table):
    def no_b(logits, _):
        return logits.at[:, B].set(-np.inf)

    lm = table({None: P | {END: 1}})
    completion = lm.generate("x", regex="[b-d]*", min_tokens=1, processor=no_b)
    first, last = (lm.explain(completion, step, processor=no_b) for step in (0, -1))
    assert (first.drawn, last.step, last.drawn) == (C, 1, END)
    assert list(first.remaining.items())[1:] == [
        ("regex", 5),
        ("min_tokens 1", 3),
        ("processor", 2),
        ("temperature 0", 1),
    ]
    assert first.probabilities["temperature 0"][C] == last.probabilities["temperature 0"][END] == 1
    with pytest.raises(ValueError, match="step must be a whole number from -2 to 1"):
        lm.explain(completion, 2)
    with pytest.raises(ValueError, match="Generate one first"):
        lm.explain("x")
