"""One of torch's arrays, and how far another array is from it."""

import math
from functools import cached_property

import numpy as np

from functrain._core.types import HostArray

# Models fill masked scores with -1e4, -1e9, the lowest float or -inf. All mean the same.
_MASKED_BELOW = -9e3
_GAP_TO_MASKED = 30


def as_numbers(array: HostArray) -> HostArray:
    """In float32 or float64, whichever holds the array's values."""
    if array.dtype.itemsize <= 2 or array.dtype == np.float32:
        return array.astype(np.float32, copy=False)
    return array.astype(np.float64, copy=False)


def root_mean_square(array: HostArray) -> float:
    flat = array.ravel(order="K")
    return math.sqrt(np.einsum("i,i", flat, flat, dtype=np.float64) / flat.size)


def largest(array: HostArray) -> float:
    return float(np.maximum(array.max(), -array.min()))


class Reference:
    """An array to compare with, without its padding, its NaNs and its masked scores."""

    def __init__(self, array: HostArray, padding: HostArray | None = None) -> None:
        self.array = as_numbers(array)
        self.shape = array.shape
        self.padding = padding
        self.masked = _masked_scores(self.array)
        left_out = ~np.isfinite(self.array)
        for places in (padding, self.masked):
            if places is not None:
                left_out = left_out | places
        self.left_out: HostArray | None = left_out if left_out.any() else None
        counted = self.counted(self.array)
        self.typical, self.peak = root_mean_square(counted), largest(counted)

    def counted(self, array: HostArray) -> HostArray:
        """`array` with zeros at the places that are left out."""
        if self.left_out is None:
            return array
        return np.where(self.left_out, 0, array)

    @cached_property
    def is_plain(self) -> bool:
        """Whether it has at most two values, as masks and the results of zeroed layers do."""
        counted = self.counted(self.array)
        at_an_end = (counted == counted.min()) | (counted == counted.max())
        return bool(at_an_end.all()) and (counted.size > 2 or self.peak == 0)

    def difference(self, found: HostArray) -> HostArray:
        with np.errstate(invalid="ignore", over="ignore"):
            return self.counted(np.asarray(as_numbers(found) - self.array))

    def error(self, found: HostArray) -> float:
        """The relative error in the 2-norm or in the largest element, whichever is greater."""
        if self.masked is not None:
            unmasked = self.masked & ~(as_numbers(found) < _MASKED_BELOW / 10)
            if self.padding is not None:
                unmasked &= ~self.padding
            if unmasked.any():
                return math.inf
        difference = self.difference(found)
        worst = largest(difference)
        if not math.isfinite(worst):
            return math.inf
        if self.peak == 0:
            return float(worst > 0)
        return max(root_mean_square(difference) / self.typical, worst / self.peak)

    def worst_pair(self, found: HostArray) -> tuple[float, float]:
        """torch's value and the other one, at the element that differs most."""
        index = np.argmax(np.abs(self.difference(found)))
        return float(self.array.flat[index]), float(found.flat[index])


def _masked_scores(array: HostArray) -> HostArray | None:
    low = np.asarray(array < _MASKED_BELOW)
    if not low.any():
        return None
    others = np.abs(array[~low & np.isfinite(array)])
    ordinary = float(others.max()) if others.size else 1e6
    low = np.asarray(array < min(_MASKED_BELOW, -_GAP_TO_MASKED * ordinary))
    if not low.any():
        return None
    # A fill is one number, give or take the scores that were added to it.
    fills = array[low & np.isfinite(array)]
    if fills.size and _MASKED_BELOW * 1e4 < fills.min() < 2 * fills.max():
        return None
    return low
