"""Rprop (Riedmiller and Braun, 1993)."""

import jax
import jax.numpy as jnp

from functrain._core import checks, cpu
from functrain._core.types import Arrays, Scalar, ScalarOrSchedule
from functrain.optim._from_rule import from_rule
from functrain.optim._rules.common import check_pair, descent
from functrain.optim.stages.optimizer import Optimizer
from functrain.optim.stages.rule import Options, Updated


def _update(
    param: jax.Array, grad: jax.Array, state: Arrays, options: Options, step: jax.Array
) -> Updated:
    grad, (shrink, grow) = descent(grad, options), options.etas
    # Signs first: the product of two tiny gradients would be flushed to zero.
    agreement = _sign(grad) * _sign(state["prev"])
    turned = agreement < 0
    size = jnp.where(step == 1, options.lr, state["step_size"])
    size = jnp.where(agreement == 0, size, size * jnp.where(turned, shrink, grow))
    size = jnp.clip(size, *options.step_sizes)
    size = cpu.computed_once(size)
    # A zero that is made from `size` orders the two writes, so XLA need not copy the old state.
    grad = cpu.computed_once(jnp.where(turned, 0 * size, grad))
    return param - _sign(grad) * size, {"prev": grad, "step_size": size}


def _sign(x: jax.Array) -> jax.Array:
    """As torch's, which is 0 for NaN."""
    return jnp.where(jnp.isnan(x), 0, jnp.sign(x))


def rprop(
    lr: ScalarOrSchedule = 1e-2,
    *,
    etas: tuple[Scalar, Scalar] = (0.5, 1.2),
    step_sizes: tuple[Scalar, Scalar] = (1e-6, 50.0),
    maximize: bool = False,
) -> Optimizer:
    """`torch.optim.Rprop`: `p -= sign(g) * size`, with a size of its own for each element.

    Args:
        lr: What each size starts at. It has no later effect.
        etas: What a size is multiplied by when its gradient changes sign, which also rests the
            element, and when it does not.
        step_sizes: The least and the largest size.
        maximize: Go up along the gradient.

    >>> opt = rprop(0.01)
    """
    shrink, grow = check_pair("etas", etas)
    least, most = check_pair("step_sizes", step_sizes)
    return from_rule(
        "rprop",
        _update,
        ["prev", "step_size"],
        lr=lr,
        etas=(
            checks.number("etas[0]", shrink, above=0, below=1),
            checks.number("etas[1]", grow, above=1),
        ),
        step_sizes=(
            checks.number("step_sizes[0]", least),
            checks.number("step_sizes[1]", most, finite=False),
        ),
        maximize=maximize,
    )
