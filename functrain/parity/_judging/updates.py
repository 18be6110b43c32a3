"""Judging the port's update of each leaf against the reference's, from the same inputs."""

import collections
import functools
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from functrain._torch_classes.optimizers import OPTIMIZERS
from functrain.parity._explaining.suspects import Moment, Suspect, suspects
from functrain.parity._measure import Difference, beyond_rounding, difference, norm, ratio, wide
from functrain.parity._rerun import State, tolerance, updated
from functrain.parity._trace import Array, Step

_SAMPLE = 4096  # elements of each leaf that are kept for finding the cause
_STEPS_BEFORE, _STEPS_AFTER = 24, 6
_WHOLE_LEAF_RULES = {
    name for name, row in OPTIMIZERS.items() if row.rule.whole_tensor or row.rule.sparse_rows
}


class UpdateJudge:
    def __init__(self) -> None:
        self._sizes: dict[tuple[str, str], float] = {}
        self._history: dict[str, collections.deque[Moment]] = {}
        self._parted_at: int | None = None
        self._peak_rate = self._slack = 0.0

    def judge(self, expected: Step, found: Step, slack: float = 0.0) -> Iterator[Difference]:
        """Both steps start from the same weights, and from the same gradients to within `slack`."""
        self._slack = slack
        names = [name for name in expected.weights if name in found.weights]
        if self._parted_at is None or expected.number <= self._parted_at + _STEPS_AFTER:
            for name in names:
                self._remember(name, expected, found)
        for judge in (self._rate, self._state, self._weights):
            for name in names:
                explain = functools.partial(self._explain, name, expected.number)
                for quantity, excess, a, b in judge(name, expected, found):
                    if excess > 1 and self._parted_at is None:
                        self._parted_at = expected.number
                    yield difference(quantity, name, excess, a, b, explain=explain)

    def _rate(
        self, name: str, expected: Step, found: Step
    ) -> Iterator[tuple[str, float, float, float]]:
        a, b = (step.options.get(name, {}).get("lr") for step in (expected, found))
        if a is not None and b is not None:
            self._peak_rate = max(self._peak_rate, a)
            yield "rate", ratio(abs(a - b), 1e-5 * a + 1e-6 * self._peak_rate), a, b

    def _state(
        self, name: str, expected: Step, found: Step
    ) -> Iterator[tuple[str, float, Array, Array]]:
        theirs, ours = expected.state.get(name, {}), found.state.get(name, {})
        for field in (field for field in theirs if field in ours and field != "step"):
            a, b = theirs[field], ours[field]
            if a.shape == b.shape:
                size = self._size(name, field, norm(a))
                allowed = (tolerance({}, a.dtype, b.dtype) + self._slack) * size
                yield "optimizer state", ratio(beyond_rounding(a, b), allowed), a, b

    def _weights(
        self, name: str, expected: Step, found: Step
    ) -> Iterator[tuple[str, float, Array, Array]]:
        start, a, b = expected.weights_before[name], expected.weights[name], found.weights[name]
        size = self._size(name, "", norm(wide(a) - wide(start)))
        allowed = (tolerance(expected.options.get(name, {}), a.dtype, b.dtype) + self._slack) * size
        yield "weights", ratio(beyond_rounding(a, b, start), allowed), a, b

    def _size(self, name: str, field: str, size: float) -> float:
        """The larger of this step's size and the last one's: a sum can cancel by chance."""
        last, self._sizes[name, field] = self._sizes.get((name, field), 0.0), size
        return max(size, last)

    def _remember(self, name: str, expected: Step, found: Step) -> None:
        options, weight = expected.options.get(name, {}), expected.weights_before[name]
        stride = -(-weight.size // _SAMPLE)
        if not options.get("rule") or (stride > 1 and options["rule"] in _WHOLE_LEAF_RULES):
            return

        def sample(array: Array) -> Array:
            return array.ravel()[::stride].copy() if stride > 1 and array.ndim else array

        history = self._history.setdefault(
            name, collections.deque(maxlen=_STEPS_BEFORE + _STEPS_AFTER)
        )
        if history and history[-1].number != expected.number - 1 and self._parted_at is None:
            history.clear()
        grad = expected.grads[name]
        history.append(
            Moment(
                expected.number,
                options,
                sample(weight),
                None if grad is None else sample(grad),
                {field: sample(x) for field, x in expected.state_before.get(name, {}).items()},
                sample(found.weights[name]),
                found.options.get(name, {}),
                expected.clip_factor,
                expected.backward_passes,
                expected.skipped,
            )
        )

    def _explain(self, name: str, number: int) -> tuple[str | None, str] | None:
        history = list(self._history.get(name, ()))
        at = next((i for i, moment in enumerate(history) if moment.number == number), None)
        unchanged = Suspect(None, "", lambda i, moment: moment)
        # If the sample shows no difference, any suspect that changes nothing would pass.
        if at is None or math.isfinite(_misfit(unchanged, history)):
            return None
        best, least = None, math.inf
        for suspect in suspects(history, at):
            is_rival = best is None or (best.setting and suspect.setting == best.setting)
            if is_rival and (misfit := _misfit(suspect, history)) < least / 2:
                best, least = suspect, misfit
        return best and (best.quantity, best.cause)


def _misfit(suspect: Suspect, history: list[Moment]) -> float:
    """How far the reference, with this mistake made, is from the port; infinite if too far."""
    state: State = history[0].state
    errors, size = [], 0.0
    for index, recorded in enumerate(history):
        changed = suspect.change(index, recorded)
        moment = changed or recorded
        if moment.skipped:
            moment = replace(moment, grad=None)
        try:
            weight, state = updated(moment.options, moment.weight, moment.grad, state)
        except ValueError:  # not a valid combination of options
            return math.inf
        if changed is not None:
            last, size = size, norm(np.nan_to_num(wide(weight) - wide(moment.weight)))
            allowed = tolerance(moment.options, weight.dtype, moment.found.dtype) * max(size, last)
            if ratio(beyond_rounding(weight, moment.found, moment.weight), allowed) > 1:
                return math.inf
            errors.append(norm(np.nan_to_num(wide(weight) - wide(moment.found))))
    return sum(errors) if len(errors) >= min(2, len(history)) else math.inf
