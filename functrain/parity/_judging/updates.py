"""Judging the port's update of each leaf against the reference's, from the same inputs."""

import collections
import math
from collections.abc import Container, Iterator
from functools import partial

import numpy as np

from functrain.parity import _measure as measure
from functrain.parity._judging import mistakes
from functrain.parity._judging.mistakes import LeafStep
from functrain.parity._judging.rerun import tolerance, update_excess, with_close_calls
from functrain.parity._measure import Difference, Explanation, norm, ratio, wide
from functrain.parity._sampling import needs_whole_leaves
from functrain.parity._trace import Array, Options, Step

_KEPT = 4096  # elements of each leaf that are kept for finding the cause
_STEPS_BEFORE, _STEPS_AFTER = 24, 6


class UpdateJudge:
    def __init__(self) -> None:
        self._sizes: dict[tuple[str, str], float] = {}
        self._history: dict[str, collections.deque[LeafStep]] = {}
        self._parted_at: int | None = None
        self._peak_rate = 0.0

    def judge(
        self, expected: Step, found: Step, unjudged: Container[str], slack: float = 0.0
    ) -> list[Difference]:
        """Both steps start from the same weights, and from the same gradients to within `slack`.

        Of the `unjudged` leaves, only the rate and the hyperparameters are compared.
        """
        names = [name for name in expected.weights if name in found.weights]
        judged = [name for name in names if name not in unjudged]
        if self._parted_at is None or expected.number <= self._parted_at + _STEPS_AFTER:
            for name in judged:
                self._remember(name, expected, found)
        differences: list[Difference] = []
        for name in names:
            differences += self._rate(name, expected, found)
        for name in judged:
            differences += self._state(name, expected, found, slack)
        for name in judged:
            differences.append(self._weights(name, expected, found, slack))
        for name in names:
            differences += _hyperparameters(name, expected, found)
        for index, one in enumerate(differences):
            if one.excess > 1 and self._parted_at is None:
                self._parted_at = expected.number
                differences[index] = self._with_explanation(one, expected, found, unjudged)
        return differences

    def _rate(self, name: str, expected: Step, found: Step) -> Iterator[Difference]:
        a = expected.options.get(name, {}).get("lr")
        b = found.options.get(name, {}).get("lr")
        if a is not None and b is not None:
            self._peak_rate = max(self._peak_rate, a)
            excess = ratio(abs(a - b), 1e-5 * a + 1e-6 * self._peak_rate)
            yield measure.difference("rate", name, excess, a, b)

    def _state(self, name: str, expected: Step, found: Step, slack: float) -> Iterator[Difference]:
        ours = found.state.get(name, {})
        for field, a in expected.state.get(name, {}).items():
            if field == "step" or field not in ours or ours[field].shape != a.shape:
                continue
            b = ours[field]
            allowed = (tolerance({}, a.dtype, b.dtype) + slack) * self._size(name, field, norm(a))
            yield measure.difference(
                "optimizer state", name, ratio(measure.beyond_rounding(a, b), allowed), a, b
            )

    def _weights(self, name: str, expected: Step, found: Step, slack: float) -> Difference:
        start, a, b = expected.weights_before[name], expected.weights[name], found.weights[name]
        options = dict(expected.options.get(name, {}))
        options["slack"] = options.get("slack", 0.0) + slack
        b = with_close_calls(
            options, expected.grads[name], expected.state_before.get(name, {}), a, b
        )
        own_size = norm(wide(a) - wide(start))
        size, resolution = self._size(name, "", own_size), None
        if 0 < own_size < math.inf:
            rounding = 2 * measure.epsilon(a.dtype, b.dtype) * norm(start)
            resolution = (tolerance(options, a.dtype, b.dtype) * size + rounding) / own_size
        excess = update_excess(options, start, a, b, size)
        return measure.difference("weights", name, excess, a, b, resolution=resolution)

    def _size(self, name: str, field: str, size: float) -> float:
        """The larger of this step's size and the last one's: a sum can cancel by chance."""
        last = self._sizes.get((name, field), 0.0)
        self._sizes[name, field] = size
        return max(size, last)

    def _remember(self, name: str, expected: Step, found: Step) -> None:
        options, weight = expected.options.get(name, {}), expected.weights_before[name]
        stride = math.ceil(weight.size / _KEPT)
        if not options.get("rule") or (stride > 1 and needs_whole_leaves(options)):
            return

        def thinned(array: Array) -> Array:
            return array.ravel()[::stride].copy() if stride > 1 and array.ndim else array

        history = self._history.setdefault(
            name, collections.deque(maxlen=_STEPS_BEFORE + _STEPS_AFTER)
        )
        if history and history[-1].number != expected.number - 1 and self._parted_at is None:
            history.clear()
        grad, state = expected.grads[name], expected.state_before.get(name, {})
        history.append(
            LeafStep(
                expected.number,
                options,
                thinned(weight),
                None if grad is None else thinned(grad),
                {field: thinned(value) for field, value in state.items()},
                thinned(found.weights[name]),
                found.options.get(name, {}),
                expected.clip_factor,
                expected.backward_passes,
                expected.skipped,
            )
        )

    def _with_explanation(
        self, first: Difference, expected: Step, found: Step, unjudged: Container[str]
    ) -> Difference:
        """The later steps help to find the cause. What needs the whole leaf is looked at now."""
        name = str(first.name)
        options = expected.options.get(name, {})
        cause = _settings_cause(options, found.options.get(name, {}))
        if cause is None and first.quantity == "weights" and name not in unjudged:
            start = expected.weights_before[name]
            cause = mistakes.decay_cause(
                options, start, expected.weights[name], found.weights[name]
            )
        if first.quantity == "hyperparameters":
            return first._replace(explain=measure.because(cause))
        return first._replace(explain=partial(self._explain, name, expected.number, cause))

    def _explain(self, name: str, number: int, otherwise: str | None) -> Explanation:
        history = list(self._history.get(name, ()))
        numbers = [moment.number for moment in history]
        proven = (
            mistakes.proven_mistake(history, numbers.index(number)) if number in numbers else None
        )
        return proven or Explanation(otherwise)


