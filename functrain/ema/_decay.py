"""Decays that depend on the step."""

from typing import Any, Literal

import jax
import jax.numpy as jnp

from functrain._core import checks
from functrain._core.numerics import widest_float
from functrain._core.types import Scalar, ScalarOrSchedule, Schedule


class _Decay:
    """A schedule that also knows `1 - decay`, of which a float32 near 1 keeps three digits."""

    def __init__(self, weight: Schedule, start: int, every: int) -> None:
        self._weight = weight
        self._start = checks.integer("start", start)
        self._every = checks.integer("every", every, at_least=1)

    def weight(self, step: Any) -> jax.Array:
        step = jnp.asarray(step, jnp.int32)
        since = jnp.maximum(step - self._start, 0)
        weight = jnp.where(since == 0, 1, jnp.asarray(self._weight(since), widest_float()))
        return jnp.where(self._is_due(step), weight, 0)

    def _is_due(self, step: jax.Array) -> jax.Array:
        return step % self._every == 0

    def __call__(self, step: Any) -> jax.Array:
        return 1 - self.weight(step)


class _EqualWeights(_Decay):
    def _is_due(self, step: jax.Array) -> jax.Array:
        return (step <= self._start) | ((step - self._start) % self._every == 0)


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

    >>> decay_schedule(0.75, warmup="power", power=1.0, start=1)(jnp.array([1, 2, 99])).tolist()
    [0.0, 0.5, 0.75]
    """
    checks.one_of("warmup", warmup, (None, "power", "ratio"))
    least = 1 - checks.number("decay", decay, at_least=0, at_most=1)
    most = 1 - checks.number("min_decay", min_decay, at_least=0, at_most=1)
    scale, power = checks.number("inv_gamma", inv_gamma, above=0), checks.number("power", power)

    def weight(since: jax.Array) -> Scalar:
        k = since.astype(widest_float())
        if warmup is None:
            return jnp.asarray(least, k.dtype)
        return jnp.clip(
            (1 + k / scale) ** -power if warmup == "power" else 9 / (10 + k), least, most
        )

    return _Decay(weight, start, every)


def equal_weights(*, start: int = 0, every: int = 1) -> Schedule:
    """The decay that makes the plain mean of the weights at steps `start`, `start + every`, ...

    Stochastic weight averaging, the default of torch's `AveragedModel`. Before `start` the average
    is a copy of the weights.

    >>> equal_weights(start=1, every=2)(jnp.arange(4)).tolist()
    [0.0, 0.0, 1.0, 0.5]
    """
    return _EqualWeights(
        lambda since: 1 / (since // every + 1).astype(widest_float()), start, every
    )


def weight_of(decay: ScalarOrSchedule, step: Scalar | None) -> Scalar:
    if callable(decay):
        if step is None:
            raise ValueError("decay is a schedule, so update needs step=...")
        if isinstance(decay, _Decay):
            return decay.weight(step)
        decay = decay(step)
    weight: Scalar = 1 - checks.number("decay", decay, at_least=0, at_most=1)
    return weight
