"""Trees that a checkpoint cannot hold: too deep, or with arrays where JAX sees no leaves."""

import collections
import functools
import itertools
import logging
import types
from collections.abc import Iterable, Iterator

import jax
import numpy as np
from jax.tree_util import KeyPath, PyTreeDef

from functrain._core.leaves import path_name
from functrain._core.tensors import is_tensor
from functrain._core.types import PyTree

MAX_DEPTH = 200  # JSON needs three of Python's 1,000 frames for each level.

_FUNCTIONS = (types.FunctionType, types.MethodType, functools.partial)
# These lead to the whole program, or to arrays that only number the devices.
_NOT_SEARCHED = (types.ModuleType, type, logging.Logger, jax.sharding.Mesh, jax.sharding.Sharding)


def check_depth(t: PyTree) -> None:
    """Call this before any recursion over `t`, as JAX does not recover from a `RecursionError`."""
    for _ in _containers(t):
        pass


def check_static_fields(t: PyTree) -> None:
    """Refuse arrays in static fields, which are no leaves and would be left out."""
    for path, node, static in _containers(t):
        if not holds_arrays(static):
            continue
        place = f"the {type(node).__name__} at {path_name(path) or 'the root'}"
        if holds_arrays(static, in_functions=False):
            raise TypeError(
                f"{place} has an array in a static field, which cannot be stored. "
                "Make the field a leaf, or a tuple of numbers if it is a setting."
            )
        raise TypeError(
            f"{place} has a static function that holds arrays, which cannot be stored. Make the "
            "arrays leaves. If your program makes the same ones at each start, save the tree "
            "without the function, as in state.replace(apply_fn=None)."
        )


def holds_arrays(root: object, *, in_functions: bool = True) -> bool:
    """Whether an array can be reached from `root` through items, attributes and closures."""
    waiting = [root]
    seen: dict[int, object] = {}  # The values keep their ids from being used again.
    while waiting:
        value = waiting.pop()
        if id(value) in seen or isinstance(value, _NOT_SEARCHED) or _is_optimizer(value):
            continue
        seen[id(value)] = value
        if isinstance(value, jax.Array | np.ndarray) or is_tensor(value):
            return True
        if in_functions or not isinstance(value, _FUNCTIONS):
            waiting.extend(_parts(value))
    return False


def one_level(node: PyTree) -> tuple[list[tuple[KeyPath[object], PyTree]], PyTreeDef]:
    """The children of `node` with their keys, and the structure that holds them."""
    # In jax 0.10, flatten_one_level_with_keys gives all fields of a NamedTuple the first name.
    visits = itertools.count()
    return jax.tree_util.tree_flatten_with_path(node, is_leaf=lambda _: next(visits) > 0)


def _containers(t: PyTree) -> Iterator[tuple[KeyPath[object], PyTree, object]]:
    """The path, the node and the static data of each container in `t`."""
    waiting: list[tuple[KeyPath[object], PyTree]] = [((), t)]
    while waiting:
        path, node = waiting.pop()
        if len(path) > MAX_DEPTH:
            raise ValueError(
                f"the tree is more than {MAX_DEPTH} levels deep, or contains itself, "
                f"below {path_name(path[:3])!r}. Flatten it, for example into a list."
            )
        if not jax.tree_util.is_tree_node(type(node)):
            continue
        children, structure = one_level(node)
        node_data = structure.node_data()
        if node_data is not None:
            yield path, node, node_data[1]
            waiting.extend(((*path, *key), child) for key, child in children)


def _is_optimizer(value: object) -> bool:
    """An optax transformation keeps its state elsewhere. Its arrays are settings, like masks."""
    return isinstance(value, tuple) and getattr(value, "_fields", None) == ("init", "update")


def _parts(value: object) -> Iterable[object]:
    """What `value` refers to, apart from its class and a function's globals."""
    if isinstance(value, dict | types.MappingProxyType):
        yield from value.values()
    elif isinstance(value, list | tuple | set | frozenset | collections.deque):
        yield from value
    elif isinstance(value, types.FunctionType):
        yield from (value.__closure__, value.__defaults__, value.__kwdefaults__)
    elif isinstance(value, types.BuiltinMethodType | types.MethodWrapperType):
        yield value.__self__
    elif isinstance(value, types.CellType):
        yield from _attribute(value, "cell_contents")

    if not isinstance(value, types.FunctionType):
        # `__slots__`, and the fields of built-in types such as partials and bound methods.
        for cls in type(value).__mro__:
            for name, member in vars(cls).items():
                if isinstance(member, types.MemberDescriptorType):
                    yield from _attribute(value, name)
    yield from _attribute(value, "__dict__")


def _attribute(value: object, name: str) -> list[object]:
    """The attribute, or nothing if it is not set. The object's own hooks are not run."""
    try:
        return [object.__getattribute__(value, name)]
    except (AttributeError, ValueError):  # An empty cell raises the latter.
        return []
