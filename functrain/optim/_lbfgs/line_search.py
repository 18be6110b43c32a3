"""A step length that meets the strong Wolfe conditions, found by torch's sequence of trials.

The search first lengthens the step until two trials bracket a good one, and then narrows that
bracket. Both phases share one loop, so the loss is compiled once.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from functrain._core.arithmetic import replace_if
from functrain._core.tracing import while_loop
from functrain._core.types import Arrays

_DECREASE = 1e-4  # the share of the first slope that the loss must really fall by
_FLATNESS = 0.9  # the share of the first slope that may be left
_NARROWEST = 1e-9  # torch does not hand its own tolerance_change to the search

_Tree = TypeVar("_Tree")


class Trial(NamedTuple):
    length: jax.Array
    loss: jax.Array
    slope: jax.Array
    """The loss's derivative along the direction."""
    grad: Arrays


class _LineSearch(NamedTuple):
    length: jax.Array
    """Of the next trial."""
    trials: jax.Array
    first: Trial
    second: Trial
    """With `first`, the bracket. Until there is one, `second` is the last trial."""
    first_is_best: jax.Array
    has_bracket: jax.Array
    was_near_end: jax.Array
    """Whether the last trial was near an end of the bracket, so that it hardly narrowed."""
    is_done: jax.Array


def strong_wolfe(
    try_length: Callable[[jax.Array], Trial],
    start: Trial,
    length: jax.Array,
    reach: jax.Array,
    retries: jax.Array,
) -> tuple[Trial, jax.Array]:
    """The best trial, and how many there were.

    `length` is tried first, and at most `retries` others. A length of 1 moves no weight by more
    than `reach`.
    """

    def one_trial(search: _LineSearch) -> _LineSearch:
        trial = try_length(search.length)
        # A rate of 0 has no longer step to offer. torch divides by zero there.
        is_last = (search.trials >= retries) | (length == 0)
        search = _choose(
            search.has_bracket,
            _narrowed(search, start, trial),
            _lengthened(search, start, trial, is_last),
        )
        width = jnp.abs(search.second.length - search.first.length)
        is_narrow = search.has_bracket & (width * reach < _NARROWEST)
        search = _choose(search.has_bracket, _with_inner_length(search), search)
        is_done = search.is_done | is_last | is_narrow
        return search._replace(trials=search.trials + 1, is_done=is_done)

    no = jnp.zeros((), bool)
    search = _LineSearch(length, jnp.zeros_like(retries), start, start, no, no, no, no)
    search = while_loop(lambda search: ~search.is_done, one_trial, search)
    return _choose(search.first_is_best, search.first, search.second), search.trials


def _lengthened(search: _LineSearch, start: Trial, trial: Trial, is_last: jax.Array) -> _LineSearch:
    before = search.second
    has_risen = _falls_too_little(start, trial)
    has_risen |= (search.trials > 1) & (trial.loss >= before.loss)
    is_good = ~has_risen & _is_flat(start, trial) & ~is_last
    other_end = _choose(is_last, start, before)
    least = trial.length + 0.01 * (trial.length - before.length)
    return search._replace(
        length=_cubic_minimum(before, trial, least, 10 * trial.length),
        first=other_end,
        second=trial,
        first_is_best=~is_good & (other_end.loss <= trial.loss),
        has_bracket=has_risen | (trial.slope >= 0),
        is_done=is_good,
    )


def _narrowed(search: _LineSearch, start: Trial, trial: Trial) -> _LineSearch:
    best = _choose(search.first_is_best, search.first, search.second)
    other = _choose(search.first_is_best, search.second, search.first)
    is_worse = _falls_too_little(start, trial) | (trial.loss >= best.loss)
    is_past_minimum = trial.slope * (other.length - best.length) >= 0
    at_best = _choose(is_worse, best, trial)
    at_other = _choose(is_worse, trial, _choose(is_past_minimum, best, other))
    first = _choose(search.first_is_best, at_best, at_other)
    second = _choose(search.first_is_best, at_other, at_best)
    return search._replace(
        first=first,
        second=second,
        first_is_best=jnp.where(is_worse, first.loss <= second.loss, search.first_is_best),
        is_done=~is_worse & _is_flat(start, trial),
    )


def _with_inner_length(search: _LineSearch) -> _LineSearch:
    """The next trial lies inside the bracket, and not near an end twice in a row."""
    low = jnp.minimum(search.first.length, search.second.length)
    high = jnp.maximum(search.first.length, search.second.length)
    length = _cubic_minimum(search.first, search.second, low, high)
    margin = 0.1 * (high - low)
    is_near_end = jnp.minimum(high - length, length - low) < margin
    must_move = is_near_end & (search.was_near_end | (length >= high) | (length <= low))
    moved = jnp.where(jnp.abs(length - high) < jnp.abs(length - low), high - margin, low + margin)
    return search._replace(
        length=jnp.where(must_move, moved, length), was_near_end=is_near_end & ~must_move
    )


def _cubic_minimum(a: Trial, b: Trial, least: jax.Array, most: jax.Array) -> jax.Array:
    """Where the cubic with both trials' losses and slopes has its minimum, within the limits."""
    bend = a.slope + b.slope - 3 * (a.loss - b.loss) / (a.length - b.length)
    discriminant = bend**2 - a.slope * b.slope
    root = jnp.sqrt(jnp.maximum(discriminant, 0))
    near, far = _choose(a.length <= b.length, (a, b), (b, a))
    share = (far.slope + root - bend) / (far.slope - near.slope + 2 * root)
    minimum = far.length - (far.length - near.length) * share
    return jnp.where(discriminant >= 0, jnp.clip(minimum, least, most), (least + most) / 2)


def _falls_too_little(start: Trial, trial: Trial) -> jax.Array:
    return trial.loss > start.loss + _DECREASE * trial.length * start.slope


def _is_flat(start: Trial, trial: Trial) -> jax.Array:
    return jnp.abs(trial.slope) <= -_FLATNESS * start.slope


def _choose(flag: jax.Array, if_true: _Tree, if_false: _Tree) -> _Tree:
    chosen: _Tree = replace_if(flag, if_true, if_false)
    return chosen
