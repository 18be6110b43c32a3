"""Executing a notebook. As a script, it writes the outputs into the notebooks that it is given."""

import os
import re
import sys
import tempfile
import time

WIDGET = "application/vnd.jupyter.widget-view+json"
# The kernel's cells and the notebooks' files lie in such folders.
_TEMPORARY_FOLDER = re.compile(rf"{re.escape(tempfile.gettempdir())}/\w+/")


def execute(notebook, folder=None):
    """Run `notebook` in a fresh kernel of this Python, and fill in its outputs."""
    import nbclient  # here, since pytest imports this module even where nbclient is missing

    options = {"record_timing": False, "store_widget_state": False, "coalesce_streams": True}
    # With any other backend inherited, the pictures would not reach the outputs.
    env = {**os.environ, "MPLBACKEND": "module://matplotlib_inline.backend_inline"}
    return nbclient.NotebookClient(notebook, timeout=300, **options).execute(cwd=folder, env=env)


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def refresh(path):
    import nbformat

    notebook = execute(nbformat.read(path, as_version=4))
    notebook.metadata.language_info = {"name": "python"}
    for output in outputs(notebook):
        if WIDGET in output.get("data", {}):  # without its kernel, it would show as an error
            output.data = {"text/plain": "Run this cell to get the explorer."}
        for kind in ("text/plain", "text/html"):
            if kind in output.get("data", {}):
                output.data[kind] = _TEMPORARY_FOLDER.sub("", output.data[kind])
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for path in sys.argv[1:]:
        start = time.perf_counter()
        refresh(path)
        print(f"{path}: {time.perf_counter() - start:.0f} s")
