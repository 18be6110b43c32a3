"""Why a weight or a moment that was imported differs from its original."""

from collections.abc import Mapping

import numpy as np

from functrain.parity._measure import Explanation, beyond_rounding, wide
from functrain.parity._trace import Array, State


def weight_cause(expected: Array, found: Array) -> Explanation:
    window = tuple(range(2, expected.ndim))
    if expected.ndim > 1 and _is_same(expected.swapaxes(0, 1), found):
        return Explanation("it is transposed")
    if window and _is_same(np.flip(expected, window), found):
        return Explanation("its window is flipped, as between a convolution and a transposed one")
    if _is_same(np.sort(wide(expected), None), np.sort(wide(found), None)):
        return Explanation(
            "it has the same values in another order, as when it is transposed on one side only, "
            "or reshaped in place of a transpose"
        )
    return Explanation()


def moment_cause(field: str, name: str, states: Mapping[str, State], found: Array) -> Explanation:
    """`found` is the port's `field` of the leaf `name`, and `states` are the reference's."""
    if not found.any():
        return Explanation(f"its {field} is all zeros here")
    for other, state in states.items():
        for other_field, value in state.items():
            if _is_same(value, found):
                return Explanation(f"its {field} here is the {other_field} of {other!r} there")
    layout = weight_cause(states[name][field], found).cause
    if layout:
        return Explanation(f"its {field} differs: {layout}")
    return Explanation(notes=(f"the values shown are of its {field}",))


def _is_same(expected: Array, found: Array) -> bool:
    if expected.shape != found.shape or expected.dtype.kind in "iub":
        return False
    return not beyond_rounding(expected, found)
