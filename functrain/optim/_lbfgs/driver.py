"""L-BFGS (Liu and Nocedal, 1989), as torch has it, with a driver's options, counts and slots."""

from collections.abc import Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from functrain._core import checks
from functrain._core.arithmetic import (
    COUNT_LIMIT,
    dtype_of,
    increment,
    negate,
    select,
    widen,
    working_dtype,
)
from functrain._core.leaves import Leaves
from functrain._core.placement import counter, filled_like
from functrain._core.sharding import in_place_of, typed_like
from functrain._core.types import Arrays, DType, Scalar, ScalarOrSchedule
from functrain.optim._from_rule import checked_options, with_plateau
from functrain.optim._lbfgs.iterations import Descent, History, Iterate, iterated
from functrain.optim.stages.driver import Driver, check_not_split
from functrain.optim.stages.optimizer import Optimizer
from functrain.optim.stages.rule import Options, Rule, Slot
from functrain.optim.stages.stage import EVALUATE, Call, Evaluate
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


class LBFGSDriver(Driver):
    needs_loss = True

    def init(self, params: Leaves) -> LBFGSState:
        size, dtype = self.rule.options["history_size"], _scalar_dtype(params)

        def vector() -> Any:
            return params.build({name: filled_like(param) for name, param in params.items()})

        def ring() -> Any:
            rings = {}
            for name, param in params.items():
                rings[name] = jnp.broadcast_to(filled_like(param)[None], (size, *np.shape(param)))
            return params.build(rings)

        return LBFGSState(
            count=counter(),
            step=counter((len(params),)),
            d=vector(),
            prev_flat_grad=vector(),
            old_dirs=ring(),
            old_stps=ring(),
            ro=jnp.zeros(size, dtype),
            H_diag=jnp.ones((), dtype),
            t=jnp.zeros((), dtype),
            prev_loss=jnp.zeros((), dtype),
            n_iter=counter(),
            func_evals=counter(),
            pairs=counter(),
            next_pair=counter(),
        )

    def step(self, grads: Arrays, state: Any, params: Leaves, call: Call) -> tuple[Arrays, Any]:
        trees = self.slots(state, params, {})
        evaluate = _evaluator(params, grads, call)
        counted = state._replace(
            count=increment(state.count, negate(call.pauses_schedules)),
            step=increment(state.step, negate(call.skipped)),
        )
        if call.skipped is True or not params:
            return {}, counted
        for name, param in params.items():
            check_not_split(self.rule, name, param)

        dtype = _scalar_dtype(params)
        options = Options(**self.options_at(state.count))
        options.lr = jnp.asarray(options.lr, dtype)
        start = Iterate(
            weights={name: widen(param) for name, param in params.items()},
            loss=jnp.asarray(call.extra["value"], dtype),
            grad=_counted(grads, grads, params, call),
            t=state.t,
            evaluations=jnp.ones((), jnp.int32),
        )
        run = iterated(_first_run(start, state, trees, call), evaluate, options)

        moved = {}
        for name, weight in run.position.weights.items():
            moved[name] = in_place_of(weight.astype(dtype_of(params[name])), params[name])
        return moved, _written(counted, run, trees, call)


def _first_run(
    start: Iterate, state: LBFGSState, trees: Mapping[str, Leaves], call: Call
) -> Descent:
    rings = dict(trees["old_dirs"]), dict(trees["old_stps"])
    return Descent(
        position=start,
        history=History(*rings, state.ro, state.H_diag, state.pairs, state.next_pair),
        d=dict(trees["d"]),
        prev_flat_grad=dict(trees["prev_flat_grad"]),
        prev_loss=state.prev_loss,
        n_iter=state.n_iter,
        iterations=counter(),
        is_done=jnp.asarray(call.skipped),
    )


def _written(
    state: LBFGSState, run: Descent, trees: Mapping[str, Leaves], call: Call
) -> LBFGSState:
    fields = {**run.history._asdict(), "d": run.d, "prev_flat_grad": run.prev_flat_grad}
    for field, tree in trees.items():
        placed = {name: in_place_of(new, tree[name]) for name, new in fields[field].items()}
        fields[field] = tree.merge(placed)
    evaluations = select(call.skipped, 0, run.position.evaluations)
    return state._replace(
        **fields,
        t=run.position.t,
        prev_loss=run.prev_loss,
        n_iter=run.n_iter,
        func_evals=state.func_evals + jnp.minimum(evaluations, COUNT_LIMIT - state.func_evals),
    )


def _evaluator(params: Leaves, given: Arrays, call: Call) -> Evaluate:
    """The loss and its gradient at other weights, from the trainer or from `value_fn`."""
    if "value" not in call.extra or not {"value_fn", EVALUATE} & call.extra.keys():
        raise TypeError(
            "lbfgs evaluates the loss itself: pass value=, the loss at params, and value_fn=, the "
            "loss as a function of params. A trainer's step passes them for you."
        )
    loss_and_grads = call.extra.get(EVALUATE) or _from_value_fn(params, call.extra)

    def evaluate(weights: Arrays) -> tuple[jax.Array, Arrays]:
        # The loss gets the dtypes that the caller's tree has, also from master weights.
        narrowed = {}
        for name, weight in weights.items():
            narrowed[name] = weight.astype(dtype_of(params.source.leaves[name]))
        loss, grads = loss_and_grads(narrowed)
        return jnp.asarray(loss, _scalar_dtype(params)), _counted(grads, given, params, call)

    return evaluate


def _from_value_fn(params: Leaves, extra: Mapping[str, Any]) -> Evaluate:
    keywords = dict(extra)
    value_fn = keywords.pop("value_fn")
    checks.function("value_fn", value_fn)
    del keywords["value"]
    keywords.pop("grad", None)  # optax's callers pass the gradients a second time
    evaluate: Evaluate = jax.value_and_grad(lambda new: value_fn(params.merge(new), **keywords))
    return evaluate


def _counted(grads: Arrays, given: Arrays, params: Leaves, call: Call) -> Arrays:
    """As in torch, a leaf that the call was given no gradient for has one of zeros."""
    counted = {}
    for name, param in params.items():
        zeros = jnp.zeros_like(widen(param))
        counted[name] = zeros
        if name in given:
            grad = typed_like(jnp.asarray(grads[name], zeros.dtype), zeros)
            counted[name] = select(call.active[name], grad, zeros)
    return counted


def _scalar_dtype(params: Leaves) -> DType:
    return max(map(working_dtype, params.values()), default=np.dtype(np.float32))
