"""Skipping calls whose gradients hold a NaN or an infinity."""

import jax.numpy as jnp
import optax

from functrain._core.arithmetic import increment
from functrain._core.leaves import Leaves
from functrain._core.norms import norm_and_finite
from functrain._core.placement import counter
from functrain._core.types import Arrays
from functrain.optim.stages.optimizer import Optimizer, as_optimizer, as_stage
from functrain.optim.stages.stage import Call, Stage, Wrapper, step_if_finite
from functrain.optim.stages.states import SkipState


class _SkipNonfinite(Wrapper):
    state_type = SkipState

    def __init__(self, inner: Stage, advance_schedule: bool) -> None:
        super().__init__(inner)
        self.advance_schedule = advance_schedule

    def init(self, params: Leaves) -> SkipState:
        return SkipState(jnp.zeros((), bool), counter(), self.inner.init(params))

    def step(
        self, grads: Arrays, state: SkipState, params: Leaves, call: Call
    ) -> tuple[Arrays, SkipState]:
        _, finite = norm_and_finite(grads, call.active)
        moved, inner = step_if_finite(
            self.inner, grads, state.inner, params, call, finite, self.advance_schedule
        )
        skipped = ~finite | call.skipped
        return moved, SkipState(skipped, increment(state.skipped_steps, skipped), inner)

    def __repr__(self) -> str:
        return f"skip_nonfinite({self.inner!r}, advance_schedule={self.advance_schedule})"


def skip_nonfinite(opt: optax.GradientTransformation, advance_schedule: bool = True) -> Optimizer:
    """`opt`, except that a call with a gradient that is not finite moves no weight and no moment.

    What torch's `GradScaler.step` does. A skip drops its whole `accumulate` window. In the state,
    `skipped` tells of the last call, and `skipped_steps` counts.

    Args:
        opt: The optimizer to guard.
        advance_schedule: Whether schedules advance on a skipped call, as in a PyTorch loop.

    >>> from functrain import optim
    >>> opt = skip_nonfinite(optim.sgd(0.1))
    >>> param, state = opt.step(jnp.nan, opt.init(1.0), 1.0)
    >>> float(param), bool(state.skipped)
    (1.0, True)
    """
    return as_optimizer(_SkipNonfinite(as_stage(opt), advance_schedule))
