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
        for state in list(_our_states(node)):
            _keep_by_name(state)
    for child in _children(node):
        _prune_groups(child)


def _is_groups(node: Node) -> bool:
    """The state of `optim.groups` is a plain dict, so it is known by what it holds: the states of
    several optimizers on one tree. Were another dict taken for it, its states would still resume,
    since an optimizer finds its slots by name."""
    if _kind(node) != "dict" or len(node["items"]) < 2 or not _is_optimizer_state(node):
        return False
    outlines = set()
    for state in _our_states(node):
        for tree in _trees(state):
            outlines.add(frozenset(name for name, _ in _leaves(tree)))
    return len(outlines) == 1


def _is_optimizer_state(node: Node) -> bool:
    if _kind(node) == "dict":
        return bool(node["items"]) and all(map(_is_optimizer_state, _children(node)))
    return _kind(node) in ("namedtuple", "tuple")  # optax's chains are tuples


def _our_states(node: Node) -> Iterator[Node]:
    """The states of our rules and wrappers in a group. Plain optax still has whole trees."""
    if _kind(node) == "dict":
        for child in _children(node):
            yield from _our_states(child)
    elif _our_name(node) in _WRAPPERS:
        yield node
        yield from _our_states(dict(node["items"])["inner"])
    elif _our_name(node) and [field for field, _ in node["items"][:2]] == ["count", "step"]:
        yield node


def _trees(state: Node) -> Iterator[Node]:
    """The fields of a state that are trees like the parameters."""
    for field, child in state["items"]:
        is_by_leaf = _our_name(state) not in _WRAPPERS or field in _TREES_OF_WRAPPERS
        if is_by_leaf and _kind(child) is not None:
            yield child


def _keep_by_name(state: Node) -> None:
    """Make each tree that has gaps a dict by leaf name, as `Leaves.state_tree` does."""
    for tree in _trees(state):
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
