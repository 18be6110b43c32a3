"""Averaged SGD (Polyak and Juditsky, 1992)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from functrain._core import checks
from functrain._core.numerics import lerp
from functrain._core.stored_types import stored_as
from functrain._core.types import Arrays, PyTree, Scalar, ScalarOrSchedule, Selector
from functrain.optim._driver import Driver
from functrain.optim._optimizer import Optimizer, as_optimizer
from functrain.optim._rule import Leaf, Options, Rule, Slot


@stored_as("ASGDState")
class ASGDState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    step: jax.Array
    eta: PyTree
    mu: PyTree
    ax: PyTree


class _ASGD(Rule):
    state_type = ASGDState

    def slots(self, name: str, shape: tuple[int, ...]) -> dict[str, Slot]:
        return {"eta": Slot(shape=()), "mu": Slot(1.0, shape=()), "ax": Slot()}

    def factors(self, o: Options, t: jax.Array) -> dict[str, Scalar]:
        return {
            "first": t == 1,
            "next_eta": o.lr / (1 + o.lambd * o.lr * t) ** o.alpha,
            "next_mu": 1 / jnp.maximum(t - o.t0, 1),
        }

    def update(self, leaf: Leaf, o: Options) -> tuple[jax.Array, Arrays]:
        eta = jnp.where(o.first, o.lr, leaf.state["eta"])
        param = leaf.param * (1 - o.lambd * eta) - eta * leaf.grad
        average = lerp(leaf.state["ax"], param, leaf.state["mu"])
        return param, {"eta": o.next_eta, "mu": o.next_mu, "ax": average}


def asgd(
    lr: ScalarOrSchedule = 1e-2,
    *,
    lambd: Scalar = 1e-4,
    alpha: Scalar = 0.75,
    t0: Scalar = 1e6,
    weight_decay: ScalarOrSchedule = 0.0,
    maximize: bool = False,
    no_decay: Selector | None = None,
) -> Optimizer:
    """`torch.optim.ASGD`: `p = p * (1 - lambd * eta) - eta * g`.

    Each update sets the next one's `eta` to `lr / (1 + lambd * lr * t)**alpha`, so a schedule
    acts one step late, as in torch. `state.ax` holds the average of the weights from step `t0` on.

    >>> opt = asgd(0.01, t0=1000)
    """
    rule = _ASGD(
        "asgd",
        lr=lr,
        lambd=checks.number("lambd", lambd),
        alpha=checks.number("alpha", alpha),
        t0=checks.number("t0", t0, finite=False),
        weight_decay=weight_decay,
        maximize=maximize,
    )
    return as_optimizer(Driver(rule, no_decay))
