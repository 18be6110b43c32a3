"""Everything that a run carries from step to step."""

import collections
from typing import Any, NamedTuple

import jax

from functrain._core.stored_types import stored_as
from functrain._core.types import PyTree


@stored_as("TrainerWindow")
class Window(NamedTuple):
    """What the calls since the last update have gathered, under `accumulate=k`."""

    calls: jax.Array
    weight: jax.Array
    """The sum of the calls' weights. Without `microbatch_weight`, each weighs 1."""
    grad_sum: PyTree
    """The sum of each call's gradient times its weight, still scaled."""
    has_grad: jax.Array
    """For each leaf, in `vector_order`, whether a call gave it a gradient."""
    rows: dict[str, jax.Array] | None
    """For the leaves of sparse rules, the rows that a call has touched."""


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

    @property
    def window(self) -> Window | None:
        """Under `accumulate=k`, the gradients that wait for the next update, as one more field."""
        return None

    @property
    def pending_calls(self) -> jax.Array | int:
        """How many calls wait in the window of `accumulate=k`. It is 0 unless a window is open."""
        return 0 if self.window is None else self.window.calls


_AllFields: Any = collections.namedtuple("_AllFields", (*TrainerState._fields, "window"))  # type: ignore[misc]


@stored_as("AccumulatingState")
class AccumulatingState(_AllFields, TrainerState):  # type: ignore[misc]
    """Has `window` as a field. `TrainerState` cannot gain one, since programs may unpack it."""

    __slots__ = ()


def with_window(state: TrainerState, window: Window) -> TrainerState:
    return AccumulatingState(**(state._asdict() | {"window": window}))