def _hyperparameters(name: str, expected: Step, found: Step) -> Iterator[Difference]:
    """They differ even where this step hides it, as it does for an eps far below the gradients."""
    theirs, ours = expected.options.get(name, {}), found.options.get(name, {})
    if not _are_comparable(theirs, ours) or expected.grads[name] is None:
        return
    for key, value in _differing(theirs, ours).items():
        a, b = _as_numbers(theirs[key]), _as_numbers(value)
        if a.shape == b.shape and a.size:
            yield measure.difference("hyperparameters", name, math.inf, a, b)
        else:
            yield Difference("hyperparameters", name, math.inf)
    yield Difference("hyperparameters", name, 0.0)


def _are_comparable(theirs: Options, ours: Options) -> bool:
    """One name can mean different things to two rules."""
    if "rule" not in theirs or "rule" not in ours:
        return False
    return theirs["rule"] == ours["rule"] or {theirs["rule"], ours["rule"]} == {"adam", "adamw"}


def _differing(theirs: Options, ours: Options) -> Options:
    if not _are_comparable(theirs, ours):
        return {}
    differing = mistakes.differing_settings(theirs, ours)
    differing.pop("lr", None)  # a rate near 0 has a tolerance of its own
    return differing


def _settings_cause(theirs: Options, ours: Options) -> str | None:
    causes = [
        mistakes.setting_cause(key, value, theirs)
        for key, value in _differing(theirs, ours).items()
    ]
    return " and ".join(causes) or None


def _as_numbers(value: object) -> Array:
    values = value if isinstance(value, tuple) else (value,)
    return np.array([one for one in values if isinstance(one, int | float)], np.float64)
