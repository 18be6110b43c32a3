"""A pytree seen as leaves by name, and the way back."""

import functools
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath, PyTreeDef

from functrain._core.selectors import NameIndex, chosen_names, listed
from functrain._core.types import PyTree, Selector

_BOX_TYPES = (("flax.nnx", "Variable"), ("flax.core.meta", "AxisMetadata"))
_MOST_PROBLEMS_SHOWN = 20


def is_instance(value: object, module: str, class_name: str) -> bool:
    """`isinstance` for a class of an optional package, which is never imported for it."""
    return isinstance(value, getattr(sys.modules.get(module), class_name, ()))


def is_box(node: object) -> bool:
    """Whether `node` is one of flax's wrappers around a single array."""
    for module, class_name in _BOX_TYPES:
        if is_instance(node, module, class_name):
            return len(jax.tree.leaves(node)) <= 1
    return False


def unbox(node: PyTree) -> Any:
    """The array in a box, or `None` if it is empty. Anything else is returned as it is."""
    if not is_box(node):
        return node
    contents = jax.tree.leaves(node)
    return contents[0] if contents else None


def is_array(value: object) -> bool:
    return isinstance(value, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def path_name(path: Iterable[object]) -> str:
    return jax.tree_util.keystr(tuple(path), simple=True, separator=".")


def ancestors(name: str) -> Iterator[str]:
    """`a.b.c`, `a.b`, `a` and the root's empty name."""
    yield name
    while name:
        name = name.rpartition(".")[0]
        yield name


def quoted(name: str) -> str:
    return repr(name) if name else "the root leaf"


def refuse(summary: str, problems: list[str]) -> None:
    """Raise one error that lists the problems, if there are any."""
    if problems:
        lines = listed(problems, _MOST_PROBLEMS_SHOWN, separator="\n  ")
        raise ValueError(f"{summary}:\n  {lines}")


@dataclass(frozen=True, eq=False)
class _Source:
    """What `flatten` found. All but `leaves` cover boxes and `None`s too."""

    treedef: PyTreeDef
    paths: list[KeyPath[Any]]
    names: list[str]
    places: dict[str, int]
    """Each name's index in the lists."""
    nodes: list[Any]
    leaves: dict[str, Any]

    @functools.cached_property
    def index(self) -> NameIndex:
        return NameIndex(self.leaves)


@dataclass(frozen=True, eq=False)
class Leaves(Mapping[str, Any]):
    """Some or all of a tree's leaves by name, unboxed, with the tree that they came from.

    An optimizer has one of these for each group, so what is done for a few of the leaves must not
    take a step in Python for each leaf of the tree.
    """

    source: _Source
    _values: dict[str, Any]
    is_group: bool = field(default=False, kw_only=True)

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __contains__(self, name: object) -> bool:
        return name in self._values

    @functools.cached_property
    def _ranks(self) -> dict[str, int]:
        return {name: rank for rank, name in enumerate(self._values)}

    def only(self, names: Iterable[str]) -> "Leaves":
        kept = sorted(self._values.keys() & set(names), key=self._ranks.__getitem__)
        return self.holding({name: self._values[name] for name in kept})

    def without(self, names: Iterable[str]) -> "Leaves":
        return self.only(set(self) - set(names))

    def holding(self, values: Mapping[str, Any]) -> "Leaves":
        """These values in place of ours, as leaves of the same source tree."""
        return replace(self, _values=dict(values))

    def select(self, selector: Selector, argument: str = "selector") -> "Leaves":
        """Globs are checked against the whole tree: one may miss a group, but not the model."""
        return self.only(chosen_names(selector, self, self.source.index, argument))

    def floating(self) -> "Leaves":
        """The floating leaves. Complex ones, and torch's tensors, are refused by name."""
        paths, places = self.source.paths, self.source.places
        return self.only(n for n, leaf in self.items() if _is_floating(n, paths[places[n]], leaf))

    def build(self, values: Mapping[str, Any]) -> PyTree:
        """The source tree with these values, and `None` for every other leaf."""
        nodes = []
        for name, node in zip(self.source.names, self.source.nodes, strict=True):
            nodes.append(_rebox(node, values.get(name)))
        return self.source.treedef.unflatten(nodes)

    def merge(self, values: Mapping[str, Any]) -> PyTree:
        """The source tree with these values, and every other leaf as it was."""
        return self.build({**self.source.leaves, **values})

    def as_group(self) -> "Leaves":
        return replace(self, is_group=True)

    def state_tree(self, values: Mapping[str, Any]) -> PyTree:
        """`build(values)`, but a group that has only some of the leaves gets a dict by leaf name.

        The leaves have the same names and boxes either way. With a `None` for each leaf of the
        others, a state would grow with the leaves times the groups.
        """
        source = self.source
        if not self.is_group or len(values) == len(source.names):
            return self.build(values)
        by_name = {}
        for name, value in values.items():
            by_name[name] = _rebox(source.nodes[source.places[name]], value)
        return by_name

    def match(self, tree: PyTree, what: str, *, none_ok: bool = False) -> dict[str, Any]:
        """The leaves of `tree` that go with ours, by name, after checking names and shapes.

        With `none_ok`, a leaf or a whole branch may be `None`, and is left out of the result.
        """
        other = flatten(tree)
        nones = set(other.source.names) - set(other)
        problems = []
        for name, leaf in other.items():
            if name not in self.source.leaves:
                problems.append(
                    f"{quoted(name)}: expected no such leaf, found shape {np.shape(leaf)}"
                )
        for name, leaf in self.items():
            expected = f"shape {np.shape(leaf)}"
            if name in other:
                found = f"shape {np.shape(other[name])}"
            elif not nones.intersection(ancestors(name)):
                found = "no such leaf"
            elif none_ok:
                continue
            else:
                found = "None"
            if found != expected:
                problems.append(f"{quoted(name)}: expected {expected}, found {found}")
        refuse(f"{what} does not have the expected leaves", problems)
        matched = other.only(self)
        matched.floating()  # refuses complex leaves
        return {name: matched[name] for name in self if name in matched}


def flatten(tree: PyTree) -> Leaves:
    """All leaves of `tree` by name. Two leaves with one name are refused."""
    pairs, treedef = jax.tree_util.tree_flatten_with_path(
        tree, is_leaf=lambda node: node is None or is_box(node)
    )
    paths: dict[str, KeyPath[Any]] = {}
    nodes = []
    leaves = {}
    for path, node in pairs:
        name = path_name(path)
        if name in paths:
            both = f"{jax.tree_util.keystr(paths[name])} and {jax.tree_util.keystr(path)}"
            raise ValueError(f"two leaves have the name {name!r}: {both}. Rename one of them.")
        paths[name] = path
        nodes.append(node)
        leaf = unbox(node)
        if leaf is not None:
            leaves[name] = leaf
    places = {name: place for place, name in enumerate(paths)}
    source = _Source(treedef, list(paths.values()), list(paths), places, nodes, leaves)
    return Leaves(source, leaves)


def _rebox(node: PyTree, value: PyTree) -> PyTree:
    """`value` in the place of `node`, and in its box if it had one."""
    if not is_box(node) or is_box(value):
        return value
    if unbox(node) is None:  # an empty box
        return node if value is None else value
    if value is None:
        return None
    return jax.tree.map(lambda _: value, node)


def _is_floating(name: str, path: KeyPath[Any], leaf: Any) -> bool:
    if is_instance(leaf, "torch", "Tensor"):
        raise TypeError(f"{quoted(name)} is a torch tensor. Convert it with devices.put.")
    if isinstance(leaf, complex) or (
        is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.complexfloating)
    ):
        raise TypeError(f"{quoted(name)} is complex. Store its real and imaginary parts apart.")
    if is_array(leaf):
        return bool(jnp.issubdtype(leaf.dtype, jnp.floating))
    # A Python float on a module is a setting, such as an equinox Dropout's `p`.
    is_attribute = bool(path) and isinstance(path[-1], jax.tree_util.GetAttrKey)
    return isinstance(leaf, float) and not is_attribute
