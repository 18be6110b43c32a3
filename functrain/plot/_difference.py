"""How far a schedule is from PyTorch's, in words."""

import numpy as np

from functrain._core.types import HostArray

ROUNDING = 1e-6
"""The share of the peak rate by which a schedule in float32 may differ from one in float64."""


def in_words(ours: HostArray, theirs: HostArray, first_step: int = 0) -> str:
    differences = np.abs(ours - theirs)
    worst = int(differences.argmax())  # the first NaN, if there is one
    largest, step, peak = differences[worst], first_step + worst, np.abs(theirs).max()
    if largest == 0:
        return "The rates are equal."
    if largest <= ROUNDING * peak:
        return f"The largest difference is {largest:.1e}, which is float32's rounding."
    return (
        f"The largest difference is {largest:.3g}, at step {step:,}: "
        f"the rate is {ours[worst]:.7g}, and PyTorch's is {theirs[worst]:.7g}."
    )
