"""Plain text, and tables of it."""

from collections.abc import Collection, Sequence

_WIDEST_COLUMN = 120  # one very long cell must not pad every other row to its length


def aligned(rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> list[str]:
    """One line for each row. The columns numbered in `right` are aligned to the right."""
    widths = [min(max(map(len, column)), _WIDEST_COLUMN) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = []
        for index, (cell, width) in enumerate(zip(row, widths, strict=True)):
            cells.append(cell.rjust(width) if index in right else cell.ljust(width))
        lines.append("  ".join(cells).rstrip())
    return lines


def printable(text: str) -> str:
    """Names come from files, and must not reach a terminal as control codes."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
