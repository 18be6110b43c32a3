"""The manual's pages and their fenced blocks."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PROCESSES = ROOT / "parity_tests" / "processes"
README = ROOT / "README.md"
SITE_INDEX = ROOT / "docs" / "index.md"  # it only includes the README
PAGES = [README, *sorted(set((ROOT / "docs").glob("*.md")) - {SITE_INDEX})]


def blocks(page, language="python"):
    """Each block after as many empty lines as precede it, so that tracebacks give its place."""
    text = page.read_text(encoding="utf-8")
    return [
        "\n" * text.count("\n", 0, match.start(1)) + match[1]
        for match in re.finditer(rf"^```{language}\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)
    ]
