"""L-BFGS (Liu and Nocedal, 1989), as torch has it."""

from typing import Literal

from functrain._core import checks
from functrain._core.types import Scalar, ScalarOrSchedule
from functrain.optim._from_rule import checked_options, with_plateau
from functrain.optim._lbfgs.driver import LBFGSDriver
from functrain.optim.stages.optimizer import Optimizer
from functrain.optim.stages.rule import Rule, Slot
from functrain.optim.stages.states import LBFGSState


def lbfgs(
    lr: ScalarOrSchedule = 1.0,
    *,
    max_iter: int = 20,
    max_eval: int | None = None,
    tolerance_grad: Scalar = 1e-7,
    tolerance_change: Scalar = 1e-9,
    history_size: int = 100,
    line_search_fn: Literal["strong_wolfe"] | None = None,
) -> Optimizer:
    """`torch.optim.LBFGS`: each step makes up to `max_iter` iterations on one loss.

    A trainer gives it the loss. Without one, pass `step` or `update` the keywords `value`, the loss
    at `params`, and `value_fn`, the loss as a function of `params`. Other keywords go to
    `value_fn`. The state holds `2 * history_size + 2` copies of the weights from the start.

    Args:
        lr: The length of a step, or a schedule of it. A line search tries it first.
        max_iter: The most iterations in one step.
        max_eval: A step ends once it has evaluated the loss this often. By default, it is
            `max_iter * 5 // 4`.
        tolerance_grad: A step ends once no element of the gradient is larger than this.
        tolerance_change: A step ends once the weights or the loss change by less than this.
        history_size: How many past iterations the estimate of the curvature rests on.
        line_search_fn: `"strong_wolfe"` searches for each iteration's step length.

    >>> def loss(w):
    ...     return jnp.sum((w - 3) ** 2)
    >>> opt, w = lbfgs(line_search_fn="strong_wolfe"), jnp.zeros(2)
    >>> w, state = opt.step(jax.grad(loss)(w), opt.init(w), w, value=loss(w), value_fn=loss)
    >>> print(f"{w[0]:.4f}")
    3.0000
    """
    checks.one_of("line_search_fn", line_search_fn, (None, "strong_wolfe"))
    max_iter = checks.integer("max_iter", max_iter, at_least=1)
    if max_eval is None:
        max_eval = max_iter * 5 // 4
    size = checks.integer("history_size", history_size, at_least=1)
    options = {
        "lr": lr,
        "max_iter": max_iter,
        "max_eval": checks.integer("max_eval", max_eval, at_least=1),
        "tolerance_grad": checks.number("tolerance_grad", tolerance_grad),
        "tolerance_change": checks.number("tolerance_change", tolerance_change),
        "history_size": size,
        "line_search_fn": line_search_fn,
    }
    ring = Slot(shape=lambda name, shape: (size, *shape))
    slots = {"d": Slot(), "prev_flat_grad": Slot(), "old_dirs": ring, "old_stps": ring}
    rule = Rule("lbfgs", None, slots, checked_options("lbfgs", options), LBFGSState)
    return with_plateau(LBFGSDriver(rule, ()), lr)
