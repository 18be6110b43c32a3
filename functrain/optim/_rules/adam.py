"""Adam (Kingma and Ba, 2015), AMSGrad (Reddi et al., 2018) and AdamW (Loshchilov and Hutter)."""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from functrain._core.numerics import lerp, one_minus_power
from functrain._core.stored_types import stored_as
from functrain._core.types import Arrays, PyTree, Scalar, ScalarOrSchedule, Selector
from functrain.optim._driver import Driver
from functrain.optim._optimizer import Optimizer, as_optimizer
from functrain.optim._rule import Leaf, Options, Rule, Slot


@stored_as("AdamState")
class AdamState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    step: jax.Array
    exp_avg: PyTree
    exp_avg_sq: PyTree
    max_exp_avg_sq: PyTree


class AdamFamily(Rule):
    """A rule that keeps Adam's two moments."""

    state_type: ClassVar[type[Any]] = AdamState

    def slots(self, name: str, shape: tuple[int, ...]) -> dict[str, Slot]:
        largest = {"max_exp_avg_sq": Slot()} if self.options.get("amsgrad") else {}
        return {"exp_avg": Slot(), "exp_avg_sq": Slot(), **largest}

    @staticmethod
    def moments(leaf: Leaf, o: Options) -> Arrays:
        (beta1, beta2), grad = o.betas, leaf.grad
        return {
            "exp_avg": lerp(leaf.state["exp_avg"], grad, 1 - beta1),
            "exp_avg_sq": beta2 * leaf.state["exp_avg_sq"] + (1 - beta2) * grad * grad,
        }


class _Adam(AdamFamily):
    torch_flags = (*Rule.torch_flags, "fused")

    def factors(self, o: Options, t: jax.Array) -> dict[str, Scalar]:
        return {
            "step_size": o.lr / one_minus_power(o.betas[0], t),
            "rms_gain": 1 / jnp.sqrt(one_minus_power(o.betas[1], t)),
        }

    def update(self, leaf: Leaf, o: Options) -> tuple[jax.Array, Arrays]:
        state = self.moments(leaf, o)
        square = state["exp_avg_sq"]
        if o.amsgrad:
            square = state["max_exp_avg_sq"] = jnp.maximum(leaf.state["max_exp_avg_sq"], square)
        denominator = jnp.sqrt(square) * o.rms_gain + o.eps
        return leaf.param - o.step_size * state["exp_avg"] / denominator, state


def adam(
    lr: ScalarOrSchedule = 1e-3,
    *,
    betas: tuple[ScalarOrSchedule, Scalar] = (0.9, 0.999),
    eps: Scalar = 1e-8,
    weight_decay: ScalarOrSchedule = 0.0,
    amsgrad: bool = False,
    maximize: bool = False,
    decoupled_weight_decay: bool = False,
    no_decay: Selector | None = None,
) -> Optimizer:
    """`torch.optim.Adam`: `p -= lr * m / (1 - b1**t) / (sqrt(v / (1 - b2**t)) + eps)`.

    `m` and `v` are moving averages of `g` and `g**2`, and `g` includes `weight_decay * p` for
    every leaf outside the selector `no_decay`. `amsgrad` takes the largest `v` so far, before
    its bias correction.

    >>> opt = adam(3e-4, betas=(0.9, 0.95))
    """
    rule = _Adam(
        "adam",
        lr=lr,
        betas=betas,
        eps=eps,
        weight_decay=weight_decay,
        amsgrad=amsgrad,
        maximize=maximize,
        decoupled_weight_decay=decoupled_weight_decay,
    )
    return as_optimizer(Driver(rule, no_decay))


def adamw(
    lr: ScalarOrSchedule = 1e-3,
    *,
    betas: tuple[ScalarOrSchedule, Scalar] = (0.9, 0.999),
    eps: Scalar = 1e-8,
    weight_decay: ScalarOrSchedule = 1e-2,
    amsgrad: bool = False,
    maximize: bool = False,
    no_decay: Selector | None = None,
) -> Optimizer:
    """`torch.optim.AdamW`: `p *= 1 - lr * weight_decay`, then the step of `adam`.

    Leaves in the selector `no_decay` do not decay.

    >>> opt = adamw(3e-4, weight_decay=0.1, no_decay=["*.bias", "*.scale"])
    """
    rule = _Adam(
        "adamw",
        lr=lr,
        betas=betas,
        eps=eps,
        weight_decay=weight_decay,
        amsgrad=amsgrad,
        maximize=maximize,
        decoupled_weight_decay=True,
    )
    return as_optimizer(Driver(rule, no_decay))
