"""A plain optax transformation as a stage."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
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
from functrain.optim.stages import optax_state
from functrain.optim.stages.optax_state import OptaxFields
from functrain.optim.stages.stage import Call, Innermost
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
        filled = {name: jnp.zeros_like(p) for name, p in wide.items()}
        for name, grad in grads.items():
            filled[name] = select(moves[name], jnp.asarray(grad, wide[name].dtype), filled[name])
        extra = dict(call.extra)
        if _holds_our_state(state):
            extra[OUTER_ACTIVE] = {name: moves.get(name, False) for name in params}
        tree, next_state = self.transformation.update(
            params.build(filled), state, params.build(wide), **extra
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
        return optax_state.slot_trees(state, fields)

    def update_counts(self, state: PyTree, params: Leaves, fields: OptaxFields) -> jax.Array | None:
        shared = optax_state.step_count(state, fields)
        return None if shared is None else jnp.broadcast_to(unbox(shared), len(params))

    def with_slots(
        self,
        state: PyTree,
        trees: Mapping[str, PyTree],
        counts: Mapping[str, Any],
        fields: OptaxFields,
    ) -> PyTree:
        state = optax_state.with_slots(state, fields, trees)
        if not counts:
            return state
        first, step = next(iter(counts.items()))
        for name, other in counts.items():
            if not is_traced((step, other)) and other != step:
                raise ValueError(
                    f"optax keeps one count for all leaves, but {quoted(first)} is at step {step} "
                    f"and {quoted(name)} at {other}. Use a rule of functrain.optim."
                )
        count = in_place_of_counter(optax_state.step_count(state, fields), step)
        return optax_state.with_step_count(state, fields, count)

    def position(self, state: PyTree, fields: OptaxFields) -> int:
        count = optax_state.schedule_count(state, fields)
        if count is None:
            count = optax_state.step_count(state, fields)
        return 0 if count is None else int(unbox(count))

    def with_position(self, state: PyTree, position: int, fields: OptaxFields) -> PyTree:
        return optax_state.with_schedule_count(
            state, fields, lambda count: in_place_of_counter(count, position)
        )

    def __repr__(self) -> str:
        return "<optax transformation>"


def _holds_our_state(state: optax.OptState) -> bool:
    def is_ours(node: object) -> bool:
        return stored_name(type(node)) is not None

    return any(map(is_ours, jax.tree.leaves(state, is_leaf=is_ours)))
