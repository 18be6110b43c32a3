"""Lion (Chen et al., 2023), as timm has it."""

import jax
import jax.numpy as jnp

from functrain._core.arithmetic import lerp
from functrain._core.types import Arrays, Scalar, ScalarOrSchedule, Selector
from functrain._mapping.entries import NameMapping
from functrain.optim._from_rule import from_rule
from functrain.optim._rules.common import check_betas, descent
from functrain.optim._rules.timm_options import cautious, correction_options, decay_share
from functrain.optim.stages.optimizer import Optimizer
from functrain.optim.stages.rule import Options, Updated


def _update(
    param: jax.Array, grad: jax.Array, state: Arrays, options: Options, step: jax.Array
) -> Updated:
    beta1, beta2 = options.betas
    grad = descent(grad, options)
    blend = lerp(state["exp_avg"], grad, 1 - beta1)
    direction = jnp.where(jnp.isnan(blend), 0, jnp.sign(blend))  # torch's sign of a NaN is 0
    if options.caution:
        direction = cautious(direction, grad)
    param = param * (1 - decay_share(options)) - options.lr * direction
    return param, {"exp_avg": lerp(state["exp_avg"], grad, 1 - beta2)}


def lion(
    lr: ScalarOrSchedule = 1e-4,
    *,
    betas: tuple[ScalarOrSchedule, Scalar] = (0.9, 0.99),
    weight_decay: ScalarOrSchedule = 0.0,
    caution: bool = False,
    corrected_weight_decay: bool = False,
    max_lr_snapshot: Scalar | None = None,
    maximize: bool = False,
    no_decay: Selector | None = None,
    mapping: NameMapping | None = None,
) -> Optimizer:
    """timm's `Lion`: `p -= lr * sign(b1 * m + (1 - b1) * g)`, then `m = b2 * m + (1 - b2) * g`.

    Args:
        lr: The learning rate, or a schedule of it.
        betas: The share of `m` in the step, which may be a schedule, and in the next `m`.
        weight_decay: `p` first shrinks by `lr` times this. It may be a schedule.
        caution: Move only the elements whose step has the sign of `g`, and move those further.
        corrected_weight_decay: Decay by `lr**2 / max_lr_snapshot` in place of `lr`.
        max_lr_snapshot: The rate that timm's optimizer is made with. It is `lr`, if that is a
            number.
        maximize: Go up along the gradient.
        no_decay: Selects the leaves that do not decay.
        mapping: The model's mapping, as for `adafactor`. Only `caution` needs it.

    >>> opt = lion(1e-4, weight_decay=0.5)
    """
    return from_rule(
        "lion",
        _update,
        ["exp_avg"],
        no_decay=no_decay,
        whole_tensor=caution,
        mapping=mapping if caution else None,
        any_axis_order=True,
        lr=lr,
        betas=check_betas(betas),
        weight_decay=weight_decay,
        caution=caution,
        maximize=maximize,
        **correction_options(lr, corrected_weight_decay, max_lr_snapshot),
    )
