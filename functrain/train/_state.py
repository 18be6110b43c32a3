"""Everything that a run carries from step to step."""

from typing import Any, NamedTuple

import jax

from functrain._core.stored_types import stored_as
from functrain._core.types import PyTree
from functrain.optim.stages.window import Window


@stored_as("TrainerState")
class TrainerState(NamedTuple):
    """A trainer's whole state. Parts that a trainer does not use are `None`.

    Attributes:
        params: The float32 masters. Frozen leaves keep their dtype.
        opt_state: The optimizer's state.
        ema: The average of `params`, or a tuple of them for a tuple of decays.
        loss_scale: The scale for the next step.
        step: The number of updates so far, skipped ones included. Each call is one update,
            except under `accumulate=k`, where each window is.
        skipped_steps: How many of them were skipped as not finite.
        buffers: What the loss updates without gradients, such as BatchNorm statistics.
        ema_buffers: The average of `buffers`, arranged like `ema`.
        key: The run's key. Each call and microbatch derives its own from it.
        clip: The `PercentileClip`, if `max_grad_norm` is one.
        window: Under `accumulate=k`, the gradients that wait for the next update.
    """

    params: PyTree
    opt_state: Any
    ema: PyTree
    loss_scale: Any
    step: jax.Array
    skipped_steps: jax.Array
    buffers: PyTree
    ema_buffers: PyTree
    key: Any
    clip: Any
    window: Window | None = None

    @property
    def pending_calls(self) -> jax.Array | int:
        """How many calls wait in the window of `accumulate=k`. It is 0 unless a window is open."""
        return 0 if self.window is None else self.window.calls
