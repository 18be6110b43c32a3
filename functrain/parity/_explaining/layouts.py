"""Why a weight that was imported differs from its original."""

import numpy as np

from functrain.parity._measure import beyond_rounding, wide
from functrain.parity._trace import Array


def layout_cause(expected: Array, found: Array) -> tuple[None, str] | None:
    def is_found(candidate: Array) -> bool:
        return candidate.shape == found.shape and not beyond_rounding(candidate, found)

    window = tuple(range(2, expected.ndim))
    if expected.ndim > 1 and is_found(expected.swapaxes(0, 1)):
        return None, "it is transposed"
    if window and is_found(np.flip(expected, window)):
        return None, "its window is flipped, as between a convolution and a transposed one"
    if not beyond_rounding(np.sort(wide(expected), None), np.sort(wide(found), None)):
        return (
            None,
            "it has the same values in another order, as after a reshape in place of a transpose",
        )
    return None
