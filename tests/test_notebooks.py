from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
SLOW = ("forecast", "neural-against-exact", "real-images", "selection", "sonnenfeld2021")
OUTSIDE_DATA = {"real-images": "slacs-images", "selection": "slacs/SLACS_table.cat"}


def outputs_of(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def case(path):
    return pytest.param(path, id=path.stem, marks=[pytest.mark.slow] * (path.stem in SLOW))


@pytest.mark.parametrize("path", list(map(case, NOTEBOOKS)))
def test_a_notebook_has_its_outputs_and_runs_at_a_small_size(path, tmp_path, monkeypatch, request):
    notebook = nbformat.read(path, as_version=4)
    assert outputs_of(notebook)
    if data := OUTSIDE_DATA.get(path.stem):
        (tmp_path / Path(data).name).symlink_to(request.getfixturevalue("reference") / data)
    monkeypatch.setenv("SBI_LENS_SMALL", "1")
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = outputs_of(notebook)
    pages = [output.get("data", {}).get("text/html", "") for output in outputs]
    assert any("<table" in page and "<img" in page for page in pages)
    assert not [o.text for o in outputs if o.get("name") == "stderr" and "Warning" in o.text]
