"""Everything that a run carries from step to step."""

from typing import Any, NamedTuple

import jax

from functrain._base.types import PyTree
from functrain._trees.stored_types import stored_as


@stored_as("TrainerState")
class TrainerState(NamedTuple):
    """A trainer's whole state. Parts that a trainer does not use are `None`.

    Attributes:
        params: The float32 masters. Frozen leaves keep their dtype.
        opt_state: The optimizer's state.
        ema: The average of `params`, or a tuple of them for a tuple of decays.
        loss_scale: The scale for the next step.
        step: The number of calls so far, skipped ones included.
        skipped_steps: How many of them were skipped as not finite.
        buffers: What the loss updates without gradients, such as BatchNorm statistics.
        ema_buffers: The average of `buffers`, arranged like `ema`.
        key: The run's key. Each step and microbatch derives its own from it.
        clip: The `PercentileClip`, if `max_grad_norm` is one.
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
