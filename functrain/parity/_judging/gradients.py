"""Judging the loss and the gradients of two runs that each take their own."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from functrain.parity._explaining.gradients import (
    Pairs,
    leaf_cause,
    loss_cause,
    model_fault,
    scaling_cause,
)
from functrain.parity._measure import (
    Difference,
    because,
    best_factor,
    difference,
    epsilon,
    ratio,
    relative_errors,
    wide,
)
from functrain.parity._trace import Array, Step

KINK = 0.1  # what one ReLU or max that falls the other way may do to a gradient
_DRIFT_GROWTH = 10  # how much rounding may widen a gap in one step
_NOISE = 0.02  # of the typical leaf's norm


def forward_rounding(a: Step, b: Step) -> float:
    """The relative error of two right forward passes from the same weights."""
    return max(1e-4, 8 * epsilon(a.precision, b.precision))


class GradientJudge:
    """A wrong model shows at once. Later the weights have drifted, and tolerances follow that."""

    def __init__(self) -> None:
        self._drift: float | None = None
        self.factor = 1.0
        """What to multiply the port's gradients by to get those that reach the optimizer."""
        self.slack = 0.0
        """How far off that has been: each side clips by its own gradients' norm."""
        self.worst = 0.0
        """The largest relative error of a gradient at the last step."""

    @property
    def has_drifted_apart(self) -> bool:
        return self._drift is not None and _DRIFT_GROWTH * self._drift > 1

    def allowed(self, a: Step, b: Step) -> float:
        """The relative error that rounding and drift explain at the next step."""
        return forward_rounding(a, b) + _DRIFT_GROWTH * (self._drift or 0.0)

    def judge(self, a: Step, b: Step) -> list[Difference]:
        allowed, pairs = self.allowed(a, b), _pairs(a, b)
        differences = [*_loss(a, b, pairs, allowed), *_scale_and_skip(a, b)]
        if not a.skipped and not b.skipped:
            differences += self._gradients(a, b, pairs, allowed)
        return differences

    def _gradients(self, a: Step, b: Step, pairs: Pairs, allowed: float) -> list[Difference]:
        fitted = best_factor((found, expected) for expected, found in pairs.values())
        # A JAX loop may be recorded before its clipping, and torch's always is after.
        self.factor = min((1.0, a.clip_factor), key=lambda factor: abs(factor - fitted))
        errors = relative_errors(pairs, self.factor)
        in_proportion = False
        if math.isfinite(fitted):
            in_proportion = max(relative_errors(pairs, fitted).values(), default=0) <= allowed
        limit = allowed if self._drift is None or in_proportion else max(allowed, KINK)

        differences, causes = [], {}
        for name, (expected, found) in pairs.items():
            if errors[name] > limit:
                causes[name] = leaf_cause(a.grads[name], b.grads[name], allowed)
                found = found * self.factor
            explain = partial(model_fault, a, b, errors, limit, causes.get(name))
            excess = ratio(errors[name], limit)
            differences.append(
                difference("gradients", name, excess, expected, found, explain, limit)
            )
        if in_proportion and fitted:
            scaling = because(scaling_cause(a, b, 1 / fitted, allowed))
            differences = [one._replace(explain=scaling) for one in differences]
        else:
            # The first leaf is an embedding, which every fault reaches. Name one that tells more.
            def rank(one: Difference) -> float:
                return -math.inf if causes.get(str(one.name)) else -one.excess

            differences.sort(key=rank)

        self.worst = max(errors.values(), default=0.0)
        norm_limit = limit if self._drift is None else max(allowed, KINK)
        self._drift = max(self._drift or 0.0, self.worst)
        if self.factor != 1:
            self.slack = max(self.slack, 3 * min(self.worst, limit))
        return [*differences, *_whole_gradients(a, b, self.factor, norm_limit)]


def _pairs(a: Step, b: Step) -> Pairs:
    """A missing gradient counts as zeros here; the update shows whether it acts so."""

    def filled(step: Step, name: str) -> Array:
        grad = step.grads[name]
        return np.zeros(step.weights[name].shape, np.float32) if grad is None else wide(grad)

    return {name: (filled(a, name), filled(b, name)) for name in a.grads if name in b.grads}


def _loss(a: Step, b: Step, pairs: Pairs, allowed: float) -> Iterator[Difference]:
    if a.loss is None or b.loss is None:
        return
    expected = a.loss
    found = min(_readings(b), key=lambda loss: abs(loss - expected))
    if not math.isfinite(expected + found):
        return
    excess = ratio(abs(expected - found), allowed * abs(expected) + 1e-2 * forward_rounding(a, b))
    explain = partial(loss_cause, a, b, b.loss / expected if expected else math.inf, pairs, allowed)
    yield difference("loss", None, excess, expected, found, explain, allowed)


def _readings(step: Step) -> list[float]:
    """What a loop may report as the loss of an update that several calls make."""
    assert step.loss is not None
    if not step.losses:
        return [step.loss]
    last = step.losses[-1]
    return [step.loss, sum(step.losses), last, last / len(step.losses)]


def _scale_and_skip(a: Step, b: Step) -> Iterator[Difference]:
    if a.loss_scale is not None and b.loss_scale is not None:
        excess = ratio(abs(a.loss_scale / b.loss_scale - 1), 1e-6)
        yield difference("loss scale", None, excess, a.loss_scale, b.loss_scale)
    if a.skipped != b.skipped:
        skipped, taken = ("there", "here") if a.skipped else ("here", "there")
        cause = because(f"the step is skipped {skipped} and taken {taken}")
        yield difference("skip", None, math.inf, a.skipped, b.skipped, cause)


def _whole_gradients(a: Step, b: Step, factor: float, limit: float) -> Iterator[Difference]:
    """Norms show a fault in elements that no sample has, such as one row of an embedding."""
    names = [name for name in a.grad_norms if name in b.grad_norms]
    if not names:
        return
    floor = _NOISE * math.hypot(*a.grad_norms.values()) / math.sqrt(len(a.grad_norms))
    cause = "the sampled elements agree, but the whole gradient's norm, shown here, does not"
    explain = partial(model_fault, a, b, {}, limit, cause)
    for name in names:
        expected, found = a.grad_norms[name], factor * b.grad_norms[name]
        excess = ratio(abs(found - expected), limit * max(expected, floor))
        yield difference("gradients", name, excess, expected, found, explain)
