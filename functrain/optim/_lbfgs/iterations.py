"""The iterations that one call of torch's `LBFGS.step` makes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from functrain._core.arithmetic import increment
from functrain._core.norms import global_norm
from functrain._core.tracing import apply_if, while_loop
from functrain._core.types import Arrays
from functrain.optim._lbfgs.history import History, direction_for, with_pair
from functrain.optim._lbfgs.line_search import Trial, strong_wolfe
from functrain.optim._lbfgs.vectors import dot, largest, plus, times
from functrain.optim.stages.rule import Options
from functrain.optim.stages.stage import Evaluate


class Position(NamedTuple):
    weights: Arrays
    loss: jax.Array
    grad: Arrays
    t: jax.Array
    """The length of the step that led here."""
    evaluations: jax.Array
    """Of the loss, in this call."""


class Run(NamedTuple):
    """Where the iterations stand. `LBFGSState` explains the fields that have torch's names."""

    position: Position
    history: History
    d: Arrays
    prev_flat_grad: Arrays
    prev_loss: jax.Array
    n_iter: jax.Array
    iterations: jax.Array
    """In this call."""
    is_done: jax.Array


def iterated(run: Run, evaluate: Evaluate, options: Options) -> Run:
    """`run` after all iterations that the limits and tolerances allow."""
    run = run._replace(is_done=run.is_done | (largest(run.position.grad) <= options.tolerance_grad))
    return while_loop(lambda run: ~run.is_done, lambda run: _iteration(run, evaluate, options), run)


def _iteration(run: Run, evaluate: Evaluate, options: Options) -> Run:
    here = run.position
    # Before the first iteration `d` is zero, and the history keeps no such pair.
    history = with_pair(run.history, plus(here.grad, -1, run.prev_flat_grad), times(run.d, here.t))
    direction = direction_for(history, here.grad)
    first_share = jnp.fmin(1, 1 / global_norm(here.grad, 1))
    here = here._replace(t=jnp.where(run.n_iter == 0, first_share, 1) * options.lr)
    slope = dot(here.grad, direction)
    is_level = slope > -options.tolerance_change
    is_last = run.iterations + 1 == options.max_iter

    def move(here: Position) -> Position:
        if options.line_search_fn is None:
            return _plain_step(here, direction, evaluate, is_last)
        return _searched_step(here, direction, slope, evaluate, options.max_eval)

    there = apply_if(~is_level, move, here)
    is_done = is_level | is_last | (there.evaluations >= options.max_eval)
    is_done |= largest(there.grad) <= options.tolerance_grad
    is_done |= largest(times(direction, there.t)) <= options.tolerance_change
    is_done |= jnp.abs(there.loss - here.loss) < options.tolerance_change
    return Run(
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
    here: Position, direction: Arrays, evaluate: Evaluate, is_last: jax.Array
) -> Position:
    def evaluated(there: Position) -> Position:
        loss, grad = evaluate(there.weights)
        return there._replace(loss=loss, grad=grad, evaluations=there.evaluations + 1)

    there = here._replace(weights=plus(here.weights, here.t, direction))
    return apply_if(~is_last, evaluated, there)  # the next call begins with an evaluation anyway


def _searched_step(
    here: Position, direction: Arrays, slope: jax.Array, evaluate: Evaluate, max_eval: int
) -> Position:
    def try_length(length: jax.Array) -> Trial:
        loss, grad = evaluate(plus(here.weights, length, direction))
        return Trial(length, loss, dot(grad, direction), grad)

    start = Trial(jnp.zeros_like(here.t), here.loss, slope, here.grad)
    retries = max_eval - here.evaluations
    best, trials = strong_wolfe(try_length, start, here.t, largest(direction), retries)
    weights = plus(here.weights, best.length, direction)
    return Position(weights, best.loss, best.grad, best.length, here.evaluations + trials)
