"""Constrained output, checked by `jsonschema` and `re`."""

import json
import re

import checkpoints
import jax
import jax.numpy as jnp
import jsonschema
import numpy as np
import pytest
from pipelining import use_pipelined_buckets

import jaxgen
from jaxgen import LM, Sampling
from jaxgen.cli import main
from jaxgen.constraints import Constraint
from jaxgen.engine.request import Request
from jaxgen.engine.runner import ModelRunner
from jaxgen.text import Detokenizer

on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="a promise of the CPU kernels")

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 12},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/pet"}, "maxItems": 3},
    },
    "required": ["name", "age", "pets"],
    "additionalProperties": False,
    "$defs": {"pet": {"enum": ["cat", "naïve 🦜", None]}},
}
CHOICES = ["yes", "yes, but", " spaced", 'a "quote"\\\n\x7f', "🦜", "</s>"]
PATTERN = r"(ab|é/){1,3} \d{2,4}"
CONSTRAINED = [{"json_schema": SCHEMA}, {"regex": PATTERN}, {"choices": CHOICES}]


def check(text, json_schema=None, regex=None, choices=None):
    if json_schema:
        jsonschema.validate(json.loads(text), json_schema)
    else:
        assert re.fullmatch(regex, text, re.ASCII) if regex else text in choices


def fresh(lm, **options):
    return LM(lm.model, lm.tokenizer, **options)


@pytest.mark.parametrize("fields", CONSTRAINED, ids=lambda fields: next(iter(fields)))
def test_a_hundred_samples_fit(tiny_int4, fields):
    replies = tiny_int4.generate(["a"] * 100, seed=0, temperature=9, max_tokens=120, **fields)
    assert len({reply.text for reply in replies}) >= len(CHOICES)
    for reply in replies:
        assert reply.finish_reason == "stop"
        check(reply.text, **fields)


@pytest.mark.parametrize("name", ["mistral-v0.2", "yi-6b-chat"])
@pytest.mark.parametrize("continues_text", [False, True])
def test_any_walk_through_a_published_vocabulary_fits(published, name, continues_text):
    tokenizer, rng = jaxgen.load_tokenizer(published / name), np.random.default_rng(0)
    prompt = tokenizer.encode("Hi") if continues_text else ()
    for fields in [*CONSTRAINED, {"regex": " ? ?a"}, {"choices": [" a"]}] * 4:
        constraint = Constraint(tokenizer, Sampling(**fields), continues_text=continues_text)
        detokenizer, text = Detokenizer(tokenizer, after=prompt), ""
        while (token := rng.choice(np.flatnonzero(constraint.mask))) not in tokenizer.stop_tokens:
            constraint.advance(token)
            text += detokenizer.push(token)
        check(text, **fields)


def test_forced_text_has_the_tokens_that_the_model_is_used_to(published):
    tokenizer = jaxgen.load_tokenizer(published / "mistral-v0.2")
    constraint, tokens = Constraint(tokenizer, Sampling(regex=r"unbelievably tokenized[.!]")), []
    while (token := constraint.forced) is not None:
        tokens.append(token)
        constraint.advance(token)
    assert tokens == tokenizer.encode("\nunbelievably tokenized", add_bos=False)[2:]

    yes = tokenizer.token_id("▁Yes")
    assert Constraint(tokenizer, Sampling(choices=["Yes", "No"]), continues_text=False).mask[yes]
    assert not Constraint(tokenizer, Sampling(choices=["Yes", "No"])).mask[yes]


