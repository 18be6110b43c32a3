"""List the arrays in a checkpoint, and check its checksums."""

import argparse
import collections
import json
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from functrain._core.tables import aligned, printable
from functrain._io.streaming import Deferred
from functrain.cli import _reading
from functrain.interop.files.limits import MAX_DEPTH, MAX_ENTRIES
from functrain.interop.files.placeholder import plain_data

_ARRAYS = (np.ndarray, jax.Array, Deferred)
_STEP_NAMES = ("step", "global_step", "iteration", "iter_num", "last_epoch")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="a functrain, torch or safetensors file, or a folder")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    _reading.add_memory_argument(parser)


def run(args: argparse.Namespace) -> None:
    contents, _ = _reading.read(args.file, args.max_memory)
    leaves = list(_leaves(contents.value))
    arrays = [(path, leaf) for path, leaf in leaves if isinstance(leaf, _ARRAYS)]
    summary: dict[str, Any] = {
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
    if contents.metadata:
        summary["metadata"] = dict(contents.metadata)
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
    arrays = summary["arrays"]
    lines = [*_table(arrays), "", f"format: {summary['format']}"]
    totals = f"{summary['count']:,} values, {summary['bytes']:,} bytes"
    lines.append(f"arrays: {len(arrays):,} ({totals})")
    if summary["step"] is not None:
        lines.append(f"step: {summary['step']}")
    lines.append(f"checksums: {summary['checksums']}")
    for label in ("placeholders", "metadata"):
        if summary.get(label):
            lines.append(f"{label}: {printable(', '.join(summary[label]))}")
    return "\n".join(lines)


def _table(arrays: list[dict[str, Any]]) -> list[str]:
    rows = [("name", "shape", "dtype", "count")]
    for array in arrays:
        name, shape = printable(array["name"]), str(list(array["shape"]))
        rows.append((name, shape, array["dtype"], f"{array['count']:,}"))
    return aligned(rows, right=[3])
