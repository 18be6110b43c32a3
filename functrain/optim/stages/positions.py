"""Where a run stands: each part's options and schedule, and the wrappers' counters.

This works on concrete states only. The hand-over and `parity` use it.
"""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from functrain._core import checks
from functrain._core.arithmetic import COUNT_LIMIT
from functrain._core.leaves import Leaves, unbox
from functrain._core.placement import copied_like
from functrain._core.tensors import plain
from functrain.optim.stages import optax_state
from functrain.optim.stages.driver import Driver
from functrain.optim.stages.optax_state import OptaxFields
from functrain.optim.stages.stage import Part, Stage, replace_parts
from functrain.optim.stages.states import AccumulateState, FreezeState


def options_by_leaf(part: Part) -> dict[str, dict[str, Any]]:
    """For each leaf, the entries of its `param_group` at the next update. optax does not tell."""
    if not isinstance(part.stage, Driver):
        return {}
    current = part.stage.options_at(unbox(part.state.count))
    options = {key: plain(value) for key, value in current.items()}
    by_leaf = dict.fromkeys(part.params, options)
    undecayed = {**options, "weight_decay": 0.0}
    return by_leaf | dict.fromkeys(part.stage.undecayed(part.params), undecayed)


def position_of(part: Part, fields: OptaxFields) -> int:
    """The number of the part's next update, which is what its schedules are given."""
    if isinstance(part.stage, Driver):
        return int(unbox(part.state.count))
    count = optax_state.schedule_count(part.state, fields)
    if count is None:
        count = optax_state.step_count(part.state, fields)
    return 0 if count is None else int(unbox(count))


def moved_to(
    stage: Stage, state: Any, params: Leaves, position: Callable[[Part], int], fields: OptaxFields
) -> Any:
    """A fresh `state` with each part at `position(part)`, and the wrappers' counters to match."""
    positions = []

    def move(part: Part) -> Any:
        positions.append(position(part))
        if isinstance(part.stage, Driver):
            return part.state._replace(count=_set(part.state.count, positions[-1]))
        return optax_state.with_schedule_count(
            part.state, fields, lambda count: _set(count, positions[-1])
        )

    state = replace_parts(stage, state, params, move)
    return _after_calls(stage, state, params, _fewest_calls(stage, state, params, iter(positions)))


def open_windows(stage: Stage, state: Any, params: Leaves) -> Iterator[AccumulateState]:
    """The state of each `accumulate` that is in the middle of a window."""
    if isinstance(state, AccumulateState) and unbox(state.calls):
        yield state
    for child in stage.children(state, params):
        yield from open_windows(child.stage, child.state, child.params)


def _fewest_calls(stage: Stage, state: Any, params: Leaves, positions: Iterator[int]) -> int:
    """How many calls of `stage` it takes to bring each of its parts to the next of `positions`."""
    children = stage.children(state, params)
    if not children:
        return next(positions)
    inner_calls = [_fewest_calls(c.stage, c.state, c.params, positions) for c in children]
    return _calls_for(stage, max(inner_calls))


def _calls_for(stage: Stage, windows: int) -> int:
    return stage.first_window + (windows - 1) * stage.window if windows else 0


def _after_calls(stage: Stage, state: Any, params: Leaves, calls: int) -> Any:
    windows = 0
    if calls >= stage.first_window:
        windows = 1 + (calls - stage.first_window) // stage.window
    if isinstance(state, AccumulateState):
        pending = calls - _calls_for(stage, windows)
        state = state._replace(
            windows=_set(state.windows, windows), calls=_set(state.calls, pending)
        )
    elif isinstance(state, FreezeState):
        state = state._replace(calls=_set(state.calls, calls))
    children = stage.children(state, params)
    states = [_after_calls(c.stage, c.state, c.params, windows) for c in children]
    return stage.with_children(state, states)


def _set(counter: Any, value: int) -> Any:
    checks.number("a count of steps", value, at_least=0, at_most=COUNT_LIMIT)
    return jax.tree.map(lambda old: copied_like(np.array(value), old), counter)
