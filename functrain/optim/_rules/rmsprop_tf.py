"""RMSprop as TensorFlow 1 has it, and timm after it."""

import jax
import jax.numpy as jnp

from functrain._core import checks
from functrain._core.arithmetic import is_zero, select
from functrain._core.types import Arrays, Scalar, ScalarOrSchedule, Selector
from functrain._mapping.entries import NameMapping
from functrain.optim._from_rule import from_rule
from functrain.optim._rules.common import check_eps, check_momentum, has_momentum
from functrain.optim._rules.timm_options import cautious, correction_options, decay_share
from functrain.optim.stages.optimizer import Optimizer
from functrain.optim.stages.rule import Options, Slot, Updated


def _update(
    param: jax.Array, grad: jax.Array, state: Arrays, options: Options, step: jax.Array
) -> Updated:
    if options.decoupled_decay:
        param = param * (1 - decay_share(options))
    elif not is_zero(options.weight_decay):
        grad = grad + options.weight_decay * param
    share = 1 - options.alpha
    variance = state["square_avg"] + share * (grad * grad - state["square_avg"])
    new_state = {"square_avg": variance}
    if options.centered:
        mean = state["grad_avg"] + share * (grad - state["grad_avg"])
        variance = variance - mean * mean
        new_state["grad_avg"] = mean
    direction = grad / jnp.sqrt(variance + options.eps)
    if "momentum_buffer" not in state:
        return param - options.lr * direction, new_state

    rate_before, rate_after = (options.lr, 1.0) if options.lr_in_momentum else (1.0, options.lr)
    change = options.momentum * state["momentum_buffer"] + rate_before * direction
    new_state["momentum_buffer"] = change
    if options.caution:
        change = select(options.momentum > 0, cautious(change, grad), change)
    return param - rate_after * change, new_state


def rmsprop_tf(
    lr: ScalarOrSchedule = 1e-2,
    *,
    alpha: Scalar = 0.9,
    eps: Scalar = 1e-10,
    weight_decay: ScalarOrSchedule = 0.0,
    momentum: ScalarOrSchedule = 0.0,
    centered: bool = False,
    decoupled_decay: bool = False,
    corrected_weight_decay: bool = False,
    max_lr_snapshot: Scalar | None = None,
    lr_in_momentum: bool = True,
    caution: bool = False,
    no_decay: Selector | None = None,
    mapping: NameMapping | None = None,
) -> Optimizer:
    """timm's `RMSpropTF`: `b = momentum * b + lr * g / sqrt(v + eps)`, then `p -= b`.

    `v` is the moving average of `g**2`. Unlike in `rmsprop`, it starts at 1, and `eps` is inside
    the root.

    Args:
        lr: The learning rate, or a schedule of it.
        alpha: The rate of the moving averages.
        eps: Added to `v`.
        weight_decay: `g` gains this times `p`. It may be a schedule.
        momentum: How much of `b` stays from one step to the next. It may be a schedule.
        centered: Take the square of the moving average of `g` off `v`.
        decoupled_decay: Shrink `p` by `lr * weight_decay` first, and leave `g` as it is.
        corrected_weight_decay: In that decay, use `lr**2 / max_lr_snapshot` in place of `lr`.
        max_lr_snapshot: As for `lion`.
        lr_in_momentum: Whether the rate goes into `b`. Otherwise the step is `lr * b`.
        caution: With a momentum, move only the elements where `b` has the sign of `g`, and move
            those further.
        no_decay: Selects the leaves that do not decay.
        mapping: The model's mapping, as for `adafactor`. Only `caution` needs it.

    >>> opt = rmsprop_tf(0.048, eps=1e-3, momentum=0.9, weight_decay=1e-5)
    """
    slots = {
        "square_avg": Slot(1.0),
        "grad_avg": Slot() if centered else None,
        "momentum_buffer": Slot() if has_momentum(lr, momentum) else None,
    }
    return from_rule(
        "rmsprop_tf",
        _update,
        slots,
        no_decay=no_decay,
        whole_tensor=caution,
        mapping=mapping if caution else None,
        any_axis_order=True,
        state_name="RMSpropTFState",
        lr=lr,
        alpha=checks.number("alpha", alpha, at_least=0),
        eps=check_eps(eps),
        weight_decay=weight_decay,
        momentum=check_momentum(momentum),
        centered=centered,
        decoupled_decay=decoupled_decay,
        lr_in_momentum=lr_in_momentum,
        caution=caution,
        **correction_options(lr, corrected_weight_decay, max_lr_snapshot),
    )
