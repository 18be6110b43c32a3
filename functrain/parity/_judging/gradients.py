"""Judging the loss and the gradients of two runs that each take their own, and why they differ."""

import math
from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np

from functrain._core.types import Shape
from functrain.parity import _measure as measure
from functrain.parity._measure import Difference, Explanation, norm, ratio, wide
from functrain.parity._trace import Array, Step

KINK = 0.1  # what one ReLU or max that falls the other way may do to a gradient
_DRIFT_GROWTH = 10  # how much rounding may widen a gap in one step
_NOISE = 0.02  # of the typical leaf's norm
Pairs = Mapping[str, tuple[Array, Array]]

_WORST_SHOWN, _MANY_ELEMENTS = 3, 4
_MANY_CLASSES = 2**12
_IN_THE_MODEL = (
    "the model, the loss or the batch differs. One wrong layer changes every gradient; "
    "parity.compare_models finds that layer"
)


def forward_rounding(a: Step, b: Step) -> float:
    """The relative error of two right forward passes from the same weights."""
    return max(1e-4, 8 * measure.epsilon(a.precision, b.precision))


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
        fitted = measure.best_factor((found, expected) for expected, found in pairs.values())
        # A JAX loop may be recorded before its clipping, and torch's always is after.
        self.factor = min((1.0, a.clip_factor), key=lambda factor: abs(factor - fitted))
        errors = measure.relative_errors(pairs, self.factor)
        in_proportion = False
        if math.isfinite(fitted):
            in_proportion = (
                max(measure.relative_errors(pairs, fitted).values(), default=0) <= allowed
            )
        any_fault = allowed if self._drift is None else max(allowed, KINK)
        limit = allowed if in_proportion else any_fault

        differences, causes = [], {}
        sizes = measure.sizes_above_noise({name: expected for name, (expected, _) in pairs.items()})
        for name, (expected, found) in pairs.items():
            own_limit, found = limit, found * self.factor
            if errors[name] > allowed:
                causes[name] = _leaf_cause(
                    a.grads[name], None if b.grads[name] is None else found, allowed
                )
                if causes[name] and found.size >= _MANY_ELEMENTS and expected.any() and found.any():
                    own_limit = allowed  # no ReLU scales a whole leaf by one factor
            explain = partial(_model_fault, a, b, errors, own_limit, causes.get(name))
            excess = ratio(errors[name], own_limit)
            resolution = ratio(any_fault * sizes[name], norm(expected)) if expected.any() else None
            differences.append(
                measure.difference("gradients", name, excess, expected, found, explain, resolution)
            )
        if in_proportion and fitted:
            scaling = measure.because(_scaling_cause(a, b, 1 / fitted, allowed))
            differences = [one._replace(explain=scaling) for one in differences]
        else:
            # The first leaf is an embedding, which every fault reaches. Name one that tells more.
            def rank(one: Difference) -> float:
                return -math.inf if causes.get(str(one.name)) else -one.excess

            differences.sort(key=rank)

        self.worst = max(errors.values(), default=0.0)
        self._drift = max(self._drift or 0.0, self.worst)
        if self.factor != 1:
            self.slack = max(self.slack, 3 * min(self.worst, limit))
        return [*differences, *_whole_gradients(a, b, self.factor, any_fault)]


def _pairs(a: Step, b: Step) -> Pairs:
    """A missing gradient counts as zeros here; the update shows whether it acts so."""

    def gradient(step: Step, name: str) -> Array:
        grad = step.grads[name]
        return np.zeros(step.weights[name].shape, np.float32) if grad is None else wide(grad)

    return {name: (gradient(a, name), gradient(b, name)) for name in a.grads if name in b.grads}


def _loss(a: Step, b: Step, pairs: Pairs, allowed: float) -> Iterator[Difference]:
    if a.loss is None or b.loss is None:
        return
    expected = a.loss
    found = min(_readings(b), key=lambda loss: abs(loss - expected))
    if not math.isfinite(expected + found):
        return
    tolerance = allowed * abs(expected) + 1e-2 * forward_rounding(a, b)
    excess, resolution = ratio(abs(expected - found), tolerance), ratio(tolerance, abs(expected))
    explain = partial(
        _loss_cause, a, b, b.loss / expected if expected else math.inf, pairs, allowed
    )
    yield measure.difference("loss", None, excess, expected, found, explain, resolution)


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
        yield measure.difference("loss scale", None, excess, a.loss_scale, b.loss_scale)
    if a.skipped != b.skipped:
        skipped, taken = ("there", "here") if a.skipped else ("here", "there")
        cause = measure.because(f"the step is skipped {skipped} and taken {taken}")
        yield measure.difference("skip", None, math.inf, a.skipped, b.skipped, cause)


