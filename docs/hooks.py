"""MkDocs hooks that make a site of the manual, whose pages are written to be read in a checkout."""

import os
import re
from pathlib import Path

import griffe
from mkdocs.structure.files import File

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
README = ROOT / "README.md"
LISTING = (ROOT / "parity_tests" / "interface.txt").read_text("utf-8")
LINK = re.compile(r"(?<=\]\()(?!https?:)[^)#]+")
DOCTEST = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)
PACKAGES = sorted(path.parent.name for path in ROOT.glob("functrain/[a-z]*/__init__.py"))
PUBLIC = [name for name in PACKAGES if name != "cli"]


class Reference(griffe.Extension):
    def on_class_members(self, *, cls, **_):
        """A class that is listed without a signature has a private constructor."""
        if f".{cls.name}\n" in LISTING:
            cls.members.pop("__init__", None)

    def on_instance(self, *, obj, **_):
        """Fence the doctests, which Markdown would take for quotations."""
        if obj.docstring:
            obj.docstring.value = DOCTEST.sub(r"```pycon\n\g<0>\n```", obj.docstring.value)


def on_config(config):
    """The README's table of pages is the navigation."""
    manual = README.read_text("utf-8").partition("\n## Manual\n")[2]
    pages = re.findall(r"^\| \[(.+?)\]\(docs/(.+?)\)", manual, re.MULTILINE)
    config.nav = [
        {"Overview": "index.md"},
        *({title: page} for title, page in pages),
        {"Reference": [{name: f"reference/{name}.md"} for name in PUBLIC]},
    ]


def on_files(files, config):
    """Add the README, the reference, and every file outside docs/ that a page links to."""
    added = {"index.md": README.read_bytes()}
    added |= {f"reference/{name}.md": f"::: functrain.{name}\n" for name in PUBLIC}
    for page in [README, *DOCS.glob("*.md")]:
        for link in LINK.findall(page.read_text("utf-8")):
            target = (page.parent / link).resolve()
            if target.is_file() and target != README and DOCS not in target.parents:
                added[_address(target)] = _content(target)
    for address, content in added.items():
        files.append(File.generated(config, address, content=content))


def on_page_markdown(markdown, page, **_):
    if "/" in page.file.src_uri:
        return markdown
    folder = ROOT if page.file.src_uri == "index.md" else DOCS
    return LINK.sub(lambda link: _address((folder / link[0]).resolve()), markdown)


def _address(target):
    if target == README:
        return "index.md"
    address = Path(os.path.relpath(target, DOCS if DOCS in target.parents else ROOT)).as_posix()
    return f"{address}.md" if target.suffix == ".py" else address


def _content(target):
    if target.suffix == ".py":
        return f"# {target.name}\n\n````python\n{target.read_text('utf-8')}````\n"
    return target.read_bytes()
