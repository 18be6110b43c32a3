"""Gradient accumulation over a window of calls."""

from collections.abc import Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax

from functrain._core import checks
from functrain._core.arithmetic import (
    COUNT_LIMIT,
    both,
    dtype_of,
    increment,
    negate,
    replace_if,
    stack_flags,
)
from functrain._core.leaves import Leaves, flatten
from functrain._core.placement import counter, filled_like
from functrain._core.sharding import in_place_of
from functrain._core.tracing import apply_if
from functrain._core.types import Arrays
from functrain.optim.stages.optimizer import Optimizer, as_optimizer, as_stage
from functrain.optim.stages.plain_optax import PlainOptax
from functrain.optim.stages.rows import touched_rows
from functrain.optim.stages.stage import (
    Call,
    Stage,
    Wrapper,
    parts,
    refuse_with_lbfgs,
    vector_order,
)
from functrain.optim.stages.states import AccumulateState


class _Accumulate(Wrapper):
    state_type = AccumulateState

    def __init__(self, inner: Stage, every: int, reduce: str, first: int) -> None:
        refuse_with_lbfgs(inner, "accumulate", "it would see only the last call's loss")
        super().__init__(inner)
        self.window = every
        self.first_window = first
        self.reduce = reduce

    def init(self, params: Leaves) -> AccumulateState:
        inner = self.inner.init(params)
        sparse = [part for part in parts(self.inner, inner, params) if part.stage.takes_rows]
        rows: Arrays = {}
        for part in sparse:
            for name, param in part.params.items():
                rows[name] = jnp.zeros(np.shape(param)[:1], bool)
        keeps_rows = rows or (sparse and not params.source.leaves)
        return AccumulateState(
            windows=counter(),
            calls=counter(),
            grad_sum=params.build({name: filled_like(p) for name, p in params.items()}),
            has_grad=jnp.zeros(len(params), bool),
            rows=params.build(rows) if keeps_rows else None,
            skipped=jnp.zeros((), bool),
            held=jnp.zeros((), bool),
            inner=inner,
        )

    def step(
        self, grads: Arrays, state: AccumulateState, params: Leaves, call: Call
    ) -> tuple[Arrays, AccumulateState]:
        sums = params.match(state.grad_sum, "the state's grad_sum")
        not_skipped = negate(call.skipped)
        is_added = {name: both(call.active[name], not_skipped) for name in grads}
        for name, grad in grads.items():
            added = sums[name] + jnp.asarray(grad, sums[name].dtype)
            sums[name] = replace_if(is_added[name], added, sums[name])
        if call.rows:
            self._refuse_hidden_rows(state, params, call)
        rows = flatten(state.rows)
        touched = {}
        for name in rows.only(grads):
            by_this_call = both(is_added[name], touched_rows(call.rows, name, grads[name]))
            touched[name] = rows[name] | by_this_call
        has_grad = [is_added.get(name, False) for name in vector_order(params)]
        state = state._replace(
            rows=rows.merge(touched),
            calls=state.calls + 1,
            grad_sum=flatten(state.grad_sum).merge(sums),
            has_grad=state.has_grad | stack_flags(has_grad),
            skipped=state.skipped | call.skipped,
            held=state.held | call.pauses_schedules,
        )
        length = jnp.where(state.windows == 0, self.first_window, self.window)
        return self._close_if(state.calls >= length, state, params, call.extra)

    def flush(
        self, state: AccumulateState, params: Leaves, extra: Mapping[str, Any]
    ) -> tuple[Arrays, AccumulateState]:
        moved, state = self._close_if(state.calls > 0, state, params, extra)
        inner_moved, state = super().flush(state, params.holding({**params, **moved}), extra)
        return moved | inner_moved, state

    def leaves_by_norm(self, params: Leaves) -> dict[str, list[str]]:
        return {}  # the rules inside get other gradients, and take their norm themselves

    def _refuse_hidden_rows(self, state: AccumulateState, params: Leaves, call: Call) -> None:
        for part in parts(self.inner, state.inner, params):
            if isinstance(part.stage, PlainOptax) and part.params.only(call.rows):
                raise ValueError(
                    "accumulate cannot gather rows for a rule that is inside an optax "
                    "transformation. Put accumulate inside that transformation too."
                )

    def _close_if(
        self, due: jax.Array, state: AccumulateState, params: Leaves, extra: Mapping[str, Any]
    ) -> tuple[Arrays, AccumulateState]:
        def close(before: tuple[Arrays, AccumulateState]) -> tuple[Arrays, AccumulateState]:
            values, state = before
            grads = dict(flatten(state.grad_sum))
            if self.reduce == "mean":
                for name, total in grads.items():
                    grads[name] = total / state.calls.astype(total.dtype)
            active = {
                name: state.has_grad[index] for index, name in enumerate(vector_order(params))
            }
            call = Call(
                active,
                skipped=state.skipped,
                pauses_schedules=state.held,
                extra=extra,
                rows=dict(flatten(state.rows)),
            )
            moved, inner = self.inner.step(grads, state.inner, params.holding(values), call)
            # Fresh zeros: multiplying by 0 would keep a NaN for good.
            cleared = jax.tree.map(jnp.zeros_like, state._replace(inner=None))
            return values | moved, cleared._replace(windows=increment(state.windows), inner=inner)

        values = {name: jnp.asarray(p, dtype_of(p)) for name, p in params.items()}
        after = apply_if(due, close, (values, state))
        result: tuple[Arrays, AccumulateState] = jax.tree.map(in_place_of, after, (values, state))
        return result

    def __repr__(self) -> str:
        options = f"reduce={self.reduce!r}, first={self.first_window}"
        return f"accumulate({self.inner!r}, {self.window}, {options})"


def accumulate(
    opt: optax.GradientTransformation,
    every: int,
    reduce: Literal["mean", "sum"] = "mean",
    first: int | None = None,
) -> Optimizer:
    """Add up the gradients of `every` calls in float32, then call `opt` once with them.

    What a PyTorch loop does by calling `backward()` several times. Schedules count updates, not
    calls. A leaf that got no gradient in a whole window stays. `flush` closes a last, short window.

    Args:
        opt: The optimizer to call once for each window.
        every: How many calls make a window.
        reduce: `"mean"` divides the sum by the number of calls in the window.
        first: The length of the first window, if it is not `every`.

    >>> from functrain import optim
    >>> opt = accumulate(optim.sgd(0.5), every=4)
    >>> param, state = opt.step(1.0, opt.init(1.0), 1.0)
    >>> float(param), float(opt.flush(state, param)[0])
    (1.0, 0.5)
    """
    inner = as_stage(opt)
    every = checks.integer("every", every, at_least=1)
    first = every if first is None else checks.integer("first", first, at_least=1)
    checks.number("every and first", max(every, first), at_most=COUNT_LIMIT)
    checks.one_of("reduce", reduce, ("mean", "sum"))
    if every == first == 1:
        return as_optimizer(inner)
    return as_optimizer(_Accumulate(inner, every, reduce, first))
