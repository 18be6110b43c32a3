"""Judging the running averages: the buffers, such as BatchNorm's, and that of the weights."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from functrain.parity import _measure as measure
from functrain.parity._measure import Difference, Explanation, norm, ratio, wide
from functrain.parity._trace import Array, Step

_MEAN, _VARIANCE = "running_mean", "running_var"
_UNBIASED = "parity.with_unbiased_variance gives flax's layer torch's variance"
CONVENTIONS = (
    "flax's BatchNorm differs from torch's in two ways: its momentum is 1 minus torch's, and its "
    f"running variance is biased. {_UNBIASED}"
)
_ALLOWED = 1e-2  # of the average's move


def judge_buffers(a: Step, b: Step, allowed: float, shift: float) -> Iterator[Difference]:
    """`allowed` is the forward pass's relative error, and `shift` how far a mean may be off.

    A bias before a BatchNorm has a gradient of pure noise, which Adam turns into whole steps. It
    drifts apart in two right runs, and nothing but the running mean shows it.
    """
    for name in a.buffers:
        if name not in b.buffers:
            continue
        share, expected = _share(a, name), a.buffers[name]
        if share < 1:
            if not np.isfinite(expected).all():  # torch keeps a NaN for good; a trainer does not
                continue
            # What the reference would hold, had it started from the port's value.
            head_start = wide(b.buffers_before[name]) - wide(a.buffers_before[name])
            expected = (wide(expected) + (1 - share) * head_start).astype(expected.dtype)
        error = measure.beyond_rounding(expected, b.buffers[name], _finite(b.buffers_before[name]))
        tolerance = _tolerance(a, name, allowed, shift)
        excess, explain = (
            ratio(error, share * tolerance),
            partial(_buffer_cause, a, b, name, allowed, shift),
        )
        resolution = ratio(tolerance, _tolerance(a, name, 1.0, 0.0))
        yield measure.difference(
            "buffers", name, excess, expected, b.buffers[name], explain, resolution
        )


def _share(step: Step, name: str) -> float:
    """How much of the buffer the step replaced. Without a known momentum, all of it may be new."""
    layer, _, field = name.rpartition(".")
    if field in (_MEAN, _VARIANCE) and layer in step.batch_norms:
        return step.batch_norms[layer]["share"] or 1.0
    return 1.0


def _taken_in(step: Step, name: str) -> Array:
    """The batch's own statistic."""
    share = _share(step, name)
    before = _finite(step.buffers_before[name]).astype(np.float64)
    return (_finite(step.buffers[name]) - (1 - share) * before) / share


def _finite(array: Array) -> Array:
    """A running minimum, for one, starts at infinity."""
    return np.nan_to_num(wide(array), posinf=0, neginf=0)


def _statistics_of(step: Step, name: str) -> tuple[str, str] | None:
    """The names of the mean and the variance, if `name` is one of such a pair."""
    prefix = name.removesuffix(name.rpartition(".")[2])
    pair = prefix + _MEAN, prefix + _VARIANCE
    return pair if name in pair and set(pair) <= step.buffers.keys() else None


def _tolerance(step: Step, name: str, allowed: float, shift: float) -> float:
    pair = _statistics_of(step, name)
    if pair is None:
        return allowed * norm(_taken_in(step, name))
    mean, variance = _taken_in(step, pair[0]), np.abs(_taken_in(step, pair[1]))
    if name == pair[1]:
        return allowed * norm(variance + 0.01 * mean**2)  # flax subtracts the mean's square
    # A mean can cancel to nothing, but its rounding follows the spread of the values.
    return allowed * norm(np.sqrt(mean**2 + variance)) + shift * math.sqrt(mean.size)


def _buffer_cause(a: Step, b: Step, name: str, allowed: float, shift: float) -> Explanation:
    pair, layer = _statistics_of(a, name), name.rpartition(".")[0]
    if pair is None or _statistics_of(b, name) is None:
        return Explanation()
    if layer not in a.batch_norms:
        if np.array_equal(a.buffers[name], a.buffers_before[name]):
            return Explanation("the running statistics move here, and stay as they are there")
        return Explanation(notes=(CONVENTIONS,))

    def statistic(name: str) -> Statistic:
        tolerance = _tolerance(a, name, allowed, shift)
        return Statistic(_taken_in(a, name), b.buffers_before[name], b.buffers[name], tolerance)

    return statistics_cause(a.batch_norms[layer], statistic(pair[0]), statistic(pair[1]))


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
        error = measure.beyond_rounding(blended.astype(self.after.dtype), self.after, self.before)
        return error <= share * self.allowed

    def fitted_share(self, factor: float = 1.0) -> float:
        start = wide(self.before).astype(np.float64)
        return measure.best_factor([(factor * self.batch - start, wide(self.after) - start)])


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


def judge_average(a: Step, b: Step) -> Iterator[Difference]:
    """The decay that the reference used must also explain the port's average."""
    in_both = b.ema.keys() & a.weights.keys() & b.weights.keys()
    names = [name for name in a.ema if name in in_both]
    share = _fitted_share(a, names)
    if not math.isfinite(share):
        return
    explain = partial(_average_cause, a, b, names, share)
    for name in names:
        excess = _excess(a, b, name, b.weights, share)
        expected = _blended(b, name, b.weights, share)
        yield measure.difference("ema", name, excess, expected, b.ema[name], explain)


def _fitted_share(step: Step, names: Sequence[str]) -> float:
    """How much of the way to the new weights the average went: 1 minus its decay."""

    def way_and_move(name: str) -> tuple[Array, Array]:
        start = wide(step.ema_before[name])
        return wide(step.weights[name]) - start, wide(step.ema[name]) - start

    return measure.best_factor(map(way_and_move, names))


def _blended(step: Step, name: str, weights: Mapping[str, Array], share: float) -> Array:
    start = wide(step.ema_before[name])
    blended: Array = start + np.float32(share) * (wide(weights[name]) - start)
    return blended


def _excess(a: Step, b: Step, name: str, weights: Mapping[str, Array], share: float) -> float:
    """How far the port's average is from going this `share` of the way to `weights`."""
    expected = _blended(b, name, weights, share).astype(a.ema[name].dtype)
    error = measure.beyond_rounding(expected, wide(b.ema[name]), b.ema_before[name])
    way = norm(wide(weights[name]) - wide(b.ema_before[name]))
    return ratio(error, _ALLOWED * abs(share) * way)


def _average_cause(a: Step, b: Step, names: Sequence[str], share: float) -> Explanation:
    def fits(weights: Mapping[str, Array], share: float) -> bool:
        return all(_excess(a, b, name, weights, share) <= 1 for name in names)

    def is_rounded(name: str) -> bool:
        expected = _blended(b, name, b.weights, share).astype(b.ema[name].dtype)
        return not measure.beyond_rounding(expected, b.ema[name])

    if fits(b.weights_before, share):
        return Explanation("the average takes the weights from before the update here")
    if all(map(is_rounded, names)):
        dtype = b.ema[names[0]].dtype
        return Explanation(f"the average is {dtype} here, which rounds its updates away")
    own = _fitted_share(b, names)
    if fits(b.weights, own):
        return Explanation(f"the average's decay is {1 - own:.4g} here and {1 - share:.4g} there")
    return Explanation()
