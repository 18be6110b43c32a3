"""Find where two traces part. Exits with 0 if they agree, 1 if they differ and 2 on an error."""

import argparse
import dataclasses
import json
import math
from typing import Any

from functrain import parity
from functrain._core.tables import printable
from functrain._io.files import local_path
from functrain.cli._terminal import progress

FAILURE = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="the reference's trace")
    parser.add_argument("b", metavar="B", help="the port's trace")
    parser.add_argument("--mapping", metavar="FILE", help="interop's mapping, as JSON")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(args: argparse.Namespace) -> int:
    mapping = None if args.mapping is None else _read_mapping(args.mapping)
    with progress("comparing"):
        report = parity.compare(args.a, args.b, mapping)
    if args.json:
        print(json.dumps(_strict({"ok": report.ok, **dataclasses.asdict(report)}), indent=2))
    else:
        print("\n".join(map(printable, str(report).splitlines())))
    return 0 if report.ok else 1


def _read_mapping(path: str) -> dict[str, Any]:
    text = local_path(path).read_bytes()
    try:
        mapping = json.loads(text, object_pairs_hook=_without_conflicts)
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply: a mapping is one flat object") from None
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if mapping is None:
        return {}
    if not isinstance(mapping, dict):
        raise ValueError(f"{path} must hold one JSON object, from torch's names to ours")
    for name, target in mapping.items():
        parts = target if isinstance(target, list) else [target]
        if any(isinstance(part, list | dict) for part in parts):
            raise ValueError(
                f"{path} is nested too deeply: {name!r} must map to a name, a [name, layout] "
                "pair or null"
            )
    return mapping


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON would keep only the last of two entries for one name."""
    entries: dict[str, Any] = {}
    for name, target in pairs:
        if name in entries and entries[name] != target:
            raise ValueError(f"the mapping has two different entries for {name!r}")
        entries[name] = target
    return entries


def _strict(value: Any) -> Any:
    """JSON has no infinity and no NaN, so they become strings."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value
