"""Gradient accumulation over a window of calls."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax

from functrain._core import checks
from functrain._core.arithmetic import COUNT_LIMIT, dtype_of, increment
from functrain._core.leaves import Leaves
from functrain._core.placement import counter
from functrain._core.sharding import in_place_of
from functrain._core.tracing import apply_if
from functrain._core.types import Arrays
from functrain.optim.stages.optimizer import Optimizer, as_optimizer, as_stage
from functrain.optim.stages.stage import Call, Stage, Wrapper, parts, refuse_if_it_needs_loss
from functrain.optim.stages.states import AccumulateState
from functrain.optim.stages.window import (
    Window,
    as_one_call,
    emptied,
    empty_window,
    reduced_gradients,
    refuse_hidden_rows,
    with_call,
)


class _Accumulate(Wrapper):
    state_type = AccumulateState

    def __init__(self, inner: Stage, every: int, reduce: str, first: int) -> None:
        refuse_if_it_needs_loss(inner, "accumulate")
        super().__init__(inner)
        self.window = every
        self.first_window = first
        self.reduce = reduce

    def init(self, params: Leaves) -> AccumulateState:
        inner = self.inner.init(params)
        window = empty_window(self.inner, inner, params)
        # `optax.tree_map_params` finds the trees by giving `init` one without leaves.
        is_sparse = any(part.stage.takes_rows for part in parts(self.inner, inner, params))
        keeps_rows = window.rows or (is_sparse and not params.source.leaves)
        return AccumulateState(
            windows=counter(),
            calls=window.calls,
            grad_sum=window.grad_sum,
            has_grad=window.has_grad,
            rows=params.state_tree(window.rows or {}) if keeps_rows else None,
            skipped=jnp.zeros((), bool),
            held=jnp.zeros((), bool),
            inner=inner,
        )

    def step(
        self, grads: Arrays, state: AccumulateState, params: Leaves, call: Call
    ) -> tuple[Arrays, AccumulateState]:
        remedy = "Put accumulate inside that transformation too."
        refuse_hidden_rows(self.inner, state.inner, params, call, remedy)
        state = _with_window(state, with_call(_window_of(state), grads, params, call))
        state = state._replace(
            skipped=state.skipped | call.skipped, held=state.held | call.pauses_schedules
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

    def _close_if(
        self, due: jax.Array, state: AccumulateState, params: Leaves, extra: Mapping[str, Any]
    ) -> tuple[Arrays, AccumulateState]:
        def close(before: tuple[Arrays, AccumulateState]) -> tuple[Arrays, AccumulateState]:
            values, state = before
            window = _window_of(state)
            grads = reduced_gradients(window, params, self.reduce, self.window)
            call = as_one_call(window, params, extra)
            call = replace(call, skipped=state.skipped, pauses_schedules=state.held)
            moved, inner = self.inner.step(grads, state.inner, params.holding(values), call)
            return values | moved, _with_window(state, emptied(window))._replace(
                windows=increment(state.windows),
                skipped=jnp.zeros_like(state.skipped),
                held=jnp.zeros_like(state.held),
                inner=inner,
            )

        values = {name: jnp.asarray(p, dtype_of(p)) for name, p in params.items()}
        after = apply_if(due, close, (values, state))
        result: tuple[Arrays, AccumulateState] = jax.tree.map(in_place_of, after, (values, state))
        return result

    def __repr__(self) -> str:
        options = f"reduce={self.reduce!r}, first={self.first_window}"
        return f"accumulate({self.inner!r}, {self.window}, {options})"


def _window_of(state: AccumulateState) -> Window:
    weight = state.calls  # each call weighs 1
    return Window(state.calls, weight, state.grad_sum, state.has_grad, state.rows)


def _with_window(state: AccumulateState, window: Window) -> AccumulateState:
    return state._replace(
        calls=window.calls, grad_sum=window.grad_sum, has_grad=window.has_grad, rows=window.rows
    )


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
