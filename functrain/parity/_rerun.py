"""A recorded optimizer's update of one leaf, made again, and how near another must come."""

import functools
import math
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
from functrain.parity._trace import Array, Options, State

_MOVING = ("weight_decay", "momentum", "beta1")
_CLOSE = 2e-4  # covers optax's float32 bias correction
# Muon's bfloat16 iteration magnifies one rounding. With gradients of low rank, a right
# implementation's step was up to 0.053 from torch's.
_MUON = 0.1


def updated(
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
