"""The notebooks are stored with their outputs, and they run."""

import re
from pathlib import Path

import nbclient
import nbformat
import pytest

NOTEBOOKS = sorted(Path(__file__).parents[2].glob("notebooks/*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


@each_notebook
def test_it_is_stored_as_one_clean_run_left_it(path):
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell.outputs]
    assert outputs
    for output in outputs:
        assert output.output_type != "error"
        text = output.get("text") or output.data.get("text/plain", "")
        assert not re.search(r"(?<![\w/])/\w+/[\w.]+", text), "This looks like a local path."


@pytest.mark.hub
@pytest.mark.slow
@each_notebook
def test_it_runs(path, tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_NUM_CPU_DEVICES", raising=False)  # a reader has not set it
    nbclient.execute(nbformat.read(path, 4), cwd=tmp_path, timeout=600)
