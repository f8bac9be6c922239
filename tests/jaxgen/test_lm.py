"""The rules of sampling and stopping through `generate`, `chat`, `stream` and the pure loop."""

import checkpoints
import jax
import numpy as np
import pytest
from checkpoints import AB, ABC, END, EOS, SPACE_A, STOP_AND_BLANK_LINE, VOCAB, token

import jaxgen
from jaxgen import Finish, Sampling

A, B, C, X = map(token, "abcx")
HELLO = [{"role": "user", "content": "hello"}]


def everywhere(lm, prompts, sampling):
    """`generate`'s completions, once `stream` and the pure loop are seen to agree with them."""
    completions = lm.generate(prompts, sampling)
    tokens = np.array([[*c.prompt_tokens, *[0] * 4][:4] for c in completions] * 4)[:4]
    lengths = np.array([len(c.prompt_tokens) for c in completions] * 4)[:4]
    settings = lm.settings(([c.sampling for c in completions] * 4)[:4])
    pure = jaxgen.generate(lm.model, tokens, lengths, settings, jax.random.key(0), max_tokens=12)
    for row, done in enumerate(completions):
        *pieces, last = lm.stream(done.prompt_tokens, done.sampling)
        assert "".join(piece.text for piece in [*pieces, last]) == done.text
        assert (last.completion, last.finish_reason) == (done, done.finish_reason)
        assert all(piece.text and piece.finish_reason is None for piece in pieces)
        code = {int: Finish.STOP_TOKEN, str: Finish.STOP_STRING}.get(type(done.stop_reason))
        assert pure.finish[row] == (code or Finish.LENGTH)
        assert pure.mask[row].sum() == len(done.tokens) + bool(code)
        assert pure.tokens[row, : len(done.tokens)].tolist() == done.tokens
    return completions


def test_rows_stop_at_their_own_tokens(table):
    lm = table({None: {EOS: 1}, A: {B: 1}, B: {C: 1}, C: {END: 1}})
    samplings = [Sampling(), Sampling(stop_tokens=["c"]), Sampling(), Sampling(max_tokens=3)]
    done = everywhere(lm, ["a", "a", "x", "a"], samplings)
    assert [(c.text, c.stop_reason) for c in done] == [
        ("bc", END),
        ("b", C),
        ("", EOS),
        ("bc", END),
    ]
    assert {c.finish_reason for c in done} == {"stop"}


def test_ignore_eos_and_min_tokens(table):
    lm = table({None: {EOS: 5, X: 1}})
    samplings = [
        Sampling(ignore_eos=True, max_tokens=5),
        Sampling(ignore_eos=True, max_tokens=2, show_control_tokens=True),
        Sampling(min_tokens=3),
        Sampling(min_tokens=3, max_tokens=3),
    ]
    assert [
        (c.text, len(c.tokens), c.finish_reason) for c in everywhere(lm, ["a"] * 4, samplings)
    ] == [
        ("", 5, "length"),
        ("</s></s>", 2, "length"),
        ("xxx", 3, "stop"),
        ("xxx", 3, "length"),
    ]


def test_stop_strings(table):
    lm = table({None: {A: 1}, A: {STOP_AND_BLANK_LINE: 1}})
    samplings = [
        Sampling(stop="."),
        Sampling(stop="\na."),
        Sampling(stop="xa", max_tokens=2),  # the prompt is not part of the text
        Sampling(stop=".", min_tokens=2),
    ]
    assert [(c.text, c.stop_reason) for c in everywhere(lm, ["x"] * 4, samplings)] == [
        ("a", "."),
        ("a.\n", "\na."),
        ("a.\n\n", None),
        ("a.\n\na", "."),
    ]


def test_penalties_mean_the_same_everywhere(table):
    lm = table({None: {A: 2, B: 1.1, C: 0}})
    # The logits run [2, 1.1, 0], [1.25, 1.1, 0], [0.75, 1.1, 0], [0.75, 0.35, 0], [0.25, 0.35, 0].
    penalties = Sampling(frequency_penalty=0.5, presence_penalty=0.25, max_tokens=5)
    samplings = [penalties, penalties, Sampling(repetition_penalty=2, max_tokens=2)]
    samplings.append(Sampling(logit_bias={A: -np.inf, C: 1.5}, max_tokens=2))
    done = everywhere(lm, ["x", [A, A, B], "a", "x"], samplings)
    assert [c.text for c in done] == ["aabab", "aabab", "ba", "cc"]


