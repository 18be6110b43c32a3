"""Averaged SGD (Polyak and Juditsky, 1992)."""

import jax
import jax.numpy as jnp

from functrain._core import checks, elementary
from functrain._core.arithmetic import lerp
from functrain._core.types import Arrays, Scalar, ScalarOrSchedule, Selector
from functrain.optim._from_rule import from_rule
from functrain.optim._rules.common import with_decay
from functrain.optim.stages.optimizer import Optimizer
from functrain.optim.stages.rule import Options, Slot, Updated

_SLOTS = {"eta": Slot(shape=()), "mu": Slot(1.0, shape=()), "ax": Slot()}


def _precompute(options: Options, steps: jax.Array) -> dict[str, Scalar]:
    return {
        "next_eta": options.lr
        / elementary.power(1 + options.lambd * options.lr * steps, options.alpha),
        "next_mu": 1 / jnp.maximum(steps - options.t0, 1),
    }


def _update(
    param: jax.Array, grad: jax.Array, state: Arrays, options: Options, step: jax.Array
) -> Updated:
    param, grad = with_decay(param, grad, options)
    eta = jnp.where(step == 1, options.lr, state["eta"])
    param = param * (1 - options.lambd * eta) - eta * grad
    average = lerp(state["ax"], param, state["mu"])
    return param, {"eta": options.next_eta, "mu": options.next_mu, "ax": average}


def asgd(
    lr: ScalarOrSchedule = 1e-2,
    *,
    lambd: Scalar = 1e-4,
    alpha: Scalar = 0.75,
    t0: Scalar = 1e6,
    weight_decay: ScalarOrSchedule = 0.0,
    maximize: bool = False,
    no_decay: Selector | None = None,
) -> Optimizer:
    """`torch.optim.ASGD`: `p = p * (1 - lambd * eta) - eta * g`.

    Each update sets the next one's `eta` to `lr / (1 + lambd * lr * t)**alpha`, so a schedule acts
    one step late, as in torch.

    Args:
        lr: The learning rate, or a schedule of it.
        lambd: How fast `eta` falls, and how much the weights decay with it.
        alpha: The power with which `eta` falls.
        t0: The step from which `state.ax` holds the average of the weights.
        weight_decay: `g` gains this times `p`. It may be a schedule.
        maximize: Go up along the gradient.
        no_decay: Selects the leaves that do not decay.

    >>> opt = asgd(0.01, t0=1000)
    """
    return from_rule(
        "asgd",
        _update,
        _SLOTS,
        no_decay=no_decay,
        precompute=_precompute,
        state_name="ASGDState",
        lr=lr,
        lambd=checks.number("lambd", lambd),
        alpha=checks.number("alpha", alpha),
        t0=checks.number("t0", t0, finite=False),
        weight_decay=weight_decay,
        maximize=maximize,
    )
