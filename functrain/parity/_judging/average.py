"""Judging the port's average of the weights."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from functrain.parity._measure import (
    Difference,
    Explanation,
    best_factor,
    beyond_rounding,
    difference,
    norm,
    ratio,
    wide,
)
from functrain.parity._trace import Array, Step

_ALLOWED = 1e-2  # of the average's move


def judge_average(a: Step, b: Step) -> Iterator[Difference]:
    """The decay that the reference used must also explain the port's average."""
    in_both = b.ema.keys() & a.weights.keys() & b.weights.keys()
    names = [name for name in a.ema if name in in_both]
    share = _fitted_share(a, names)
    if not math.isfinite(share):
        return
    explain = partial(_cause, a, b, names, share)
    for name in names:
        excess = _excess(a, b, name, b.weights, share)
        expected = _blended(b, name, b.weights, share)
        yield difference("ema", name, excess, expected, b.ema[name], explain)


def _fitted_share(step: Step, names: Sequence[str]) -> float:
    """How much of the way to the new weights the average went: 1 minus its decay."""

    def way_and_move(name: str) -> tuple[Array, Array]:
        start = wide(step.ema_before[name])
        return wide(step.weights[name]) - start, wide(step.ema[name]) - start

    return best_factor(map(way_and_move, names))


def _blended(step: Step, name: str, weights: Mapping[str, Array], share: float) -> Array:
    start = wide(step.ema_before[name])
    blended: Array = start + np.float32(share) * (wide(weights[name]) - start)
    return blended


def _excess(a: Step, b: Step, name: str, weights: Mapping[str, Array], share: float) -> float:
    """How far the port's average is from going this `share` of the way to `weights`."""
    expected = _blended(b, name, weights, share).astype(a.ema[name].dtype)
    error = beyond_rounding(expected, wide(b.ema[name]), b.ema_before[name])
    way = norm(wide(weights[name]) - wide(b.ema_before[name]))
    return ratio(error, _ALLOWED * abs(share) * way)


def _cause(a: Step, b: Step, names: Sequence[str], share: float) -> Explanation:
    def fits(weights: Mapping[str, Array], share: float) -> bool:
        return all(_excess(a, b, name, weights, share) <= 1 for name in names)

    def is_rounded(name: str) -> bool:
        expected = _blended(b, name, b.weights, share).astype(b.ema[name].dtype)
        return not beyond_rounding(expected, b.ema[name])

    if fits(b.weights_before, share):
        return Explanation("the average takes the weights from before the update here")
    if all(map(is_rounded, names)):
        dtype = b.ema[names[0]].dtype
        return Explanation(f"the average is {dtype} here, which rounds its updates away")
    own = _fitted_share(b, names)
    if fits(b.weights, own):
        return Explanation(f"the average's decay is {1 - own:.4g} here and {1 - share:.4g} there")
    return Explanation()
