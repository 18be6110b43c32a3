"""Adagrad (Duchi et al., 2011)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from functrain._core import checks
from functrain._core.numerics import is_zero
from functrain._core.stored_types import stored_as
from functrain._core.types import Arrays, PyTree, Scalar, ScalarOrSchedule, Selector
from functrain.optim._driver import Driver
from functrain.optim._optimizer import Optimizer, as_optimizer
from functrain.optim._rule import Leaf, Options, Rule, Slot


@stored_as("AdagradState")
class AdagradState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    step: jax.Array
    sum: PyTree


class _Adagrad(Rule):
    state_type = AdagradState
    torch_flags = ("foreach", "differentiable", "fused")
    torch_state_is_eager = True

    def slots(self, name: str, shape: tuple[int, ...]) -> dict[str, Slot]:
        return {"sum": Slot(self.options["initial_accumulator_value"])}

    def factors(self, o: Options, t: jax.Array) -> dict[str, Scalar]:
        return {"step_size": o.lr if is_zero(o.lr_decay) else o.lr / (1 + (t - 1) * o.lr_decay)}

    def update(self, leaf: Leaf, o: Options) -> tuple[jax.Array, Arrays]:
        total = leaf.state["sum"] + leaf.grad * leaf.grad
        return leaf.param - o.step_size * leaf.grad / (jnp.sqrt(total) + o.eps), {"sum": total}


def adagrad(
    lr: ScalarOrSchedule = 1e-2,
    *,
    lr_decay: Scalar = 0.0,
    weight_decay: ScalarOrSchedule = 0.0,
    initial_accumulator_value: Scalar = 0.0,
    eps: Scalar = 1e-10,
    maximize: bool = False,
    no_decay: Selector | None = None,
) -> Optimizer:
    """`torch.optim.Adagrad`: `p -= lr / (1 + (t - 1) * lr_decay) * g / (sqrt(s) + eps)`.

    `s` is `initial_accumulator_value` plus the sum of `g**2` so far.

    >>> opt = adagrad(0.1, initial_accumulator_value=0.1)
    """
    start = checks.number("initial_accumulator_value", initial_accumulator_value, at_least=0)
    rule = _Adagrad(
        "adagrad",
        lr=lr,
        lr_decay=checks.number("lr_decay", lr_decay, at_least=0),
        weight_decay=weight_decay,
        initial_accumulator_value=start,
        eps=eps,
        maximize=maximize,
    )
    return as_optimizer(Driver(rule, no_decay))
