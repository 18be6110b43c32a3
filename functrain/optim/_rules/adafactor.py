"""Adafactor (Shazeer and Stern, 2018), as torch has it."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

from functrain._core import checks
from functrain._core.layers import torch_axes
from functrain._core.numerics import lerp
from functrain._core.stored_types import stored_as
from functrain._core.types import Arrays, PyTree, Scalar, ScalarOrSchedule, Selector
from functrain.optim._driver import Driver
from functrain.optim._optimizer import Optimizer, as_optimizer
from functrain.optim._rule import Leaf, Options, Rule, Slot, pair


@stored_as("AdafactorState")
class AdafactorState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    step: jax.Array
    row_var: PyTree
    col_var: PyTree
    variance: PyTree


class _Adafactor(Rule):
    state_type = AdafactorState
    needs_whole_leaf = True
    torch_flags = ("foreach",)

    @property
    def decay(self) -> Literal["own"]:
        return "own"

    def slots(self, name: str, shape: tuple[int, ...]) -> dict[str, Slot]:
        return {
            field: Slot(shape=tuple(1 if i == axis else size for i, size in enumerate(shape)))
            for field, axis in _averaged_axes(name, shape).items()
        } or {"variance": Slot()}

    def factors(self, o: Options, t: jax.Array) -> dict[str, Scalar]:
        return {"blend": t**o.beta2_decay, "relative_step": jnp.minimum(o.lr, 1 / jnp.sqrt(t))}

    def update(self, leaf: Leaf, o: Options) -> tuple[jax.Array, Arrays]:
        tiny = float(jnp.finfo(leaf.param.dtype).eps) if o.eps[0] is None else o.eps[0]
        squares, axes = leaf.grad * leaf.grad, _averaged_axes(leaf.name, leaf.grad.shape)
        means = {field: squares.mean(axis, keepdims=True) for field, axis in axes.items()}
        state = {f: lerp(old, means.get(f, squares), o.blend) for f, old in leaf.state.items()}
        if axes:
            overall = state["row_var"].mean(axes["col_var"], keepdims=True)
            variance = state["row_var"] * state["col_var"] / jnp.maximum(overall, tiny)
        else:
            variance = state["variance"]
        direction = leaf.grad / jnp.maximum(jnp.sqrt(variance), tiny)
        size = jnp.maximum(o.eps[1], _rms(leaf.param)) * o.relative_step
        return leaf.param * o.shrink - size / jnp.maximum(
            1, _rms(direction) / o.d
        ) * direction, state


def _averaged_axes(name: str, shape: tuple[int, ...]) -> dict[str, int]:
    """torch factors a weight's last two axes; this finds them in the leaf's own layout."""
    axes = torch_axes(name, shape)
    return {"row_var": axes[-1], "col_var": axes[-2]} if len(axes) > 1 else {}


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
) -> Optimizer:
    """`torch.optim.Adafactor`: `p -= max(eps[1], rms(p)) * min(lr, 1 / sqrt(t)) * u`.

    `u` is `g / sqrt(v)`, scaled down to an rms of at most `d`. For a leaf with two axes or more,
    `v` is rebuilt from the row and column averages of `g**2` over the axes that are torch's last
    two, also in a flax `kernel`. `eps[0]` bounds `sqrt(v)` from below; `None` is the machine
    epsilon of float32, or of float64 for such a leaf.

    >>> opt = adafactor(0.01, weight_decay=0.1)
    """
    tiny, least_size = pair("eps", eps)
    rule = _Adafactor(
        "adafactor",
        lr=lr,
        beta2_decay=checks.number("beta2_decay", beta2_decay, at_most=0),
        d=checks.number("d", d, at_least=1),
        weight_decay=weight_decay,
        maximize=maximize,
    )
    rule.options["eps"] = (  # a pair, so it goes past the shared check
        None if tiny is None else checks.number("eps[0]", tiny, at_least=0),
        checks.number("eps[1]", least_size, at_least=0),
    )
    return as_optimizer(Driver(rule, no_decay))
