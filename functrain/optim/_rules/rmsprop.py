"""RMSprop (Tieleman and Hinton, 2012), and its centred form (Graves, 2013)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from functrain._core import checks
from functrain._core.numerics import is_zero, lerp
from functrain._core.stored_types import stored_as
from functrain._core.types import Arrays, PyTree, Scalar, ScalarOrSchedule, Selector
from functrain.optim._driver import Driver
from functrain.optim._optimizer import Optimizer, as_optimizer
from functrain.optim._rule import Leaf, Options, Rule, Slot


@stored_as("RMSpropState")
class RMSpropState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    step: jax.Array
    square_avg: PyTree
    grad_avg: PyTree
    momentum_buffer: PyTree


class _RMSprop(Rule):
    state_type = RMSpropState

    def slots(self, name: str, shape: tuple[int, ...]) -> dict[str, Slot]:
        centred = {"grad_avg": Slot()} if self.options["centered"] else {}
        momentum = {} if is_zero(self.options["momentum"]) else {"momentum_buffer": Slot()}
        return {"square_avg": Slot(), **centred, **momentum}

    def update(self, leaf: Leaf, o: Options) -> tuple[jax.Array, Arrays]:
        variance = o.alpha * leaf.state["square_avg"] + (1 - o.alpha) * leaf.grad * leaf.grad
        state = {"square_avg": variance}
        if o.centered:
            mean = state["grad_avg"] = lerp(leaf.state["grad_avg"], leaf.grad, 1 - o.alpha)
            variance = variance - mean * mean
        step = leaf.grad / (jnp.sqrt(variance) + o.eps)
        if "momentum_buffer" in leaf.state:
            step = state["momentum_buffer"] = o.momentum * leaf.state["momentum_buffer"] + step
        return leaf.param - o.lr * step, state


def rmsprop(
    lr: ScalarOrSchedule = 1e-2,
    *,
    alpha: Scalar = 0.99,
    eps: Scalar = 1e-8,
    weight_decay: ScalarOrSchedule = 0.0,
    momentum: ScalarOrSchedule = 0.0,
    centered: bool = False,
    maximize: bool = False,
    no_decay: Selector | None = None,
) -> Optimizer:
    """`torch.optim.RMSprop`: `b = momentum * b + g / (sqrt(v) + eps)`, then `p -= lr * b`.

    `v` is the moving average of `g**2` at the rate `alpha`; `centered` takes off the square of
    that of `g`.

    >>> opt = rmsprop(0.01, momentum=0.9)
    """
    rule = _RMSprop(
        "rmsprop",
        lr=lr,
        alpha=checks.number("alpha", alpha, at_least=0),
        eps=eps,
        weight_decay=weight_decay,
        momentum=momentum,
        centered=centered,
        maximize=maximize,
    )
    return as_optimizer(Driver(rule, no_decay))
