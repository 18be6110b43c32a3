"""An array whose values are made only when they are used."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from functrain._core.types import HostArray, Shape


class Deferred:
    """It stands in a state for an array, so that the host need not hold all of them at once.

    `np.asarray` calls `make` each time, and the result is not kept. No public function returns one.
    """

    def __init__(self, shape: Shape, dtype: DTypeLike, make: Callable[[], Any]) -> None:
        self.shape, self.dtype, self.make = tuple(shape), np.dtype(dtype), make
        self.ndim, self.size = len(shape), math.prod(shape)
        self.nbytes = self.size * self.dtype.itemsize

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> HostArray:
        values = np.asarray(self.make(), self.dtype)
        if values.shape != self.shape:
            raise ValueError(f"a layout gave the shape {values.shape} in place of {self.shape}")
        return np.asarray(values, dtype, copy=copy)


def unless_deferred(convert: Callable[[Any], HostArray], value: Any) -> HostArray | Deferred:
    return value if isinstance(value, Deferred) else convert(value)
