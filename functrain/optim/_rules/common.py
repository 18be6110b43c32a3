"""What several of torch's rules have in common: checks of options, decay, and Adam's moments."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from functrain._core import checks
from functrain._core.arithmetic import is_zero, lerp, one_minus_power
from functrain._core.types import Arrays, Scalar, ScalarOrSchedule
from functrain.optim.stages.rule import Options, Slot

ADAM_SLOTS = {"exp_avg": Slot(), "exp_avg_sq": Slot(), "max_exp_avg_sq": None}


def check_pair(name: str, value: Sequence[Any]) -> tuple[Any, Any]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise ValueError(f"{name} must be a pair, got {value!r}")
    return value[0], value[1]


def check_betas(betas: Sequence[Any]) -> tuple[ScalarOrSchedule, Scalar]:
    first, second = check_pair("betas", betas)
    return (
        checks.number_or_schedule("betas[0]", first, at_least=0, below=1),
        checks.number("betas[1]", second, at_least=0, below=1),
    )


def check_momentum(momentum: ScalarOrSchedule) -> ScalarOrSchedule:
    checked: ScalarOrSchedule = checks.number_or_schedule("momentum", momentum, at_least=0)
    return checked


def check_eps(eps: Scalar) -> Scalar:
    checked: Scalar = checks.number("eps", eps, at_least=0)
    return checked


def has_momentum(lr: ScalarOrSchedule, momentum: ScalarOrSchedule) -> bool:
    """A schedule for the rate may bring a momentum with it."""
    return not is_zero(check_momentum(momentum)) or getattr(lr, "momentum", None) is not None


def descent(grad: jax.Array, options: Options) -> jax.Array:
    """The gradient to go down along, which under `maximize` is the opposite one."""
    return -grad if options.maximize else grad


def shrunk(param: jax.Array, options: Options) -> jax.Array:
    """The weight after decoupled decay."""
    if is_zero(options.weight_decay):
        return param
    decayed: jax.Array = param * (1 - options.lr * options.weight_decay)
    return decayed


def with_decay(param: jax.Array, grad: jax.Array, options: Options) -> tuple[jax.Array, jax.Array]:
    """The weight and the gradient after `maximize` and `weight_decay`, as torch's rules begin."""
    grad = descent(grad, options)
    if getattr(options, "decoupled_weight_decay", False):
        return shrunk(param, options), grad
    if is_zero(options.weight_decay):
        return param, grad
    return param, grad + options.weight_decay * param


def adam_moments(grad: jax.Array, state: Arrays, options: Options) -> Arrays:
    beta1, beta2 = options.betas
    return {
        "exp_avg": lerp(state["exp_avg"], grad, 1 - beta1),
        "exp_avg_sq": beta2 * state["exp_avg_sq"] + (1 - beta2) * grad * grad,
    }


def corrected_rate(options: Options, steps: jax.Array) -> jax.Array:
    """The rate with both of Adam's bias corrections folded into it."""
    first, second = (one_minus_power(beta, steps) for beta in options.betas)
    rate: jax.Array = options.lr * jnp.sqrt(second) / first
    return rate
