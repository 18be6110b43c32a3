"""A plain optax transformation as a stage, and its state as slots and counts.

optax keeps NamedTuples. A field that the user names is a slot, and a `count` beside such a field
is the step of all leaves. Any other `count` is a schedule's position.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from functrain._core.arithmetic import (
    any_of,
    both,
    dtype_of,
    negate,
    replace_if,
    select,
    widen,
    working_dtype,
)
from functrain._core.leaves import Leaves, flatten, quoted, unbox
from functrain._core.placement import copy
from functrain._core.stored_types import stored_name
from functrain._core.tracing import is_traced
from functrain._core.types import Arrays, PyTree
from functrain.optim.stages.stage import Call, Innermost, OptaxFields
from functrain.optim.stages.states import in_place_of_counter

OUTER_ACTIVE = "functrain_active"
"""The keyword that tells one of our optimizers, inside an optax chain, which zeros are no gradient.

It is by leaf name, since `optax.masked` shows the optimizer only a part of the tree.
"""


class PlainOptax(Innermost):
    """It sees trees in at least float32, with `None` for the leaves that are not its own.

    A leaf without a gradient gets zeros, and its update is discarded. On a call that moves no leaf,
    the whole state stays, schedules included: optax counts both kinds of step as one.
    """

    def __init__(self, transformation: optax.GradientTransformation) -> None:
        self.transformation = optax.with_extra_args_support(transformation)

    def init(self, params: Leaves) -> optax.OptState:
        copies = {name: copy(p, working_dtype(p)) for name, p in params.items()}
        return self.transformation.init(params.build(copies))

    def step(
        self, grads: Arrays, state: optax.OptState, params: Leaves, call: Call
    ) -> tuple[Arrays, optax.OptState]:
        if not grads:
            return {}, state
        not_skipped = negate(call.skipped)
        moves = {name: both(call.active[name], not_skipped) for name in grads}
        wide = {name: widen(p) for name, p in params.items()}
        all_grads = {name: jnp.zeros_like(p) for name, p in wide.items()}
        for name, grad in grads.items():
            all_grads[name] = select(
                moves[name], jnp.asarray(grad, wide[name].dtype), all_grads[name]
            )
        extra = dict(call.extra)
        if _holds_our_state(state):
            extra[OUTER_ACTIVE] = {name: moves.get(name, False) for name in params}
        tree, next_state = self.transformation.update(
            params.build(all_grads), state, params.build(wide), **extra
        )
        updates = flatten(tree)
        moved = {}
        for name in grads:
            updated = (wide[name] + updates[name]).astype(dtype_of(params[name]))
            moved[name] = replace_if(moves[name], updated, params[name])
        any_active = any_of([call.active[name] for name in grads])
        return moved, replace_if(both(any_active, not_skipped), next_state, state)

    def rates(self, state: optax.OptState) -> dict[str, jax.Array]:
        return {}

    def slots(self, state: PyTree, params: Leaves, fields: OptaxFields) -> dict[str, Leaves]:
        return slot_trees(state, fields)

    def update_counts(self, state: PyTree, params: Leaves, fields: OptaxFields) -> jax.Array | None:
        shared = step_count(state, fields)
        return None if shared is None else jnp.broadcast_to(unbox(shared), len(params))

    def with_slots(
        self,
        state: PyTree,
        trees: Mapping[str, PyTree],
        counts: Mapping[str, Any],
        fields: OptaxFields,
    ) -> PyTree:
        state = _with_slot_trees(state, fields, trees)
        if not counts:
            return state
        first, step = next(iter(counts.items()))
        for name, other in counts.items():
            if not is_traced((step, other)) and other != step:
                raise ValueError(
                    f"optax keeps one count for all leaves, but {quoted(first)} is at step {step} "
                    f"and {quoted(name)} at {other}. Use a rule of functrain.optim."
                )
        count = in_place_of_counter(step_count(state, fields), step)
        return with_step_count(state, fields, count)

    def position(self, state: PyTree, fields: OptaxFields) -> int:
        count = schedule_count(state, fields)
        if count is None:
            count = step_count(state, fields)
        return 0 if count is None else int(unbox(count))

    def with_position(self, state: PyTree, position: int, fields: OptaxFields) -> PyTree:
        return with_schedule_count(
            state, fields, lambda count: in_place_of_counter(count, position)
        )

    def __repr__(self) -> str:
        return "<optax transformation>"


def _holds_our_state(state: optax.OptState) -> bool:
    def is_ours(node: object) -> bool:
        return stored_name(type(node)) is not None

    return any(map(is_ours, jax.tree.leaves(state, is_leaf=is_ours)))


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


def _with_slot_trees(state: PyTree, fields: OptaxFields, trees: Mapping[str, PyTree]) -> PyTree:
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
