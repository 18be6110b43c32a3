"""From the structure that an older file holds to that of today's states.

No leaf has ever changed its name. A template finds its leaves by name and brings its own structure,
so only a load without one depends on this. The nodes are those of `_structure.encode`.
"""

import json
from collections.abc import Iterator
from typing import Any, TypeAlias

from functrain._core import stored_types
from functrain.checkpoint._structure import decode_key

Node: TypeAlias = Any

_WRAPPERS = ("AccumulateState", "FreezeState", "MasterState", "PlateauState", "SkipState")
_TREES_OF_WRAPPERS = ("grad_sum", "rows", "master")


def migrated(structure: Node, version: int) -> Node:
    if version < 2:
        structure = json.loads(json.dumps(structure))  # the steps change it in place
        _add_windows(structure)
        _prune_groups(structure)
    return structure


def _add_windows(node: Node) -> None:
    """In version 1, `TrainerState` had no `window`, and `AccumulatingState` was the one with it."""
    if _our_name(node) == "AccumulatingState":
        node["name"] = "TrainerState"
    elif _our_name(node) == "TrainerState":
        node["items"].append(["window", None])
    for child in _children(node):
        _add_windows(child)


def _prune_groups(node: Node) -> None:
    """In version 1, a group's trees had `None` for each leaf of the other groups."""
    if _is_groups(node):
        for tree in _trees_in_group(node):
            _keep_by_name(tree)
    for child in _children(node):
        _prune_groups(child)


def _is_groups(node: Node) -> bool:
    """The state of `optim.groups` is a plain dict, so it is known by what it holds: the states of
    several optimizers, on different leaves of one tree.

    A state resumes in either form, since an optimizer finds its slots by name.
    """
    if _kind(node) != "dict" or len(node["items"]) < 2 or not _is_optimizer_state(node):
        return False
    outlines = set()
    owners: dict[str, int] = {}
    for group, child in enumerate(_children(node)):
        for tree in _trees_in_group(child):
            leaves = dict(_leaves(tree))
            outlines.add(frozenset(leaves))
            for name, leaf in leaves.items():
                if leaf is not None and owners.setdefault(name, group) != group:
                    return False
    return len(outlines) == 1


def _is_optimizer_state(node: Node) -> bool:
    if _kind(node) in ("dict", "tuple"):  # groups, or a chain of optax's
        return bool(node["items"]) and all(map(_is_optimizer_state, _children(node)))
    if _kind(node) == "namedtuple" and node["module"].startswith("optax."):
        return True
    return _our_name(node) in _WRAPPERS or _is_state_of_rule(node)


def _is_state_of_rule(node: Node) -> bool:
    if _our_name(node) is None:
        return False
    return [field for field, _ in node["items"][:2]] == ["count", "step"]


def _trees_in_group(state: Node) -> Iterator[Node]:
    """The trees like the parameters that our rules and wrappers keep. Plain optax's stay whole."""
    is_wrapper = _our_name(state) in _WRAPPERS
    for field, child in _items(state):
        if _kind(state) == "dict" or (is_wrapper and field == "inner"):
            yield from _trees_in_group(child)
        elif _kind(child) is None:
            continue
        elif _is_state_of_rule(state) or (is_wrapper and field in _TREES_OF_WRAPPERS):
            yield child


def _keep_by_name(tree: Node) -> None:
    """Make a tree that has gaps a dict by leaf name, as `Leaves.state_tree` does."""
    leaves = dict(_leaves(tree))
    if None in leaves.values():
        tree.clear()
        tree["type"] = "dict"
        tree["items"] = [[name, leaf] for name, leaf in leaves.items() if leaf is not None]


def _leaves(node: Node, path: tuple[str, ...] = ()) -> Iterator[tuple[str, str | None]]:
    """Each leaf's name in this tree, and its name in the file. A gap has `None` for that."""
    if _kind(node) is None:
        yield ".".join(path), node
        return
    for key, child in _items(node):
        yield from _leaves(child, (*path, str(key)))


def _items(node: Node) -> list[tuple[Any, Node]]:
    if _kind(node) is None:
        return []
    if _kind(node) in ("list", "tuple"):
        return list(enumerate(node["items"]))
    return [(decode_key(key), child) for key, child in node["items"]]


def _children(node: Node) -> list[Node]:
    return [child for _, child in _items(node)]


def _kind(node: Node) -> str | None:
    """`None` for a leaf."""
    return node["type"] if isinstance(node, dict) else None


def _our_name(node: Node) -> str | None:
    if _kind(node) == "namedtuple" and stored_types.is_ours(node["module"]):
        return str(node["name"])
    return None
