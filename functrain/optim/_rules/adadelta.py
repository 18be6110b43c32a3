"""Adadelta (Zeiler, 2012)."""

import jax
import jax.numpy as jnp

from functrain._core import checks
from functrain._core.types import Arrays, Scalar, ScalarOrSchedule, Selector
from functrain.optim._from_rule import from_rule
from functrain.optim._rules.common import check_eps, with_decay
from functrain.optim.stages.optimizer import Optimizer
from functrain.optim.stages.rule import Options, Updated


def _update(
    param: jax.Array, grad: jax.Array, state: Arrays, options: Options, step: jax.Array
) -> Updated:
    param, grad = with_decay(param, grad, options)
    rho, eps = options.rho, options.eps
    squares = rho * state["square_avg"] + (1 - rho) * grad * grad
    delta = jnp.sqrt(state["acc_delta"] + eps) / jnp.sqrt(squares + eps) * grad
    deltas = rho * state["acc_delta"] + (1 - rho) * delta * delta
    return param - options.lr * delta, {"square_avg": squares, "acc_delta": deltas}


def adadelta(
    lr: ScalarOrSchedule = 1.0,
    *,
    rho: Scalar = 0.9,
    eps: Scalar = 1e-6,
    weight_decay: ScalarOrSchedule = 0.0,
    maximize: bool = False,
    no_decay: Selector | None = None,
) -> Optimizer:
    """`torch.optim.Adadelta`: `d = g * sqrt(u + eps) / sqrt(v + eps)`, then `p -= lr * d`.

    `v` and `u` are moving averages of `g**2` and of the earlier `d**2`.

    Args:
        lr: The learning rate, or a schedule of it.
        rho: The rate of both averages.
        eps: Added under both roots.
        weight_decay: `g` gains this times `p`. It may be a schedule.
        maximize: Go up along the gradient.
        no_decay: Selects the leaves that do not decay.

    >>> opt = adadelta(rho=0.95)
    """
    return from_rule(
        "adadelta",
        _update,
        ["square_avg", "acc_delta"],
        no_decay=no_decay,
        lr=lr,
        rho=checks.number("rho", rho, at_least=0, at_most=1),
        eps=check_eps(eps),
        weight_decay=weight_decay,
        maximize=maximize,
    )
