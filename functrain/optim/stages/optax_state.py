"""The state of a plain optax transformation, seen as slots and counts.

optax keeps NamedTuples. A field that the user names is a slot, and a `count` beside such a field
is the step of all leaves. Any other `count` is a schedule's position.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import jax
import numpy as np

from functrain._core.leaves import Leaves, flatten
from functrain._core.types import PyTree

OptaxFields: TypeAlias = Mapping[str, str]
"""For fields of optax's states, such as `mu`, torch's name for the slot, such as `exp_avg`."""


def slot_trees(state: PyTree, fields: OptaxFields) -> dict[str, Leaves]:
    trees = {}
    for node in _named_tuples(state):
        for field in fields.keys() & set(node._fields):
            if fields[field] in trees:
                raise ValueError(f"two fields of the optax state would be {fields[field]!r}")
            trees[fields[field]] = flatten(getattr(node, field))
    return trees


def step_count(state: PyTree, fields: OptaxFields) -> Any:
    """`None` if the rule counts no steps, as `optax.trace` does not."""
    return next((node.count for node in _named_tuples(state) if _counts_steps(node, fields)), None)


def schedule_count(state: PyTree, fields: OptaxFields) -> Any:
    """`None` if there is no schedule."""
    nodes = _named_tuples(state)
    return next((node.count for node in nodes if _counts_position(node, fields)), None)


def with_slots(state: PyTree, fields: OptaxFields, trees: Mapping[str, PyTree]) -> PyTree:
    def change(node: Any) -> Any:
        named = fields.keys() & set(node._fields)
        return node._replace(**{field: trees[fields[field]] for field in named})

    return _changed(state, change)


def with_step_count(state: PyTree, fields: OptaxFields, count: PyTree) -> PyTree:
    return _changed(
        state, lambda node: node._replace(count=count) if _counts_steps(node, fields) else node
    )


def with_schedule_count(state: PyTree, fields: OptaxFields, new: Callable[[Any], Any]) -> PyTree:
    def change(node: Any) -> Any:
        return node._replace(count=new(node.count)) if _counts_position(node, fields) else node

    return _changed(state, change)


def unnamed_fields(state: PyTree, fields: OptaxFields, params: Leaves) -> list[str]:
    """The fields that hold something for each leaf, and that `fields` does not name."""
    unnamed = []
    for node in _named_tuples(state):
        for field in node._fields:
            leaves = flatten(getattr(node, field))
            is_by_leaf = bool(leaves) and all(name in params for name in leaves)
            is_counter = list(leaves) == [""] and np.shape(leaves[""]) == ()
            if is_by_leaf and not is_counter and field not in fields:
                unnamed.append(field)
    return unnamed


def _counts_steps(node: Any, fields: OptaxFields) -> bool:
    return "count" in node._fields and any(field in fields for field in node._fields)


def _counts_position(node: Any, fields: OptaxFields) -> bool:
    return "count" in node._fields and not _counts_steps(node, fields)


def _is_named_tuple(node: Any) -> bool:
    return isinstance(node, tuple) and hasattr(node, "_fields")


def _named_tuples(tree: PyTree) -> Iterator[Any]:
    for node in filter(_is_named_tuple, jax.tree.leaves(tree, is_leaf=_is_named_tuple)):
        yield node
        yield from _named_tuples(tuple(node))


def _changed(tree: PyTree, change: Callable[[Any], Any]) -> PyTree:
    def visit(node: Any) -> Any:
        if not _is_named_tuple(node):
            return node
        return change(node._make(_changed(tuple(node), change)))

    return jax.tree.map(visit, tree, is_leaf=_is_named_tuple)
