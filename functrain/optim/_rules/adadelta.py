"""Adadelta (Zeiler, 2012)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from functrain._core import checks
from functrain._core.stored_types import stored_as
from functrain._core.types import Arrays, PyTree, Scalar, ScalarOrSchedule, Selector
from functrain.optim._driver import Driver
from functrain.optim._optimizer import Optimizer, as_optimizer
from functrain.optim._rule import Leaf, Options, Rule, Slot


@stored_as("AdadeltaState")
class AdadeltaState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    step: jax.Array
    square_avg: PyTree
    acc_delta: PyTree


class _Adadelta(Rule):
    state_type = AdadeltaState

    def slots(self, name: str, shape: tuple[int, ...]) -> dict[str, Slot]:
        return {"square_avg": Slot(), "acc_delta": Slot()}

    def update(self, leaf: Leaf, o: Options) -> tuple[jax.Array, Arrays]:
        squares = o.rho * leaf.state["square_avg"] + (1 - o.rho) * leaf.grad * leaf.grad
        delta = jnp.sqrt(leaf.state["acc_delta"] + o.eps) / jnp.sqrt(squares + o.eps) * leaf.grad
        deltas = o.rho * leaf.state["acc_delta"] + (1 - o.rho) * delta * delta
        return leaf.param - o.lr * delta, {"square_avg": squares, "acc_delta": deltas}


def adadelta(
    lr: ScalarOrSchedule = 1.0,
    *,
    rho: Scalar = 0.9,
    eps: Scalar = 1e-6,
    weight_decay: ScalarOrSchedule = 0.0,
    maximize: bool = False,
    no_decay: Selector | None = None,
) -> Optimizer:
    """`torch.optim.Adadelta`: `d = g * sqrt(u + eps) / sqrt(v + eps)`, then `p -= lr * d`.

    `v` and `u` are moving averages, at the rate `rho`, of `g**2` and of the earlier `d**2`.

    >>> opt = adadelta(rho=0.95)
    """
    rho = checks.number("rho", rho, at_least=0, at_most=1)
    rule = _Adadelta(
        "adadelta", lr=lr, rho=rho, eps=eps, weight_decay=weight_decay, maximize=maximize
    )
    return as_optimizer(Driver(rule, no_decay))