def mixed_workload():
    """Every other row is constrained; penalties below 1 make the others loop, and so be guessed."""
    prompts = [list(range(10, 40 + 9 * row)) for row in range(12)]
    samplings = [
        Sampling(
            seed=row,
            temperature=[0, 1, 0.7][row % 3],
            repetition_penalty=0.3 if row % 4 < 2 else 1.2,
            min_tokens=row,
            max_tokens=70,
            **[*CONSTRAINED, {"regex": "[a-c]+"}][row // 2 % 4] if row % 2 else {},
        )
        for row in range(12)
    ]
    return prompts, samplings


@on_cpu
def test_rows_are_the_same_alone_mixed_guessed_and_preempted(tiny_int4, monkeypatch):
    prompts, samplings = mixed_workload()
    with monkeypatch.context() as patch:
        patch.setattr(Request, "_get_forced_token", lambda _: None)
        alone = list(map(fresh(tiny_int4, speculate=False).generate, prompts, samplings))
    assert tiny_int4.generate(prompts, samplings) == alone
    for start in range(0, 12, 4):  # few enough rows to speculate
        rows = slice(start, start + 4)
        assert tiny_int4.generate(prompts[rows], samplings[rows]) == alone[rows]
    assert fresh(tiny_int4, cache_tokens=512).generate(prompts, samplings) == alone


@on_cpu
@pytest.mark.slow
def test_a_pipelined_engine_gives_the_same_results(tiny_int4, monkeypatch, compilations):
    prompts, samplings = mixed_workload()
    expected = tiny_int4.generate(prompts, samplings)
    use_pipelined_buckets(monkeypatch)
    lm = fresh(tiny_int4, cache_tokens=1024)
    lm.engine.warmup(for_serving=True)
    compilations.clear()
    assert lm.generate(prompts, samplings) == expected
    assert compilations == []


@on_cpu
def test_a_constraint_compiles_nothing(tiny_int4, compilations):
    tiny_int4.generate("xyz abc", max_tokens=4, ignore_eos=True)  # one prefill and one decode shape
    compilations.clear()
    tiny_int4.generate("abc", json_schema=SCHEMA)
    assert compilations == []


def test_forced_tokens_take_no_step_of_their_own(tiny_int4, monkeypatch):
    runs, run = [], ModelRunner.dispatch
    monkeypatch.setattr(ModelRunner, "dispatch", lambda *given: runs.append(0) or run(*given))
    text = "0123456789" * 3
    assert tiny_int4.generate("a", regex=f"[xy]{text}[xy]").text[1:-1] == text
    assert len(runs) == 2
    cut = tiny_int4.generate("a", choices=[text], max_tokens=7)
    assert (cut.text, cut.finish_reason) == (text[:7], "length")
    assert len(tiny_int4.generate("a", choices=[text], logprobs=0).logprobs) == len(text)
    assert tiny_int4.generate("a", choices=[text], stop="45").text == "0123"
    assert tiny_int4.generate("a", choices=["é" + "abc" * 300]).text == "é" + "abc" * 300


def test_where_the_output_ends(tiny_int4):
    one, eos = checkpoints.token("1"), checkpoints.EOS

    def ending(**fields):
        done = tiny_int4.generate("a", max_tokens=6, logit_bias={eos: 99, one: 50}, **fields)
        return done.text, done.finish_reason, done.stop_reason

    assert ending(regex=r"\d{2,}") == ("11", "stop", eos)
    assert ending(regex=r"\d{2,}", min_tokens=4) == ("1111", "stop", eos)
    assert ending(regex=r"\d{2,}", ignore_eos=True) == ("111111", "length", None)
    assert ending(regex=r"\d{2}", min_tokens=4, ignore_eos=True) == ("11", "stop", None)
    assert ending(regex=r"\d{6}") == ("111111", "stop", None)
    assert ending(regex=r"\d{7}") == ("111111", "length", None)
    assert ending(regex="a{0}") == ("", "stop", None)


def test_a_row_that_cannot_go_on_fails_alone(tiny_int4, monkeypatch):
    banned = Sampling(choices=["xyz"], logit_bias={checkpoints.token("z"): -np.inf})
    with pytest.raises(jaxgen.GenerationError, match=r"Prompt 0.*constraint") as raised:
        tiny_int4.generate(["a", "b"], [banned, Sampling(max_tokens=9)])
    assert raised.value.results == [None, tiny_int4.generate("b", max_tokens=9)]

    advance = Constraint.advance
    monkeypatch.setattr(Constraint, "advance", lambda self, _: advance(self, checkpoints.BOS))
    with pytest.raises(jaxgen.GenerationError, match="constraint cannot go on") as raised:
        tiny_int4.generate(["a", "b"], [Sampling(regex="x+"), Sampling(max_tokens=9)])
    assert raised.value.results == [None, tiny_int4.generate("b", max_tokens=9)]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"regex": "a", "choices": ["a"]}, "regex and choices cannot apply together"),
        ({"regex": "(a"}, "regex cannot be enforced.*unclosed group"),
        ({"regex": "(?=a)b"}, "look-around"),
        ({"regex": "a\\"}, "backslash"),
        ({"regex": r"[^\s\S]"}, "no text fits"),
        ({"regex": ""}, "regex must be"),
        ({"choices": []}, "choices must be"),
        ({"choices": ["a", 1]}, "choices must be"),
        ({"json_schema": "{"}, "json_schema must be"),
        ({"json_schema": [1]}, "json_schema must be"),
        ({"json_schema": {"const": float("nan")}}, "json_schema must be"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"type": "integer", "minimum": 3, "maximum": 2}}, "Unsatisfiable"),
        ({"json_schema": {"$ref": "#/nowhere"}}, "nowhere"),
        ({"json_schema": {"name": "string", "age": "integer"}}, "anything.* only name, age"),
        ({"json_schema": {"name": "city", "schema": SCHEMA}}, "would allow anything"),
        ({"json_schema": {"typ": "object", "title": "City"}}, "would allow anything"),
    ],
)
def test_what_cannot_be_enforced_is_refused(tiny_int4, fields, message):
    with pytest.raises(ValueError, match=message):
        tiny_int4.generate("a", **fields)


