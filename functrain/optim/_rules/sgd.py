"""Stochastic gradient descent, with momentum."""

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


@stored_as("SGDState")
class SGDState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    step: jax.Array
    momentum_buffer: PyTree


class _SGD(Rule):
    state_type = SGDState
    torch_flags = ("foreach", "differentiable", "fused")
    torch_step = None

    def slots(self, name: str, shape: tuple[int, ...]) -> dict[str, Slot]:
        return {} if is_zero(self.options["momentum"]) else {"momentum_buffer": Slot()}

    def factors(self, o: Options, t: jax.Array) -> dict[str, Scalar]:
        if is_zero(o.dampening):
            return {"gain": 1.0}
        # torch dampens neither a leaf's first gradient nor one without momentum.
        return {"gain": jnp.where((t == 1) | (o.momentum == 0), 1, 1 - o.dampening)}

    def update(self, leaf: Leaf, o: Options) -> tuple[jax.Array, Arrays]:
        if not leaf.state:
            return leaf.param - o.lr * leaf.grad, {}
        buffer = o.momentum * leaf.state["momentum_buffer"] + o.gain * leaf.grad
        direction = leaf.grad + o.momentum * buffer if o.nesterov else buffer
        return leaf.param - o.lr * direction, {"momentum_buffer": buffer}


def sgd(
    lr: ScalarOrSchedule = 1e-3,
    *,
    momentum: ScalarOrSchedule = 0.0,
    dampening: Scalar = 0.0,
    weight_decay: ScalarOrSchedule = 0.0,
    nesterov: bool = False,
    maximize: bool = False,
    no_decay: Selector | None = None,
) -> Optimizer:
    """`torch.optim.SGD`: `b = momentum * b + (1 - dampening) * g`, then `p -= lr * b`.

    `b` starts as the first gradient, and `g` includes `weight_decay * p` for every leaf outside
    the selector `no_decay`. With `nesterov` the direction is `g + momentum * b`.

    >>> opt = sgd(0.1, momentum=0.9, weight_decay=1e-4, no_decay="*.bias")
    """
    dampening = checks.number("dampening", dampening)
    rule = _SGD(
        "sgd",
        lr=lr,
        momentum=momentum,
        dampening=dampening,
        weight_decay=weight_decay,
        nesterov=nesterov,
        maximize=maximize,
    )
    dampens = isinstance(dampening, float) and dampening != 0
    if nesterov and (is_zero(rule.options["momentum"]) or dampens):
        raise ValueError(
            "nesterov needs a momentum above 0 and no dampening, "
            f"got momentum={momentum} and dampening={dampening}"
        )
    return as_optimizer(Driver(rule, no_decay))
