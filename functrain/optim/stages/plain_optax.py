"""A plain optax transformation as a stage."""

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
from functrain._core.leaves import Leaves, flatten
from functrain._core.placement import copy
from functrain._core.stored_types import stored_name
from functrain._core.types import Arrays
from functrain.optim.stages.stage import Call, Stage

OUTER_ACTIVE = "functrain_active"
"""The keyword that tells one of our optimizers, inside an optax chain, which zeros are no gradient.

It is by leaf name, since `optax.masked` shows the optimizer only a part of the tree.
"""


class PlainOptax(Stage):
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

    def __repr__(self) -> str:
        return "<optax transformation>"


def _holds_our_state(state: optax.OptState) -> bool:
    def is_ours(node: object) -> bool:
        return stored_name(type(node)) is not None

    return any(map(is_ours, jax.tree.leaves(state, is_leaf=is_ours)))
