"""Why the loss or the gradients of two runs differ, from the same weights."""

import math
from collections.abc import Mapping

from functrain._core.types import Shape
from functrain.parity._measure import Explanation, best_factor, epsilon, norm, relative_errors, wide
from functrain.parity._trace import Array, Step

Pairs = Mapping[str, tuple[Array, Array]]

_WORST_SHOWN = 3
_MANY_CLASSES = 2**12
_IN_THE_MODEL = (
    "the model, the loss or the batch differs. One wrong layer changes every gradient; "
    "parity.compare_models finds that layer"
)


def scaling_cause(a: Step, b: Step, factor: float, allowed: float) -> str:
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


def leaf_cause(expected: Array | None, found: Array | None, allowed: float) -> str | None:
    if expected is None:
        return "it gets no gradient there"
    if found is None or not found.any():
        return "it gets no gradient here"
    factor = best_factor([(expected, found)])
    # Any two single numbers are in proportion, and a factor near 1 may be rounding.
    if found.size == 1 or abs(factor - 1) <= max(1e-2, allowed):
        return None
    if norm(wide(expected) * factor - wide(found)) <= allowed * norm(found):
        return f"its gradient is {factor:.4g} times as large here"
    return None


def loss_cause(a: Step, b: Step, loss_factor: float, pairs: Pairs, allowed: float) -> Explanation:
    """The port's loss is `loss_factor` times the reference's."""

    def gradients_are(factor: float) -> bool:
        """Whether the port's are this multiple of the reference's, clipped or not."""
        for clipping in (1.0, a.clip_factor):
            if max(relative_errors(pairs, clipping / factor).values(), default=math.inf) <= allowed:
                return True
        return False

    if loss_factor and math.isfinite(loss_factor) and gradients_are(loss_factor):
        return Explanation(f"the loss and all gradients are {loss_factor:.4g} times as large here")
    if gradients_are(1.0):
        return Explanation("the gradients agree, so only the reported loss differs")
    candidates = [relative_errors(pairs, clipping) for clipping in (1.0, a.clip_factor)]
    errors = min(candidates, key=lambda errors: sum(errors.values()))
    return model_fault(a, b, errors, allowed)


def model_fault(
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


def softmax_rounding(shapes: Mapping[str, Shape], error: float) -> list[str]:
    """A note, if a float32 sum over the model's longest output could be off by as much as `error`.

    On distilgpt2, torch's own gradients are 1.7e-3 from exact ones, and 4e-5 with a float64 loss.
    """
    classes = max((shape[0] for shape in shapes.values() if len(shape) == 2), default=0)
    if classes < _MANY_CLASSES or not 0 < error <= classes * epsilon("float32"):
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
