"""Executing a notebook. As a script, it writes the outputs into the notebooks that it is given."""

import sys
import time

import nbclient
import nbformat

WIDGET = "application/vnd.jupyter.widget-view+json"


def execute(notebook, folder=None):
    """Run `notebook` in a fresh kernel of this Python, and fill in its outputs."""
    options = {"record_timing": False, "store_widget_state": False, "coalesce_streams": True}
    return nbclient.execute(notebook, cwd=folder, timeout=300, **options)


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def refresh(path):
    notebook = execute(nbformat.read(path, as_version=4))
    notebook.metadata.language_info = {"name": "python"}
    for output in outputs(notebook):
        if WIDGET in output.get("data", {}):  # without its kernel, it would show as an error
            output.data = {"text/plain": "Run this cell to get the sliders."}
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for path in sys.argv[1:]:
        start = time.perf_counter()
        refresh(path)
        print(f"{path}: {time.perf_counter() - start:.0f} s")
