"""How much two correct models may differ, in each precision."""

from collections.abc import Iterable
from dataclasses import dataclass

import jax.numpy as jnp

from functrain._core.types import DType

_FLOAT32_EPS = float(jnp.finfo(jnp.float32).eps)
_LOOSEST = 0.5


@dataclass(frozen=True)
class Rounding:
    """The torch model is run again with each operation's result nudged, to see how errors grow.

    Attributes:
        name: The dtype's.
        eps: The dtype's.
        nudge: The relative change of an element.
        margin: A tolerance is this many times the effect of the nudges.
        floor: The smallest tolerance.
    """

    name: str
    eps: float
    nudge: float
    margin: float
    floor: float

    def tolerance(self, effect: float) -> float:
        return min(max(self.floor, self.margin * effect), _LOOSEST)


FLOAT32 = Rounding("float32", _FLOAT32_EPS, nudge=6 * _FLOAT32_EPS, margin=4, floor=1e-5)
# Constants such as 1 / sqrt(d), and tables in buffers, were rounded to float32 beforehand.
FLOAT64 = Rounding("float64", 2.0**-52, nudge=_FLOAT32_EPS / 6, margin=4, floor=2e-7)


def coarsest(dtypes: Iterable[DType]) -> Rounding:
    """The rounding of a computation that uses all of these dtypes."""
    floats = [dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.floating)]
    dtype = max(floats, key=lambda own: float(jnp.finfo(own).eps), default=jnp.dtype("float32"))
    eps = float(jnp.finfo(dtype).eps)
    if eps > _FLOAT32_EPS:
        return Rounding(dtype.name, eps, nudge=eps / 2, margin=2.5, floor=4 * eps)
    return FLOAT32 if eps == _FLOAT32_EPS else FLOAT64
