"""LAMB (You et al., 2020), as timm has it."""

import jax
import jax.numpy as jnp

from functrain._core.arithmetic import either, is_zero, one_minus_power, select
from functrain._core.norms import check_max_norm, tensor_norm
from functrain._core.types import Arrays, Scalar, ScalarOrSchedule, Selector
from functrain._mapping.entries import NameMapping
from functrain.optim._from_rule import from_rule
from functrain.optim._rules.common import adam_moments, check_betas, check_eps
from functrain.optim._rules.timm_options import cautious, correction_options, decay_share
from functrain.optim.stages.optimizer import Optimizer
from functrain.optim.stages.rule import Options, Updated


def _precompute(options: Options, steps: jax.Array) -> dict[str, Scalar]:
    if not options.bias_correction:
        return {"mean_correction": 1.0, "root_correction": 1.0}
    first, second = (one_minus_power(beta, steps) for beta in options.betas)
    return {"mean_correction": first, "root_correction": jnp.sqrt(second)}


def _update(
    param: jax.Array, grad: jax.Array, state: Arrays, options: Options, step: jax.Array
) -> Updated:
    if options.max_grad_norm is not None:
        grad = grad / jnp.maximum(options.grad_norm / options.max_grad_norm, 1)
    moments = adam_moments(grad, state, options)
    if not options.grad_averaging:
        moments["exp_avg"] = options.betas[0] * state["exp_avg"] + grad
    root = jnp.sqrt(moments["exp_avg_sq"]) / options.root_correction
    direction = moments["exp_avg"] / options.mean_correction / (root + options.eps)
    if options.caution:
        direction = cautious(direction, grad)
    if not is_zero(options.weight_decay):
        if options.decoupled_decay:
            param = param - decay_share(options) * param
        else:
            direction = direction + options.weight_decay * param
    adapts = either(options.always_adapt, options.weight_decay != 0)
    trust = select(adapts, _trust_ratio(param, direction, options), 1.0)
    return param - options.lr * (trust * direction), moments


def _trust_ratio(param: jax.Array, direction: jax.Array, options: Options) -> jax.Array:
    size, length = tensor_norm(param), tensor_norm(direction)
    ratio = jnp.where((size > 0) & (length > 0), size / length, 1)
    return jnp.minimum(ratio, 1) if options.trust_clip else ratio


def lamb(
    lr: ScalarOrSchedule = 1e-3,
    *,
    bias_correction: bool = True,
    betas: tuple[ScalarOrSchedule, Scalar] = (0.9, 0.999),
    eps: Scalar = 1e-6,
    weight_decay: ScalarOrSchedule = 0.01,
    grad_averaging: bool = True,
    max_grad_norm: Scalar | None = 1.0,
    trust_clip: bool = False,
    always_adapt: bool = False,
    caution: bool = False,
    decoupled_decay: bool = False,
    corrected_weight_decay: bool = False,
    max_lr_snapshot: Scalar | None = None,
    no_decay: Selector | None = None,
    mapping: NameMapping | None = None,
) -> Optimizer:
    """timm's `Lamb`: `p -= lr * norm(p) / norm(u) * u`, with Adam's step plus the decay as `u`.

    As in timm, all leaves share one step count, and the gradients are clipped by one norm, which
    also covers the other groups of `optim.groups` that have this rule.

    Args:
        lr: The learning rate, or a schedule of it.
        bias_correction: Whether the two moments have Adam's bias corrections.
        betas: The rates of the moving averages of `g` and `g**2`. The first may be a schedule.
        eps: Added to the denominator.
        weight_decay: `u` gains this times `p`. It may be a schedule.
        grad_averaging: Whether `g` enters its average times `1 - betas[0]`, or whole.
        max_grad_norm: The 2-norm that all gradients together are clipped to, or `None`.
        trust_clip: Keep the trust ratio, `norm(p) / norm(u)`, at 1 or below.
        always_adapt: Use the trust ratio for leaves without decay too.
        caution: Move only the elements whose step has the sign of `g`, and move those further.
        decoupled_decay: Shrink `p` by `lr * weight_decay` first, and leave the decay out of `u`.
        corrected_weight_decay: In that decay, use `lr**2 / max_lr_snapshot` in place of `lr`.
        max_lr_snapshot: As for `lion`.
        no_decay: Selects the leaves that do not decay.
        mapping: The model's mapping, as for `adafactor`. Each of torch's tensors then has its own
            trust ratio.

    >>> opt = lamb(5e-3, weight_decay=0.02, no_decay="*.bias")
    """
    if max_grad_norm is not None:
        max_grad_norm = check_max_norm("max_grad_norm", max_grad_norm)
    return from_rule(
        "lamb",
        _update,
        ["exp_avg", "exp_avg_sq"],
        no_decay=no_decay,
        precompute=_precompute,
        whole_tensor=True,
        mapping=mapping,
        any_axis_order=True,
        needs_grad_norm=max_grad_norm is not None,
        shared_step=True,
        lr=lr,
        bias_correction=bias_correction,
        betas=check_betas(betas),
        eps=check_eps(eps),
        weight_decay=weight_decay,
        grad_averaging=grad_averaging,
        max_grad_norm=max_grad_norm,
        trust_clip=trust_clip,
        always_adapt=always_adapt,
        caution=caution,
        decoupled_decay=decoupled_decay,
        **correction_options(lr, corrected_weight_decay, max_lr_snapshot),
    )
