"""The AdamW of transformers 4."""

from typing import Literal

import jax
import jax.numpy as jnp

from functrain._core.numerics import is_zero, one_minus_power
from functrain._core.types import Arrays, Scalar, ScalarOrSchedule, Selector
from functrain.optim._driver import Driver
from functrain.optim._optimizer import Optimizer, as_optimizer
from functrain.optim._rule import Leaf, Options
from functrain.optim._rules.adam import AdamFamily


class _HFAdamW(AdamFamily):
    torch_flags = ()
    torch_step = "int"

    @property
    def decay(self) -> Literal["own"]:
        return "own"

    def factors(self, o: Options, t: jax.Array) -> dict[str, Scalar]:
        if not o.correct_bias:
            return {"step_size": o.lr}
        first, second = (one_minus_power(beta, t) for beta in o.betas)
        return {"step_size": o.lr * jnp.sqrt(second) / first}

    def update(self, leaf: Leaf, o: Options) -> tuple[jax.Array, Arrays]:
        state = self.moments(leaf, o)
        denominator = jnp.sqrt(state["exp_avg_sq"]) + o.eps
        param = leaf.param - o.step_size * state["exp_avg"] / denominator
        return param if is_zero(o.weight_decay) else param - o.lr * o.weight_decay * param, state


def hf_adamw(
    lr: ScalarOrSchedule = 1e-3,
    *,
    betas: tuple[ScalarOrSchedule, Scalar] = (0.9, 0.999),
    eps: Scalar = 1e-6,
    weight_decay: ScalarOrSchedule = 0.0,
    correct_bias: bool = True,
    no_decay: Selector | None = None,
) -> Optimizer:
    """transformers 4's `AdamW`: `p -= lr * sqrt(1 - b2**t) / (1 - b1**t) * m / (sqrt(v) + eps)`.

    Unlike in `adamw`, `eps` meets the uncorrected `v`, and the decay `p -= lr * weight_decay * p`
    comes after the update.

    >>> opt = hf_adamw(2e-5, eps=1e-8)
    """
    rule = _HFAdamW(
        "hf_adamw",
        lr=lr,
        betas=betas,
        eps=eps,
        weight_decay=weight_decay,
        correct_bias=correct_bias,
    )
    return as_optimizer(Driver(rule, no_decay))
