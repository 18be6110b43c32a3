"""Write a checkpoint in the format that OUT's suffix names. Names and layouts do not change."""

import argparse
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from functrain import checkpoint, interop
from functrain.cli._reading import read
from functrain.cli._terminal import progress
from functrain.interop._files.limits import MAX_DEPTH, MAX_ENTRIES
from functrain.interop._files.plain import describe_change, plain_data

_TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="IN", type=Path, help="anything that inspect reads")
    parser.add_argument(
        "target", metavar="OUT", type=Path, help=f".safetensors, or {', '.join(_TORCH_SUFFIXES)}"
    )
    parser.add_argument("--force", action="store_true", help="replace OUT if it exists")


def run(args: argparse.Namespace) -> None:
    for_torch = args.target.suffix in _TORCH_SUFFIXES
    if not for_torch and args.target.suffix != ".safetensors":
        raise ValueError(
            f"{args.target} must end in .safetensors, or for torch in {', '.join(_TORCH_SUFFIXES)}"
        )
    if args.target.exists() and not args.force:
        raise FileExistsError(f"{args.target} exists. To replace it, pass --force.")
    contents = read(args.source)
    value = contents.value
    if for_torch and contents.format == "functrain":
        value = _changed(value, _key_as_data)
    elif not for_torch and contents.format != "functrain":
        value = _changed(value, _storable)
    with progress(f"writing {args.target}"):
        (interop.save if for_torch else checkpoint.save)(args.target, value)


def _key_as_data(value: Any) -> Any:
    is_key = isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
    return jax.random.key_data(value) if is_key else value


def _storable(value: Any) -> Any:
    return sorted(value, key=repr) if isinstance(value, set) else plain_data(value)


def _changed(root: Any, change: Callable[[Any], Any]) -> Any:
    """`root` with `change` applied throughout, and one warning that says what it changed."""
    changes: set[str] = set()
    entries = 0

    def visit(node: Any, depth: int) -> Any:
        nonlocal entries
        entries += 1
        if depth > MAX_DEPTH or entries > MAX_ENTRIES:
            raise ValueError("the file holds objects that contain themselves, or too many entries")
        if (new := change(node)) is not node:
            changes.add(
                describe_change(node, new) if change is _storable else "PRNG keys as uint32"
            )
            return visit(new, depth + 1)
        if isinstance(node, dict):
            return {key: visit(child, depth + 1) for key, child in node.items()}
        if isinstance(node, list | tuple):
            children = [visit(child, depth + 1) for child in node]
            return getattr(node, "_make", type(node))(children)
        return node

    result = visit(root, 0)
    if changes:
        warnings.warn(f"saved {', '.join(sorted(changes))}", stacklevel=2)
    return result
