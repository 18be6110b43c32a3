"""The window of gradient accumulation, for the trainer's `accumulate=k` and `optim.accumulate`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from functrain._core.arithmetic import both, negate, replace_if, stack_flags, widest_float
from functrain._core.leaves import Leaves, flatten
from functrain._core.placement import counter, filled_like
from functrain._core.stored_types import stored_as
from functrain._core.types import Arrays, Flag, PyTree, Scalar
from functrain.optim.stages.stage import Call, Stage, parts, vector_order


@stored_as("TrainerWindow")
class Window(NamedTuple):
    """What the calls since the last update have gathered."""

    calls: jax.Array
    weight: jax.Array
    """The sum of the calls' weights. Without `microbatch_weight`, each weighs 1."""
    grad_sum: PyTree
    """The sum of each call's gradient times its weight, still scaled."""
    has_grad: jax.Array
    """For each leaf, in `vector_order`, whether a call gave it a gradient."""
    rows: PyTree
    """For the leaves of sparse rules, the rows that a call has touched."""


def empty_window(stage: Stage, state: PyTree, params: Leaves) -> Window:
    """A window that gathers gradients for `stage`."""
    rows = {}
    for part in parts(stage, state, params):
        if part.stage.takes_rows:
            for name, param in part.params.items():
                rows[name] = jnp.zeros(np.shape(param)[:1], bool)
    return Window(
        calls=counter(),
        weight=jnp.zeros((), widest_float()),
        grad_sum=params.state_tree({name: filled_like(param) for name, param in params.items()}),
        has_grad=jnp.zeros(len(params), bool),
        rows=rows or None,
    )


def with_call(
    window: Window, grads: Arrays, params: Leaves, call: Call, weight: Scalar = 1, divisor: int = 1
) -> Window:
    """`window` after one more call, whose loss was divided by `divisor` before its backward."""
    sums, rows = _sums(window, params), flatten(window.rows)
    not_skipped = negate(call.skipped)
    has_grad: dict[str, Flag] = dict.fromkeys(vector_order(params), False)
    touched = {}
    for name, grad in grads.items():
        is_added = both(call.active[name], not_skipped)
        total = sums[name]
        factor = jnp.asarray(weight * divisor, total.dtype)
        sums[name] = replace_if(is_added, total + jnp.asarray(grad, total.dtype) * factor, total)
        has_grad[name] = is_added
        if name in rows:
            touched[name] = rows[name] | both(is_added, call.touched_rows(name, grad))
    return Window(
        calls=window.calls + 1,
        weight=window.weight + jnp.asarray(weight, window.weight.dtype),
        grad_sum=flatten(window.grad_sum).merge(sums),
        has_grad=window.has_grad | stack_flags(list(has_grad.values())),
        rows=rows.merge(touched),
    )


def reduced_gradients(window: Window, params: Leaves, reduce: str, length: int) -> Arrays:
    """The gradients of the update. `length` is that of a full window."""
    sums = _sums(window, params)
    if reduce == "sum":
        return sums
    if reduce == "mean":
        divisor = jnp.where(window.weight == 0, 1, window.weight)
    else:
        divisor = jnp.asarray(length)
    return {name: total / divisor.astype(total.dtype) for name, total in sums.items()}


def as_one_call(window: Window, params: Leaves, extra: Mapping[str, Any]) -> Call:
    active = {name: window.has_grad[index] for index, name in enumerate(vector_order(params))}
    return Call(active, extra=extra, rows=dict(flatten(window.rows)))


def emptied(window: Window) -> Window:
    zeros: Window = jax.tree.map(jnp.zeros_like, window)  # multiplying by 0 would keep a NaN
    return zeros


def refuse_hidden_rows(
    stage: Stage, state: PyTree, params: Leaves, call: Call, remedy: str
) -> None:
    """A window keeps rows only for the sparse rules that `parts` shows."""
    if not call.rows:
        return
    for part in parts(stage, state, params):
        if part.rule is None and any(name in call.rows for name in part.params):
            raise ValueError(
                "accumulate cannot gather rows for a rule that is inside an optax "
                f"transformation. {remedy}"
            )


def _sums(window: Window, params: Leaves) -> Arrays:
    return params.match(window.grad_sum, "the state's grad_sum")
