"""Tied weights: an `{alias: source}` map of leaf names."""

import itertools
from collections.abc import Mapping
from typing import Any

from functrain._core.leaves import Leaves, flatten, path_name
from functrain._core.selectors import near_names
from functrain._core.types import PyTree


def check_ties(leaves: Leaves, ties: Mapping[str, str]) -> None:
    if not _maps_names_to_names(ties):
        raise TypeError(f"ties must map each alias's name to its source's name, got {ties!r}")
    for alias, source in ties.items():
        if source in ties:
            raise ValueError(f"ties: the source of {alias!r}, {source!r}, is itself an alias")
        if source not in leaves:
            raise ValueError(f"ties: there is no leaf {source!r}. {near_names(source, leaves)}")


def _maps_names_to_names(ties: object) -> bool:
    if not isinstance(ties, Mapping):
        return False
    return all(isinstance(name, str) for name in [*ties.keys(), *ties.values()])


def put_back(tree: PyTree, ties: Mapping[str, str]) -> PyTree:
    """`tree` with each source in its alias's place too, which is made if it is absent."""
    leaves = flatten(tree)
    check_ties(leaves, ties)
    nodes = dict(zip(leaves.source.names, leaves.source.nodes, strict=True))
    tree = leaves.merge({alias: nodes[source] for alias, source in ties.items()})
    dotted_keys = _has_dotted_keys(leaves)
    for alias, source in ties.items():
        if alias not in nodes:
            tree = _insert(tree, alias.split("."), nodes[source], alias, dotted_keys)
    return tree


def _has_dotted_keys(leaves: Leaves) -> bool:
    """Whether the tree has keys such as `"fc.weight"`, as a torch `state_dict` does."""
    keys = itertools.chain.from_iterable(leaves.source.paths)
    return any("." in path_name([key]) for key in keys)


def _insert(node: PyTree, parts: list[str], leaf: PyTree, alias: str, dotted_keys: bool) -> PyTree:
    """Add a key that a nest of dicts and lists lacks, in the style of the keys it has."""
    head, rest = parts[0], parts[1:]
    if type(node) in (list, tuple) and rest and head.isdigit() and int(head) < len(node):
        items = list(node)
        items[int(head)] = _insert(items[int(head)], rest, leaf, alias, dotted_keys)
        return type(node)(items)
    if not isinstance(node, Mapping):
        raise ValueError(
            f"ties: there is no place for {alias!r} in a {type(node).__name__}. "
            "Leave None there, as tree.drop_tied does."
        )
    key = next((key for key in node if str(key) == head), None)
    if key is None and (dotted_keys or not rest):
        added = {".".join(parts): leaf}
    elif not rest:
        raise ValueError(f"ties: the alias {alias!r} names a branch, not a leaf")
    elif key is None:
        added = {head: _insert({}, rest, leaf, alias, dotted_keys)}
    else:
        branch = {} if node[key] is None else node[key]
        added = {key: _insert(branch, rest, leaf, alias, dotted_keys)}
    rebuild: Any = type(node)
    return rebuild({**node, **added})
