"""Which tokens are learnt, whatever the chat template."""

import itertools

import checkpoints
import numpy as np
import pytest

import jaxgen
from jaxgen.tuning.examples import batches

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Two?"},
    {"role": "assistant", "content": "<think>Hm.</think>Yes</s>"},
    {"role": "user", "content": "Two?"},
    {"role": "assistant", "content": "No."},
]
FIRST, SECOND = CHAT[2]["content"], CHAT[4]["content"]
TURNS = "{% for m in messages %}<|{{ 'assistant' if m.role == 'assistant' else 'user' }}|>"
ASK = "{% if add_generation_prompt %}<|assistant|>{% endif %}"


def learnt(tokenizer, example):
    """Each run of the mask, as text."""
    runs = itertools.groupby(zip(*example, strict=True), key=lambda pair: pair[1])
    return [tokenizer.decode([t for t, _ in run], control=True) for on, run in runs if on]


@pytest.fixture
def with_template(tiny_folder):
    return lambda template: jaxgen.load_tokenizer(tiny_folder, chat_template=template)


@pytest.mark.parametrize(
    ("template", "replies"),
    [
        pytest.param(checkpoints.TEMPLATE, [[FIRST, SECOND]], id="plain"),
        pytest.param(
            TURNS + "{{ m.content }}<|end|>\n{% endfor %}" + ASK, [[FIRST, SECOND]], id="newline"
        ),
        pytest.param(
            TURNS + "{{ m.content }}<|end|>{% endfor %}<|assistant|>",
            [[FIRST, SECOND]],
            id="always asks",
        ),
        pytest.param(
            TURNS + "{{ m.content if loop.last else m.content.split('</think>')[-1] }}<|end|>"
            "{% endfor %}" + ASK,
            [[FIRST], [SECOND]],
            id="drops earlier reasoning",
        ),
        pytest.param(
            TURNS + "{% if loop.last and m.role == 'user' %}{{ messages[0].content }}{% endif %}"
            "{% if m.role != 'system' %}{{ m.content }}{% endif %}<|end|>{% endfor %}" + ASK,
            [[FIRST], [SECOND]],
            id="moves the system message",
        ),
    ],
)
def test_each_reply_is_learnt_after_the_prompt_that_chat_gives(with_template, template, replies):
    tokenizer = with_template(template)
    examples = jaxgen.chat_examples(tokenizer, CHAT)
    assert [learnt(tokenizer, it) for it in examples] == [
        [reply + "<|end|>" for reply in own] for own in replies
    ]
    for example, index in (examples[0], 2), (examples[-1], 4):
        prompt = tokenizer.encode_chat(CHAT[:index])
        assert example.tokens[: len(prompt)] == prompt
        assert example.mask[len(prompt) - 1 : len(prompt) + 1] == [False, True]
        assert checkpoints.EOS not in example.tokens


def test_a_prompt_that_opens_the_reply_otherwise(with_template):
    asking = "{% if add_generation_prompt %}<|assistant|>(thinking){% endif %}"
    tokenizer = with_template(TURNS + "{{ m.content }}<|end|>{% endfor %}" + asking)
    (example,) = jaxgen.chat_examples(tokenizer, CHAT[3:])
    assert learnt(tokenizer, example) == ["No.<|end|>"]
    assert "thinking" not in tokenizer.decode(example.tokens)


def test_a_token_that_spans_the_join_is_learnt(with_template):
    tokenizer = with_template(
        "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    (example,) = jaxgen.chat_examples(tokenizer, [CHAT[1], {"role": "assistant", "content": "ax"}])
    assert learnt(tokenizer, example) == [" ax</s>"]


def test_tool_calls(with_template):
    chat = [CHAT[1], {"role": "assistant", "tool_calls": [{"name": "add"}]}]
    chat += [{"role": "tool", "content": "2"}, CHAT[4]]
    calls = "{{ m.content }}{% for it in m.tool_calls or [] %}{{ it.name }}(){% endfor %}<|end|>"
    tokenizer = with_template(TURNS + calls + "{% endfor %}" + ASK)
    (example,) = jaxgen.chat_examples(tokenizer, chat)
    assert learnt(tokenizer, example) == ["add()<|end|>", "No.<|end|>"]
    with pytest.raises(ValueError, match="ignores tool_calls"):
        jaxgen.chat_examples(with_template(checkpoints.TEMPLATE), chat)


@pytest.mark.parametrize(
    ("name", "end"),
    [
        ("mistral-v0.2", "</s>"),
        ("phi-3-early", "<|end|>"),
        ("phi-3-later", "<|end|>"),
        ("yi-6b-chat", "<|im_end|>"),
    ],
)
def test_published_templates(published, name, end):
    tokenizer, chat = jaxgen.load_tokenizer(published / name), [CHAT[1], CHAT[4]] * 2
    (example,) = jaxgen.chat_examples(tokenizer, chat)
    assert learnt(tokenizer, example) == ["No." + end] * 2
    prompt = tokenizer.encode_chat(chat[:3])
    assert example.tokens[: len(prompt)] == prompt


def test_each_epoch_packs_every_example_once():
    examples = [jaxgen.Example([n] * n, [True] * n) for n in range(2, 12)]
    seen, drawn = [], list(itertools.islice(batches(examples, 20, seed=0), 12))
    for tokens, mask, lengths in drawn:
        live = lengths[lengths > 0]
        np.testing.assert_array_equal(tokens[: live.sum()], np.repeat(live, live))
        assert mask.sum() == live.sum() - len(live)
        seen += live.tolist()
    assert sorted(seen[:10]) == sorted(seen[10:20]) == list(range(2, 12))
    assert seen[:10] != seen[10:20]
    np.testing.assert_equal(next(batches(examples, 20, seed=0, skip=7)), drawn[7])
