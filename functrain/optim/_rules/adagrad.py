"""Adagrad (Duchi et al., 2011)."""

import jax
import jax.numpy as jnp

from functrain._core import checks
from functrain._core.arithmetic import is_zero
from functrain._core.types import Arrays, Scalar, ScalarOrSchedule, Selector
from functrain.optim._from_rule import from_rule
from functrain.optim._rules.common import check_eps, with_decay
from functrain.optim.stages.optimizer import Optimizer
from functrain.optim.stages.rule import Options, Slot, Updated


def _precompute(options: Options, steps: jax.Array) -> dict[str, Scalar]:
    if is_zero(options.lr_decay):
        return {"step_size": options.lr}
    return {"step_size": options.lr / (1 + (steps - 1) * options.lr_decay)}


def _update(
    param: jax.Array, grad: jax.Array, state: Arrays, options: Options, step: jax.Array
) -> Updated:
    param, grad = with_decay(param, grad, options)
    total = state["sum"] + grad * grad
    return param - options.step_size * grad / (jnp.sqrt(total) + options.eps), {"sum": total}


def adagrad(
    lr: ScalarOrSchedule = 1e-2,
    *,
    lr_decay: Scalar = 0.0,
    weight_decay: ScalarOrSchedule = 0.0,
    initial_accumulator_value: Scalar = 0.0,
    eps: Scalar = 1e-10,
    maximize: bool = False,
    no_decay: Selector | None = None,
) -> Optimizer:
    """`torch.optim.Adagrad`: `p -= lr / (1 + (t - 1) * lr_decay) * g / (sqrt(s) + eps)`.

    `s` is the sum of `g**2` so far.

    Args:
        lr: The learning rate, or a schedule of it.
        lr_decay: How fast the rate falls with a leaf's updates.
        weight_decay: `g` gains this times `p`. It may be a schedule.
        initial_accumulator_value: What `s` starts at.
        eps: Added to the denominator.
        maximize: Go up along the gradient.
        no_decay: Selects the leaves that do not decay.

    >>> opt = adagrad(0.1, initial_accumulator_value=0.1)
    """
    start = checks.number("initial_accumulator_value", initial_accumulator_value, at_least=0)
    return from_rule(
        "adagrad",
        _update,
        {"sum": Slot(start)},
        no_decay=no_decay,
        precompute=_precompute,
        lr=lr,
        lr_decay=checks.number("lr_decay", lr_decay, at_least=0),
        weight_decay=weight_decay,
        initial_accumulator_value=start,
        eps=check_eps(eps),
        maximize=maximize,
    )
