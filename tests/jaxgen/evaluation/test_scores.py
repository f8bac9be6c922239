import checkpoints
import numpy as np
import pytest
from checkpoints import AB, ABC, ASSISTANT, BOS, END, SPACE_A, USER, token
from scipy.special import log_softmax

import jaxgen


def through_forward(lm, prompt, more):
    """The logprobs of `more`, and whether each is the likeliest, from one unshared pass."""
    tokens, length = np.zeros((1, 512), np.int32), len(prompt) + len(more)
    tokens[0, :length] = prompt + more
    logits = np.asarray(jaxgen.forward(lm.model, tokens, np.array([length]))[0])[0]
    logprobs = log_softmax(logits[len(prompt) - 1 : length - 1].astype(np.float64), -1)
    return logprobs[np.arange(len(more)), more], (logprobs.argmax(-1) == more).all()


def branching_pairs(count):
    rng = np.random.default_rng(0)
    stem = rng.integers(5, checkpoints.VOCAB, 300).tolist()
    prompts = [stem[: rng.choice([1, 6, 63, 64, 65, 130, 300])] for _ in range(count)]
    return prompts, [rng.integers(5, 9, rng.choice([1, 2, 5, 100])).tolist() for _ in prompts]


def test_shared_prefixes_change_no_score(tiny):
    prompts, continuations = branching_pairs(50)
    scores = tiny.score(prompts, continuations)
    for prompt, more, score in zip(prompts, continuations, scores, strict=True):
        logprobs, is_greedy = through_forward(tiny, prompt, more)
        np.testing.assert_allclose(score.token_logprobs, logprobs, atol=1e-4)
        assert score.logprob == pytest.approx(logprobs.sum(), abs=1e-3)
        assert (score.tokens, score.is_greedy) == (more, is_greedy)


def test_a_greedy_continuation_has_the_logprobs_that_generation_reports(tiny):
    made = tiny.generate("abc", temperature=0, max_tokens=6, ignore_eos=True, logprobs=0)
    score = tiny.score("abc", made.tokens)
    assert score.is_greedy
    assert score.token_logprobs == pytest.approx([one.logprob for one in made.logprobs], abs=1e-4)


@pytest.mark.slow
def test_on_cpu_a_score_has_the_same_bits_alone(tiny_int4):
    if tiny_int4.model.kernels.platform != "cpu":
        pytest.skip("only the CPU's kernels sum in a fixed order")
    pairs = branching_pairs(20)
    assert tiny_int4.score(*pairs) == list(map(tiny_int4.score, *pairs))


@pytest.mark.slow
def test_longrope_shares_nothing_across_its_threshold(tmp_path):
    lm = jaxgen.load(checkpoints.write_tiny(tmp_path, "longrope"), dtype="float32")
    prompt, continuations = [9, 8, 7, 6, 5, 9], [[5], [5, 6], [5, 6, 7], [5, 6, 7, 8], [6]]
    for more, score in zip(continuations, lm.score(prompt, continuations), strict=True):
        logprobs, _ = through_forward(lm, prompt, more)
        np.testing.assert_allclose(score.token_logprobs, logprobs, atol=1e-4)


X, A, B, C = map(token, "xabc")


@pytest.mark.parametrize(
    ("prompt", "continuation", "before", "scored"),
    [
        ("x", "ab", [X], [AB]),
        ("xa", "b", [X], [AB]),
        ("xab", "cx", [X], [ABC, X]),
        ("x ", "a", [X], [SPACE_A]),
        ("a", "b", [A], [B]),  # joined, they are one token, with nothing before it
        ([X, A], "b", [X, A], [B]),
        ("xa", [B], [X, A], [B]),
        ("x", "<|end|>", [X], [END]),
        ([{"role": "user", "content": "x"}], "ab", [USER, X, END, ASSISTANT], [AB]),
    ],
)
def test_the_join(tiny, prompt, continuation, before, scored):
    score = tiny.score(prompt, continuation)
    assert score.tokens == scored
    assert score.logprob == pytest.approx(through_forward(tiny, before, scored)[0].sum(), abs=1e-4)


def test_a_reply_cannot_spell_a_control_token(tiny):
    assert END not in tiny.score([{"role": "user", "content": "x"}], "<|end|>").tokens


def test_a_continuation_of_ids_gains_no_space(published, table):
    lm = table({None: {1526: 0}}, tokenizer=published / "mistral-v0.2", vocab_size=32000)
    assert lm.score([1, 22557], " world").tokens == lm.score("Hello", " world").tokens == [1526]
    assert lm.score([1], "Hello").tokens == lm.score("", "Hello").tokens == [22557]


def test_one_or_many_on_either_side(tiny):
    one, other = tiny.score("x", "a"), tiny.score("y", "a")
    for scores in tiny.score(["x", "y"], "a"), tiny.score(iter("xy"), np.array([[A], [A]])):
        assert [s.logprob for s in scores] == pytest.approx([one.logprob, other.logprob], abs=1e-4)
    nothing, something = tiny.score("x", ["", "a"])
    assert (nothing.tokens, nothing.logprob, something.tokens) == ([], 0, [A])
    assert tiny.score("x", "").logprob == 0
    assert tiny.score([], []) == []


def test_an_empty_prompt_is_the_bos_if_there_is_one(tiny, tiny_folder):
    with_bos = jaxgen.load(tiny_folder, dtype="float32", kernels="strict", add_bos=True)
    assert with_bos.score("", "abx") == tiny.score([BOS], [AB, X])


@pytest.mark.parametrize(
    ("prompts", "continuations", "message"),
    [
        ("", "a", "prompt is empty"),
        (["a", "b"], ["a", "b", "c"], "3 continuations for 2 prompts"),
        ("a", ["a", None], "Pair 1: A continuation is a string"),
        ("a", [9999], "not a token id"),
        ("x" * 500, "y" * 13, "513 tokens, but the model's context holds 512"),
        ([X] * 500, [X] * 13, "513 tokens, but the model's context holds 512"),
    ],
    ids=range(6),
)
def test_bad_input(tiny, prompts, continuations, message):
    with pytest.raises(ValueError, match=message):
        tiny.score(prompts, continuations)


def test_other_lengths_and_counts_compile_nothing(tiny, compilations):
    tiny.score("x", ["a", "b"]), tiny.logits("x")
    compilations.clear()
    for length in (3, 70, 500):
        tiny.score([X] * length, [[A] * 10] * length), tiny.logits([X] * length)
    assert set(compilations) <= {"jit(copy_page)"}
