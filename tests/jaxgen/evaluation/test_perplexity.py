import checkpoints
import numpy as np
import pytest
from checkpoints import BOS, EOS, token
from scipy.special import log_softmax

import jaxgen
from jaxgen.cli import main

A, X = token("a"), token("x")
TOKENS = np.random.default_rng(0).integers(5, checkpoints.VOCAB, 350)


def second_halves(lm, chunks):
    logits = np.asarray(jaxgen.forward(lm.model, chunks)[0], np.float64)
    return log_softmax(logits[:, 50:-1], -1).reshape(-1, checkpoints.VOCAB)


@pytest.mark.parametrize("add_bos", [False, True])
def test_against_all_the_logits(tiny, tiny_int4, add_bos):
    chunks = TOKENS[:300].reshape(3, 100).copy()
    chunks[:, 0] = BOS if add_bos else chunks[:, 0]
    ours, theirs = second_halves(tiny_int4, chunks), second_halves(tiny, chunks)
    place = np.arange(3 * 49), chunks[:, 51:].ravel()
    kl = (np.exp(theirs) * (theirs - ours)).sum(1)
    expected = {
        "perplexity": np.exp(-ours[place].mean()),
        "error": np.exp(-ours[place].mean()) * ours[place].std() / 146**0.5,
        "tokens": 147,
        "chunks": 3,
        "reference_perplexity": np.exp(-theirs[place].mean()),
        "kl": kl.mean(),
        "kl_error": kl.std() / 146**0.5,
        "top1": (ours.argmax(1) == theirs.argmax(1)).mean(),
    }
    result = jaxgen.perplexity(tiny_int4, TOKENS, reference=tiny, context=100, add_bos=add_bos)
    assert vars(result) == pytest.approx(expected, rel=1e-4)
    assert 0 < result.top1 < 1


def test_a_control_tokens_spelling_stays_text(tiny):
    spelt = [token(character) for character in "</s>" * 8]
    assert EOS not in spelt
    assert jaxgen.perplexity(tiny, "</s>" * 8, context=8, chunks=2) == jaxgen.perplexity(
        tiny, spelt[:16], context=8
    )


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("x" * 99, {"context": 100}, "99 tokens, but a chunk takes 100"),
        ("x", {"context": 513}, "context must be a whole number from 4 to 512"),
        ("x", {"chunks": 0}, "chunks must be a whole number of at least 1"),
        (["x", "y"], {}, "one string or a list of token ids"),
        ("x", {"reference": "a/model"}, "reference must be of type LM"),
    ],
    ids=range(5),
)
def test_bad_input(tiny, text, options, message):
    with pytest.raises(ValueError, match=message):
        jaxgen.perplexity(tiny, text, **options)


def test_a_reference_with_another_vocabulary(tiny, table, published):
    other = table({None: {0: 0}}, tokenizer=published / "mistral-v0.2", vocab_size=32000)
    with pytest.raises(ValueError, match="another vocabulary"):
        jaxgen.perplexity(tiny, "x" * 512, reference=other)


@pytest.fixture
def run(tmp_path, capsys):
    def run(model, content, *flags):
        (tmp_path / "text.txt").write_bytes(content)
        arguments = ["--model", model, "--dtype", "float32", "--context", 8, *flags]
        status = main(["perplexity", str(tmp_path / "text.txt"), *map(str, arguments)])
        return status, *capsys.readouterr()

    return run


@pytest.mark.slow
def test_the_command_on_models_with_known_probabilities(run, tmp_path):
    even = checkpoints.write_table(tmp_path / "even", {None: {A: 1e-5, X: 0}})
    skewed = checkpoints.write_table(tmp_path / "skewed", {None: {A: np.log(4), X: 0}})
    status, out, _ = run(even, b"x" * 20, "--reference", skewed)
    assert status == 0
    assert out.splitlines()[1:] == [
        "Scored        6 tokens in 2 chunks",
        "Perplexity    2.0000 +/- 0.0000",
        "Reference     5.0000",
        f"KL            {0.8 * np.log(1.6) + 0.2 * np.log(0.4):.5f} +/- 0.00000",
        "Top-1         100.00% the same",
    ]


def test_the_command_compares_the_bos_rules(run, tiny, tiny_folder):
    text = "one\ntwo\nthree\nfour\nfive"
    status, out, _ = run(tiny_folder, text.encode(), "--compare-bos")
    assert status == 0
    for report, add_bos in zip(out.split("\n\n"), (False, True), strict=True):
        result = jaxgen.perplexity(tiny, text, context=8, add_bos=add_bos)
        assert report.startswith("BOS           added" if add_bos else "BOS           none")
        assert f"Perplexity    {result.perplexity:.4f}" in report
    from_windows = f"{text}\n".replace("\n", "\r\n").encode("utf-8-sig")
    assert run(tiny_folder, from_windows, "--compare-bos")[1] == out
    status, _, err = run(tiny_folder, text.encode("utf-16"))
    assert (status, "Save it as UTF-8" in err) == (1, True)
