"""The schedulers of timm, by name."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from functrain._core import checks, elementary
from functrain._core.types import Scalar, Schedule
from functrain.schedules._described import schedule_factory
from functrain.schedules._epochs import simple_length, whole_periods
from functrain.schedules._steps import (
    LAST_STEP,
    as_float,
    between,
    check_rate,
    cosine_fall,
    count_reached,
    until,
)
from functrain.schedules._steps import power as whole_power

# These change no rate while there is no noise.
_WITHOUT_EFFECT = ("t_in_epochs", "initialize", "noise_pct", "noise_std", "noise_seed")
_MOST_CYCLES = 10_000


@schedule_factory
def from_timm(name: str, lr: Scalar, **kwargs: Any) -> Schedule:
    """One of timm's schedulers, as a function of the `t` that it counts.

    With timm's default, `t_in_epochs=True`, that is epochs: wrap the result in `per_epoch`.

    Args:
        name: `"cosine"`, `"step"`, `"multistep"`, `"poly"` or `"tanh"`.
        lr: The optimizer's rate.
        **kwargs: The arguments of timm's class, such as `t_initial`, `lr_min` and `warmup_t`.

    >>> from_timm("step", 1.0, decay_t=1, decay_rate=0.5, warmup_t=2)(jnp.arange(4)).tolist()
    [0.0, 0.5, 1.0, 0.5]
    """
    checks.one_of("name", name, _AFTER_WARMUP)
    options = {key: value for key, value in kwargs.items() if key not in _WITHOUT_EFFECT}
    if options.pop("noise_range_t", None) is not None:
        raise ValueError(
            "noise_range_t draws from torch's random generator, which JAX cannot follow"
        )
    warmup = checks.integer("warmup_t", options.pop("warmup_t", 0))
    first = check_rate(options.pop("warmup_lr_init", 0.0), "warmup_lr_init")
    is_prefix = options.pop("warmup_prefix", name in ("step", "multistep"))
    try:
        arguments = inspect.signature(_AFTER_WARMUP[name]).bind(check_rate(lr), **options)
        if "cycles" in arguments.arguments:
            inspect.signature(_cycles).bind_partial(**arguments.arguments["cycles"])
    except TypeError as error:
        raise TypeError(f"timm's schedule {name!r}: {error}") from None
    later = _AFTER_WARMUP[name](*arguments.args, **arguments.kwargs)

    def value_at(step: jax.Array) -> jax.Array:
        # Only tanh warms up to where its curve then stands. The others aim at `lr`, and jump.
        peak = later(jnp.int32(warmup)) if name == "tanh" and not is_prefix else lr
        rising = first + as_float(step) * ((peak - first) / max(warmup, 1))
        since = jnp.maximum(step - warmup, 0) if is_prefix else step
        return jnp.where(step < warmup, rising, later(since))

    return value_at


def _step(lr: Scalar, decay_t: float, decay_rate: Scalar = 1.0) -> Schedule:
    length = simple_length("decay_t", decay_t)

    def value_at(t: jax.Array) -> jax.Array:
        decays = whole_periods(t, length).astype(jnp.int32)
        if float(decay_t) > length:  # the float 2.2 is above 11/5, so timm's 11 // 2.2 is 4
            decays -= (t > 0) & (t % length.numerator == 0)
        return whole_power(decay_rate, decays).of(lr)

    return value_at


def _multistep(lr: Scalar, decay_t: Sequence[float], decay_rate: Scalar = 1.0) -> Schedule:
    if list(decay_t) != sorted(decay_t):
        raise ValueError(f"decay_t must be in rising order, got {decay_t}")
    milestones = [math.ceil(milestone) - 1 for milestone in decay_t]  # timm decays one step early
    return lambda t: whole_power(decay_rate, count_reached(milestones, t)).of(lr)


class _PlaceInCycle(NamedTuple):
    """Where `t` is: the number of its cycle, and the shares of that cycle behind and ahead."""

    cycle: jax.Array
    done: jax.Array
    remaining: jax.Array


def _cycles(
    lr: Scalar,
    shape: Callable[[_PlaceInCycle], jax.Array],
    t_initial: int,
    lr_min: Scalar = 0.0,
    cycle_mul: float = 1.0,
    cycle_decay: Scalar = 1.0,
    cycle_limit: int = 1,
) -> Schedule:
    """`shape` falls from 1 to 0 in each cycle."""
    length, floor = checks.integer("t_initial", t_initial, at_least=1), check_rate(lr_min, "lr_min")
    growth, limit = checks.number("cycle_mul", cycle_mul, above=0), min(cycle_limit, LAST_STEP)
    place_of = _equal_cycles(length) if growth == 1 else _growing_cycles(length, growth, limit)

    def value_at(t: jax.Array) -> jax.Array:
        place = place_of(t)
        peak = whole_power(cycle_decay, place.cycle).of(lr)
        return jnp.where(place.cycle < limit, between(peak, floor, shape(place)), floor)

    return value_at


def _equal_cycles(length: int) -> Callable[[jax.Array], _PlaceInCycle]:
    def place_of(t: jax.Array) -> _PlaceInCycle:
        cycle, elapsed = jnp.divmod(t, length)
        return _PlaceInCycle(cycle, as_float(elapsed) / length, until(length, elapsed) / length)

    return place_of


def _growing_cycles(length: int, growth: float, limit: int) -> Callable[[jax.Array], _PlaceInCycle]:
    def start_of(cycle: int) -> float:
        return (1 - growth**cycle) / (1 - growth) * length

    def first_step_of(cycle: int) -> int:
        """timm finds the cycle by a logarithm, whose rounding can move a restart by one step."""
        nearest = round(start_of(cycle))
        ratio = 1 - nearest / length * (1 - growth)
        return nearest if ratio <= 0 or math.log(ratio, growth) >= cycle else nearest + 1

    firsts = [0]
    while len(firsts) <= limit and firsts[-1] <= LAST_STEP:
        firsts.append(first_step_of(len(firsts)))
        if len(firsts) > _MOST_CYCLES:
            raise ValueError(f"cycle_mul={growth} makes more than {_MOST_CYCLES:,} cycles")
    wholes = np.minimum(firsts, LAST_STEP).astype(np.int32)
    fractions = np.array([start_of(cycle) for cycle in range(len(firsts))]) - wholes
    lengths = length * growth ** np.arange(len(firsts))

    def place_of(t: jax.Array) -> _PlaceInCycle:
        def since_start(cycle: jax.Array) -> jax.Array:
            return as_float(t - jnp.asarray(wholes)[cycle]) - as_float(fractions)[cycle]

        cycle = count_reached(firsts[1:], t)
        size, following = as_float(lengths)[cycle], jnp.minimum(cycle + 1, len(firsts) - 1)
        done, remaining = since_start(cycle) / size, -since_start(following) / size
        return _PlaceInCycle(cycle, jnp.maximum(done, 0), jnp.maximum(remaining, 0))

    return place_of


def _bent(place: _PlaceInCycle, k_decay: float) -> jax.Array:
    """`1 - done**k_decay`, with its digits near the end of a cycle."""
    if k_decay == 1:
        return place.remaining
    late = -elementary.expm1(k_decay * elementary.log1p(-jnp.minimum(place.remaining, 0.5)))
    return jnp.where(place.remaining < 0.5, late, 1 - elementary.power(place.done, k_decay))


def _cosine(lr: Scalar, t_initial: int, k_decay: float = 1.0, **cycles: Any) -> Schedule:
    return _cycles(lr, lambda place: cosine_fall(_bent(place, k_decay)), t_initial, **cycles)


def _poly(
    lr: Scalar, t_initial: int, power: float = 0.5, k_decay: float = 1.0, **cycles: Any
) -> Schedule:
    return _cycles(
        lr, lambda place: elementary.power(_bent(place, k_decay), power), t_initial, **cycles
    )


def _tanh(lr: Scalar, t_initial: int, lb: float = -7.0, ub: float = 3.0, **cycles: Any) -> Schedule:
    def shape(place: _PlaceInCycle) -> jax.Array:
        # This is (1 - tanh(x)) / 2, without the cancellation.
        return elementary.sigmoid(-2 * (lb * place.remaining + ub * place.done))

    checks.number("ub", ub, above=lb)
    return _cycles(lr, shape, t_initial, **cycles)


_AFTER_WARMUP: dict[str, Callable[..., Schedule]] = {
    "cosine": _cosine,
    "multistep": _multistep,
    "poly": _poly,
    "step": _step,
    "tanh": _tanh,
}
