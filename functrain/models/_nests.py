"""Nests of dicts, tuples and lists, as modules take and return them."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from functrain.models._graph import Path


def map_leaves(function: Callable[[Path, Any], Any], nest: Any, path: Path = ()) -> Any:
    """The nest with `function(path, leaf)` for each leaf. Any mapping becomes a dict."""
    if isinstance(nest, Mapping):
        return {key: map_leaves(function, item, (*path, key)) for key, item in nest.items()}
    if not isinstance(nest, tuple | list):
        return function(path, nest)
    items = [map_leaves(function, item, (*path, index)) for index, item in enumerate(nest)]
    if hasattr(nest, "_fields"):
        return type(nest)(*items)
    return tuple(items) if isinstance(nest, tuple) else items


def leaves(nest: Any) -> dict[Path, Any]:
    by_path: dict[Path, Any] = {}
    map_leaves(by_path.__setitem__, nest)
    return by_path


def plain_outputs(outputs: Any) -> Any:
    """A module's outputs in plain containers, without transformers' caches for generation."""
    if dataclasses.is_dataclass(outputs) and not isinstance(outputs, Mapping):
        outputs = {f.name: getattr(outputs, f.name) for f in dataclasses.fields(outputs)}
    if isinstance(outputs, Mapping):
        return {key: plain_outputs(item) for key, item in outputs.items() if not _is_cache(item)}
    if isinstance(outputs, tuple):
        return tuple(map(plain_outputs, outputs))
    if isinstance(outputs, list):
        return list(map(plain_outputs, outputs))
    return None if _is_cache(outputs) else outputs


def _is_cache(value: object) -> bool:
    for kind in type(value).__mro__:
        if kind.__module__.startswith("transformers.") and kind.__name__.endswith("Cache"):
            return True
    return False


def path_text(root: str, path: Path) -> str:
    return root + "".join(f"[{key!r}]" for key in path)