def test_streams_join_for_random_tokens_and_stop_strings(table):
    rng = np.random.default_rng(0)
    halves_of_e_acute = [5 + 127, 5 + 102]
    pieces = [A, B, C, AB, ABC, SPACE_A, checkpoints.USER, *halves_of_e_acute]
    lm = table({None: dict.fromkeys(pieces, 0)})
    assert lm.tokenizer.decode(halves_of_e_acute) == "é"
    reasons = set()
    for seed in range(0, 40, 4):
        stops = [["".join(rng.choice(list("abc é"), n)) for n in (2, 3)] for _ in range(4)]
        samplings = [Sampling(seed=seed + i, stop=s, max_tokens=12) for i, s in enumerate(stops)]
        for done, stop in zip(everywhere(lm, ["x"] * 4, samplings), stops, strict=True):
            whole = lm.generate("x", done.sampling, stop=()).text
            first = min(
                ((whole.find(s) + len(s), whole.find(s)) for s in stop if s in whole),
                default=(0, None),
            )
            assert done.text == whole[: first[1]]
            reasons.add(done.finish_reason)
    assert reasons == {"stop", "length"}


def test_the_context_ends_a_row_and_refuses_a_prompt(table):
    lm = table({None: {X: 1}}, max_position_embeddings=4)
    samplings = [Sampling(), Sampling(max_tokens=9), Sampling(min_tokens=7), Sampling()]
    done = everywhere(lm, [[A], [A] * 3, [A] * 2, [A] * 4], samplings)
    assert [(c.text, c.finish_reason) for c in done] == [
        (t, "length") for t in ("xxx", "x", "xx", "")
    ]
    with pytest.raises(ValueError, match=r"has 5 tokens.*holds 4"):
        lm.generate([A] * 5)
    with pytest.raises(ValueError, match=r"10000000 characters.*holds 4"):
        lm.generate("a" * 10**7)


def test_nan_logits_raise_and_keep_the_other_rows(table):
    lm = table({None: {EOS: 1}, A: {X: 1}})
    norm = lm.model.norm
    poisoned = lm.with_model(lm.model.replace(norm=norm.replace(scale=norm.scale * np.nan)))
    with pytest.raises(jaxgen.GenerationError, match="NaN"):
        list(poisoned.stream("a"))
    nothing_left = Sampling(logit_bias=dict.fromkeys(range(VOCAB), -np.inf))
    with pytest.raises(jaxgen.GenerationError, match="Prompt 1") as raised:
        lm.generate(["a"] * 3, [Sampling(), nothing_left, Sampling()])
    assert [c and c.text for c in raised.value.results] == ["x", None, "x"]


def test_seeds(tiny):
    fields = {"max_tokens": 8, "ignore_eos": True}
    batch = tiny.generate(["ab"] * 3, seed=7, **fields)
    assert batch[0].seed == 7
    assert len({tuple(done.tokens) for done in batch}) == 3
    fresh = tiny.generate(["ab"] * 2, temperature=1, **fields)
    assert fresh[0].seed != fresh[1].seed
    for done in [*batch, *fresh, tiny.generate("ab", **fields)]:
        assert tiny.generate("ab", seed=done.seed, **fields).tokens == done.tokens


def test_logprobs_are_the_models_own(tiny):
    fields = {"temperature": 0.5, "repetition_penalty": 2, "top_k": 9, "seed": 0, "max_tokens": 5}
    done = tiny.generate("a", logprobs=3, **fields)
    exact = np.asarray(jax.nn.log_softmax(tiny.logits(done.prompt_tokens + done.tokens)))
    assert [entry.token for entry in done.logprobs] == done.tokens
    for entry, scores in zip(done.logprobs, exact, strict=False):
        assert entry.logprob == pytest.approx(scores[entry.token], abs=1e-4)
        assert list(entry.top) == np.argsort(-scores)[:3].tolist()
        assert list(entry.top.values()) == pytest.approx(-np.sort(-scores)[:3], abs=1e-4)
    assert tiny.generate("a", **fields).logprobs is None


