"""Adam (Kingma and Ba, 2015), AMSGrad (Reddi et al., 2018) and AdamW (Loshchilov and Hutter)."""

import jax
import jax.numpy as jnp

from functrain._core.arithmetic import one_minus_power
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
from functrain.optim.stages.rule import Options, Slot, Updated


def _slots(amsgrad: bool) -> dict[str, Slot | None]:
    return {**ADAM_SLOTS, "max_exp_avg_sq": Slot() if amsgrad else None}


def _precompute(options: Options, steps: jax.Array) -> dict[str, Scalar]:
    return {
        "step_size": options.lr / one_minus_power(options.betas[0], steps),
        "rms_gain": 1 / jnp.sqrt(one_minus_power(options.betas[1], steps)),
    }


def _update(
    param: jax.Array, grad: jax.Array, state: Arrays, options: Options, step: jax.Array
) -> Updated:
    param, grad = with_decay(param, grad, options)
    moments = adam_moments(grad, state, options)
    square = moments["exp_avg_sq"]
    if options.amsgrad:
        square = jnp.maximum(state["max_exp_avg_sq"], square)
        moments["max_exp_avg_sq"] = square
    denominator = jnp.sqrt(square) * options.rms_gain + options.eps
    return param - options.step_size * moments["exp_avg"] / denominator, moments


def adam(
    lr: ScalarOrSchedule = 1e-3,
    *,
    betas: tuple[ScalarOrSchedule, Scalar] = (0.9, 0.999),
    eps: Scalar = 1e-8,
    weight_decay: ScalarOrSchedule = 0.0,
    amsgrad: bool = False,
    maximize: bool = False,
    decoupled_weight_decay: bool = False,
    no_decay: Selector | None = None,
) -> Optimizer:
    """`torch.optim.Adam`: `p -= lr * m / (1 - b1**t) / (sqrt(v / (1 - b2**t)) + eps)`.

    `m` and `v` are moving averages of `g` and `g**2`.

    Args:
        lr: The learning rate, or a schedule of it.
        betas: The rates of the moving averages of `g` and `g**2`. The first may be a schedule.
        eps: Added to the denominator.
        weight_decay: `g` gains this times `p`. It may be a schedule.
        amsgrad: Take the largest `v` so far, before its bias correction.
        maximize: Go up along the gradient.
        decoupled_weight_decay: Decay as `adamw` does, and leave `g` as it is.
        no_decay: Selects the leaves that do not decay.

    >>> opt = adam(3e-4, betas=(0.9, 0.95))
    """
    return from_rule(
        "adam",
        _update,
        _slots(amsgrad),
        no_decay=no_decay,
        precompute=_precompute,
        state_name="AdamState",
        lr=lr,
        betas=check_betas(betas),
        eps=check_eps(eps),
        weight_decay=weight_decay,
        amsgrad=amsgrad,
        maximize=maximize,
        decoupled_weight_decay=decoupled_weight_decay,
    )


def adamw(
    lr: ScalarOrSchedule = 1e-3,
    *,
    betas: tuple[ScalarOrSchedule, Scalar] = (0.9, 0.999),
    eps: Scalar = 1e-8,
    weight_decay: ScalarOrSchedule = 1e-2,
    amsgrad: bool = False,
    maximize: bool = False,
    no_decay: Selector | None = None,
) -> Optimizer:
    """`torch.optim.AdamW`: `p *= 1 - lr * weight_decay`, then the step of `adam`.

    Args:
        lr: The learning rate, or a schedule of it.
        betas: The rates of the moving averages of `g` and `g**2`. The first may be a schedule.
        eps: Added to the denominator.
        weight_decay: `p` first shrinks by `lr` times this. It may be a schedule.
        amsgrad: Take the largest `v` so far, before its bias correction.
        maximize: Go up along the gradient.
        no_decay: Selects the leaves that do not decay.

    >>> opt = adamw(3e-4, weight_decay=0.1, no_decay=["*.bias", "*.scale"])
    """
    return from_rule(
        "adamw",
        _update,
        _slots(amsgrad),
        no_decay=no_decay,
        precompute=_precompute,
        state_name="AdamState",
        lr=lr,
        betas=check_betas(betas),
        eps=check_eps(eps),
        weight_decay=weight_decay,
        amsgrad=amsgrad,
        maximize=maximize,
        decoupled_weight_decay=True,
    )
