"""A step that is left out if a gradient is not finite, for `skip_nonfinite` and the trainer."""

from collections.abc import Callable
from typing import Any

import jax

from functrain._core import cpu
from functrain._core.leaves import Leaves
from functrain._core.types import Arrays, Flag
from functrain.optim.stages.stage import Call, Stage


def step_if_finite(
    stage: Stage,
    grads: Arrays,
    state: Any,
    params: Leaves,
    call: Call,
    finite: jax.Array,
    advance_schedule: bool,
    prepare: Callable[[Arrays], Arrays] = lambda grads: grads,
) -> tuple[Arrays, Any]:
    """`prepare` runs inside the update, where its results are never stored."""

    def update(skipped: Flag) -> tuple[Arrays, Any]:
        ready = grads if skipped is True else prepare(grads)
        moved, after = stage.step(ready, state, params, call.skipping(skipped, advance_schedule))
        return {**params, **moved}, after

    return cpu.unless_skipped(~finite, update, (dict(params), state))
