"""How far two arrays are apart, beyond what rounding explains."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from functrain.parity._trace import Array


class Difference(NamedTuple):
    quantity: str
    name: str | None
    excess: float
    """The error as a multiple of its tolerance."""
    expected: float | None
    found: float | None
    explain: Callable[[], tuple[str | None, str] | None] = lambda: None
    """The quantity that is really at fault and the cause, looked for once all steps are read."""


def wide(array: Any) -> Array:
    given: Array = np.asarray(array)
    return given if given.dtype in (np.float32, np.float64) else given.astype(np.float32)


def norm(array: Any) -> float:
    flat = np.ravel(wide(array))
    return math.sqrt(np.einsum("i,i->", flat, flat, dtype=np.float64))


def epsilon(*dtypes: Any) -> float:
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
    quantity: str, name: str | None, excess: float, expected: Any, found: Any, **explain: Any
) -> Difference:
    """With the values at the element that differs most."""
    if excess <= 1:
        return Difference(quantity, name, excess, None, None)
    a, b = (np.ravel(np.asarray(values, np.float64)) for values in (expected, found))
    with np.errstate(invalid="ignore"):
        at = np.argmax(np.nan_to_num(np.abs(a - b), nan=np.inf))
    return Difference(quantity, name, excess, float(a[at]), float(b[at]), **explain)


def best_factor(pairs: Iterable[tuple[Array, Array]]) -> float:
    """The `f` for which `f * a` is nearest to `b` over all pairs `(a, b)`."""
    sums = np.zeros(2)
    for a, b in pairs:
        sums += [
            np.einsum("i,i->", np.ravel(wide(a)), np.ravel(wide(x)), dtype=np.float64)
            for x in (b, a)
        ]
    return float(sums[0] / sums[1]) if sums[1] > 0 else math.nan
