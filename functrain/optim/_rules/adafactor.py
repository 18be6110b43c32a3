"""Adafactor (Shazeer and Stern, 2018), as torch has it."""

import jax
import jax.numpy as jnp

from functrain._core import checks, elementary
from functrain._core.arithmetic import lerp
from functrain._core.types import Arrays, Scalar, ScalarOrSchedule, Selector, Shape
from functrain._mapping.entries import NameMapping
from functrain.optim._from_rule import from_rule
from functrain.optim._rules.common import check_pair, descent, shrunk
from functrain.optim.stages.optimizer import Optimizer
from functrain.optim.stages.rule import Options, Slot, Updated


def is_factored(name: str, shape: Shape) -> bool:
    # equinox gives a convolution's bias an axis of size 1 for each axis of the window.
    is_padded_bias = name.rpartition(".")[2] == "bias" and set(shape[1:]) == {1}
    return len(shape) > 1 and not is_padded_bias


def _rows(name: str, shape: Shape) -> Shape | None:
    return (*shape[:-1], 1) if is_factored(name, shape) else None


def _columns(name: str, shape: Shape) -> Shape | None:
    return (*shape[:-2], 1, shape[-1]) if is_factored(name, shape) else None


def unfactored_shape(name: str, shape: Shape) -> Shape | None:
    return None if is_factored(name, shape) else shape


_SLOTS = {
    "row_var": Slot(shape=_rows),
    "col_var": Slot(shape=_columns),
    "variance": Slot(shape=unfactored_shape),
}


def _precompute(options: Options, steps: jax.Array) -> dict[str, Scalar]:
    return {
        "blend": elementary.power(steps, options.beta2_decay),
        "relative_step": jnp.minimum(options.lr, 1 / jnp.sqrt(steps)),
    }


def _update(
    param: jax.Array, grad: jax.Array, state: Arrays, options: Options, step: jax.Array
) -> Updated:
    least_root, least_size = options.eps
    if least_root is None:
        least_root = float(jnp.finfo(param.dtype).eps)
    grad = descent(grad, options)
    squares = grad * grad
    if "variance" in state:
        variance = lerp(state["variance"], squares, options.blend)
        state = {"variance": variance}
    else:
        down, across = options.axes[-2:]
        rows = lerp(state["row_var"], squares.mean(across, keepdims=True), options.blend)
        columns = lerp(state["col_var"], squares.mean(down, keepdims=True), options.blend)
        variance = rows * columns / jnp.maximum(rows.mean(down, keepdims=True), least_root)
        state = {"row_var": rows, "col_var": columns}
    # The bound is on the root: its square could be subnormal, and would be flushed to zero.
    direction = grad / jnp.maximum(jnp.sqrt(variance), least_root)
    # `fmax`, since torch passes over a NaN here, and loses only the row and column that hold it.
    size = jnp.fmax(least_size, _rms(param)) * options.relative_step
    clipping = jnp.fmax(1, _rms(direction) / options.d)
    return shrunk(param, options) - size / clipping * direction, state


def _rms(x: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.mean(x * x))


def adafactor(
    lr: ScalarOrSchedule = 1e-2,
    *,
    beta2_decay: Scalar = -0.8,
    eps: tuple[Scalar | None, Scalar] = (None, 1e-3),
    d: Scalar = 1.0,
    weight_decay: ScalarOrSchedule = 0.0,
    maximize: bool = False,
    no_decay: Selector | None = None,
    mapping: NameMapping | None = None,
) -> Optimizer:
    """`torch.optim.Adafactor`: `p -= max(eps[1], rms(p)) * min(lr, 1 / sqrt(t)) * u`.

    `u` is `g / sqrt(v)`, scaled down to an rms of at most `d`. For a leaf with two axes or more,
    `v` is rebuilt from the row and column averages of `g**2` over the axes that are torch's last
    two, also in a flax `kernel`.

    Args:
        lr: The learning rate, or a schedule of it.
        beta2_decay: `v` moves towards `g**2` by the share `t**beta2_decay`.
        eps: The least `sqrt(v)` and the least `rms(p)`. For the first, `None` is the machine
            epsilon of float32, or of float64 for such a leaf.
        d: The largest rms of `u`.
        weight_decay: `p` first shrinks by `lr` times this. It may be a schedule.
        maximize: Go up along the gradient.
        no_decay: Selects the leaves that do not decay.
        mapping: The model's mapping, as for `interop.export_weights`. With it, each of torch's
            tensors takes its own step, also where leaves are stacked, joined or split, or have an
            axis for the heads. Entries for other leaves are ignored.

    >>> opt = adafactor(0.01, weight_decay=0.1)
    """
    least_root, least_size = check_pair("eps", eps)
    if least_root is not None:
        least_root = checks.number("eps[0]", least_root, at_least=0)
    return from_rule(
        "adafactor",
        _update,
        _SLOTS,
        no_decay=no_decay,
        precompute=_precompute,
        whole_tensor=True,
        mapping=mapping,
        any_axis_order=True,
        lr=lr,
        beta2_decay=checks.number("beta2_decay", beta2_decay, at_most=0),
        d=checks.number("d", d, at_least=1, finite=False),
        weight_decay=weight_decay,
        maximize=maximize,
        eps=(least_root, checks.number("eps[1]", least_size, at_least=0)),
    )
