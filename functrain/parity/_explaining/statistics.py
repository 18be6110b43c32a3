"""Why the running statistics of a BatchNorm layer differ."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from functrain.parity._measure import Explanation, best_factor, beyond_rounding, wide
from functrain.parity._trace import Array

_UNBIASED = "parity.with_unbiased_variance gives flax's layer torch's variance"
CONVENTIONS = (
    "flax's BatchNorm differs from torch's in two ways: its momentum is 1 minus torch's, and its "
    f"running variance is biased. {_UNBIASED}"
)


class Statistic(NamedTuple):
    """One running statistic at one step."""

    batch: Array
    """The batch's own statistic, as the reference took it in."""
    before: Array
    """The port's running value before the step."""
    after: Array
    allowed: float
    """The error that the batch's statistic may have."""

    def fits(self, share: float, factor: float = 1.0) -> bool:
        """Whether the port took in this `share` of `factor` times the batch's statistic."""
        blended = (1 - share) * wide(self.before) + share * factor * self.batch
        error = beyond_rounding(blended.astype(self.after.dtype), self.after, self.before)
        return error <= share * self.allowed

    def fitted_share(self, factor: float = 1.0) -> float:
        start = wide(self.before).astype(np.float64)
        return best_factor([(factor * self.batch - start, wide(self.after) - start)])


def statistics_cause(
    layer: Mapping[str, float], mean: Statistic, variance: Statistic
) -> Explanation:
    """`layer` is the reference's entry in `Step.batch_norms`."""
    if all(np.array_equal(one.before, one.after) for one in (mean, variance)):
        return Explanation("the running statistics do not move here: are the new ones kept?")
    count = int(layer["count"])
    biased = (count - 1) / count
    for factor in (1.0, biased):
        for share in (layer["share"], mean.fitted_share(), variance.fitted_share(factor)):
            share = share if share == layer["share"] else float(f"{share:.4g}")
            if not (mean.fits(share) and variance.fits(share, factor)):
                continue
            causes = [] if share == layer["share"] else [_momentum_cause(layer, share)]
            if factor != 1:
                causes.append(
                    f"the running variance is biased here, as in flax, and unbiased there, which "
                    f"is {count}/{count - 1} times as large. {_UNBIASED}"
                )
            return Explanation(". Also, ".join(causes) or None)
    return Explanation(notes=(CONVENTIONS,))


def _momentum_cause(layer: Mapping[str, float], share: float) -> str:
    def kept_by_each_pass(share: float) -> float:
        return float(max(1 - share, 0) ** (1 / layer["passes"]))

    here, there = kept_by_each_pass(share), kept_by_each_pass(layer["share"])
    return (
        f"BatchNorm's momentum is {here:.4g} here and {there:.4g} there, as flax counts it. flax's "
        f"momentum is the share that is kept and torch's the share that is new, so torch's "
        f"{1 - there:.4g} is momentum={there:.4g} in flax"
    )
