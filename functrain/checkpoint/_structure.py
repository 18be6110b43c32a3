"""A tree's containers as JSON, and back without importing or calling anything that it names."""

import collections
import functools
import sys
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from functrain._core import stored_types
from functrain._core.leaves import is_box, path_name, unbox
from functrain._core.records import Record, rebuilt, settings_of
from functrain._core.types import PyTree
from functrain.checkpoint._leaf import StoredLeaf, describe, is_plain
from functrain.checkpoint._tree_checks import one_level


def encode(node: PyTree, path: tuple[Any, ...] = ()) -> Any:
    """`None`, a leaf's name, or a dict with a container's `type` and its `items`."""
    if unbox(node) is None:
        return None
    if is_box(node) or not jax.tree_util.is_tree_node(type(node)):
        return path_name(path)
    children, _ = one_level(node)
    items = {_key(entry): encode(child, (*path, entry)) for (entry,), child in children}
    cls = type(node)
    if cls in (list, tuple):
        return {"type": cls.__name__, "items": list(items.values())}
    named = {**_class_name(cls), "items": list(items.items())}
    if isinstance(node, tuple) and list(items) == list(getattr(cls, "_fields", [None])):
        return {"type": "namedtuple", **named}
    if isinstance(node, Record):
        settings = settings_of(node)
        if all(value is None or is_plain(value) for value in settings.values()):
            pairs = [[name, _encode_key(value)] for name, value in settings.items()]
            return {"type": "record", **named, "settings": pairs}
    keys = node if cls is dict else items  # JAX sorts a dict's keys; keep the user's order.
    return {
        "type": "ordered" if cls is collections.OrderedDict else "dict",
        "items": [[_encode_key(key), items[key]] for key in keys],
    }


def decode(node: Any, leaves: Mapping[str, Any]) -> PyTree:
    if node is None:
        return None
    if isinstance(node, str):
        return leaves[node]
    if node["type"] in ("list", "tuple"):
        values = [decode(child, leaves) for child in node["items"]]
        return values if node["type"] == "list" else tuple(values)
    items = {decode_key(key): decode(child, leaves) for key, child in node["items"]}
    if node["type"] == "namedtuple" and stored_types.is_ours(node["module"]):
        return stored_types.own_named_tuple(node["name"], tuple(items))(*items.values())
    if node["type"] == "namedtuple":
        cls = _find_class(node, tuple)
        if getattr(cls, "_fields", None) != tuple(items):
            cls = _stand_in(node["name"].rpartition(".")[2], tuple(items))
        return tuple.__new__(cls, items.values())
    if node["type"] == "record" and (cls := _find_class(node, Record)):
        settings = {name: decode_key(value) for name, value in node["settings"]}
        if items.keys() >= set(cls._arrays) and settings.keys() >= set(cls._settings):
            return rebuilt(cls, items, settings)
    return collections.OrderedDict(items) if node["type"] == "ordered" else items


def _key(entry: Any) -> Any:
    """The dict key, attribute name or index in one entry of a JAX key path."""
    for attribute in ("key", "name", "idx"):
        if hasattr(entry, attribute):
            return getattr(entry, attribute)
    return entry


def _encode_key(key: Any) -> Any:
    key = key.item() if isinstance(key, np.generic) else key
    if key is None or type(key) is str:
        return key
    if isinstance(key, tuple):
        return [_encode_key(part) for part in key]
    if is_plain(key):
        leaf = describe("", key)
        return {leaf.kind: leaf.text}
    return str(key)


def decode_key(key: Any) -> Any:
    if isinstance(key, dict):
        [(kind, text)] = key.items()
        return StoredLeaf(kind, text=text).value()
    return tuple(map(decode_key, key)) if isinstance(key, list) else key


def _class_name(cls: type) -> dict[str, str]:
    if name := stored_types.stored_name(cls):
        return {"module": stored_types.PACKAGE, "name": name}
    return {"module": cls.__module__, "name": cls.__qualname__}


def _find_class(node: Any, base: type) -> Any:
    """The class that `node` names, if the program already has it and it derives from `base`."""
    if stored_types.is_ours(node["module"]):
        found = stored_types.stored_type(node["name"])
    else:
        found = _already_imported(node["module"], node["name"])
    return found if issubclass(type(found), type) and issubclass(found, base) else None


def _already_imported(module: str, qualified_name: str) -> Any:
    found: Any = sys.modules.get(module)
    for name in qualified_name.split("."):
        # Plain `getattr` would run a lazy module's hooks.
        try:
            found = object.__getattribute__(found, "__dict__")[name]
        except (AttributeError, KeyError):
            return None
    return found


@functools.lru_cache(maxsize=1024)
def _stand_in(name: str, fields: tuple[str, ...]) -> Any:
    """Cached, so that two loads of one file have the same structure."""
    return collections.namedtuple(name, fields, rename=True)
