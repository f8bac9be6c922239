"""Replies, through the official client, against the library and the client's own types."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import checkpoints
import jax
import jsonschema
import openai
import pydantic
import pytest
from openai.types import Completion, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.chat.completion_create_params import CompletionCreateParamsBase
from openai.types.shared import ErrorObject
from serving import streamed_text, user

from jaxgen import Sampling, load_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on raw prompts
on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="a promise of the CPU kernels")

HI = user("Hi")
PET = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "legs": {"enum": [0, 2, 4]}},
    "required": ["name", "legs"],
    "additionalProperties": False,
}


def chat(client, messages=HI, **body):
    return client.chat.completions.create(model="any", messages=messages, extra_body=body)


def chunks(client, messages=HI, **body):
    create = client.chat.completions.create
    return list(create(model="any", messages=messages, stream=True, extra_body=body))


def text(client, messages=HI, **body):
    return chat(client, messages, **body).choices[0].message.content


@on_cpu
def test_a_seed_gives_one_reply_streamed_whole_in_a_crowd_and_from_the_library(client, tiny_int4):
    def asked(seed):
        return {"messages": user(f"Question {seed}"), "seed": seed, "max_tokens": 40 + seed}

    def either_way(seed):
        if seed % 2:
            return streamed_text(chunks(client, **asked(seed)))
        return text(client, **asked(seed))

    expected = [tiny_int4.chat(**asked(seed)).text for seed in range(16)]
    assert len(set(expected)) == 16
    assert [text(client, **asked(seed)) for seed in range(3)] == expected[:3]
    assert [streamed_text(chunks(client, **asked(seed))) for seed in range(3)] == expected[:3]
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(either_way, range(16))) == expected


@pytest.mark.parametrize(
    ("body", "fields"),
    [
        ({"temperature": 0}, {}),
        ({"top_k": 2}, {}),
        ({"top_p": 0.3}, {}),
        ({"min_p": 0.6}, {}),
        ({"repetition_penalty": 0.5}, {}),
        ({"frequency_penalty": -2}, {}),
        ({"presence_penalty": -2}, {}),
        ({"logit_bias": {"50": 100}}, {"logit_bias": {50: 100}}),
        ({"stop": ["", *"abcdefghijklmnop"]}, {"stop": list("abcdefghijklmnop")}),
        ({"stop_token_ids": list(range(70, 102))}, {"stop_tokens": range(70, 102)}),
        ({"max_completion_tokens": 3}, {"max_tokens": 3}),
        ({"seed": -2}, {"seed": 2**64 - 2}),
        ({"regex": "[a-c]{5}"}, {}),
    ],
    ids=lambda value: next(iter(value), ""),
)
def test_each_parameter_is_applied(client, tiny_int4, body, fields):
    base = {"seed": 1, "max_tokens": 60, "ignore_eos": True}
    expected = tiny_int4.chat(HI, **base | (fields or body)).text
    assert text(client, **base | body) == expected != tiny_int4.chat(HI, **base).text


def test_endings_and_usage(client, tiny_int4):
    eager = {"logit_bias": {checkpoints.END: 100}, "show_control_tokens": True, "seed": 3}
    reply = chat(client, min_tokens=4, **eager)
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("stop", 4)
    assert reply.usage.total_tokens == len(tiny_int4.tokenizer.encode_chat(HI)) + 4
    streamed = chunks(client, min_tokens=4, logprobs=True, **eager)
    assert not any("<|end|>" in one.to_json() for one in [reply, *streamed])

    unbounded = chat(client, ignore_eos=True)
    assert (unbounded.choices[0].finish_reason, unbounded.usage.total_tokens) == ("length", 512)
    raw = client.completions.create(model="", prompt="a", extra_body={"ignore_eos": True})
    assert raw.usage.completion_tokens == 16


def test_defaults_are_the_checkpoints_and_then_the_protocols(client, serve):
    assert len({text(client, max_tokens=9, ignore_eos=True, seed=seed) for seed in (-1, None)}) == 2
    first = chat(client, max_tokens=9).choices[0]
    assert text(client, max_tokens=9, seed=first.seed, temperature=1) == first.message.content
    greedy = serve(recommended=Sampling(temperature=0))
    assert text(greedy, max_tokens=9, seed=5) == text(client, max_tokens=9, temperature=0)


def test_forms_that_mean_the_same(client):
    plain = [{"role": "system", "content": "Be brief."}, *HI]
    parts = [{"type": "text", "text": "H"}, {"type": "text", "text": "i"}]
    other = [{"role": "developer", "content": "Be brief.", "name": None}, *user(parts)]
    nulls = dict.fromkeys(
        {*CompletionCreateParamsBase.__annotations__, "top_k", "x"} - {"messages"}
    )
    idle = {"tools": [], "tool_choice": "none", "user": "u", "store": False, "logprobs": False}
    idle |= {"response_format": {"type": "text"}, "stop": [], "n": 1, "top_logprobs": 0}
    base = {"seed": 0, "max_tokens": 20}
    expected = text(client, plain, **base)
    assert text(client, other, **nulls | base) == text(client, plain, **idle | base) == expected


def test_flags_for_the_turn_must_agree_with_the_last_message(client, tiny_int4):
    begun, base = [*HI, {"role": "assistant", "content": "Oh"}], {"seed": 0, "max_tokens": 9}
    for messages, continues in (HI, False), (begun, True):
        flags = {"continue_final_message": continues, "add_generation_prompt": not continues}
        assert text(client, messages, **flags, **base) == tiny_int4.chat(messages, **base).text
        for param, value in flags.items():
            with pytest.raises(openai.BadRequestError, match=f"{param} can only be"):
                chat(client, messages, **{param: not value})


def test_template_arguments_and_the_developer_role(tiny_folder, serve):
    template = "{% for m in messages %}{{ m.role }}{{ m.content }}{% endfor %}{{ more }}"
    client = serve(tokenizer=load_tokenizer(tiny_folder, chat_template=template))
    messages, more = [{"role": "developer", "content": "x"}], {"more": "123"}
    reply = chat(client, messages, max_tokens=1, chat_template_kwargs=more)
    assert reply.usage.prompt_tokens == len("systemx123")


def test_choices_and_logprobs_whole_and_streamed(client, tiny_int4):
    asked = {"n": 3, "seed": 7, "max_tokens": 30, "logprobs": True, "top_logprobs": 2}
    expected = tiny_int4.chat([HI] * 3, seed=7, max_tokens=30, logprobs=2)
    reply = ChatCompletion.model_validate(chat(client, **asked).to_dict(), strict=True)
    streamed = chunks(client, **asked, stream_options={"include_usage": True})
    *body, last = (ChatCompletionChunk.model_validate(c.to_dict(), strict=True) for c in streamed)
    assert (last.choices, last.usage) == ([], reply.usage)
    assert reply.usage.completion_tokens == sum(len(done.tokens) for done in expected)
    assert {(chunk.id, chunk.model, chunk.usage) for chunk in body} == {(last.id, "tiny", None)}

    for index, (choice, done) in enumerate(zip(reply.choices, expected, strict=True)):
        assert choice.message.content == streamed_text(body, index) == done.text
        own = [c for chunk in body for c in chunk.choices if c.index == index]
        assert [c.delta.role for c in own] == ["assistant"] + [None] * (len(own) - 1)
        assert [c.finish_reason for c in own] == [None] * (len(own) - 1) + [done.finish_reason]
        entries = choice.logprobs.content
        assert [entry for c in own for entry in c.logprobs.content] == entries
        for entry, truth in zip(entries, done.logprobs, strict=True):
            assert bytes(entry.bytes) == tiny_int4.tokenizer.piece(truth.token, control=True)
            given = [entry.logprob, *(top.logprob for top in entry.top_logprobs)]
            assert given == pytest.approx([truth.logprob, *truth.top.values()], abs=1e-4)


@pytest.mark.parametrize("prompts", [["a", "bc"], [[70], [71, 72]]])
def test_raw_prompts(client, tiny_int4, prompts):
    asked = {"model": "", "prompt": prompts, "n": 2, "seed": 4}
    expected = tiny_int4.generate([p for p in prompts for _ in "ab"], seed=4, max_tokens=16)
    reply = client.completions.create(**asked)
    Completion.model_validate(reply.to_dict(), strict=True)
    assert [(c.index, c.text) for c in reply.choices] == list(enumerate(d.text for d in expected))
    assert reply.usage.prompt_tokens == 3
    echoed = list(client.completions.create(**asked, echo=True, stream=True))
    assert streamed_text(echoed, 3) == tiny_int4.tokenizer.decode(expected[3].prompt_tokens) + (
        expected[3].text
    )
    single = client.completions.create(model="", prompt=prompts[0], seed=4)
    assert single.choices[0].text == expected[0].text


def test_a_raw_prompts_logprobs(client):
    asked = {"model": "", "prompt": "12", "logprobs": 1, "extra_body": {"choices": ["abcéx"]}}
    logprobs = client.completions.create(**asked).choices[0].logprobs
    assert logprobs.tokens == ["abc", "\\xc3", "\\xa9", "x"]
    assert logprobs.text_offset == [2, 5, 5, 6]
    for token, logprob, top in zip(
        logprobs.tokens, logprobs.token_logprobs, logprobs.top_logprobs, strict=True
    ):
        assert top[token] == logprob == min(top.values())
    streamed = client.completions.create(**asked, stream=True)
    assert [n for c in streamed for n in c.choices[0].logprobs.text_offset] == [2, 5, 5, 6]


def test_a_hundred_replies_under_a_schema(client):
    form = {"type": "json_schema", "json_schema": {"name": "pet", "schema": PET, "strict": True}}
    asked = {"n": 50, "max_tokens": 50, "logit_bias": {checkpoints.token('"'): 3}}
    choices = [
        c for s in (0, 1) for c in chat(client, seed=s, response_format=form, **asked).choices
    ]
    stopped = [choice.message.content for choice in choices if choice.finish_reason != "length"]
    assert len(choices) == 100
    assert len(set(stopped)) >= 20
    for content in stopped:
        jsonschema.validate(json.loads(content), PET)


def test_the_other_response_formats(client):
    class Answer(pydantic.BaseModel):
        is_wet: bool

    parsed = client.chat.completions.parse(model="", messages=HI, response_format=Answer)
    assert isinstance(parsed.choices[0].message.parsed, Answer)
    closing = {checkpoints.token("}"): 100}
    assert text(client, response_format={"type": "json_object"}, logit_bias=closing) == "{}"
    assert re.fullmatch("x[0-9]", text(client, response_format={"type": "regex", "regex": r"x\d"}))
    form = {"type": "choices", "choices": ["up", "down"]}
    assert streamed_text(chunks(client, response_format=form)) in ("up", "down")


def test_models(client):
    (listed,) = client.models.list()
    assert Model.model_validate(listed.to_dict(), strict=True).id == "tiny"
    assert client.models.retrieve("some/other").id == chat(client, max_tokens=1).model == "tiny"


def schema_of(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"repetition_penalty": 0}, "1 is neutral"),
        ({"temperature": "hot"}, "finite number"),
        ({"n": 65}, "1 to 64"),
        ({"stream": "yes"}, "True or False"),
        ({"stop": list(map(str, range(17)))}, "up to 16"),
        ({"stop": {"a": 1}}, "up to 16"),
        ({"stop_token_ids": [10**6]}, "not a token id"),
        ({"logit_bias": {"999": 1}}, "ids end at"),
        ({"logit_bias": {"x": 1}}, "token ids"),
        ({"logit_bias": dict.fromkeys(range(513), 1)}, "512"),
        ({"min_tokens": 9, "max_completion_tokens": 3}, "must not exceed"),
        ({"max_completion_tokens": 0}, "at least 1"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"logprobs": 2}, "True or False"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "not supported"),
        ({"tool_choice": "required"}, "not supported"),
        ({"reasoning_effort": "high"}, "not supported"),
        ({"echo": True}, "not supported"),
        ({"repeat_penalty": 1.1}, "Did you mean repetition_penalty"),
        ({"stop_tokens": [1]}, "Did you mean stop_token_ids"),
        ({"chat_template_kwargs": {"messages": []}}, "cannot set"),
        ({"chat_template_kwargs": "x"}, "an object"),
        ({"response_format": {"type": "yaml"}}, "json_object"),
        ({"response_format": {"type": "regex", "regex": "("}}, "unclosed"),
        ({"response_format": {"type": "regex", "regex": "a" * 70_000}}, "65536"),
        ({"response_format": {"type": "json_object"}, "regex": "a"}, "together"),
        (schema_of({"type": "array", "uniqueItems": True}), "uniqueItems"),
        ({"messages": []}, "one or more"),
        ({"messages": user([{"type": "image_url", "image_url": {"url": ""}}])}, "text only"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"id": "1"}]}, *HI]}, "tool_calls"),
        ({"messages": user("x" * 600)}, "context holds 512"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_refusals_name_the_parameter(client, body, message):
    with pytest.raises(openai.BadRequestError, match=message) as raised:
        client.chat.completions.create(model="", messages=HI, extra_body=body)
    error = ErrorObject.model_validate(raised.value.body, strict=True)
    assert (error.param, error.type) == (next(iter(body)), "invalid_request_error")
    assert (error.code == "context_length_exceeded") == ("context" in message)


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": None},
        {"prompt": [[1], "a", 2]},
        {"prompt": ["a"] * 33, "n": 2},
        {"suffix": "x"},
        {"best_of": 2},
        {"echo": True, "logprobs": 0},
        {"logprobs": True},
        {"messages": HI},
    ],
    ids=lambda body: next(iter(body)),
)
def test_refusals_for_raw_prompts(client, body):
    with pytest.raises(openai.BadRequestError) as raised:
        client.completions.create(model="", prompt="a", extra_body=body)
    assert raised.value.param == next(iter(body))


@pytest.mark.parametrize(
    ("route", "body", "meant"),
    [
        ("/completions", {"messages": HI}, "/v1/chat/completions"),
        ("/chat/completions", {"prompt": "a"}, "/v1/completions"),
    ],
)
def test_a_body_for_the_other_route_is_sent_there(client, route, body, meant):
    with pytest.raises(openai.BadRequestError, match=meant):
        client.post(route, body=body, cast_to=object)
