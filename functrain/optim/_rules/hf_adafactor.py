"""Adafactor (Shazeer and Stern, 2018), as transformers has it."""

import math

import jax
import jax.numpy as jnp

from functrain._core import checks, elementary
from functrain._core.arithmetic import is_zero
from functrain._core.norms import tensor_norm
from functrain._core.types import Arrays, Scalar, ScalarOrSchedule, Selector, Shape
from functrain._mapping.entries import NameMapping
from functrain.optim._from_rule import from_rule
from functrain.optim._rules.adafactor import is_factored, unfactored_shape
from functrain.optim._rules.common import check_pair
from functrain.optim.stages.optimizer import Optimizer
from functrain.optim.stages.rule import Options, Slot, Updated


def _rows(name: str, shape: Shape) -> Shape | None:
    return shape[:-1] if is_factored(name, shape) else None


def _columns(name: str, shape: Shape) -> Shape | None:
    return (*shape[:-2], shape[-1]) if is_factored(name, shape) else None


def _precompute(options: Options, steps: jax.Array) -> dict[str, Scalar]:
    rate = options.lr
    if options.relative_step:
        rate = jnp.minimum(1e-6 * steps if options.warmup_init else 1e-2, 1 / jnp.sqrt(steps))
    return {"rate": rate, "blend": elementary.power(steps, options.decay_rate)}


def _update(
    param: jax.Array, grad: jax.Array, state: Arrays, options: Options, step: jax.Array
) -> Updated:
    def averaged(field: str, value: jax.Array) -> jax.Array:
        average: jax.Array = (1 - options.blend) * state[field] + options.blend * value
        return average

    new_state = {"RMS": _rms(param)}
    squares = grad * grad + options.eps[0]
    if "exp_avg_sq" in state:
        new_state["exp_avg_sq"] = averaged("exp_avg_sq", squares)
        direction = grad / jnp.sqrt(new_state["exp_avg_sq"])
    else:
        rows = averaged("exp_avg_sq_row", _mean(squares, -1, options.axes))
        columns = averaged("exp_avg_sq_col", _mean(squares, -2, options.axes))
        new_state |= {"exp_avg_sq_row": rows, "exp_avg_sq_col": columns}
        row_factors = _spread(1 / jnp.sqrt(rows / rows.mean(-1, keepdims=True)), -1, options.axes)
        direction = row_factors * _spread(1 / jnp.sqrt(columns), -2, options.axes) * grad

    rate = options.rate
    if options.scale_parameter:
        rate = jnp.fmax(options.eps[1], new_state["RMS"]) * rate
    change = direction / jnp.maximum(_rms(direction) / options.clip_threshold, 1) * rate
    if options.beta1 is not None:
        change = options.beta1 * state["exp_avg"] + (1 - options.beta1) * change
        new_state["exp_avg"] = change
    if not is_zero(options.weight_decay):
        param = param - options.weight_decay * rate * param
    return param - change, new_state


def _mean(x: jax.Array, axis: int, axes: Shape) -> jax.Array:
    """The mean over torch's `axis`, with the other axes in torch's order."""
    return x.mean(axes[axis], keepdims=True).transpose(axes).squeeze(axis)


def _spread(mean: jax.Array, axis: int, axes: Shape) -> jax.Array:
    """What has the shape of `_mean`'s result, in one that broadcasts against the weight."""
    return jnp.moveaxis(jnp.expand_dims(mean, axis), tuple(range(len(axes))), axes)


def _rms(x: jax.Array) -> jax.Array:
    return tensor_norm(x) / math.sqrt(x.size)


def hf_adafactor(
    lr: ScalarOrSchedule | None = None,
    *,
    eps: tuple[Scalar, Scalar] = (1e-30, 1e-3),
    clip_threshold: Scalar = 1.0,
    decay_rate: Scalar = -0.8,
    beta1: Scalar | None = None,
    weight_decay: ScalarOrSchedule = 0.0,
    scale_parameter: bool = True,
    relative_step: bool = True,
    warmup_init: bool = False,
    no_decay: Selector | None = None,
    mapping: NameMapping | None = None,
) -> Optimizer:
    """transformers' `Adafactor`: `p -= rate * u`, where `u` is `g / sqrt(v)`, clipped by its rms.

    `v` is factored as in `adafactor`. `Trainer`'s `optim="adafactor"` is this rule with a rate,
    and with `scale_parameter` and `relative_step` off.

    Args:
        lr: The learning rate, or a schedule of it. With `relative_step` it must be `None`.
        eps: What is added to `g**2`, and the least `rms(p)`.
        clip_threshold: The largest rms of `u`.
        decay_rate: `v` moves towards `g**2` by the share `t**decay_rate`.
        beta1: The rate of a moving average of the steps, or `None` to keep none.
        weight_decay: `p` first shrinks by the rate times this. It may be a schedule.
        scale_parameter: Multiply each tensor's rate by its `rms(p)`.
        relative_step: Use `min(0.01, 1 / sqrt(t))` as the rate.
        warmup_init: Use `1e-6 * t` in place of that 0.01.
        no_decay: Selects the leaves that do not decay.
        mapping: The model's mapping, as for `adafactor`.

    >>> opt = hf_adafactor(1e-3, scale_parameter=False, relative_step=False)
    """
    if relative_step and lr is not None:
        raise ValueError("relative_step sets the rate itself: with lr, pass relative_step=False")
    if not relative_step and lr is None:
        raise ValueError("relative_step=False needs an lr")
    if warmup_init and not relative_step:
        raise ValueError("warmup_init needs relative_step=True")
    least_square, least_size = check_pair("eps", eps)
    slots = {
        "exp_avg": None if beta1 is None else Slot(),
        "exp_avg_sq_row": Slot(shape=_rows),
        "exp_avg_sq_col": Slot(shape=_columns),
        "exp_avg_sq": Slot(shape=unfactored_shape),
        "RMS": Slot(shape=()),
    }
    return from_rule(
        "hf_adafactor",
        _update,
        slots,
        no_decay=no_decay,
        precompute=_precompute,
        whole_tensor=True,
        mapping=mapping,
        any_axis_order=True,
        lr=lr,
        eps=(checks.number("eps[0]", least_square), checks.number("eps[1]", least_size)),
        clip_threshold=checks.number("clip_threshold", clip_threshold, above=0, finite=False),
        decay_rate=checks.number("decay_rate", decay_rate, at_most=0),
        beta1=None if beta1 is None else checks.number("beta1", beta1),
        weight_decay=weight_decay,
        scale_parameter=scale_parameter,
        relative_step=relative_step,
        warmup_init=warmup_init,
    )
