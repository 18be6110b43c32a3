"""The last steps and changes of the gradient, and the direction that they give."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from functrain._core.arithmetic import select
from functrain._core.tracing import while_loop
from functrain._core.types import Arrays
from functrain.optim._lbfgs.vectors import dot, plus, times

_LEAST_CURVATURE = 1e-10


class History(NamedTuple):
    """A ring of pairs along each array's first axis. `LBFGSState` explains the fields."""

    old_dirs: Arrays
    old_stps: Arrays
    ro: jax.Array
    H_diag: jax.Array
    pairs: jax.Array
    next_pair: jax.Array


def with_pair(history: History, grad_change: Arrays, step: Arrays) -> History:
    """`history` with this pair in place of its oldest, if the loss curves upwards along it."""
    curvature = dot(grad_change, step)
    is_kept = curvature > _LEAST_CURVATURE
    size, place = len(history.ro), history.next_pair

    def written(ring: jax.Array, value: jax.Array) -> jax.Array:
        value = select(is_kept, value, _at(ring, place))
        updated: jax.Array = jax.lax.dynamic_update_index_in_dim(ring, value, place, 0)
        return updated

    return History(
        old_dirs=jax.tree.map(written, history.old_dirs, grad_change),
        old_stps=jax.tree.map(written, history.old_stps, step),
        ro=written(history.ro, 1 / curvature),
        H_diag=select(is_kept, curvature / dot(grad_change, grad_change), history.H_diag),
        pairs=select(is_kept, jnp.minimum(history.pairs + 1, size), history.pairs),
        next_pair=select(is_kept, (place + 1) % size, place),
    )


class _Pass(NamedTuple):
    age: jax.Array
    """Of the pair whose turn it is. The newest has 0."""
    vector: Arrays
    weights: jax.Array


def direction_for(history: History, grad: Arrays) -> Arrays:
    """Minus the estimated inverse Hessian times `grad`, by Nocedal's two-loop recursion."""

    def pair(age: jax.Array) -> tuple[Arrays, Arrays, jax.Array]:
        place = (history.next_pair - 1 - age) % len(history.ro)
        rings = history.old_dirs, history.old_stps, history.ro
        grad_change, step, ro = jax.tree.map(lambda ring: _at(ring, place), rings)
        return grad_change, step, ro

    def to_older(now: _Pass) -> _Pass:
        grad_change, step, ro = pair(now.age)
        weight = dot(step, now.vector) * ro
        vector = plus(now.vector, -weight, grad_change)
        return _Pass(now.age + 1, vector, now.weights.at[now.age].set(weight))

    def to_newer(now: _Pass) -> _Pass:
        grad_change, step, ro = pair(now.age)
        weight = now.weights[now.age] - dot(grad_change, now.vector) * ro
        return _Pass(now.age - 1, plus(now.vector, weight, step), now.weights)

    newest = _Pass(jnp.zeros_like(history.pairs), times(grad, -1), jnp.zeros_like(history.ro))
    past = while_loop(lambda now: now.age < history.pairs, to_older, newest)
    oldest = _Pass(past.age - 1, times(past.vector, history.H_diag), past.weights)
    return while_loop(lambda now: now.age >= 0, to_newer, oldest).vector


def _at(ring: jax.Array, place: jax.Array) -> jax.Array:
    row: jax.Array = jax.lax.dynamic_index_in_dim(ring, place, keepdims=False)
    return row
