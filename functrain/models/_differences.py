"""Which results of the source differ from the module's by more than rounding explains."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import numpy as np

from functrain._core.types import HostArray

Results: TypeAlias = dict[str, Any]
"""Outputs, buffers and gradients, each under the words that name it in an error."""
GRADIENT = "the gradient of "
HUGE = 1e30
"""From here on, a number is a mask's stand-in for infinity."""

_TOLERANCE = 1e-4
_MARGIN = 10  # times what rounding alone does to torch's own result
_LOOSEST = 0.25


def between(expected: Results, actual: Results, jittered: Callable[[], Results]) -> list[str]:
    """`jittered` gives torch's results again, from numbers that differ in their last bits."""
    differences = _forms_that_differ(expected, actual)
    if differences:
        return differences
    errors = _errors(expected, actual)
    if max(errors.values(), default=0) <= _TOLERANCE:
        return []
    noise = _errors(expected, jittered())
    if any(min(errors[name], _MARGIN * noise[name]) > _LOOSEST for name in errors):
        differences.append("on these inputs, torch's own result is mostly rounding: pass more rows")
    for name, error in errors.items():
        if error > min(_TOLERANCE + _MARGIN * noise[name], _LOOSEST):
            differences.append(f"{name} is off by {error:.2g}; rounding explains {noise[name]:.2g}")
    return differences


def _forms_that_differ(expected: Results, actual: Results) -> list[str]:
    differences = [f"only one side has {name}" for name in sorted(expected.keys() ^ actual.keys())]
    for name, one in expected.items():
        other: Any = actual.get(name, one)
        if one is None or isinstance(one, str):
            if one != other:
                differences.append(f"{name} is {other!r}, and in torch {one!r}")
        elif np.shape(one) != np.shape(other):
            differences.append(f"{name} has the shape {np.shape(other)}, in torch {np.shape(one)}")
        elif isinstance(one, np.ndarray) and _dtype(one) != _dtype(other):
            differences.append(f"{name} has the dtype {_dtype(other)}, in torch {one.dtype}")
    return differences


def _dtype(array: Any) -> np.dtype[Any]:
    return np.dtype(jax.dtypes.canonicalize_dtype(np.asarray(array).dtype))


def _errors(expected: Results, actual: Results) -> dict[str, float]:
    """Each difference as a share of the expected size."""
    distances, sizes = {}, {}
    for name, one in expected.items():
        if one is not None and not isinstance(one, str):
            distances[name], sizes[name] = _distance_and_size(
                np.asarray(one), np.asarray(actual[name])
            )
    # A gradient that is 0 in theory, such as that of a bias before a norm, is all rounding.
    floor = 1e-3 * max((sizes[name] for name in sizes if name.startswith(GRADIENT)), default=0)
    errors = {}
    for name, distance in distances.items():
        errors[name] = distance / max(sizes[name], floor if name.startswith(GRADIENT) else 0, 1e-30)
    return errors


def _distance_and_size(one: HostArray, other: HostArray) -> tuple[float, float]:
    """Root mean squares. Infinities, NaNs and huge values must be in the same places."""
    wide = np.complex128 if np.iscomplexobj(one) else np.float64
    one, other = one.astype(wide).ravel(), other.astype(wide).ravel()
    is_usual = np.abs(one) < HUGE
    if not is_usual.all():
        if not np.allclose(one[~is_usual], other[~is_usual], equal_nan=True):
            return np.inf, 1.0
        one, other = one[is_usual], other[is_usual]
    distance, size = (
        float(np.linalg.norm(x)) / max(one.size, 1) ** 0.5 for x in (one - other, one)
    )
    return (np.inf if np.isnan(distance) else distance), size