@pytest.mark.parametrize(
    "schema",
    [{}, {"enum": [1]}, {"anyOf": [{}]}, {"maxLength": 3}, {"minimum": 0}, {"properties": {}}],
)
def test_a_schema_needs_no_type(tiny_int4, schema):
    constraint = jaxgen.Constraint(tiny_int4.tokenizer, Sampling(json_schema=schema))
    assert constraint.mask[tiny_int4.tokenizer.token_id("1")]


def test_a_later_constraint_replaces_an_earlier_one():
    assert Sampling(regex="a", top_k=1).replace(choices="b") == Sampling(choices=["b"], top_k=1)


def test_the_sampler_takes_a_mask():
    logits, key = jnp.log(jnp.tile(jnp.array([0.5, 0.3, 0.15, 0.05]), (64, 1))), jax.random.key(0)
    history = jaxgen.History.of(np.zeros((64, 1), int), np.ones(64, int))
    settings, mask = jaxgen.Settings.of(Sampling()), np.array([False, True, False, True])
    drawn = jaxgen.sample(logits, settings, history, key, mask=mask)
    assert set(drawn.token.tolist()) == {1, 3}
    np.testing.assert_allclose(drawn.logprob, logits[0, drawn.token], 1e-5)
    np.testing.assert_allclose(drawn.drawn_logprob, drawn.logprob - np.log(0.35), 1e-5)

    def flatten(logits, _):
        return jnp.zeros_like(logits)

    each = np.arange(4) == np.arange(64)[:, None] % 5
    drawn = jaxgen.sample(logits, settings, history, key, mask=each, processor=flatten)
    assert drawn.token[:5].tolist() == [0, 1, 2, 3, -1]
    assert drawn.error[4] == jaxgen.Finish.BAD_LOGITS
    for wrong in (mask[:3], mask.astype(int), each[:2]):
        with pytest.raises(ValueError, match="mask must be booleans"):
            jaxgen.sample(logits, settings, history, key, mask=wrong)


def test_the_pure_settings_never_drop_a_constraint(tiny_int4):
    with pytest.raises(ValueError, match="regex is followed on the host"):
        tiny_int4.settings(regex="a")


def test_flags_and_batch_lines(tiny_folder, tmp_path):
    given, written = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    lines = [{"prompt": "a", **fields} for fields in [{}, *CONSTRAINED]]
    given.write_text("\n".join(map(json.dumps, lines)))
    command = ["batch", str(given), "-o", str(written), "-m", str(tiny_folder), "--quantize=int4"]
    for flags, default in [
        (["--json-schema", json.dumps(SCHEMA)], CONSTRAINED[0]),
        (["--regex", PATTERN], CONSTRAINED[1]),
        (["--choices", "x", "--choices", "y z"], {"choices": ["x", "y z"]}),
    ]:
        assert main([*command, "--seed=0", *flags]) == 0
        for record in map(json.loads, written.read_text().rstrip().split("\n")):
            check(record["output"]["text"], **[default, *CONSTRAINED][record["line"] - 1])
        written.unlink()
