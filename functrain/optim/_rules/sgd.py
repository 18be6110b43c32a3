"""Stochastic gradient descent, with momentum."""

import jax
import jax.numpy as jnp

from functrain._core import checks
from functrain._core.arithmetic import is_zero
from functrain._core.types import Arrays, Scalar, ScalarOrSchedule, Selector
from functrain.optim._from_rule import from_rule
from functrain.optim._rules.common import check_momentum, has_momentum, with_decay
from functrain.optim.stages.optimizer import Optimizer
from functrain.optim.stages.rule import Options, Slot, Updated


def dampened_gain(options: Options, steps: jax.Array) -> dict[str, Scalar]:
    """The share of the gradient that `momentum_step` adds to the buffer."""
    if is_zero(options.dampening):
        return {"gain": 1.0}
    # torch dampens neither a leaf's first gradient nor one without momentum.
    undampened = (steps == 1) | (options.momentum == 0)
    return {"gain": jnp.where(undampened, 1, 1 - options.dampening)}


def _update(
    param: jax.Array, grad: jax.Array, state: Arrays, options: Options, step: jax.Array
) -> Updated:
    param, grad = with_decay(param, grad, options)
    return momentum_step(param, grad, state, options)


def momentum_step(param: jax.Array, grad: jax.Array, state: Arrays, options: Options) -> Updated:
    if not state:
        return param - options.lr * grad, {}
    buffer = options.momentum * state["momentum_buffer"] + options.gain * grad
    direction = grad + options.momentum * buffer if options.nesterov else buffer
    return param - options.lr * direction, {"momentum_buffer": buffer}


def check_dampening(
    lr: ScalarOrSchedule, momentum: ScalarOrSchedule, dampening: Scalar, nesterov: bool
) -> Scalar:
    checked: Scalar = checks.number("dampening", dampening)
    dampens = isinstance(checked, float) and checked != 0
    if nesterov and (dampens or not has_momentum(lr, momentum)):
        raise ValueError(
            "nesterov needs a momentum above 0 and no dampening, "
            f"got momentum={momentum} and dampening={checked}"
        )
    return checked


def sgd(
    lr: ScalarOrSchedule = 1e-3,
    *,
    momentum: ScalarOrSchedule = 0.0,
    dampening: Scalar = 0.0,
    weight_decay: ScalarOrSchedule = 0.0,
    nesterov: bool = False,
    maximize: bool = False,
    no_decay: Selector | None = None,
) -> Optimizer:
    """`torch.optim.SGD`: `b = momentum * b + (1 - dampening) * g`, then `p -= lr * b`.

    `b` starts as the first gradient.

    Args:
        lr: The learning rate, or a schedule of it.
        momentum: How much of `b` stays from one step to the next. It may be a schedule.
        dampening: The share of `g` that does not go into `b`.
        weight_decay: `g` gains this times `p`. It may be a schedule.
        nesterov: Step along `g + momentum * b`.
        maximize: Go up along the gradient.
        no_decay: Selects the leaves that do not decay.

    >>> opt = sgd(0.1, momentum=0.9, weight_decay=1e-4, no_decay="*.bias")
    """
    return from_rule(
        "sgd",
        _update,
        {"momentum_buffer": Slot() if has_momentum(lr, momentum) else None},
        no_decay=no_decay,
        precompute=dampened_gain,
        state_name="SGDState",
        lr=lr,
        momentum=check_momentum(momentum),
        dampening=check_dampening(lr, momentum, dampening, nesterov),
        weight_decay=weight_decay,
        nesterov=nesterov,
        maximize=maximize,
    )
