"""The AdamW of transformers 4."""

import jax
import jax.numpy as jnp

from functrain._core.arithmetic import is_zero
from functrain._core.types import Arrays, Scalar, ScalarOrSchedule, Selector
from functrain.optim._from_rule import from_rule
from functrain.optim._rules.common import (
    ADAM_SLOTS,
    adam_moments,
    check_betas,
    check_eps,
    corrected_rate,
)
from functrain.optim.stages.optimizer import Optimizer
from functrain.optim.stages.rule import Options, Updated


def _precompute(options: Options, steps: jax.Array) -> dict[str, Scalar]:
    if not options.correct_bias:
        return {"step_size": options.lr}
    return {"step_size": corrected_rate(options, steps)}


def _update(
    param: jax.Array, grad: jax.Array, state: Arrays, options: Options, step: jax.Array
) -> Updated:
    moments = adam_moments(grad, state, options)
    denominator = jnp.sqrt(moments["exp_avg_sq"]) + options.eps
    param = param - options.step_size * moments["exp_avg"] / denominator
    if not is_zero(options.weight_decay):
        param = param - options.lr * options.weight_decay * param
    return param, moments


def hf_adamw(
    lr: ScalarOrSchedule = 1e-3,
    *,
    betas: tuple[ScalarOrSchedule, Scalar] = (0.9, 0.999),
    eps: Scalar = 1e-6,
    weight_decay: ScalarOrSchedule = 0.0,
    correct_bias: bool = True,
    no_decay: Selector | None = None,
) -> Optimizer:
    """transformers 4's `AdamW`: `p -= lr * sqrt(1 - b2**t) / (1 - b1**t) * m / (sqrt(v) + eps)`.

    Unlike in `adamw`, `eps` meets the uncorrected `v`, and the decay comes after the update.

    Args:
        lr: The learning rate, or a schedule of it.
        betas: The rates of the moving averages of `g` and `g**2`. The first may be a schedule.
        eps: Added to the denominator.
        weight_decay: The updated `p` shrinks by `lr` times this. It may be a schedule.
        correct_bias: Whether the step size has the two bias corrections.
        no_decay: Selects the leaves that do not decay.

    >>> opt = hf_adamw(2e-5, eps=1e-8)
    """
    return from_rule(
        "hf_adamw",
        _update,
        ADAM_SLOTS,
        no_decay=no_decay,
        precompute=_precompute,
        state_name="AdamState",
        lr=lr,
        betas=check_betas(betas),
        eps=check_eps(eps),
        weight_decay=weight_decay,
        correct_bias=correct_bias,
    )
