"""Judging where two runs start: their weights, buffers and optimizer states."""

import math
from collections.abc import Iterator, Mapping
from functools import partial

from functrain.parity._explaining.imports import moment_cause, weight_cause
from functrain.parity._judging.gradients import KINK, forward_rounding
from functrain.parity._measure import (
    Difference,
    because,
    beyond_rounding,
    difference,
    epsilon,
    norm,
    ratio,
    sizes_above_noise,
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
            explain = partial(weight_cause, expected, found)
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
            explain = partial(moment_cause, field, name, a.state_before, found)
            yield difference("initial optimizer state", name, excess, expected, found, explain)
