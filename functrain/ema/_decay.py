"""Decays that depend on the step."""

from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from functrain._core import checks, elementary
from functrain._core.arithmetic import COUNT_LIMIT, widest_float
from functrain._core.types import Scalar, ScalarOrSchedule, Schedule


class _DecaySchedule:
    """A schedule that also knows `1 - decay`, of which a float32 near 1 keeps three digits."""

    def __init__(self, weight: Schedule, start: int, every: int) -> None:
        self._weight = weight
        self._start = min(checks.integer("start", start), COUNT_LIMIT)
        self._every = checks.integer("every", every, at_least=1)

    def weight(self, step: ArrayLike) -> jax.Array:
        """The share of the new weights in the average at `step`."""
        step = _as_step(step)
        since = jnp.maximum(step - self._start, 0)
        weight = jnp.where(since == 0, 1, jnp.asarray(self._weight(since), widest_float()))
        return jnp.where(self._is_due(step), weight, 0)

    def _is_due(self, step: jax.Array) -> jax.Array:
        return _is_multiple(step, self._every)

    def __call__(self, step: ArrayLike) -> jax.Array:
        return 1 - self.weight(step)


class _EqualWeights(_DecaySchedule):
    def _is_due(self, step: jax.Array) -> jax.Array:
        return (step <= self._start) | _is_multiple(step - self._start, self._every)


def _as_step(step: ArrayLike) -> jax.Array:
    """`step` as int32, which it must not wrap around."""
    if isinstance(step, jax.Array) and step.dtype == jnp.int32:
        return step
    if isinstance(step, jax.core.Tracer):
        # Traced code cannot raise. It stops counting, as the optimizers do.
        if step.dtype in (jnp.uint32, jnp.int64, jnp.uint64):
            step = jnp.minimum(step, COUNT_LIMIT)
        return jnp.asarray(step).astype(jnp.int32)
    known = np.asarray(step, np.float64)
    if not (np.abs(known) <= COUNT_LIMIT).all():
        raise ValueError(f"a decay counts up to step 2**31 - 1 = {COUNT_LIMIT}, got step {step}")
    return jnp.asarray(known.astype(np.int32))


def _is_multiple(step: jax.Array, every: int) -> jax.Array:
    if every > COUNT_LIMIT:
        return step == 0
    return step % every == 0


def decay_schedule(
    decay: Scalar,
    *,
    warmup: Literal["power", "ratio"] | None = None,
    start: int = 0,
    every: int = 1,
    inv_gamma: Scalar = 1.0,
    power: Scalar = 2 / 3,
    min_decay: Scalar = 0.0,
) -> Schedule:
    """The decay of timm's, diffusers' and ema-pytorch's averages, for `update` or `make_trainer`.

    The average moves only on steps that are multiples of `every`, and up to step `start` it is a
    copy of the weights. `k` steps after that, the decay is `1 - (1 + k / inv_gamma)**-power` for
    the warm-up `"power"`, or `(1 + k) / (10 + k)` for `"ratio"`, between `min_decay` and `decay`.

    Args:
        decay: The decay after the warm-up, from 0 to 1.
        warmup: How the decay rises towards that. With `None` it starts there.
        start: The last step on which the average is a copy of the weights.
        every: The steps between two moves of the average.
        inv_gamma: How many times slower the warm-up `"power"` runs.
        power: The exponent of the warm-up `"power"`.
        min_decay: The lowest decay of a warm-up.

    >>> decay_schedule(0.75, warmup="power", power=1.0, start=1)(jnp.array([1, 2, 99])).tolist()
    [0.0, 0.5, 0.75]
    """
    checks.one_of("warmup", warmup, (None, "power", "ratio"))
    least_weight = 1 - checks.number("decay", decay, at_least=0, at_most=1)
    most_weight = 1 - checks.number("min_decay", min_decay, at_least=0, at_most=1)
    scale = checks.number("inv_gamma", inv_gamma, above=0)
    power = checks.number("power", power)

    def weight(since: jax.Array) -> Scalar:
        k = since.astype(widest_float())
        if warmup is None:
            return jnp.asarray(least_weight, k.dtype)
        if warmup == "power":
            return jnp.clip(elementary.power(1 + k / scale, -power), least_weight, most_weight)
        return jnp.clip(9 / (10 + k), least_weight, most_weight)

    return _DecaySchedule(weight, start, every)


def equal_weights(*, start: int = 0, every: int = 1) -> Schedule:
    """The decay that makes the plain mean of the weights at steps `start`, `start + every`, ...

    Stochastic weight averaging, the default of torch's `AveragedModel`. Before `start` the average
    is a copy of the weights.

    Args:
        start: The first step whose weights count in the mean.
        every: The steps between two sets of weights that count.

    >>> equal_weights(start=1, every=2)(jnp.arange(4)).tolist()
    [0.0, 0.0, 1.0, 0.5]
    """
    interval = min(checks.integer("every", every, at_least=1), COUNT_LIMIT)

    def weight(since: jax.Array) -> jax.Array:
        already_averaged = (since // interval).astype(widest_float())
        return 1 / (already_averaged + 1)

    return _EqualWeights(weight, start, every)


def weight_of(decay: ScalarOrSchedule, step: Scalar | None) -> Scalar:
    """`1 - decay` at `step`."""
    if callable(decay):
        if step is None:
            raise ValueError("decay is a schedule, so update needs step=...")
        if isinstance(decay, _DecaySchedule):
            return decay.weight(step)
        decay = decay(step)
    weight: Scalar = 1 - checks.number("decay", decay, at_least=0, at_most=1)
    return weight
