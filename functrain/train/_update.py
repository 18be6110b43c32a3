"""From gradients to the next state."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from functrain import ema, gradients
from functrain._core import norms
from functrain._core.arithmetic import any_of, increment, replace_if
from functrain._core.leaves import Leaves, flatten
from functrain._core.types import Arrays, Flag, PyTree, Scalar, ScalarOrSchedule
from functrain.optim.stages.optimizer import next_lr, open_call, trained_leaves
from functrain.optim.stages.stage import Call, Stage, parts, step_if_finite
from functrain.train._state import TrainerState

Metrics = dict[str, Any]


class GradientCheck(NamedTuple):
    """What one pass over the unscaled gradients finds."""

    norm: jax.Array
    finite: jax.Array


@dataclass(frozen=True)
class Updater:
    """Unscale, clip, update unless a gradient is not finite, average, adjust the scale."""

    stage: Stage
    max_norm: Scalar | None
    ema_decay: ScalarOrSchedule | tuple[ScalarOrSchedule, ...] | None
    advance_on_skip: bool | Literal["averages"]

    def apply(
        self,
        state: TrainerState,
        trained: Leaves,
        grads: Arrays,
        buffers: PyTree,
        active: PyTree,
        extra: Mapping[str, Any],
    ) -> tuple[TrainerState, Metrics]:
        """One whole update from the gradients of one call."""
        grads, call = open_call(self.stage, grads, state.opt_state, trained, active, extra)
        check = check_gradients(state, grads, call)
        updated = self.step_weights(state, trained, grads, call, check)
        updated = with_buffers(updated, buffers, check)
        metrics = self.metrics(state, check)
        return self.finish(updated, grads, call, check), metrics

    def step_weights(
        self, state: TrainerState, trained: Leaves, grads: Arrays, call: Call, check: GradientCheck
    ) -> TrainerState:
        """The optimizer's step on the unscaled, clipped gradients, unless one is not finite."""
        max_norm = self.max_norm if state.clip is None else state.clip.threshold
        factor = None if max_norm is None else norms.clip_factor(check.norm, max_norm)

        # The norm and the update each unscale for themselves, so the result is never stored.
        def unscale_and_clip(grads: Arrays) -> Arrays:
            grads = _unscaled(state, grads)
            if factor is None:
                return grads
            return norms.scaled(grads, factor)

        moved, opt_state = step_if_finite(
            self.stage,
            grads,
            state.opt_state,
            trained,
            call,
            check.finite,
            self.advance_on_skip is True,
            unscale_and_clip,
        )
        return state._replace(params=trained.merge(moved), opt_state=opt_state)

    def finish(
        self, state: TrainerState, grads: Arrays, call: Call, check: GradientCheck
    ) -> TrainerState:
        """What follows the optimizer's step: the threshold, averages, scale and counts move."""
        clip, scale = state.clip, state.loss_scale
        if clip is not None:
            # A step without a gradient has the norm 0, which would pull the threshold to 0.
            had_gradient = any_of([call.active[name] for name in grads])
            clip = replace_if(had_gradient, clip.update(check.norm), clip)
        averaging: Flag = bool(self.advance_on_skip) or check.finite
        return state._replace(
            ema=self._next_average(state, state.ema, state.params, averaging),
            loss_scale=None if scale is None else scale.update(check.finite),
            step=increment(state.step),
            skipped_steps=increment(state.skipped_steps, ~check.finite),
            ema_buffers=self._next_average(state, state.ema_buffers, state.buffers, averaging),
            clip=clip,
        )

    def metrics(self, before: TrainerState, check: GradientCheck) -> Metrics:
        scale = before.loss_scale
        metrics = {
            "grad_norm": check.norm,
            "loss_scale": jnp.ones((), jnp.float32) if scale is None else scale.value,
            "skipped": ~check.finite,
        }
        lr = next_lr(self.stage, before.opt_state)
        if lr is not None:
            metrics["lr"] = lr
        return metrics

    def first_average(self, values: PyTree) -> PyTree:
        if self.ema_decay is None or values is None:
            return None
        if isinstance(self.ema_decay, tuple):
            return tuple(ema.init(values) for _ in self.ema_decay)
        return ema.init(values)

    def _next_average(
        self, state: TrainerState, average: PyTree, values: PyTree, averaging: Flag
    ) -> PyTree:
        if self.ema_decay is None or values is None:
            return average

        def blend(one: PyTree, decay: ScalarOrSchedule) -> PyTree:
            step = self._step_of_average(state) if callable(decay) else None
            blended = ema.update(one, values, decay, step=step)
            return replace_if(averaging, blended, one)

        if isinstance(self.ema_decay, tuple):
            pairs = zip(average, self.ema_decay, strict=True)
            return tuple(blend(one, decay) for one, decay in pairs)
        return blend(average, self.ema_decay)

    def _step_of_average(self, state: TrainerState) -> jax.Array:
        """It is never behind the optimizer, which has just stepped. So a state that was imported
        part by part does not start the average's warm-up again, which would overwrite it."""
        step = state.step if self.advance_on_skip else state.step - state.skipped_steps
        for part in parts(self.stage, state.opt_state, trained_leaves(self.stage, state.params)):
            counts = part.stage.update_counts(part.state, part.params, {})
            if counts is not None and part.params:
                step = jnp.maximum(step, jnp.max(counts) - 1)
        return step


def check_gradients(state: TrainerState, grads: Arrays, call: Call) -> GradientCheck:
    return GradientCheck(*norms.norm_and_finite(_unscaled(state, grads), call.active))


def with_buffers(state: TrainerState, buffers: PyTree, check: GradientCheck) -> TrainerState:
    if flatten(buffers):
        # As in PyTorch, a skipped step's statistics count, but one NaN would stay for good.
        usable = check.finite | gradients.all_finite(buffers)
        buffers = replace_if(usable, buffers, state.buffers)
    return state._replace(buffers=buffers)


def _unscaled(state: TrainerState, grads: Arrays) -> Arrays:
    if state.loss_scale is None:
        return grads
    unscaled: Arrays = state.loss_scale.unscale(grads)
    return unscaled
