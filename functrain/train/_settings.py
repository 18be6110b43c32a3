"""A trainer's settings, checked."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
import optax

from functrain._core.types import PyTree, Scalar, ScalarOrSchedule, Selector
from functrain.gradients import PercentileClip
from functrain.precision import LossScale

Reduction: TypeAlias = Literal["mean", "sum", "sum_over_k"]


@dataclass(frozen=True, eq=False)
class TrainerSettings:
    """The arguments of `make_trainer`, which explains them. `trainer.settings` is one of these."""

    loss_fn: Callable[..., Any]
    optimizer: optax.GradientTransformation
    dtype: np.dtype[Any] | None
    loss_scale: LossScale | None
    max_grad_norm: Scalar | PercentileClip | None
    microbatches: int
    ema_decay: ScalarOrSchedule | tuple[ScalarOrSchedule, ...] | None
    frozen: Selector | None
    has_key: bool
    has_buffers: bool
    has_aux: bool
    microbatch_weight: Callable[[PyTree], Any] | None
    advance_on_skip: bool | Literal["averages"]
    autocast: bool
    keep_float32: Selector | None
    accumulate: int | None
    reduce: Reduction
    batches_per_epoch: int | None
    may_be_unused: Selector | None
