"""A schedule's values over any number of steps, and the few of them that a picture needs."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from functrain._core.types import HostArray, Schedule

EVERY_STEP = 2**25
"""A longer stretch of a schedule is sampled."""
_EVERY_PYTHON_CALL = 10_000  # the same, for a function that JAX cannot trace
_BUCKETS = 1500
# A slider makes a new schedule at each move. With only two shapes, JAX has compiled its operations.
_SHORT_CHUNK, _LONG_CHUNK = 2**14, 2**18
_WORTH_COMPILING = 2**21


class Points(NamedTuple):
    steps: HostArray
    values: HostArray
    is_sampled: bool = False
    """Whether some steps were never computed, so that a spike may be missing."""


def points_of(schedule: Schedule, start: int, stop: int) -> Points:
    """What to draw of the steps from `start` up to `stop`."""
    count = stop - start
    if count <= _EVERY_PYTHON_CALL or (count <= EVERY_STEP and _is_traceable(schedule)):
        steps, values = thinned(rates_at(schedule, np.arange(start, stop, dtype=np.int32)))
        return Points(start + steps, values)
    steps = start + np.minimum(_bucket_edges(count), count - 1)
    return Points(steps, rates_at(schedule, steps), is_sampled=True)


def rates_at(schedule: Schedule, steps: HostArray) -> HostArray:
    try:
        return _traced_rates(schedule, steps)
    except TypeError:  # a Python function that JAX cannot trace
        return np.array([float(schedule(int(step))) for step in steps])


def _traced_rates(schedule: Schedule, steps: HostArray) -> HostArray:
    at_each: Callable[[HostArray], jax.Array] = jax.vmap(schedule)
    if len(steps) > _WORTH_COMPILING:
        at_each = jax.jit(at_each)
    size = _SHORT_CHUNK if len(steps) <= _SHORT_CHUNK else _LONG_CHUNK
    rates = np.empty(len(steps))
    for start in range(0, len(steps), size):
        chunk = steps[start : start + size].astype(np.int32)
        padded = np.pad(chunk, (0, size - len(chunk)), mode="edge")
        rates[start : start + size] = np.asarray(at_each(padded))[: len(chunk)]
    return rates


def thinned(values: HostArray) -> tuple[HostArray, HostArray]:
    """The steps and values to draw: each bucket's least and largest, so that no spike is lost."""
    if len(values) <= 4 * _BUCKETS:
        return np.arange(len(values)), values
    kept = {0, len(values) - 1}
    for start, end in itertools.pairwise(_bucket_edges(len(values)).tolist()):
        bucket = values[start:end]
        least, largest = bucket.argmin(), bucket.argmax()
        kept |= {start + least, start + largest}
        # Both are the first NaN if there is one. It stays, as a gap in the line.
        if np.isnan(bucket[least]) and not np.isnan(bucket).all():
            kept |= {start + np.nanargmin(bucket), start + np.nanargmax(bucket)}
    steps = np.array(sorted(kept))
    return steps, values[steps]


def _bucket_edges(count: int) -> HostArray:
    """Even buckets, and finer ones towards the start, where a warm-up may be a few steps long."""
    even = np.linspace(0, count, _BUCKETS)
    early = np.geomspace(1, count, _BUCKETS)
    return np.unique(np.concatenate([even, early]).round().astype(np.int64))


def _is_traceable(schedule: Schedule) -> bool:
    try:
        jax.eval_shape(lambda step: schedule(step), jax.ShapeDtypeStruct((), jnp.int32))
    except TypeError:  # all of JAX's complaints about tracers are TypeErrors
        return False
    return True
