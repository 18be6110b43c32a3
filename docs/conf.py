"""Sphinx settings that make a site of the manual, whose pages are written to read in a checkout."""

import re
from pathlib import Path

import functrain

ROOT = Path(__file__).resolve().parents[1]
LISTING = (ROOT / "parity_tests" / "interface.txt").read_text("utf-8")
PAGE_ROW = re.compile(r"^\| ?(.*?) ?\| \[.+?\]\(docs/([\w-]+)\.md\)", re.MULTILINE)

project = html_title = "functrain"
release = functrain.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 3
default_role = "code"  # docstrings mark code as Markdown does
autodoc_default_options = {"members": True, "undoc-members": True}
napoleon_use_ivar = True
autodoc_typehints = "none"
python_maximum_signature_line_length = 80
html_theme = "furo"
html_static_path = ["_static"]
html_css_files = ["wide.css"]
html_show_copyright = html_show_sourcelink = html_copy_source = False


def navigation():
    """The README's table of pages, as a table of contents for each task."""
    manual = (ROOT / "README.md").read_text("utf-8").partition("\n## Manual\n")[2]
    pages_by_task = {}
    for task, page in PAGE_ROW.findall(manual):
        if task:
            pages = pages_by_task[task] = []
        pages.append(page)
    pages_by_task["Reference"].append("api/index")
    return "".join(
        f"\n```{{toctree}}\n:hidden:\n:caption: {task}\n\n" + "\n".join(pages) + "\n```\n"
        for task, pages in pages_by_task.items()
    )


def add_navigation(app, name, source):
    if name == "index":
        source[0] += navigation()


def link_reports_as_files(app, name, source):
    """They are Markdown, but not pages of the site."""
    source[0] = source[0].replace("](../reports/", "](path:../reports/")


def hide_private_constructor(app, what, name, value, options, signature, returns):
    """A class that is listed without a signature is made by a function."""
    if what == "class" and f"{name.removeprefix('functrain.')}\n" in LISTING:
        return "", None
    return None


def tidy_docstring(app, what, name, value, options, lines):
    if lines and lines[0].startswith("Alias for field number"):
        lines.clear()
    # reStructuredText needs a break between code and a plural, as in `None`s.
    lines[:] = [re.sub(r"(?<=[\w)]`)(?=s\b)", r"\\ ", line) for line in lines]


def list_names(app, what, name, value, options, lines):
    """A long page starts with its names."""
    if what == "module" and len(value.__all__) > 5:
        links = [f":py:obj:`~{name}.{member}`" for member in sorted(value.__all__, key=str.lower)]
        lines += ["", " · ".join(links), ""]


def setup(app):
    app.connect("source-read", add_navigation)
    app.connect("source-read", link_reports_as_files)
    app.connect("autodoc-process-signature", hide_private_constructor)
    app.connect("autodoc-process-docstring", tidy_docstring)
    app.connect("autodoc-process-docstring", list_names)
