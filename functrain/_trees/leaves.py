"""A pytree seen as leaves by name, and the way back."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from functrain._base.types import PyTree, Selector
from functrain._trees.selectors import select_names

_BOX_TYPES = (("flax.nnx", "Variable"), ("flax.core.meta", "AxisMetadata"))
_MOST_PROBLEMS_SHOWN = 20


def is_instance(value: Any, module: str, class_name: str) -> bool:
    """`isinstance` for a class of an optional package, which is never imported for it."""
    return isinstance(value, getattr(sys.modules.get(module), class_name, ()))


def is_box(node: Any) -> bool:
    """Whether `node` is one of flax's wrappers around a single array."""
    return any(is_instance(node, *box) for box in _BOX_TYPES) and len(jax.tree.leaves(node)) <= 1


def unbox(node: Any) -> Any:
    return next(iter(jax.tree.leaves(node)), None) if is_box(node) else node


def is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def path_name(path: Iterable[Any]) -> str:
    return jax.tree_util.keystr(tuple(path), simple=True, separator=".")


def ancestors(name: str) -> Iterator[str]:
    """`a.b.c`, `a.b`, `a` and the root's empty name."""
    yield name
    while name:
        name = name.rpartition(".")[0]
        yield name


def shown(name: str) -> str:
    return repr(name) if name else "the root leaf"


def refuse(summary: str, problems: list[str]) -> None:
    """Raise one error that lists the problems, if there are any."""
    if problems:
        hidden = len(problems) - _MOST_PROBLEMS_SHOWN
        lines = problems[:_MOST_PROBLEMS_SHOWN] + [f"and {hidden} more"] * (hidden > 0)
        raise ValueError("\n  ".join([f"{summary}:", *lines]))


@dataclass(frozen=True)
class _Source:
    """What `flatten` found. `names`, `nodes` and `paths` cover boxes and `None`s too."""

    treedef: Any
    paths: list[tuple[Any, ...]]
    names: list[str]
    nodes: list[Any]
    leaves: dict[str, Any]


@dataclass(frozen=True, eq=False)
class Leaves(Mapping[str, Any]):
    """Some or all of a tree's leaves by name, unboxed, with the tree that they came from."""

    source: _Source
    _values: dict[str, Any]

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def only(self, names: Iterable[str]) -> "Leaves":
        kept = set(names)
        return self.holding({name: leaf for name, leaf in self.items() if name in kept})

    def without(self, names: Iterable[str]) -> "Leaves":
        return self.only(set(self) - set(names))

    def holding(self, values: Mapping[str, Any]) -> "Leaves":
        return replace(self, _values=dict(values))

    def select(self, selector: Selector, argument: str = "selector") -> "Leaves":
        """Globs are checked against the whole tree: one may miss a group, but not the model."""
        return self.only(select_names(selector, self, self.source.leaves, argument))

    def floating(self) -> "Leaves":
        """The floating leaves. Complex ones, and torch's tensors, are refused by name."""
        paths = dict(zip(self.source.names, self.source.paths, strict=True))
        return self.only(n for n, leaf in self.items() if _is_floating(n, paths[n], leaf))

    def build(self, values: Mapping[str, Any]) -> PyTree:
        """The source tree with these values, and `None` for every other leaf."""
        source = self.source
        return source.treedef.unflatten(
            _rebox(node, values.get(name))
            for name, node in zip(source.names, source.nodes, strict=True)
        )

    def merge(self, values: Mapping[str, Any]) -> PyTree:
        """The source tree with these values, and every other leaf as it was."""
        return self.build({**self.source.leaves, **values})

    def match(self, tree: PyTree, what: str, *, none_ok: bool = False) -> dict[str, Any]:
        """The leaves of `tree` that go with ours, by name, after checking names and shapes.

        With `none_ok`, a leaf or a whole branch may be `None`, and is left out of the result.
        """
        other = flatten(tree)
        nones = set(other.source.names) - set(other)
        problems = [
            f"{shown(name)}: expected no such leaf, found shape {np.shape(leaf)}"
            for name, leaf in other.items()
            if name not in self.source.leaves
        ]
        for name, leaf in self.items():
            if name in other:
                found = f"shape {np.shape(other[name])}"
            elif not nones.intersection(ancestors(name)):
                found = "no such leaf"
            elif none_ok:
                continue
            else:
                found = "None"
            if found != (expected := f"shape {np.shape(leaf)}"):
                problems.append(f"{shown(name)}: expected {expected}, found {found}")
        refuse(f"{what} does not have the expected leaves", problems)
        matched = other.only(self)
        matched.floating()  # refuses complex leaves
        return {name: matched[name] for name in self if name in matched}


def flatten(tree: PyTree) -> Leaves:
    pairs, treedef = jax.tree_util.tree_flatten_with_path(
        tree, is_leaf=lambda node: node is None or is_box(node)
    )
    paths, nodes = [path for path, _ in pairs], [node for _, node in pairs]
    names = [path_name(path) for path in paths]
    first_path: dict[str, tuple[Any, ...]] = {}
    for name, path in zip(names, paths, strict=True):
        if first_path.setdefault(name, path) is not path:
            places = " and ".join(map(jax.tree_util.keystr, (first_path[name], path)))
            raise ValueError(f"two leaves have the name {name!r}: {places}. Rename one of them.")
    leaves = {
        name: leaf
        for name, node in zip(names, nodes, strict=True)
        if (leaf := unbox(node)) is not None
    }
    return Leaves(_Source(treedef, paths, names, nodes, leaves), leaves)


def _rebox(node: Any, value: Any) -> Any:
    if not is_box(node) or is_box(value):
        return value
    if unbox(node) is None:
        return node if value is None else value
    return None if value is None else jax.tree.map(lambda _: value, node)


def _is_floating(name: str, path: tuple[Any, ...], leaf: Any) -> bool:
    if is_instance(leaf, "torch", "Tensor"):
        raise TypeError(f"{shown(name)} is a torch tensor. Convert it with devices.put.")
    if isinstance(leaf, complex) or (
        is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.complexfloating)
    ):
        raise TypeError(f"{shown(name)} is complex. Store its real and imaginary parts apart.")
    if is_array(leaf):
        return bool(jnp.issubdtype(leaf.dtype, jnp.floating))
    # A Python float on a module is a setting, such as an equinox Dropout's `p`.
    is_attribute = bool(path) and isinstance(path[-1], jax.tree_util.GetAttrKey)
    return isinstance(leaf, float) and not is_attribute
