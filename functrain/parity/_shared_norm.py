"""The norm by which Lamb clips. It spans all leaves, of which a trace may hold only some."""

import math
from collections.abc import Iterable

from functrain.parity._measure import norm
from functrain.parity._trace import Options, Step


def clips_itself(options: Options) -> bool:
    return options.get("rule") == "lamb" and options.get("max_grad_norm") is not None


def clipping_leaves(step: Step) -> list[str]:
    return [name for name, options in step.options.items() if clips_itself(options)]


def recorded_norm(step: Step, name: str) -> float:
    """The norm that the rule of the leaf `name` was given."""
    if "grad_norm" in step.options[name]:
        return float(step.options[name]["grad_norm"])
    norms = []
    for other in clipping_leaves(step):
        norms.append(step.grad_norms.get(other, norm_of_elements(step, [other])))
    return math.hypot(*norms)


def norm_of_elements(step: Step, names: Iterable[str]) -> float:
    """Of those elements of the leaves' gradients that `step` holds."""
    grads = [step.grads.get(name) for name in names]
    return math.hypot(*(norm(grad) for grad in grads if grad is not None))
