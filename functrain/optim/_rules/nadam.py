"""NAdam (Dozat, 2016)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from functrain._core import checks
from functrain._core.numerics import log, one_minus_power
from functrain._core.stored_types import stored_as
from functrain._core.types import Arrays, PyTree, Scalar, ScalarOrSchedule, Selector
from functrain.optim._driver import Driver
from functrain.optim._optimizer import Optimizer, as_optimizer
from functrain.optim._rule import Leaf, Options, Slot
from functrain.optim._rules.adam import AdamFamily


@stored_as("NAdamState")
class NAdamState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    step: jax.Array
    exp_avg: PyTree
    exp_avg_sq: PyTree
    mu_product: PyTree


class _NAdam(AdamFamily):
    state_type = NAdamState

    def slots(self, name: str, shape: tuple[int, ...]) -> dict[str, Slot]:
        return {**super().slots(name, shape), "mu_product": Slot(1.0, shape=())}

    def factors(self, o: Options, t: jax.Array) -> dict[str, Scalar]:
        def momentum(step: jax.Array) -> Scalar:
            mu: Scalar = o.betas[0] * (1 - 0.5 * jnp.exp(step * (o.momentum_decay * log(0.96))))
            return mu

        rms_gain = 1 / jnp.sqrt(one_minus_power(o.betas[1], t))
        return {"mu": momentum(t), "next_mu": momentum(t + 1), "rms_gain": rms_gain}

    def update(self, leaf: Leaf, o: Options) -> tuple[jax.Array, Arrays]:
        state, product = self.moments(leaf, o), leaf.state["mu_product"] * o.mu
        now = o.lr * (1 - o.mu) / (1 - product) * leaf.grad
        ahead = o.lr * o.next_mu / (1 - product * o.next_mu) * state["exp_avg"]
        denominator = jnp.sqrt(state["exp_avg_sq"]) * o.rms_gain + o.eps
        return leaf.param - (now + ahead) / denominator, {**state, "mu_product": product}


def nadam(
    lr: ScalarOrSchedule = 2e-3,
    *,
    betas: tuple[ScalarOrSchedule, Scalar] = (0.9, 0.999),
    eps: Scalar = 1e-8,
    weight_decay: ScalarOrSchedule = 0.0,
    momentum_decay: Scalar = 4e-3,
    decoupled_weight_decay: bool = False,
    maximize: bool = False,
    no_decay: Selector | None = None,
) -> Optimizer:
    """`torch.optim.NAdam`: `adam` with Nesterov's look-ahead and a momentum that warms up.

    With `mu(t) = b1 * (1 - 0.96**(t * momentum_decay) / 2)` and `P(t)` the product of `mu` up to
    `t`, the numerator is `mu(t + 1) * m / (1 - P(t + 1)) + (1 - mu(t)) * g / (1 - P(t))`.

    >>> opt = nadam(2e-3, weight_decay=0.01, decoupled_weight_decay=True)
    """
    rule = _NAdam(
        "nadam",
        lr=lr,
        betas=betas,
        eps=eps,
        weight_decay=weight_decay,
        momentum_decay=checks.number("momentum_decay", momentum_decay, at_least=0),
        decoupled_weight_decay=decoupled_weight_decay,
        maximize=maximize,
    )
    return as_optimizer(Driver(rule, no_decay))
