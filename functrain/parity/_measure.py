"""How far two arrays are apart, beyond what rounding explains."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from functrain.parity._trace import Array

_FLOOR = 0.02  # of the typical element; what is smaller is taken to be noise


class Explanation(NamedTuple):
    cause: str | None = None
    quantity: str | None = None
    """The quantity at fault, if it is not the one that showed the difference."""
    notes: tuple[str, ...] = ()


class Difference(NamedTuple):
    quantity: str
    name: str | None
    excess: float
    """The error as a multiple of its tolerance."""
    expected: float | None = None
    found: float | None = None
    explain: Callable[[], Explanation] = Explanation
    """It is called for the first difference only, once all steps are read."""
    resolution: float | None = None
    """The tolerance as a share of the quantity's size."""


def because(cause: str | None) -> Callable[[], Explanation]:
    return lambda: Explanation(cause)


def wide(array: ArrayLike) -> Array:
    given: Array = np.asarray(array)
    return given if given.dtype in (np.float32, np.float64) else given.astype(np.float32)


def dot(a: ArrayLike, b: ArrayLike) -> float:
    return float(np.einsum("i,i->", np.ravel(wide(a)), np.ravel(wide(b)), dtype=np.float64))


def norm(array: ArrayLike) -> float:
    flat = np.ravel(wide(array))
    return math.sqrt(dot(flat, flat))


def epsilon(*dtypes: DTypeLike) -> float:
    return max(float(jnp.finfo(jnp.dtype(dtype)).eps) for dtype in dtypes)


def beyond_rounding(expected: Array, found: Array, *inputs: Array) -> float:
    """The 2-norm of the difference, after four roundings are taken off each element."""
    a, b = wide(expected), wide(found)
    size = np.abs(a)
    for array in inputs:
        size = np.maximum(size, np.abs(wide(array)))
    rounding = 2 * epsilon(expected.dtype, found.dtype) * size
    with np.errstate(invalid="ignore"):
        same = (a == b) | (np.isnan(a) & np.isnan(b))
        return norm(np.where(same, 0, np.maximum(np.abs(a - b) - rounding, 0)))


def ratio(error: float, tolerance: float) -> float:
    if not error:
        return 0.0
    return error / tolerance if tolerance > 0 and not math.isnan(error) else math.inf


def difference(
    quantity: str,
    name: str | None,
    excess: float,
    expected: ArrayLike,
    found: ArrayLike,
    explain: Callable[[], Explanation] = Explanation,
    resolution: float | None = None,
) -> Difference:
    """With the values at the element that differs most."""
    if excess <= 1:
        return Difference(quantity, name, excess, resolution=resolution)
    a = np.ravel(np.asarray(expected, np.float64))
    b = np.ravel(np.asarray(found, np.float64))
    with np.errstate(invalid="ignore"):
        at = np.argmax(np.nan_to_num(np.abs(a - b), nan=np.inf))
    return Difference(quantity, name, excess, float(a[at]), float(b[at]), explain, resolution)


def best_factor(pairs: Iterable[tuple[Array, Array]]) -> float:
    """The `f` for which `f * a` is nearest to `b` over all pairs `(a, b)`."""
    products = squares = 0.0
    for a, b in pairs:
        products += dot(a, b)
        squares += dot(a, a)
    return products / squares if squares > 0 else math.nan


def relative_errors(
    pairs: Mapping[str, tuple[Array, Array]], factor: float = 1.0
) -> dict[str, float]:
    """For each pair `(expected, found)`, the relative error of `factor * found`."""
    sizes = sizes_above_noise({name: expected for name, (expected, _) in pairs.items()})
    errors = {}
    for name, (expected, found) in pairs.items():
        errors[name] = ratio(norm(wide(found) * factor - wide(expected)), sizes[name])
    return errors


def sizes_above_noise(arrays: Mapping[str, Array]) -> dict[str, float]:
    """Each array's norm. A tiny one, such as a bias's gradient before a norm, is raised."""
    norms = {name: norm(array) for name, array in arrays.items()}
    elements = sum(array.size for array in arrays.values())
    floor = _FLOOR * math.hypot(*norms.values()) / math.sqrt(elements or 1)
    return {name: max(norms[name], floor * math.sqrt(x.size)) for name, x in arrays.items()}


def as_numbers(array: Array) -> Array:
    """In float32 or float64, whichever holds the array's values."""
    return (
        wide(array) if array.dtype.itemsize <= 2 or array.dtype.kind == "f" else array.astype(float)
    )


def root_mean_square(array: Array) -> float:
    return norm(array.ravel(order="K")) / math.sqrt(array.size)
