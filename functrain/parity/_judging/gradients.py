"""Judging the loss and the gradients of two runs that each take their own."""

import math
from collections.abc import Iterator

import numpy as np

from functrain.parity._measure import (
    Difference,
    best_factor,
    difference,
    epsilon,
    norm,
    ratio,
    wide,
)
from functrain.parity._trace import Array, Step

_DRIFT_GROWTH = 10  # how much rounding may widen a gap in one step
_KINK = 0.1  # what one ReLU or max that falls the other way may do to a gradient
_FLOOR = 0.02  # of the typical gradient: smaller ones, such as a bias's before a norm, are noise


class GradientJudge:
    """A wrong model shows at once. Later the weights have drifted, and tolerances follow that."""

    def __init__(self) -> None:
        self._drift: float | None = None
        self.factor = 1.0
        """What to multiply the port's gradients by to get those that reach the optimizer."""
        self.slack = 0.0
        """How far off that has been: each side clips by its own gradients' norm."""

    @property
    def has_drifted_apart(self) -> bool:
        return self._drift is not None and _DRIFT_GROWTH * self._drift > 1

    def judge(self, a: Step, b: Step) -> Iterator[Difference]:
        rounding = max(1e-4, 8 * epsilon(a.precision, b.precision))
        allowed = rounding + _DRIFT_GROWTH * (self._drift or 0.0)
        if a.loss is not None and b.loss is not None and math.isfinite(a.loss + b.loss):
            excess = ratio(abs(a.loss - b.loss), allowed * abs(a.loss) + rounding * 1e-2)
            yield difference(
                "loss", None, excess, a.loss, b.loss, explain=lambda: _loss_cause(a, b, allowed)
            )
        if a.loss_scale is not None and b.loss_scale is not None:
            yield difference(
                "loss scale",
                None,
                ratio(abs(a.loss_scale / b.loss_scale - 1), 1e-6),
                a.loss_scale,
                b.loss_scale,
            )
        if a.skipped != b.skipped:
            sides = ("there", "here") if a.skipped else ("here", "there")
            cause = f"the step is skipped {sides[0]} and taken {sides[1]}"
            yield difference(
                "skip", None, math.inf, a.skipped, b.skipped, explain=lambda: (None, cause)
            )
        elif not a.skipped:
            yield from self._gradients(a, b, rounding, allowed)

    def _gradients(self, a: Step, b: Step, rounding: float, allowed: float) -> Iterator[Difference]:
        pairs = _pairs(a, b)
        fitted = best_factor((found, expected) for expected, found in pairs.values())
        # A JAX loop may be recorded before its clipping, and torch's always is after.
        self.factor = min((1.0, a.clip_factor), key=lambda f: abs(f - fitted))
        errors = _errors(pairs, self.factor)
        in_proportion = (
            math.isfinite(fitted) and max(_errors(pairs, fitted).values(), default=0) <= allowed
        )
        limit = allowed if self._drift is None or in_proportion else max(allowed, _KINK)
        scaling = _scaling_cause(a, b, 1 / fitted, allowed) if in_proportion and fitted else None
        for name, (expected, found) in pairs.items():
            cause = scaling or _leaf_cause(name, a, b, allowed) if errors[name] > limit else None
            yield difference(
                "gradients",
                name,
                ratio(errors[name], limit),
                expected,
                found * self.factor if errors[name] > limit else found,
                explain=lambda cause=cause: cause and (None, cause),
            )
        self._drift = max(self._drift or 0.0, *errors.values(), 0.0)
        if self.factor != 1:
            self.slack = max(self.slack, 3 * min(max(errors.values(), default=0.0), limit))


def _pairs(a: Step, b: Step) -> dict[str, tuple[Array, Array]]:
    """A missing gradient counts as zeros here; the update shows whether it acts so."""

    def filled(step: Step, name: str) -> Array:
        grad = step.grads[name]
        return np.zeros(step.weights[name].shape, np.float32) if grad is None else wide(grad)

    return {name: (filled(a, name), filled(b, name)) for name in a.grads if name in b.grads}


def _errors(pairs: dict[str, tuple[Array, Array]], factor: float) -> dict[str, float]:
    sizes = {name: norm(expected) for name, (expected, _) in pairs.items()}
    typical = math.hypot(*sizes.values()) / math.sqrt(sum(x.size for x, _ in pairs.values()) or 1)
    return {
        name: ratio(
            norm(found * factor - expected),
            max(sizes[name], _FLOOR * typical * math.sqrt(expected.size)),
        )
        for name, (expected, found) in pairs.items()
    }


def _scaling_cause(a: Step, b: Step, factor: float, allowed: float) -> str:
    def near(value: float | None) -> bool:
        return value is not None and value != 1 and abs(factor / value - 1) <= allowed

    passes, cause = a.backward_passes, f"all gradients are {factor:.4g} times as large here"
    if near(a.loss_scale) or near(b.loss_scale):
        return f"{cause}, which is the loss scale: they are not unscaled"
    if near(passes) or near(1 / passes):
        return (
            f"{cause}, and {passes} backward passes make a step there: "
            "a sum in place of a mean, or the reverse"
        )
    if abs(a.clip_factor - 1) > 1e-3:
        return f"{cause}; there they were scaled by {a.clip_factor:.4g}, as by clipping"
    return cause


def _leaf_cause(name: str, a: Step, b: Step, allowed: float) -> str | None:
    expected, found = a.grads[name], b.grads[name]
    if expected is None or found is None or not found.any():
        return f"it gets no gradient {'there' if expected is None else 'here'}"
    factor = best_factor([(expected, found)])
    if norm(wide(expected) * factor - wide(found)) <= allowed * norm(found):
        return f"its gradient is {factor:.4g} times as large here"
    return None


def _loss_cause(a: Step, b: Step, allowed: float) -> tuple[None, str] | None:
    pairs = _pairs(a, b)
    if not (a.loss and b.loss) or not pairs:
        return None
    factor = b.loss / a.loss
    if min(max(_errors(pairs, f / factor).values()) for f in (1.0, a.clip_factor)) <= allowed:
        return None, f"the loss and all gradients are {factor:.4g} times as large here"
    if min(max(_errors(pairs, f).values()) for f in (1.0, a.clip_factor)) <= allowed:
        return None, "the gradients agree, so only the reported loss differs"
    return None
