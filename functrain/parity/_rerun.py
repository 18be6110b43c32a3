"""A recorded optimizer's update of one leaf, made again from its hyperparameters."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from functrain import optim
from functrain._torch_classes.optimizers import OPTIMIZERS, arguments_of
from functrain.parity._measure import epsilon, wide
from functrain.parity._trace import Array

State = dict[str, Array]
Options = Mapping[str, Any]

_MOVING = ("lr", "weight_decay", "momentum", "beta1")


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
    moving = {key: float(known.pop(key)) for key in _MOVING if known.get(key) or key == "lr"}
    with jax.enable_x64(weight.dtype == np.float64):
        new, slots = _update(
            rule,
            tuple(known.items()),
            moving,
            weight,
            wide(grad),
            {f: wide(x) for f, x in state.items()},
        )
    return np.asarray(new), {field: np.asarray(value) for field, value in slots.items()}


def tolerance(options: Options, *dtypes: Any) -> float:
    """The share of a step's own size by which two right implementations may differ.

    2e-4 covers optax's float32 bias correction. Half precision rounds each intermediate value.
    """
    slack: float = options.get("slack", 0.0)
    return slack + max(0.1 if options.get("rule") == "muon" else 2e-4, 8 * epsilon(*dtypes))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _update(rule: str, fixed: Any, moving: Any, weight: Any, grad: Any, state: Any) -> Any:
    options = {**dict(fixed), **moving}
    if "betas" in options:
        options["betas"] = options.pop("beta1"), options["betas"]
    opt = OPTIMIZERS[rule].factory(**options)
    fresh = opt.init(weight)
    kept = optim.read_state(opt, fresh, weight)[""]
    given = {field: state[field] for field in kept if field in state}
    given["step"] = jnp.asarray(state.get("step", bool(state)), jnp.int32)
    weight, after = opt.step(grad, optim.write_state(opt, fresh, weight, {"": given}), weight)
    return weight, optim.read_state(opt, after, weight)[""]
