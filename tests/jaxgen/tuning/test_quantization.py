"""Calibrated int4: the rounding of one matrix, the whole model, and the command."""

import json

import checkpoints
import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxgen
from jaxgen.cli import main
from jaxgen.tuning import corpus, rounding
from jaxgen_kernels.weight import Weight, quantize

numbers = jax.jit(Weight.matrix)


def babble(seed, words):
    """Text with few distinct tokens, so that there is something to calibrate to."""
    return " ".join(np.random.default_rng(seed).choice(["abc", "cab", "ba.", "a", "cc"], words))


def slow_rounding(row, moments, order):
    """One output, by the definition: after each input, the rest are solved for afresh."""
    row, moments = row[order], moments[np.ix_(order, order)]

    def best_with(done):
        count = len(done)
        pull = moments[count:, :count] @ (row[:count] - done)
        return np.append(done, row[count:] + np.linalg.solve(moments[count:, count:], pull))

    def with_group(done, peak_code):
        group = best_with(done)[len(done) :][:32]
        scale = float(np.float16(group[np.abs(group).argmax()] / peak_code))
        for _ in group:
            code = np.clip(np.round(best_with(done)[len(done)] / scale), -8, 7)
            done = np.append(done, code * scale)
        return done

    def loss(done):
        error = best_with(done) - row
        return error @ moments @ error

    done = np.zeros(0)
    while len(done) < len(row):
        done = min((with_group(done, code) for code in rounding._PEAK_CODES), key=loss)
    return done[np.argsort(order)]


@pytest.fixture(scope="module")
def problem():
    """Correlated inputs of unequal power, in two and a half groups."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1000, 80)) @ (np.eye(80) + rng.normal(size=(80, 80)) / 4)
    x *= rng.uniform(0.5, 2, 80)
    matrix = rng.normal(size=(24, 80)).astype(np.float32)
    matrix[-1] = 0
    return Weight.dense(matrix), matrix, (x.T @ x).astype(np.float32)


def test_rounding_follows_its_definition(problem):
    weight, matrix, moments = problem
    power = np.diag(moments)
    groups = sorted(np.split(np.arange(80), [32, 64]), key=lambda group: -power[group].sum())
    order = np.concatenate([group[np.argsort(-power[group])] for group in groups])
    result = np.asarray(numbers(rounding.rounded(weight, matrix, moments)))
    expected = [slow_rounding(row, moments.astype(float), order) for row in matrix[:5]]
    np.testing.assert_allclose(result[:5], expected, rtol=2e-3)
    assert not result[-1].any()


def test_rounding_halves_the_error_of_outputs(problem):
    weight, matrix, moments = problem
    ours, plain = (
        np.trace((error := numbers(one) - matrix) @ moments @ error.T)
        for one in (rounding.rounded(weight, matrix, moments), quantize(weight, 4))
    )
    assert ours < 0.6 * plain


def test_inputs_that_are_always_zero(problem):
    weight, matrix, moments = problem
    result = rounding.rounded(weight, matrix, rounding.damped(0 * moments, 0.1))
    assert np.abs(numbers(result) - matrix).mean() < 0.08


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "gemma3", "gpt2"])
def test_it_is_closer_to_the_original_than_plain_int4(name, tmp_path):
    folder = checkpoints.write_tiny(tmp_path, name)
    result = jaxgen.quantize(folder, text=babble(0, 4000), tokens=4096)
    exact, plain = jaxgen.load(folder, dtype="float32"), jaxgen.load(folder, quantize="int4")
    held_out = corpus.given_text(exact, babble(0, 4000), 3, seed=0)[0]

    def kl(lm, text):
        return jaxgen.perplexity(lm, text, reference=exact, context=held_out.shape[1]).kl

    assert kl(result.lm, babble(1, 1000)) < 0.3 * kl(plain, babble(1, 1000))
    assert result.kl == pytest.approx(kl(result.lm, held_out.ravel().tolist()), rel=0.1)
    assert result.tokens == 4096
    assert jax.tree.structure(result.lm.model) == jax.tree.structure(plain.model)


def test_given_text_is_drawn_without_repeats(tiny):
    text = "\n".join(f"line {number}" for number in range(2000))
    chunks = corpus.given_text(tiny, text, 3, seed=0)
    rows = [tiny.tokenizer.decode(row) for row in chunks.reshape(12, 512)]
    assert len(set(rows)) == 12
    assert all(row in text for row in rows)
    assert max(map(text.index, rows)) > len(text) / 2
    windows = "\ufeff" + text.replace("\n", "\r\n")
    np.testing.assert_array_equal(corpus.given_text(tiny, windows, 3, seed=0), chunks)


@pytest.mark.slow
def test_own_text_is_seeded_and_never_cut_short(table):
    lm = table({None: {checkpoints.EOS: 9, checkpoints.AB: 0, checkpoints.ABC: 0}})
    first, again, other = (corpus.own_text(lm, 1, seed) for seed in (0, 0, 1))
    assert first.shape == (1, 4, 512)
    np.testing.assert_array_equal(first, again)
    assert (first != other).mean() > 0.2
    assert checkpoints.USER in first


@pytest.mark.slow
def test_the_command(tiny_folder, tmp_path, capsys):
    flags = ["--model", str(tiny_folder), "--tokens", "2048", "--stop-tokens", "<|user|>"]
    assert main(["quantize", "-o", str(tmp_path), *flags]) == 0
    assert "2,048 tokens of its own text" in capsys.readouterr().out
    lm = jaxgen.load(tmp_path)
    assert lm.model.layers[0].mixer.qkv.bits == 4
    assert checkpoints.USER in lm.tokenizer.stop_tokens
    with pytest.raises(ValueError, match="already int4"):
        jaxgen.quantize(tmp_path)


def test_the_command_refuses_a_folder_before_any_work(tiny_folder, capsys):
    assert main(["quantize", "-o", str(tiny_folder), "--model", "./nowhere"]) == 1
    assert "not a saved model" in capsys.readouterr().err
    assert json.loads((tiny_folder / "config.json").read_text())["model_type"] == "llama"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"text": "Too short."}, "needs 4,096"),
        ({"text": ["a", "b"]}, "one string"),
        ({"tokens": 100}, "tokens"),
        ({"seed": -0.5}, "seed"),
        ({"quantize": "int8"}, "leave quantize out"),
        ({"mesh": {"model": 2}}, "leave mesh out"),
        ({"kv_cache_dtype": "int8"}, "leave kv_cache_dtype out"),
    ],
)
def test_bad_options(tiny_folder, options, message):
    with pytest.raises(ValueError, match=message):
        jaxgen.quantize(tiny_folder, **options)


def test_weights_that_are_not_finite(tmp_path):
    file = checkpoints.write_tiny(tmp_path) / "model.safetensors"
    tensors = {name: np.array(tensor) for name, tensor in load_file(file).items()}
    tensors["model.layers.1.mlp.up_proj.weight"][3, 5] = np.nan
    save_file(tensors, file)
    with pytest.raises(ValueError, match="Layer 1's gate_up"):
        jaxgen.quantize(tmp_path, text=babble(0, 4000), tokens=2048)
