"""Adamax (Kingma and Ba, 2015)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from functrain._core.numerics import lerp, one_minus_power
from functrain._core.stored_types import stored_as
from functrain._core.types import Arrays, PyTree, Scalar, ScalarOrSchedule, Selector
from functrain.optim._driver import Driver
from functrain.optim._optimizer import Optimizer, as_optimizer
from functrain.optim._rule import Leaf, Options, Rule, Slot


@stored_as("AdamaxState")
class AdamaxState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    step: jax.Array
    exp_avg: PyTree
    exp_inf: PyTree


class _Adamax(Rule):
    state_type = AdamaxState

    def slots(self, name: str, shape: tuple[int, ...]) -> dict[str, Slot]:
        return {"exp_avg": Slot(), "exp_inf": Slot()}

    def factors(self, o: Options, t: jax.Array) -> dict[str, Scalar]:
        return {"step_size": o.lr / one_minus_power(o.betas[0], t)}

    def update(self, leaf: Leaf, o: Options) -> tuple[jax.Array, Arrays]:
        mean = lerp(leaf.state["exp_avg"], leaf.grad, 1 - o.betas[0])
        peak = jnp.maximum(o.betas[1] * leaf.state["exp_inf"], jnp.abs(leaf.grad) + o.eps)
        return leaf.param - o.step_size * mean / peak, {"exp_avg": mean, "exp_inf": peak}


def adamax(
    lr: ScalarOrSchedule = 2e-3,
    *,
    betas: tuple[ScalarOrSchedule, Scalar] = (0.9, 0.999),
    eps: Scalar = 1e-8,
    weight_decay: ScalarOrSchedule = 0.0,
    maximize: bool = False,
    no_decay: Selector | None = None,
) -> Optimizer:
    """`torch.optim.Adamax`: `u = max(b2 * u, abs(g) + eps)`, then `p -= lr * m / (1 - b1**t) / u`.

    >>> opt = adamax(2e-3)
    """
    rule = _Adamax(
        "adamax", lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, maximize=maximize
    )
    return as_optimizer(Driver(rule, no_decay))
