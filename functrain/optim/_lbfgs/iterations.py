"""The iterations that one call of torch's `LBFGS.step` makes, and the history that guides them.

All leaves count as one vector. They are never joined, so each keeps its sharding.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from functrain._core import cpu
from functrain._core.arithmetic import increment, select
from functrain._core.norms import global_norm
from functrain._core.tracing import apply_if, while_loop
from functrain._core.types import Arrays, Scalar
from functrain.optim._lbfgs.line_search import Trial, strong_wolfe
from functrain.optim.stages.rule import Options
from functrain.optim.stages.stage import Evaluate

_LEAST_CURVATURE = 1e-10


def dot(a: Arrays, b: Arrays) -> jax.Array:
    # Not a matrix product, which an accelerator would round to half precision.
    sums = cpu.sums(lambda product: product, {name: a[name] * b[name] for name in a})
    return jnp.sum(jnp.stack(list(sums.values())))


def times(vector: Arrays, factor: Scalar) -> Arrays:
    return {name: leaf * jnp.asarray(factor, leaf.dtype) for name, leaf in vector.items()}


def plus(start: Arrays, factor: Scalar, direction: Arrays) -> Arrays:
    """`start + factor * direction`."""
    change = times(direction, factor)
    return {name: leaf + change[name] for name, leaf in start.items()}


def largest(vector: Arrays) -> jax.Array:
    """The largest size of an element."""
    return global_norm(vector, math.inf)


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


class Iterate(NamedTuple):
    weights: Arrays
    loss: jax.Array
    grad: Arrays
    t: jax.Array
    """The length of the step that led here."""
    evaluations: jax.Array
    """Of the loss, in this call."""


class Descent(NamedTuple):
    """Where the iterations stand. `LBFGSState` explains the fields that have torch's names."""

    position: Iterate
    history: History
    d: Arrays
    prev_flat_grad: Arrays
    prev_loss: jax.Array
    n_iter: jax.Array
    iterations: jax.Array
    """In this call."""
    is_done: jax.Array


def iterated(run: Descent, evaluate: Evaluate, options: Options) -> Descent:
    """`run` after all iterations that the limits and tolerances allow."""
    run = run._replace(is_done=run.is_done | (largest(run.position.grad) <= options.tolerance_grad))
    return while_loop(lambda run: ~run.is_done, lambda run: _iteration(run, evaluate, options), run)


def _iteration(run: Descent, evaluate: Evaluate, options: Options) -> Descent:
    here = run.position
    # Before the first iteration `d` is zero, and the history keeps no such pair.
    history = with_pair(run.history, plus(here.grad, -1, run.prev_flat_grad), times(run.d, here.t))
    direction = direction_for(history, here.grad)
    first_share = jnp.fmin(1, 1 / global_norm(here.grad, 1))
    here = here._replace(t=jnp.where(run.n_iter == 0, first_share, 1) * options.lr)
    slope = dot(here.grad, direction)
    is_level = slope > -options.tolerance_change
    is_last = run.iterations + 1 == options.max_iter

    def move(here: Iterate) -> Iterate:
        if options.line_search_fn is None:
            return _plain_step(here, direction, evaluate, is_last)
        return _searched_step(here, direction, slope, evaluate, options.max_eval)

    there = apply_if(~is_level, move, here)
    is_done = is_level | is_last | (there.evaluations >= options.max_eval)
    is_done |= largest(there.grad) <= options.tolerance_grad
    is_done |= largest(times(direction, there.t)) <= options.tolerance_change
    is_done |= jnp.abs(there.loss - here.loss) < options.tolerance_change
    return Descent(
        position=there,
        history=history,
        d=direction,
        prev_flat_grad=here.grad,
        prev_loss=here.loss,
        n_iter=increment(run.n_iter),
        iterations=run.iterations + 1,
        is_done=is_done,
    )


def _plain_step(
    here: Iterate, direction: Arrays, evaluate: Evaluate, is_last: jax.Array
) -> Iterate:
    def evaluated(there: Iterate) -> Iterate:
        loss, grad = evaluate(there.weights)
        return there._replace(loss=loss, grad=grad, evaluations=there.evaluations + 1)

    there = here._replace(weights=plus(here.weights, here.t, direction))
    return apply_if(~is_last, evaluated, there)  # the next call begins with an evaluation anyway


def _searched_step(
    here: Iterate, direction: Arrays, slope: jax.Array, evaluate: Evaluate, max_eval: int
) -> Iterate:
    def try_length(length: jax.Array) -> Trial:
        loss, grad = evaluate(plus(here.weights, length, direction))
        return Trial(length, loss, dot(grad, direction), grad)

    start = Trial(jnp.zeros_like(here.t), here.loss, slope, here.grad)
    retries = max_eval - here.evaluations
    best, trials = strong_wolfe(try_length, start, here.t, largest(direction), retries)
    weights = plus(here.weights, best.length, direction)
    return Iterate(weights, best.loss, best.grad, best.length, here.evaluations + trials)
