"""LARS (You et al., 2017) and its clipped form LARC, as timm has them."""

import jax
import jax.numpy as jnp

from functrain._core import checks
from functrain._core.arithmetic import either, select
from functrain._core.norms import tensor_norm
from functrain._core.types import Arrays, Scalar, ScalarOrSchedule, Selector
from functrain._mapping.entries import NameMapping
from functrain.optim._from_rule import from_rule
from functrain.optim._rules.common import check_momentum, has_momentum
from functrain.optim._rules.sgd import check_dampening, dampened_gain, momentum_step
from functrain.optim.stages.optimizer import Optimizer
from functrain.optim.stages.rule import Options, Slot, Updated


def _update(
    param: jax.Array, grad: jax.Array, state: Arrays, options: Options, step: jax.Array
) -> Updated:
    adapted = (grad + options.weight_decay * param) * _trust_ratio(param, grad, options)
    adapts = either(options.always_adapt, options.weight_decay != 0)
    return momentum_step(param, select(adapts, adapted, grad), state, options)


def _trust_ratio(param: jax.Array, grad: jax.Array, options: Options) -> jax.Array:
    size, length = tensor_norm(param), tensor_norm(grad)
    ratio = options.trust_coeff * size / (length + size * options.weight_decay + options.eps)
    ratio = jnp.where((size > 0) & (length > 0), ratio, 1)
    return jnp.minimum(ratio / options.lr, 1) if options.trust_clip else ratio


def lars(
    lr: ScalarOrSchedule = 1.0,
    *,
    momentum: ScalarOrSchedule = 0.0,
    dampening: Scalar = 0.0,
    weight_decay: ScalarOrSchedule = 0.0,
    nesterov: bool = False,
    trust_coeff: Scalar = 0.001,
    eps: Scalar = 1e-8,
    trust_clip: bool = False,
    always_adapt: bool = False,
    no_decay: Selector | None = None,
    mapping: NameMapping | None = None,
) -> Optimizer:
    """timm's `Lars`: `sgd` on `(g + weight_decay * p) * ratio`.

    The trust ratio is `trust_coeff * norm(p) / (norm(g) + weight_decay * norm(p) + eps)`.

    Args:
        lr: The learning rate, or a schedule of it.
        momentum: How much of the buffer stays from one step to the next. It may be a schedule.
        dampening: The share of the gradient that does not go into the buffer.
        weight_decay: `g` gains this times `p`. It may be a schedule.
        nesterov: Step along the gradient plus `momentum` times the buffer.
        trust_coeff: The factor of the trust ratio.
        eps: Added to the ratio's denominator.
        trust_clip: Use `min(ratio / lr, 1)` in place of the ratio, as LARC does.
        always_adapt: Use the trust ratio for leaves without decay too.
        no_decay: Selects the leaves that do not decay.
        mapping: The model's mapping, as for `adafactor`. Each of torch's tensors then has its own
            trust ratio.

    >>> opt = lars(4.8, momentum=0.9, weight_decay=1e-6, no_decay="*.bias")
    """
    return from_rule(
        "lars",
        _update,
        {"momentum_buffer": Slot() if has_momentum(lr, momentum) else None},
        no_decay=no_decay,
        precompute=dampened_gain,
        whole_tensor=True,
        mapping=mapping,
        any_axis_order=True,
        lr=lr,
        momentum=check_momentum(momentum),
        dampening=check_dampening(lr, momentum, dampening, nesterov),
        weight_decay=weight_decay,
        nesterov=nesterov,
        trust_coeff=checks.number("trust_coeff", trust_coeff),
        eps=checks.number("eps", eps),
        trust_clip=trust_clip,
        always_adapt=always_adapt,
    )
