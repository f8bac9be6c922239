"""Files that the released version wrote still open and resume."""

import json
import shutil

import make_released
import numpy as np
import pytest
from make_released import DIRECTORY

EXPECTED = json.loads((DIRECTORY / "expected.json").read_text())


@pytest.mark.parametrize("name", ["dense", "int4"])
def test_saved_model_gives_the_same_logits(name):
    np.testing.assert_allclose(make_released.compute_logits(name), EXPECTED[name], atol=1e-3)


def test_interrupted_batch_job_resumes(tmp_path, capsys):
    output_path = tmp_path / "output.jsonl"
    shutil.copyfile(DIRECTORY / "batch-output.jsonl", output_path)
    assert make_released.run_batch_job(output_path) == 0
    assert "Resuming after 2 rows" in capsys.readouterr().err
    records = map(json.loads, output_path.read_bytes().splitlines())
    assert sorted(records, key=lambda record: record["line"]) == EXPECTED["batch"]


@pytest.mark.slow
def test_training_checkpoint_resumes(tmp_path):
    directory = shutil.copytree(DIRECTORY / "training", tmp_path / "training")
    trainer = make_released.create_trainer()
    trainer.train(0, checkpoints=directory)
    assert trainer.losses == EXPECTED["losses"][:2]
    trainer.train(4)
    np.testing.assert_allclose(trainer.losses, EXPECTED["losses"], rtol=1e-4)
