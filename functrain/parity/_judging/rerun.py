"""The reference's optimizer, run on the port's weights and gradients, and how near it must come."""

import functools
import math
from collections.abc import Container
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from numpy.typing import DTypeLike

from functrain import optim
from functrain.interop.classes.optimizers import OPTIMIZERS, arguments_of
from functrain.optim.stages.stage import KNOWN_NORM
from functrain.parity._measure import beyond_rounding, dot, epsilon, norm, ratio, wide
from functrain.parity._sampling import clipping_leaves, norm_of_elements, recorded_norm
from functrain.parity._trace import Array, Options, State, Step

_MOVING = ("weight_decay", "momentum", "beta1")
_CLOSE = 2e-4  # covers optax's float32 bias correction
# Muon's bfloat16 iteration magnifies one rounding. With gradients of low rank, a right
# implementation's step was up to 0.053 from torch's.
_MUON = 0.1


class ReferenceOptimizer:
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
        weight, after = rerun_update(step.options[name], b.weights_before[name], grad, before)
        rounded = None if grad is None else _rounded_gradient(b, name)
        if rounded is not None:
            rounded = rounded * np.float32(factor)
            other = rerun_update(step.options[name], b.weights_before[name], rounded, before)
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


def rerun_update(
    options: Options, weight: Array, grad: Array | None, state: State
) -> tuple[Array, State]:
    """The next weight and state. Slots that `state` lacks start afresh."""
    if grad is None:
        return weight, state
    state = state if state.get("step", 1) else {}  # Adagrad's is made before its first step
    rule = options["rule"]
    known = arguments_of(rule, options)
    if "betas" in known:
        known["beta1"], known["betas"] = known["betas"]
    # What schedules move is traced, so that one compilation serves every step.
    moving = {} if known["lr"] is None else {"lr": float(known.pop("lr"))}
    if "grad_norm" in options:
        moving["grad_norm"] = options["grad_norm"]
    for key in _MOVING:
        if known.get(key):
            moving[key] = float(known.pop(key))
    slots = {field: wide(value) for field, value in state.items()}
    with jax.enable_x64(weight.dtype == np.float64):
        new, slots = _update(rule, tuple(known.items()), moving, weight, wide(grad), slots)
    return np.asarray(new), {field: np.asarray(value) for field, value in slots.items()}


def with_close_calls(
    options: Options, grad: Array | None, state: State, expected: Array, found: Array
) -> Array:
    """`found`, with the values of `expected` where rounding decides the sign that Lion takes."""
    if options.get("rule") != "lion" or grad is None or "exp_avg" not in state:
        return found
    beta = options["betas"][0]
    old, new = beta * wide(state["exp_avg"]), (1 - beta) * wide(grad)
    blend = old - new if options.get("maximize") else old + new
    is_close = np.abs(blend) < tolerance({}, state["exp_avg"].dtype) * np.abs(new)
    return np.where(is_close, expected.astype(found.dtype), found)


def tolerance(options: Options, *dtypes: DTypeLike) -> float:
    """The share of a step's own size by which two right implementations may differ."""
    slack: float = options.get("slack", 0.0)
    own = _MUON if options.get("rule") == "muon" else _CLOSE
    return slack + max(own, 8 * epsilon(*dtypes))  # half precision rounds each value on the way


def update_excess(
    options: Options, start: Array, expected: Array, found: Array, size: float
) -> float:
    """The error of an update of about `size`, as a multiple of its tolerance."""
    dtypes = expected.dtype, found.dtype
    error = beyond_rounding(expected, found, start)
    excess = ratio(error, tolerance(options, *dtypes) * size)
    if options.get("rule") != "muon" or not 0 < excess <= 1:
        return excess
    # Muon's noise points anywhere, but a wrong decay points along the weight. So in that one
    # direction the usual tolerance holds, plus what the noise may have put there by chance.
    _, along, noise = error_along_weight(start, expected, found)
    by_chance = (0.5 + 10 / math.sqrt(start.size)) * noise
    allowed = tolerance({**options, "rule": None}, *dtypes) * size + by_chance
    return max(excess, ratio(along, allowed + 2 * epsilon(*dtypes) * norm(start)))


def error_along_weight(start: Array, expected: Array, found: Array) -> tuple[float, float, float]:
    """The multiple of `start` that is in the error, that part's norm, and the norm of the rest.

    The update's own direction is left out, since a weight that began at zero lies along it.
    """
    update, error = wide(expected) - wide(start), wide(found) - wide(expected)
    direction = wide(start)
    if norm(update):
        direction = direction - update * (dot(update, direction) / dot(update, update))
    if norm(direction) <= 1e-3 * norm(start):
        return 0.0, 0.0, norm(error)
    share = dot(direction, error) / dot(direction, direction)
    return share, abs(share) * norm(direction), norm(error - share * wide(start))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _update(
    rule: str,
    fixed: tuple[tuple[str, Any], ...],
    moving: Options,
    weight: Array,
    grad: Array,
    state: State,
) -> tuple[Array, State]:
    options = {**dict(fixed), **moving}
    if "betas" in options:
        options["betas"] = options.pop("beta1"), options["betas"]
    extra = {KNOWN_NORM: options.pop("grad_norm")} if "grad_norm" in options else {}
    opt = OPTIMIZERS[rule].factory(**options)
    fresh = opt.init(weight)
    kept = optim.read_state(opt, fresh, weight)[""]
    given: dict[str, ArrayLike] = {field: state[field] for field in kept if field in state}
    given["step"] = jnp.asarray(state.get("step", bool(state)), jnp.int32)
    before = optim.write_state(opt, fresh, weight, {"": given})
    weight, after = opt.step(grad, before, weight, **extra)
    return weight, optim.read_state(opt, after, weight)[""]
