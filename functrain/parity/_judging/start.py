"""Judging where two runs start: their weights, buffers and optimizer states."""

import math
from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np

from functrain.parity._judging.gradients import KINK, forward_rounding
from functrain.parity._measure import (
    Difference,
    Explanation,
    because,
    beyond_rounding,
    difference,
    epsilon,
    norm,
    ratio,
    sizes_above_noise,
    wide,
)
from functrain.parity._trace import Array, State, Step, updates_so_far

_SAME, _DRIFTED = 1e-7, 1e-3
_SUM_OF_SQUARES = 1e-5  # how well a float32 norm of a large leaf is known


def judge_start(a: Step, b: Step) -> list[Difference]:
    # A comparison that starts in mid-run may start from values that have drifted.
    allowed = _DRIFTED if a.number else _SAME
    weights = list(_values("initial weights", a.weights_before, b.weights_before, allowed))
    buffers = _values("initial buffers", a.buffers_before, b.buffers_before, allowed)
    # Equal weights were handed over, and then so were the moments.
    has_drifted = any(one.excess for one in weights)
    moments = _moments(a, b, KINK if has_drifted else 4 * forward_rounding(a, b))
    return [*weights, *_whole_weights(a, b, allowed), *buffers, *_counts(a, b), *moments]


def _values(
    quantity: str, theirs: Mapping[str, Array], ours: Mapping[str, Array], allowed: float
) -> Iterator[Difference]:
    for name, expected in theirs.items():
        if name in ours:
            found = ours[name]
            excess = ratio(beyond_rounding(expected, found), allowed * norm(expected))
            explain = partial(_weight_cause, expected, found)
            yield difference(quantity, name, excess, expected, found, explain)


def _whole_weights(a: Step, b: Step, allowed: float) -> Iterator[Difference]:
    cause = because("the sampled elements agree, but the whole leaf's norm, shown here, does not")
    for name, expected in a.weight_norms.items():
        if name in b.weight_norms:
            found = b.weight_norms[name]
            rounding = epsilon(a.weights[name].dtype, b.weights[name].dtype) + _SUM_OF_SQUARES
            excess = ratio(abs(found - expected), (allowed + rounding) * expected)
            yield difference("initial weights", name, excess, expected, found, cause)


def _counts(a: Step, b: Step) -> Iterator[Difference]:
    for name, theirs in a.state_before.items():
        if name not in b.state_before:
            continue
        ours = b.state_before[name]
        expected, found = updates_so_far(theirs), updates_so_far(ours)
        if "step" in theirs and "step" in ours:
            differs = expected != found
            cause = f"it has had {found} updates here and {expected} there"
        else:
            differs = _is_under_way(theirs) != _is_under_way(ours) and 0 in (expected, found)
            fresh, going = ("here", "there") if expected else ("there", "here")
            cause = f"the optimizer's state starts afresh {fresh}, and is in mid-run {going}"
        excess = math.inf if differs else 0.0
        yield difference("initial optimizer state", name, excess, expected, found, because(cause))


def _is_under_way(state: State) -> bool:
    """A count alone, as our SGD has without momentum, changes no update."""
    return updates_so_far(state) > 0 and bool(state.keys() - {"step"})


def _moments(a: Step, b: Step, allowed: float) -> Iterator[Difference]:
    by_field: dict[str, dict[str, Array]] = {}
    for name, theirs in a.state_before.items():
        ours = b.state_before.get(name, {})
        for field, expected in theirs.items():
            if field != "step" and field in ours and ours[field].shape == expected.shape:
                by_field.setdefault(field, {})[name] = expected
    for field, arrays in by_field.items():
        sizes = sizes_above_noise(arrays)
        for name, expected in arrays.items():
            found = b.state_before[name][field]
            excess = ratio(beyond_rounding(expected, found), allowed * sizes[name])
            explain = partial(_moment_cause, field, name, a.state_before, found)
            yield difference("initial optimizer state", name, excess, expected, found, explain)


def _weight_cause(expected: Array, found: Array) -> Explanation:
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


def _moment_cause(field: str, name: str, states: Mapping[str, State], found: Array) -> Explanation:
    """`found` is the port's `field` of the leaf `name`, and `states` are the reference's."""
    if not found.any():
        return Explanation(f"its {field} is all zeros here")
    for other, state in states.items():
        for other_field, value in state.items():
            if _is_same(value, found):
                return Explanation(f"its {field} here is the {other_field} of {other!r} there")
    layout = _weight_cause(states[name][field], found).cause
    if layout:
        return Explanation(f"its {field} differs: {layout}")
    return Explanation(notes=(f"the values shown are of its {field}",))


def _is_same(expected: Array, found: Array) -> bool:
    if expected.shape != found.shape or expected.dtype.kind in "iub":
        return False
    return not beyond_rounding(expected, found)