def _whole_gradients(a: Step, b: Step, factor: float, limit: float) -> Iterator[Difference]:
    """Norms show a fault in elements that no sample has, such as one row of an embedding."""
    names = [name for name in a.grad_norms if name in b.grad_norms]
    if not names:
        return
    floor = _NOISE * math.hypot(*a.grad_norms.values()) / math.sqrt(len(a.grad_norms))
    cause = "the sampled elements agree, but the whole gradient's norm, shown here, does not"
    explain = partial(_model_fault, a, b, {}, limit, cause)
    for name in names:
        expected, found = a.grad_norms[name], factor * b.grad_norms[name]
        excess = ratio(abs(found - expected), limit * max(expected, floor))
        yield measure.difference("gradients", name, excess, expected, found, explain)


def _scaling_cause(a: Step, b: Step, factor: float, allowed: float) -> str:
    """The port's gradients are all `factor` times the reference's."""

    def is_near(value: float | None) -> bool:
        return value is not None and value != 1 and abs(factor / value - 1) <= allowed

    passes, cause = a.backward_passes, f"all gradients are {factor:.4g} times as large here"
    if is_near(a.loss_scale) or is_near(b.loss_scale):
        return f"{cause}, which is the loss scale: they are not unscaled"
    if is_near(passes) or is_near(1 / passes):
        return (
            f"{cause}, and {passes} backward passes make a step there: "
            "a sum in place of a mean, or the reverse"
        )
    if abs(a.clip_factor - 1) > 1e-3:
        return f"{cause}; there they were scaled by {a.clip_factor:.4g}, as by clipping"
    return cause


def _leaf_cause(expected: Array | None, found: Array | None, allowed: float) -> str | None:
    if expected is None:
        return "it gets no gradient there"
    if found is None or not found.any():
        return "it gets no gradient here"
    factor = measure.best_factor([(expected, found)])
    # Any two single numbers are in proportion, and a factor near 1 may be rounding.
    if found.size == 1 or abs(factor - 1) <= max(1e-2, allowed):
        return None
    if norm(wide(expected) * factor - wide(found)) <= allowed * norm(found):
        return f"its gradient is {factor:.4g} times as large here"
    return None


def _loss_cause(a: Step, b: Step, loss_factor: float, pairs: Pairs, allowed: float) -> Explanation:
    """The port's loss is `loss_factor` times the reference's."""

    def gradients_are(factor: float) -> bool:
        """Whether the port's are this multiple of the reference's, clipped or not."""
        for clipping in (1.0, a.clip_factor):
            if (
                max(measure.relative_errors(pairs, clipping / factor).values(), default=math.inf)
                <= allowed
            ):
                return True
        return False

    if loss_factor and math.isfinite(loss_factor) and gradients_are(loss_factor):
        return Explanation(f"the loss and all gradients are {loss_factor:.4g} times as large here")
    if gradients_are(1.0):
        return Explanation("the gradients agree, so only the reported loss differs")
    candidates = [measure.relative_errors(pairs, clipping) for clipping in (1.0, a.clip_factor)]
    errors = min(candidates, key=lambda errors: sum(errors.values()))
    return _model_fault(a, b, errors, allowed)


def _model_fault(
    a: Step, b: Step, errors: Mapping[str, float], allowed: float, cause: str | None = None
) -> Explanation:
    """What can be said of a difference that arose in the forward or the backward pass."""
    wrong = [name for name, error in errors.items() if error > allowed]
    worst = sorted(wrong, key=lambda name: -errors[name])[:_WORST_SHOWN]
    listed = ", ".join(f"{name!r} by {errors[name]:.2g}" for name in worst)
    ranking = (f"the gradients that differ most, for their size: {listed}",) if worst else ()
    noise = _noise(a, "there") or _noise(b, "here")
    if cause is None and noise is not None:
        # A layer may draw numbers that it does not use, as LayerDrop does at a rate of 0.
        return Explanation(noise, notes=(*ranking, f"if the runs still part then, {_IN_THE_MODEL}"))
    return Explanation(cause, notes=(*ranking, _IN_THE_MODEL))


def softmax_note(shapes: Mapping[str, Shape], error: float) -> list[str]:
    """A note, if a float32 sum over the model's longest output could be off by as much as `error`.

    On distilgpt2, torch's own gradients are 1.7e-3 from exact ones, and 4e-5 with a float64 loss.
    """
    classes = max((shape[0] for shape in shapes.values() if len(shape) == 2), default=0)
    if classes < _MANY_CLASSES or not 0 < error <= classes * measure.epsilon("float32"):
        return []
    return [
        f"a difference this small can also be the rounding of a float32 softmax over {classes:,} "
        "classes. Most of it goes if torch's loss is computed from logits.double()"
    ]


def _noise(step: Step, side: str) -> str | None:
    if step.random is None:
        return None
    return (
        f"dropout, or other noise, is on {side}: {step.random} draws random numbers, which the "
        "other run cannot repeat. Turn dropout off on both sides"
    )
