"""Where a run stands: each part's schedule, and the wrappers' counters.

This works on concrete states only. The hand-over and `parity` use it.
"""

from collections.abc import Callable, Iterator
from typing import Any

from functrain._core.leaves import Leaves, unbox
from functrain.optim.stages.stage import OptaxFields, Part, Stage, replace_parts
from functrain.optim.stages.states import AccumulateState, FreezeState, in_place_of_counter


def moved_to(
    stage: Stage, state: Any, params: Leaves, position: Callable[[Part], int], fields: OptaxFields
) -> Any:
    """A fresh `state` with each part at `position(part)`, and the wrappers' counters to match."""
    positions = []

    def move(part: Part) -> Any:
        positions.append(position(part))
        return part.stage.with_position(part.state, positions[-1], fields)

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
            windows=in_place_of_counter(state.windows, windows),
            calls=in_place_of_counter(state.calls, pending),
        )
    elif isinstance(state, FreezeState):
        state = state._replace(calls=in_place_of_counter(state.calls, calls))
    children = stage.children(state, params)
    states = [_after_calls(c.stage, c.state, c.params, windows) for c in children]
    return stage.with_children(state, states)
