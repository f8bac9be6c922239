import subprocess
import sys

import numpy as np
import pytest
import readings
from checkpoints import BOS, token

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def harness(tiny):
    pytest.importorskip("lm_eval", reason="needs the eval extra")
    from jaxgen.evaluation.harness import Harness

    return Harness(tiny, max_length=readings.CONTEXT)


def requests(*arguments):
    from lm_eval.api.instance import Instance

    return [Instance("loglikelihood", {}, one, 0) for one in arguments]


@pytest.mark.parametrize("chat", [False, True])
def test_it_answers_as_the_transformers_model_does(harness, chat):
    found, stored = readings.evaluate(harness, chat), readings.stored(f"harness-{chat}")
    assert found.pop("writing").tolist() == stored.pop("writing").tolist()
    for name in ("choices", "rolling", "metrics"):
        np.testing.assert_allclose(found[name], stored[name], rtol=1e-5, err_msg=name)


def test_empty_and_overlong_texts(harness, tiny):
    (logprob, _), blank = harness.loglikelihood(requests(("", "x"), (" ", "x")))
    assert logprob == pytest.approx(tiny.score([BOS], [token("x")]).logprob, abs=1e-4)
    assert blank[0] < 0
    assert harness.loglikelihood_rolling(requests(("",))) == [0]
    with pytest.raises(ValueError, match="97 tokens, but the context holds 96"):
        harness.loglikelihood(requests(("y", "x" * 97)))
    with pytest.raises(ValueError, match="max_gen_toks is 256"):
        harness.generate_until(requests(("x", {})))


def test_repeats_of_a_sampled_request_differ(harness):
    request = "x", {"do_sample": True, "temperature": 1.5, "max_gen_toks": 10}
    assert len(set(harness.generate_until(requests(request, request, request)))) == 3


def test_one_beam_is_no_beam_search(harness):
    short = {"max_gen_toks": 5}
    plain, beam = harness.generate_until(requests(("x", short), ("x", short | {"num_beams": 1})))
    assert plain == beam
    with pytest.raises(ValueError, match="no beam search"):
        harness.generate_until(requests(("x", short | {"num_beams": 4})))


def test_options_that_the_harnesss_users_pass(harness, tiny_folder):
    arguments = f"pretrained={tiny_folder},dtype=float32,add_bos_token=True,trust_remote_code=True"
    with_bos = harness.create_from_arg_string(arguments, {"batch_size": 8})
    assert with_bos.tok_encode("x") == [BOS, *harness.tok_encode("x")] == [BOS, token("x")]


def test_the_harnesss_own_command(harness, tiny_folder, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"text": "xyz"}\n')
    (tmp_path / "mine.yaml").write_text(
        "task: mine\ndataset_path: json\ndataset_kwargs: {data_files: rows.jsonl, cache_dir: c}\n"
        "test_split: train\noutput_type: loglikelihood_rolling\n"
        "doc_to_text: ''\ndoc_to_target: text\n"
    )
    command = [sys.executable, "-m", "jaxgen.evaluation.harness", "--model", "jaxgen"]
    command += ["--model_args", f"pretrained={tiny_folder},dtype=float32", "--tasks", "mine.yaml"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    (logprob,) = harness.loglikelihood_rolling(requests(("xyz",)))
    assert f"{-logprob / 3 / np.log(2):.3f}"[:-1] in done.stdout, done.stderr
