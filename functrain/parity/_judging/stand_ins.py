"""Small arrays that stand for sampled leaves, so that any optimizer can be replayed on them.

A stand-in has its leaf's number of axes, for masks that look at it. It holds the sample and one
more element, whose gradient is the norm of all that was left out, for clips and finite checks.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np

from functrain._core.leaves import Leaves
from functrain._core.selectors import select_names
from functrain._core.types import Selector, Shape
from functrain.optim.stages.stage import Stage, Wrapper
from functrain.parity._measure import norm
from functrain.parity._trace import Array, State, Step


class StandIns:
    def __init__(self, real: Mapping[str, Array], kept: Mapping[str, Array]) -> None:
        self._sizes = {name: indices.size for name, indices in kept.items()}
        self.shapes: dict[str, Shape] = {}
        for name, size in self._sizes.items():
            self.shapes[name] = (size + 1, *[1] * (np.ndim(real[name]) - 1))

    def for_samples(self, step: Step) -> Step:
        """`step.grad_norms` are those of the elements that are left out."""
        grads = {}
        for name, grad in step.grads.items():
            grads[name] = None if grad is None else self._padded(name, grad, step.grad_norms[name])
        states = {}
        for name, state in step.state_before.items():
            states[name] = {field: self._padded(name, slot) for field, slot in state.items()}
        weights = {name: self._padded(name, x) for name, x in step.weights_before.items()}
        return replace(step, grads=grads, weights_before=weights, state_before=states)

    def samples_of(self, step: Step) -> Step:
        states: dict[str, State] = {}
        for name, state in step.state.items():
            states[name] = {field: self._sample(name, slot) for field, slot in state.items()}
        weights = {name: self._sample(name, x) for name, x in step.weights.items()}
        return replace(step, weights=weights, state=states)

    def _padded(self, name: str, array: Array, last: float = 0.0) -> Array:
        if name not in self._sizes or array.shape != (self._sizes[name],):
            return array
        return np.append(array, np.array(last, array.dtype)).reshape(self.shapes[name])

    def _sample(self, name: str, array: Array) -> Array:
        return np.ravel(array)[:-1] if array.shape == self.shapes.get(name) else array


def norms_left_out(step: Step) -> dict[str, float]:
    """For each gradient, the norm of the elements that its sample lacks."""
    norms = {}
    for name, whole in step.grad_norms.items():
        grad = step.grads.get(name)
        if grad is not None:
            rest = whole**2 - norm(grad) ** 2
            norms[name] = 0.0 if rest < 0 else math.sqrt(rest)  # a NaN stays
    return norms


class OnStandIns(Wrapper):
    """Shows selectors the `real` leaves, and hides from the rules those that are `left_out`."""

    def __init__(self, inner: Stage, real: Mapping[str, Array], left_out: Collection[str]) -> None:
        super().__init__(inner)
        self._real, self._left_out = real, left_out

    def trained(self, params: Leaves) -> Leaves:
        leaves = _SelectedByRealShape(params.source, dict(params), self._real)
        return self.inner.trained(leaves.without(self._left_out))


@dataclass(frozen=True, eq=False)
class _SelectedByRealShape(Leaves):
    real: Mapping[str, Array]

    def select(self, selector: Selector, argument: str = "selector") -> Leaves:
        leaves = {name: self.real[name] for name in self}
        return self.only(select_names(selector, leaves, self.source.leaves, argument))
