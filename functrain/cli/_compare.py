"""Find where two traces part. Exits with 0 if they agree, 1 if they differ and 2 on an error."""

import argparse
import dataclasses
import json
import math
from pathlib import Path
from typing import Any

from functrain import parity
from functrain.cli._terminal import printable, progress

FAILURE = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", type=Path, help="the reference's trace")
    parser.add_argument("b", metavar="B", type=Path, help="the port's trace")
    parser.add_argument("--mapping", metavar="FILE", type=Path, help="interop's mapping, as JSON")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(args: argparse.Namespace) -> int:
    try:
        mapping = args.mapping and json.loads(args.mapping.read_bytes())
    except ValueError as error:
        raise ValueError(f"{args.mapping} is not JSON: {error}") from None
    with progress("comparing"):
        report = parity.compare(args.a, args.b, mapping)
    if args.json:
        print(json.dumps(_strict({"ok": report.ok, **dataclasses.asdict(report)}), indent=2))
    else:
        print("\n".join(map(printable, str(report).splitlines())))
    return 0 if report.ok else 1


def _strict(value: Any) -> Any:
    """JSON has no infinity and no NaN, so they become strings."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
