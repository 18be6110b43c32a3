"""What the reference's optimizer does with the port's weights and gradients."""

import math
from collections.abc import Container
from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from functrain.parity._measure import epsilon, norm, ratio, wide
from functrain.parity._rerun import updated
from functrain.parity._shared_norm import clipping_leaves, norm_of_elements, recorded_norm
from functrain.parity._trace import Array, Options, State, Step


class Reference:
    def __init__(self) -> None:
        self._states: dict[str, State] = {}
        self._gradient_errors: dict[str, float] = {}
        self._following: int | None = None
        self.is_known = True

    def update(self, a: Step, b: Step, factor: float, unjudged: Container[str]) -> Step:
        """The step that the port `b` should have taken. Its gradients are scaled by `factor`."""
        if a.number != self._following:
            self._states = {}
        self._following = a.number + 1
        step = replace(
            a,
            grads={},
            weights_before=b.weights_before,
            weights={},
            state_before={},
            state={},
            options=dict(a.options),
            clip_factor=a.clip_factor if factor != 1 else 1.0,
        )
        step.options |= _with_port_s_norm(a, b, factor)
        for name in a.weights:
            if name not in b.weights:
                continue
            grad = None if a.grads[name] is None else b.grads[name]
            step.grads[name] = None if grad is None else wide(grad) * np.float32(factor)
            if name in unjudged:
                step.weights[name] = a.weights[name]
            elif a.options.get(name, {}).get("rule"):
                self._run_again(step, name, a, b, factor)
            else:
                self._take_over(step, name, a, b)
        return step

    def _run_again(self, step: Step, name: str, a: Step, b: Step, factor: float) -> None:
        before = self._states.get(name)
        if before is None:
            before = dict(a.state_before.get(name, {}))
            for field, value in b.state_before.get(name, {}).items():
                if field in before and value.shape == before[field].shape:
                    before[field] = value  # the port's own has drifted along with its weights
        grad = None if a.skipped else step.grads[name]
        weight, after = updated(step.options[name], b.weights_before[name], grad, before)
        rounded = None if grad is None else _rounded_gradient(b, name)
        if rounded is not None:
            rounded = rounded * np.float32(factor)
            other = updated(step.options[name], b.weights_before[name], rounded, before)
            if _distance(b, name, *other) < _distance(b, name, weight, after):
                step.grads[name], (weight, after) = rounded, other
        step.weights[name], step.state_before[name] = weight, before
        step.state[name] = self._states[name] = after

    def _take_over(self, step: Step, name: str, a: Step, b: Step) -> None:
        """An unknown optimizer cannot be run, so its step must do, as far as gradients agree."""
        self.is_known = False
        theirs, ours = a.grads[name], step.grads[name]
        error = self._gradient_errors.get(name, 0.0)
        if theirs is not None and ours is not None and not a.skipped:
            error = max(error, ratio(norm(ours - wide(theirs)), norm(theirs)))
        self._gradient_errors[name] = error
        # Under Adam, a share `error` of the elements may step the other way.
        step.options[name] = {**a.options.get(name, {}), "slack": 3 * math.sqrt(error)}
        change = wide(a.weights[name]) - wide(a.weights_before[name])
        step.weights[name] = (wide(b.weights_before[name]) + change).astype(a.weights[name].dtype)


def _with_port_s_norm(a: Step, b: Step, factor: float) -> dict[str, Options]:
    """The options of Lamb's leaves. Its norm grows as the gradients that both traces hold do."""
    names = [name for name in clipping_leaves(a) if name in b.weights]
    theirs, ours = norm_of_elements(a, names), factor * norm_of_elements(b, names)
    growth = ours / theirs if theirs else 1.0
    return {
        name: {**a.options[name], "grad_norm": growth * recorded_norm(a, name)} for name in names
    }


def _rounded_gradient(step: Step, name: str) -> Array | None:
    """The gradient in the forward pass's half precision, if the recorded one is finer.

    XLA may leave out a rounding for one reader of a value, and keep it for another. So the trace
    can hold more digits than the optimizer got.
    """
    grad, scale = step.grads[name], np.float32(step.loss_scale or 1)
    if grad is None or epsilon(step.precision) <= epsilon(np.float32):
        return None
    with np.errstate(over="ignore"):
        rounded: Array = wide((wide(grad) * scale).astype(jnp.dtype(step.precision))) / scale
    return None if np.array_equal(rounded, grad) else rounded


def _distance(found: Step, name: str, weight: Array, state: State) -> float:
    """How far an update is from the port's, in its weight and in its slots."""
    change = norm(wide(weight) - wide(found.weights_before[name]))
    distance = ratio(norm(wide(weight) - wide(found.weights[name])), change)
    for field, slot in found.state.get(name, {}).items():
        if field != "step" and field in state and slot.shape == state[field].shape:
            distance += ratio(norm(wide(slot) - wide(state[field])), norm(slot))
    return distance
