"""List the arrays in a checkpoint, and check its checksums."""

import argparse
import collections
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from functrain.cli._reading import read
from functrain.cli._terminal import printable
from functrain.interop._files.limits import MAX_DEPTH, MAX_ENTRIES
from functrain.interop._files.plain import plain_data

_STEP_NAMES = ("step", "global_step", "iteration", "iter_num", "last_epoch")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", type=Path, help="a functrain, torch or safetensors file, or a folder"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    contents = read(args.file)
    leaves = list(_leaves(contents.value))
    arrays = [(path, leaf) for path, leaf in leaves if isinstance(leaf, np.ndarray | jax.Array)]
    summary = {
        "format": contents.format,
        "checksums": "ok" if contents.verified else "none",
        "step": _step(leaves),
        "count": sum(array.size for _, array in arrays),
        "bytes": sum(array.size * array.dtype.itemsize for _, array in arrays),
        "placeholders": sorted(contents.placeholders),
        "arrays": [
            {"name": ".".join(path), "shape": a.shape, "dtype": str(a.dtype), "count": a.size}
            for path, a in arrays
        ],
    }
    print(json.dumps(summary) if args.json else _as_text(summary))


def _leaves(root: Any) -> Iterator[tuple[tuple[str, ...], Any]]:
    """In the file's order. Objects are entered once each, as they often refer to one another."""
    stack: list[tuple[tuple[str, ...], Any]] = [((), root)]
    objects: set[int] = set()
    for _ in range(MAX_ENTRIES):
        if not stack:
            return
        path, node = stack.pop()
        plain = plain_data(node)
        if len(path) > MAX_DEPTH:
            raise ValueError(f"{'.'.join(path[:5])} holds itself, or is nested too deeply to list")
        if plain is not node:
            if id(node) not in objects:
                objects.add(id(node))
                stack.append((path, plain))
        elif isinstance(node, dict | list | tuple):
            items = node.items() if isinstance(node, dict) else enumerate(node)
            stack += reversed([((*path, str(key)), child) for key, child in items])
        else:
            yield path, node
    raise ValueError(f"the file holds more than {MAX_ENTRIES:,} entries")


def _step(leaves: list[tuple[tuple[str, ...], Any]]) -> int | None:
    """The counter nearest to the root; among equals, such as an optimizer's, the highest."""
    found = collections.defaultdict(list)
    for path, leaf in leaves:
        is_number = isinstance(leaf, int | float | np.generic | np.ndarray | jax.Array)
        if path and path[-1] in _STEP_NAMES and is_number and np.ndim(leaf) == 0:
            value = np.asarray(leaf)
            if value.dtype.kind in "iuf" and np.isfinite(value):
                found[len(path), _STEP_NAMES.index(path[-1])].append(int(value))
    return max(found[min(found)]) if found else None


def _as_text(summary: dict[str, Any]) -> str:
    rows = [("name", "shape", "dtype", "count")] + [
        (printable(a["name"]), str(list(a["shape"])), a["dtype"], f"{a['count']:,}")
        for a in summary["arrays"]
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = [
        "  ".join([*map(str.ljust, row[:-1], widths), row[-1].rjust(widths[-1])]) for row in rows
    ]
    facts = {
        "format": summary["format"],
        "arrays": f"{len(rows) - 1:,} ({summary['count']:,} values, {summary['bytes']:,} bytes)",
        "step": summary["step"],
        "checksums": summary["checksums"],
        "placeholders": ", ".join(summary["placeholders"]) or None,
    }
    return "\n".join([*table, "", *(f"{k}: {v}" for k, v in facts.items() if v is not None)])
