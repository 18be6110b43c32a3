"""RAdam (Liu et al., 2020)."""

import jax
import jax.numpy as jnp

from functrain._core import elementary
from functrain._core.arithmetic import log, one_minus_power
from functrain._core.types import Arrays, Scalar, ScalarOrSchedule, Selector
from functrain.optim._from_rule import from_rule
from functrain.optim._rules.common import (
    ADAM_SLOTS,
    adam_moments,
    check_betas,
    check_eps,
    with_decay,
)
from functrain.optim.stages.optimizer import Optimizer
from functrain.optim.stages.rule import Options, Updated


def _precompute(options: Options, steps: jax.Array) -> dict[str, Scalar]:
    beta1, beta2 = options.betas
    longest = 2 / (1 - beta2) - 1
    length = _average_length(beta2, longest, steps)
    adaptive = length > 5
    ratio = (length - 4) * (length - 2) * longest / ((longest - 4) * (longest - 2) * length)
    rectifier = jnp.sqrt(jnp.where(adaptive, ratio * one_minus_power(beta2, steps), 1))
    step_size = options.lr * rectifier / one_minus_power(beta1, steps)
    return {"adaptive": adaptive, "step_size": step_size}


def _update(
    param: jax.Array, grad: jax.Array, state: Arrays, options: Options, step: jax.Array
) -> Updated:
    param, grad = with_decay(param, grad, options)
    moments = adam_moments(grad, state, options)
    denominator = jnp.where(options.adaptive, jnp.sqrt(moments["exp_avg_sq"]) + options.eps, 1)
    return param - options.step_size * moments["exp_avg"] / denominator, moments


def _average_length(beta: Scalar, longest: Scalar, t: jax.Array) -> jax.Array:
    """The paper's `rho_t = longest - 2 * t * beta**t / (1 - beta**t)`.

    Early on that is a small difference of large numbers, which in float32 takes the wrong branch.
    With `h = -log(beta) / 2` it equals `t + L(h) - t * L(t * h)`, which has no such difference.
    """
    half_log = -log(beta) / 2
    early = t + _langevin(half_log) - t * _langevin(t * half_log)
    return jnp.where(t * half_log < 1, early, longest - 2 * t / elementary.expm1(2 * t * half_log))


def _langevin(x: Scalar) -> Scalar:
    """`coth(x) - 1 / x` by Lambert's continued fraction, to float64's precision for `x` below 1."""
    tail: Scalar = 19.0
    for odd in range(17, 1, -2):
        tail = odd + x * x / tail
    return x / tail


def radam(
    lr: ScalarOrSchedule = 1e-3,
    *,
    betas: tuple[ScalarOrSchedule, Scalar] = (0.9, 0.999),
    eps: Scalar = 1e-8,
    weight_decay: ScalarOrSchedule = 0.0,
    decoupled_weight_decay: bool = False,
    maximize: bool = False,
    no_decay: Selector | None = None,
) -> Optimizer:
    """`torch.optim.RAdam`: `p -= lr * m / (1 - b1**t) * r * sqrt(1 - b2**t) / (sqrt(v) + eps)`.

    `r` corrects for the variance of `v`, and tends to 1. While `v` averages over no more than 5
    steps, the update is `lr * m / (1 - b1**t)` alone.

    Args:
        lr: The learning rate, or a schedule of it.
        betas: The rates of the moving averages of `g` and `g**2`. The first may be a schedule.
        eps: Added to the denominator.
        weight_decay: `g` gains this times `p`. It may be a schedule.
        decoupled_weight_decay: Decay as `adamw` does, and leave `g` as it is.
        maximize: Go up along the gradient.
        no_decay: Selects the leaves that do not decay.

    >>> opt = radam(1e-3)
    """
    return from_rule(
        "radam",
        _update,
        ADAM_SLOTS,
        no_decay=no_decay,
        precompute=_precompute,
        state_name="AdamState",
        lr=lr,
        betas=check_betas(betas),
        eps=check_eps(eps),
        weight_decay=weight_decay,
        decoupled_weight_decay=decoupled_weight_decay,
        maximize=maximize,
    )
