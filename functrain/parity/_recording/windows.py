"""A trace has one step for each update, so the calls of `optim.accumulate` are gathered."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from functrain._core.arithmetic import widen
from functrain._core.leaves import Leaves, flatten, unbox
from functrain._core.types import Arrays
from functrain.optim.stages.stage import Stage
from functrain.optim.stages.states import AccumulateState


class Window(NamedTuple):
    """One `optim.accumulate`, as it stands before a call."""

    leaves: Leaves
    calls: int
    closes: bool
    takes_mean: bool
    grad_sum: Leaves


def windows_of(stage: Stage, state: Any, params: Leaves, outer: bool = False) -> Iterator[Window]:
    if isinstance(state, AccumulateState) and max(stage.window, stage.first_window) > 1:
        if outer:
            raise ValueError("a trace cannot follow one optim.accumulate inside another")
        outer, calls = True, int(unbox(state.calls))
        length = stage.window if unbox(state.windows) else stage.first_window
        takes_mean = getattr(stage, "reduce", None) == "mean"
        yield Window(params, calls, calls + 1 >= length, takes_mean, flatten(state.grad_sum))
    for child in stage.children(state, params):
        yield from windows_of(child.stage, child.state, child.params, outer)


class GradientSums:
    """The optimizer has its own sums, but a clip around it would have changed those."""

    def __init__(self) -> None:
        self._sums: dict[str, jax.Array | None] = {}

    def forget(self) -> None:
        self._sums = {}

    def add(self, window: Window, names: Leaves, grads: Arrays) -> Arrays:
        """The gradients that the window hands on, if this call closes it."""
        closed = {}
        for name in window.leaves.only(names):
            total = None
            if window.calls:  # the recording may have begun inside the window
                total = self._sums.pop(name, window.grad_sum[name])
            if name in grads:
                total = widen(grads[name]) if total is None else total + widen(grads[name])
            if not window.closes:
                # A copy, since the loop may donate the gradients.
                self._sums[name] = None if total is None else total.copy()
            elif total is not None:
                closed[name] = total / (window.calls + 1) if window.takes_mean else total
        return closed
