"""Adam for embeddings, in which only the rows that were looked up move."""

import jax
import jax.numpy as jnp

from functrain._core import checks
from functrain._core.numerics import lerp, one_minus_power
from functrain._core.types import Arrays, Scalar, ScalarOrSchedule
from functrain.optim._driver import Driver
from functrain.optim._optimizer import Optimizer, as_optimizer
from functrain.optim._rule import Leaf, Options
from functrain.optim._rules.adam import AdamFamily


class _SparseAdam(AdamFamily):
    takes_rows = True
    torch_flags = ()
    torch_step = "int"

    def factors(self, o: Options, t: jax.Array) -> dict[str, Scalar]:
        first, second = (one_minus_power(beta, t) for beta in o.betas)
        return {"step_size": o.lr * jnp.sqrt(second) / first}

    def update(self, leaf: Leaf, o: Options) -> tuple[jax.Array, Arrays]:
        mean = lerp(leaf.state["exp_avg"], leaf.grad, 1 - o.betas[0])
        square = lerp(leaf.state["exp_avg_sq"], leaf.grad * leaf.grad, 1 - o.betas[1])
        param = leaf.param - o.step_size * (mean / (jnp.sqrt(square) + o.eps))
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

    >>> opt, table = sparse_adam(0.5), jnp.ones((3, 1))
    >>> table, _ = opt.step(table, opt.init(table), table, rows=jnp.array([2, 0, 2]))
    >>> table.round(3).ravel().tolist()
    [0.5, 1.0, 0.5]
    """
    eps = checks.number("eps", eps, above=0)
    rule = _SparseAdam("sparse_adam", lr=lr, betas=betas, eps=eps, maximize=maximize)
    return as_optimizer(Driver(rule, None))
