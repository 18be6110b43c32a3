"""Type aliases."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

PyTree: TypeAlias = Any
Arrays: TypeAlias = dict[str, jax.Array]
"""Leaves by name."""
HostArray: TypeAlias = np.ndarray[Any, Any]
Shape: TypeAlias = tuple[int, ...]
DType: TypeAlias = np.dtype[Any]
Scalar: TypeAlias = float | jax.Array
Flag: TypeAlias = bool | jax.Array
"""A Python bool is known while tracing, and costs nothing in the compiled program."""
Schedule: TypeAlias = Callable[[Any], Any]
ScalarOrSchedule: TypeAlias = Scalar | Schedule
Selector: TypeAlias = str | Sequence[str] | Callable[[str, Any], bool]
