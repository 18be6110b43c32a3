"""From gradients to the next state."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

from functrain import ema, gradients
from functrain._base.types import Arrays, Flag, PyTree, Scalar, ScalarOrSchedule
from functrain._numerics import norms
from functrain._numerics.arithmetic import any_of, increment, replace_if
from functrain._stages.optimizer import next_lr, open_call
from functrain._stages.skipping import step_if_finite
from functrain._stages.stage import Stage
from functrain._trees.leaves import Leaves, flatten
from functrain.train._state import TrainerState


@dataclass(frozen=True)
class Updater:
    """Unscale, clip, update unless a gradient is not finite, average, adjust the scale."""

    stage: Stage
    max_norm: Scalar | None
    ema_decay: ScalarOrSchedule | tuple[ScalarOrSchedule, ...] | None
    advance_on_skip: bool

    def apply(
        self,
        state: TrainerState,
        trained: Leaves,
        grads: Arrays,
        buffers: PyTree,
        active: PyTree,
        extra: Mapping[str, Any],
    ) -> tuple[TrainerState, dict[str, Any]]:
        scale, clip = state.loss_scale, state.clip
        grads, call = open_call(self.stage, grads, state.opt_state, trained, active, extra)

        def unscaled(grads: Arrays) -> Arrays:
            return grads if scale is None else scale.unscale(grads)

        # The norm and the update each unscale for themselves, so the result is never stored.
        norm, finite = norms.norm_and_finite(unscaled(grads), call.active)
        max_norm = self.max_norm if clip is None else clip.threshold
        factor = None if max_norm is None else norms.clip_factor(norm, max_norm)

        def prepared(grads: Arrays) -> Arrays:
            return unscaled(grads) if factor is None else norms.scaled(unscaled(grads), factor)

        moved, opt_state = step_if_finite(
            self.stage,
            grads,
            state.opt_state,
            trained,
            call,
            finite,
            self.advance_on_skip,
            prepared,
        )
        params = trained.merge(moved)
        if flatten(buffers):
            # As in PyTorch, a skipped step's statistics count, but one NaN would stay for good.
            buffers = replace_if(finite | gradients.all_finite(buffers), buffers, state.buffers)

        metrics = {
            "grad_norm": norm,
            "loss_scale": jnp.ones((), jnp.float32) if scale is None else scale.value,
            "skipped": ~finite,
        }
        if (lr := next_lr(self.stage, state.opt_state)) is not None:
            metrics["lr"] = lr
        if clip is not None:
            # A step without a gradient has the norm 0, which would pull the threshold to 0.
            had_gradient = any_of([call.active[name] for name in grads])
            clip = replace_if(had_gradient, clip.update(norm), clip)
        averaging: Flag = self.advance_on_skip or finite
        next_state = state._replace(
            params=params,
            opt_state=opt_state,
            ema=self._averaged(state, state.ema, params, averaging),
            loss_scale=None if scale is None else scale.update(finite),
            step=increment(state.step),
            skipped_steps=increment(state.skipped_steps, ~finite),
            buffers=buffers,
            ema_buffers=self._averaged(state, state.ema_buffers, buffers, averaging),
            clip=clip,
        )
        return next_state, metrics

    def first_average(self, values: PyTree) -> PyTree:
        if self.ema_decay is None or values is None:
            return None
        if isinstance(self.ema_decay, tuple):
            return tuple(ema.init(values) for _ in self.ema_decay)
        return ema.init(values)

    def _averaged(
        self, state: TrainerState, average: PyTree, values: PyTree, going: Flag
    ) -> PyTree:
        if self.ema_decay is None or values is None:
            return average
        updates = state.step if self.advance_on_skip else state.step - state.skipped_steps

        def blend(one: PyTree, decay: ScalarOrSchedule) -> PyTree:
            blended = ema.update(one, values, decay, step=updates)
            return replace_if(going, blended, one)

        if isinstance(self.ema_decay, tuple):
            return tuple(blend(*pair) for pair in zip(average, self.ema_decay, strict=True))
        return blend(average, self.ema_decay)
