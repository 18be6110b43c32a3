"""Adam for embeddings, in which only the rows that were looked up move."""

import jax
import jax.numpy as jnp

from functrain._core import checks
from functrain._core.types import Arrays, Scalar, ScalarOrSchedule
from functrain.optim._from_rule import from_rule
from functrain.optim._rules.common import ADAM_SLOTS, check_betas, corrected_rate, descent
from functrain.optim.stages.optimizer import Optimizer
from functrain.optim.stages.rule import Options, Updated


def _precompute(options: Options, steps: jax.Array) -> dict[str, Scalar]:
    return {"step_size": corrected_rate(options, steps)}


def _update(
    param: jax.Array, grad: jax.Array, state: Arrays, options: Options, step: jax.Array
) -> Updated:
    grad = descent(grad, options)
    beta1, beta2 = options.betas
    # torch's own form. `lerp` would turn a square that overflows into NaN when beta2 is small.
    mean = state["exp_avg"] + (1 - beta1) * (grad - state["exp_avg"])
    square = state["exp_avg_sq"] + (1 - beta2) * (grad * grad - state["exp_avg_sq"])
    param = param - options.step_size * (mean / (jnp.sqrt(square) + options.eps))
    return param, {"exp_avg": mean, "exp_avg_sq": square}


def sparse_adam(
    lr: ScalarOrSchedule = 1e-3,
    *,
    betas: tuple[ScalarOrSchedule, Scalar] = (0.9, 0.999),
    eps: Scalar = 1e-8,
    maximize: bool = False,
) -> Optimizer:
    """`torch.optim.SparseAdam`: `p -= lr * sqrt(1 - b2**t) / (1 - b1**t) * m / (sqrt(v) + eps)`.

    Gradients are dense, but only the touched rows and their moments change. The keyword `rows` of
    `step` and `update` says which: a tree like the weights, of indices or of a bool for each row.
    For a leaf that it leaves out, they are the rows whose gradient is not all zero.

    Args:
        lr: The learning rate, or a schedule of it.
        betas: The rates of the moving averages of `g` and `g**2`. The first may be a schedule.
        eps: Added to the denominator.
        maximize: Go up along the gradient.

    >>> opt, table = sparse_adam(0.5), jnp.ones((3, 1))
    >>> table, _ = opt.step(table, opt.init(table), table, rows=jnp.array([2, 0, 2]))
    >>> table.round(3).ravel().tolist()
    [0.5, 1.0, 0.5]
    """
    return from_rule(
        "sparse_adam",
        _update,
        ADAM_SLOTS,
        precompute=_precompute,
        sparse_rows=True,
        state_name="AdamState",
        lr=lr,
        betas=check_betas(betas),
        eps=checks.number("eps", eps, above=0),
        maximize=maximize,
    )