def test_a_hundred_different_calls_compile_nothing(tiny, compilations):
    rng, prompt = np.random.default_rng(0), "a long enough prompt to be shared"
    tiny.generate(prompt, max_tokens=2, ignore_eos=True)
    compilations.clear()
    for n in range(100):
        tiny.generate(
            prompt,
            temperature=rng.uniform() * (n % 2),
            top_k=n,
            top_p=rng.uniform(),
            min_p=rng.uniform(),
            repetition_penalty=rng.uniform(0.2, 2),
            frequency_penalty=rng.uniform(),
            presence_penalty=rng.uniform(),
            logit_bias=dict.fromkeys(range(n), 1),
            logprobs=n % 4,
            seed=n,
            stop=["x" * (n + 1)],
            stop_tokens=rng.integers(VOCAB, size=n // 2),
            max_tokens=rng.integers(1, 30),
        )
    tiny.with_model(jax.device_get(tiny.model)).generate(prompt, max_tokens=2)
    assert compilations == []


def test_forms_of_input(tiny):
    ids, text = tiny.tokenizer.encode("ab c"), tiny.generate("ab c", max_tokens=3).text
    for one in (ids, tuple(ids), np.array(ids), list(np.array(ids))):
        assert tiny.generate(one, max_tokens=3).text == text
    for two in (["ab c", ids], np.array([ids, ids]), iter([np.array(ids), "ab c"])):
        assert [c.text for c in tiny.generate(two, max_tokens=3)] == [text] * 2
    assert tiny.generate([]) == tiny.chat([]) == []
    reply = tiny.chat(HELLO, max_tokens=3)
    assert reply.prompt_tokens == tiny.tokenizer.encode_chat(HELLO)
    assert tiny.chat([HELLO, HELLO], max_tokens=3) == [reply] * 2
    assert list(tiny.stream(HELLO, max_tokens=3))[-1].completion == reply


def test_a_processor(tiny):
    def count_up(logits, history):
        return logits.at[np.arange(len(logits)), A + history.generated].add(100)

    assert tiny.generate("x", processor=count_up, max_tokens=3).text == "abc"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda lm: lm.generate(""), "prompt is empty"),
        (lambda lm: lm.stream(""), "prompt is empty"),
        (lambda lm: lm.logits([]), "prompt is empty"),
        (lambda lm: lm.generate(["a", ""]), "Prompt 1: The prompt is empty"),
        (lambda lm: lm.generate(None), "a string or a list of token ids"),
        (lambda lm: lm.generate(b"a"), "a string or a list of token ids"),
        (lambda lm: lm.generate([1.5]), "not a token id"),
        (lambda lm: lm.generate([VOCAB]), "not a token id"),
        (lambda lm: lm.generate(HELLO), "use chat"),
        (lambda lm: lm.stream(["a", "b"]), "not a list of strings"),
        (lambda lm: lm.stream("a", tools=[{}]), "apply to messages"),
        (lambda lm: lm.chat("hello"), "messages"),
        (lambda lm: lm.chat([[]]), "messages"),
        (lambda lm: lm.generate("a", processor=lambda x, _: x[:, :9]), "processor must return"),
        (lambda lm: lm.generate("a", {"top_p": 1}), "must be a Sampling"),
        (lambda lm: lm.generate(["a"], [Sampling()] * 2), "2 Samplings for 1 prompts"),
        (lambda lm: lm.generate("a", logit_bias={VOCAB: 1}), "logit_bias names token"),
        (lambda lm: lm.generate("a", stop_tokens=["nope"]), "not one token"),
        (lambda lm: lm.settings(top_p=2), "top_p must be"),
    ],
)
def test_bad_input(tiny, call, message):
    with pytest.raises(ValueError, match=message):
        call(tiny)
