"""The notebooks run, and read without a kernel. Their cells assert what their text claims."""

import re

import pytest

pytest.importorskip("ipykernel")
pytest.importorskip("nbclient")

import nbformat

from parity_tests.helpers.pages import ROOT
from parity_tests.tools.notebooks import WIDGET, execute, outputs

pytestmark = [pytest.mark.slow, pytest.mark.optimized]

FOLDER = ROOT / "notebooks"
NEEDS = {
    "porting": ("matplotlib", "torch", "transformers"),
    "precision": ("matplotlib", "sklearn"),
    "schedules": ("matplotlib", "anywidget", "ipywidgets", "plotly"),
}
NAMES = sorted(path.stem for path in FOLDER.glob("*.ipynb"))


def read(name):
    return nbformat.read(FOLDER / f"{name}.ipynb", as_version=4)


def runnable(name):
    for package in NEEDS[name]:
        pytest.importorskip(package)
    return read(name)


def count(notebook, kind):
    return sum(kind in output.get("data", {}) for output in outputs(notebook))


@pytest.mark.parametrize("name", NAMES)
def test_notebook_draws_what_is_committed_and_each_cell_runs_again(name, tmp_path):
    notebook = runnable(name)
    # Backwards, so that no cell finds its inputs made anew by the one before it.
    again = [cell.source for cell in reversed(notebook.cells) if cell.cell_type == "code"]
    notebook.cells += map(nbformat.v4.new_code_cell, again)
    executed = execute(notebook, tmp_path)
    assert count(executed, "image/png") == 2 * count(read(name), "image/png")
    assert not list(tmp_path.iterdir())


def test_schedules_runs_without_torch(tmp_path):
    notebook = runnable("schedules")
    notebook.cells.insert(0, nbformat.v4.new_code_cell("import sys; sys.modules['torch'] = None"))
    executed = execute(notebook, tmp_path)
    assert count(executed, WIDGET) == 1
    assert count(executed, "image/png") == count(read("schedules"), "image/png")


@pytest.mark.parametrize("name", NAMES)
def test_committed_notebook_reads_without_a_kernel(name):
    notebook = read(name)
    nbformat.validate(notebook)
    numbers = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert numbers == list(range(1, len(numbers) + 1)), "run `make run-notebooks`"
    assert count(notebook, "image/png") >= 2
    assert count(notebook, WIDGET) == 0, "run `make run-notebooks`"
    assert (FOLDER / f"{name}.ipynb").stat().st_size < 500_000
    for output in outputs(notebook):
        assert output.output_type != "error"
        assert output.get("name") != "stderr", output.text
        text = output.get("text") or output.data.get("text/plain", "")
        assert not re.search(r"(?<!\w)/\w+/|0x[0-9a-f]{6}", text)
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            for target in re.findall(r"\]\(([^)#]+)", cell.source):
                assert (FOLDER / target).exists(), target
