"""RMSprop (Tieleman and Hinton, 2012), and its centred form (Graves, 2013)."""

import jax
import jax.numpy as jnp

from functrain._core import checks
from functrain._core.arithmetic import lerp
from functrain._core.types import Arrays, Scalar, ScalarOrSchedule, Selector
from functrain.optim._from_rule import from_rule
from functrain.optim._rules.common import check_eps, check_momentum, has_momentum, with_decay
from functrain.optim.stages.optimizer import Optimizer
from functrain.optim.stages.rule import Options, Slot, Updated


def _update(
    param: jax.Array, grad: jax.Array, state: Arrays, options: Options, step: jax.Array
) -> Updated:
    param, grad = with_decay(param, grad, options)
    variance = options.alpha * state["square_avg"] + (1 - options.alpha) * grad * grad
    new_state = {"square_avg": variance}
    if options.centered:
        mean = lerp(state["grad_avg"], grad, 1 - options.alpha)
        variance = variance - mean * mean
        new_state["grad_avg"] = mean
    direction = grad / (jnp.sqrt(variance) + options.eps)
    if "momentum_buffer" in state:
        direction = options.momentum * state["momentum_buffer"] + direction
        new_state["momentum_buffer"] = direction
    return param - options.lr * direction, new_state


def rmsprop(
    lr: ScalarOrSchedule = 1e-2,
    *,
    alpha: Scalar = 0.99,
    eps: Scalar = 1e-8,
    weight_decay: ScalarOrSchedule = 0.0,
    momentum: ScalarOrSchedule = 0.0,
    centered: bool = False,
    maximize: bool = False,
    no_decay: Selector | None = None,
) -> Optimizer:
    """`torch.optim.RMSprop`: `b = momentum * b + g / (sqrt(v) + eps)`, then `p -= lr * b`.

    `v` is the moving average of `g**2`.

    Args:
        lr: The learning rate, or a schedule of it.
        alpha: The rate of the moving averages.
        eps: Added to the denominator.
        weight_decay: `g` gains this times `p`. It may be a schedule.
        momentum: How much of `b` stays from one step to the next. It may be a schedule.
        centered: Take the square of the moving average of `g` off `v`.
        maximize: Go up along the gradient.
        no_decay: Selects the leaves that do not decay.

    >>> opt = rmsprop(0.01, momentum=0.9)
    """
    slots = {
        "square_avg": Slot(),
        "grad_avg": Slot() if centered else None,
        "momentum_buffer": Slot() if has_momentum(lr, momentum) else None,
    }
    return from_rule(
        "rmsprop",
        _update,
        slots,
        no_decay=no_decay,
        state_name="RMSpropState",
        lr=lr,
        alpha=checks.number("alpha", alpha, at_least=0),
        eps=check_eps(eps),
        weight_decay=weight_decay,
        momentum=check_momentum(momentum),
        centered=centered,
        maximize=maximize,
    )
