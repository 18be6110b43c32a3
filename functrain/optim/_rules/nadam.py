"""NAdam (Dozat, 2016)."""

import jax
import jax.numpy as jnp

from functrain._core import checks, elementary
from functrain._core.arithmetic import log, one_minus_power
from functrain._core.types import Arrays, Scalar, ScalarOrSchedule, Selector
from functrain.optim._from_rule import from_rule
from functrain.optim._rules.common import adam_moments, check_betas, check_eps, with_decay
from functrain.optim.stages.optimizer import Optimizer
from functrain.optim.stages.rule import Options, Slot, Updated

_SLOTS = {"exp_avg": Slot(), "exp_avg_sq": Slot(), "mu_product": Slot(1.0, shape=())}


def _precompute(options: Options, steps: jax.Array) -> dict[str, Scalar]:
    def momentum(step: jax.Array) -> Scalar:
        power = elementary.exp(step * (options.momentum_decay * log(0.96)))
        mu: Scalar = options.betas[0] * (1 - 0.5 * power)
        return mu

    rms_gain = 1 / jnp.sqrt(one_minus_power(options.betas[1], steps))
    return {"mu": momentum(steps), "next_mu": momentum(steps + 1), "rms_gain": rms_gain}


def _update(
    param: jax.Array, grad: jax.Array, state: Arrays, options: Options, step: jax.Array
) -> Updated:
    param, grad = with_decay(param, grad, options)
    moments = adam_moments(grad, state, options)
    product = state["mu_product"] * options.mu
    now = options.lr * (1 - options.mu) / (1 - product) * grad
    ahead = options.lr * options.next_mu / (1 - product * options.next_mu) * moments["exp_avg"]
    denominator = jnp.sqrt(moments["exp_avg_sq"]) * options.rms_gain + options.eps
    return param - (now + ahead) / denominator, {**moments, "mu_product": product}


def nadam(
    lr: ScalarOrSchedule = 2e-3,
    *,
    betas: tuple[ScalarOrSchedule, Scalar] = (0.9, 0.999),
    eps: Scalar = 1e-8,
    weight_decay: ScalarOrSchedule = 0.0,
    momentum_decay: Scalar = 4e-3,
    decoupled_weight_decay: bool = False,
    maximize: bool = False,
    no_decay: Selector | None = None,
) -> Optimizer:
    """`torch.optim.NAdam`: `adam` with Nesterov's look-ahead and a momentum that warms up.

    With `mu(t) = b1 * (1 - 0.96**(t * momentum_decay) / 2)` and `P(t)` the product of `mu` up to
    `t`, the numerator is `mu(t + 1) * m / (1 - P(t + 1)) + (1 - mu(t)) * g / (1 - P(t))`.

    Args:
        lr: The learning rate, or a schedule of it.
        betas: The rates of the moving averages of `g` and `g**2`. The first may be a schedule.
        eps: Added to the denominator.
        weight_decay: `g` gains this times `p`. It may be a schedule.
        momentum_decay: How fast the momentum warms up.
        decoupled_weight_decay: Decay as `adamw` does, and leave `g` as it is.
        maximize: Go up along the gradient.
        no_decay: Selects the leaves that do not decay.

    >>> opt = nadam(2e-3, weight_decay=0.01, decoupled_weight_decay=True)
    """
    return from_rule(
        "nadam",
        _update,
        _SLOTS,
        no_decay=no_decay,
        precompute=_precompute,
        state_name="NAdamState",
        lr=lr,
        betas=check_betas(betas),
        eps=check_eps(eps),
        weight_decay=weight_decay,
        momentum_decay=checks.number("momentum_decay", momentum_decay, at_least=0),
        decoupled_weight_decay=decoupled_weight_decay,
        maximize=maximize,
    )
