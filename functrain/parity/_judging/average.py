"""Judging the port's average of the weights."""

from collections.abc import Iterator

import numpy as np

from functrain.parity._measure import (
    Difference,
    best_factor,
    beyond_rounding,
    difference,
    norm,
    ratio,
    wide,
)
from functrain.parity._trace import Array, Step


def judge_average(a: Step, b: Step) -> Iterator[Difference]:
    """The decay that the reference used must also explain the port's average."""
    names = [name for name in a.ema if name in b.ema and name in a.weights and name in b.weights]

    def gaps(step: Step, weights: dict[str, Array]) -> Iterator[tuple[Array, Array]]:
        for name in names:
            start = wide(step.ema_before[name])
            yield wide(weights[name]) - start, wide(step.ema[name]) - start

    def excesses(
        step: Step, weights: dict[str, Array], share: float
    ) -> Iterator[tuple[str, float, Array]]:
        for name, (gap, _) in zip(names, gaps(step, weights), strict=True):
            blended = wide(step.ema_before[name]) + np.float32(share) * gap
            error = beyond_rounding(
                blended.astype(a.ema[name].dtype), wide(step.ema[name]), step.ema_before[name]
            )
            yield name, ratio(error, 1e-2 * abs(share) * norm(gap)), blended

    def fits(weights: dict[str, Array], share: float) -> bool:
        return all(excess <= 1 for _, excess, _ in excesses(b, weights, share))

    share = best_factor(gaps(a, a.weights))
    if not np.isfinite(share):
        return
    judged = list(excesses(b, b.weights, share))
    cause = None
    if any(excess > 1 for _, excess, _ in judged):
        own = best_factor(gaps(b, b.weights))
        if fits(b.weights_before, share):
            cause = "the average takes the weights from before the update here"
        elif not any(beyond_rounding(x.astype(b.ema[n].dtype), b.ema[n]) for n, _, x in judged):
            cause = f"the average is {b.ema[names[0]].dtype} here, which rounds its updates away"
        elif fits(b.weights, own):
            cause = f"the average's decay is {1 - own:.4g} here and {1 - share:.4g} there"
    for name, excess, blended in judged:
        yield difference(
            "ema", name, excess, blended, b.ema[name], explain=lambda: cause and (None, cause)
        )
