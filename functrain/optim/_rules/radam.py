"""RAdam (Liu et al., 2020)."""

import jax
import jax.numpy as jnp

from functrain._core.numerics import log, one_minus_power
from functrain._core.types import Arrays, Scalar, ScalarOrSchedule, Selector
from functrain.optim._driver import Driver
from functrain.optim._optimizer import Optimizer, as_optimizer
from functrain.optim._rule import Leaf, Options
from functrain.optim._rules.adam import AdamFamily


class _RAdam(AdamFamily):
    def factors(self, o: Options, t: jax.Array) -> dict[str, Scalar]:
        first, second = (one_minus_power(beta, t) for beta in o.betas)
        longest = 2 / (1 - o.betas[1]) - 1
        length = _average_length(o.betas[1], longest, t)
        adaptive = length > 5
        ratio = (length - 4) * (length - 2) * longest / ((longest - 4) * (longest - 2) * length)
        rectifier = jnp.sqrt(jnp.where(adaptive, ratio * second, 1))
        return {"adaptive": adaptive, "step_size": o.lr * rectifier / first}

    def update(self, leaf: Leaf, o: Options) -> tuple[jax.Array, Arrays]:
        state = self.moments(leaf, o)
        denominator = jnp.where(o.adaptive, jnp.sqrt(state["exp_avg_sq"]) + o.eps, 1)
        return leaf.param - o.step_size * state["exp_avg"] / denominator, state


def _average_length(beta: Scalar, longest: Scalar, t: jax.Array) -> jax.Array:
    """The paper's `rho_t = longest - 2 * t * beta**t / (1 - beta**t)`.

    Early on that is a small difference of large numbers, which in float32 takes the wrong branch.
    With `h = -log(beta) / 2` it equals `t + L(h) - t * L(t * h)`, which has no such difference.
    """
    half_log = -log(beta) / 2
    early = t + _langevin(half_log) - t * _langevin(t * half_log)
    return jnp.where(t * half_log < 1, early, longest - 2 * t / jnp.expm1(2 * t * half_log))


def _langevin(x: Scalar) -> Scalar:
    """`coth(x) - 1 / x` by Lambert's continued fraction, to float64's precision for `x` below 1."""
    tail: Scalar = 19.0
    for odd in range(17, 1, -2):
        tail = odd + x * x / tail
    return x / tail


def radam(
    lr: ScalarOrSchedule = 1e-3,
    *,
    betas: tuple[ScalarOrSchedule, Scalar] = (0.9, 0.999),
    eps: Scalar = 1e-8,
    weight_decay: ScalarOrSchedule = 0.0,
    decoupled_weight_decay: bool = False,
    maximize: bool = False,
    no_decay: Selector | None = None,
) -> Optimizer:
    """`torch.optim.RAdam`: `p -= lr * m / (1 - b1**t) * r * sqrt(1 - b2**t) / (sqrt(v) + eps)`.

    `r` corrects for the variance of `v`, and tends to 1. While `v` averages over no more than 5
    steps, the update is `lr * m / (1 - b1**t)` alone.

    >>> opt = radam(1e-3)
    """
    rule = _RAdam(
        "radam",
        lr=lr,
        betas=betas,
        eps=eps,
        weight_decay=weight_decay,
        decoupled_weight_decay=decoupled_weight_decay,
        maximize=maximize,
    )
    return as_optimizer(Driver(rule, no_decay))
