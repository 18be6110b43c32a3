"""Adamax (Kingma and Ba, 2015)."""

import jax
import jax.numpy as jnp

from functrain._core.arithmetic import lerp, one_minus_power
from functrain._core.types import Arrays, Scalar, ScalarOrSchedule, Selector
from functrain.optim._from_rule import from_rule
from functrain.optim._rules.common import check_betas, check_eps, with_decay
from functrain.optim.stages.optimizer import Optimizer
from functrain.optim.stages.rule import Options, Updated


def _precompute(options: Options, steps: jax.Array) -> dict[str, Scalar]:
    return {"step_size": options.lr / one_minus_power(options.betas[0], steps)}


def _update(
    param: jax.Array, grad: jax.Array, state: Arrays, options: Options, step: jax.Array
) -> Updated:
    param, grad = with_decay(param, grad, options)
    mean = lerp(state["exp_avg"], grad, 1 - options.betas[0])
    peak = jnp.maximum(options.betas[1] * state["exp_inf"], jnp.abs(grad) + options.eps)
    return param - options.step_size * mean / peak, {"exp_avg": mean, "exp_inf": peak}


def adamax(
    lr: ScalarOrSchedule = 2e-3,
    *,
    betas: tuple[ScalarOrSchedule, Scalar] = (0.9, 0.999),
    eps: Scalar = 1e-8,
    weight_decay: ScalarOrSchedule = 0.0,
    maximize: bool = False,
    no_decay: Selector | None = None,
) -> Optimizer:
    """`torch.optim.Adamax`: `u = max(b2 * u, abs(g) + eps)`, then `p -= lr * m / (1 - b1**t) / u`.

    Args:
        lr: The learning rate, or a schedule of it.
        betas: The rates of `m`, the moving average of `g`, and of `u`. The first may be a schedule.
        eps: Keeps `u` above 0.
        weight_decay: `g` gains this times `p`. It may be a schedule.
        maximize: Go up along the gradient.
        no_decay: Selects the leaves that do not decay.

    >>> opt = adamax(2e-3)
    """
    return from_rule(
        "adamax",
        _update,
        ["exp_avg", "exp_inf"],
        no_decay=no_decay,
        precompute=_precompute,
        lr=lr,
        betas=check_betas(betas),
        eps=check_eps(eps),
        weight_decay=weight_decay,
        maximize=maximize,
    )
