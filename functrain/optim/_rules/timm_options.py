"""What several of timm's rules have in common: `caution` and `corrected_weight_decay`."""

from typing import Any

import jax
import jax.numpy as jnp

from functrain._core import checks
from functrain._core.types import Scalar, ScalarOrSchedule
from functrain.optim.stages.rule import Options
from functrain.schedules import Plateau

_LEAST_SHARE = 1e-3


def cautious(change: jax.Array, grad: jax.Array) -> jax.Array:
    """`change` where it agrees with `grad` in sign, over the share of such elements."""
    agrees = (change * grad > 0).astype(change.dtype)
    return change * (agrees / jnp.maximum(agrees.mean(), _LEAST_SHARE))


def decay_share(options: Options) -> Scalar:
    """The share of a weight that decoupled decay takes off."""
    rate: Scalar = options.lr
    if options.corrected_weight_decay:
        rate = options.lr**2 / options.max_lr_snapshot
    share: Scalar = rate * options.weight_decay
    return share


def correction_options(
    lr: ScalarOrSchedule, corrected_weight_decay: bool, max_lr_snapshot: Scalar | None
) -> dict[str, Any]:
    """The options that `decay_share` reads."""
    if not corrected_weight_decay:
        return {"corrected_weight_decay": False}
    if max_lr_snapshot is None:
        if callable(lr) or isinstance(lr, Plateau):
            raise ValueError(
                "corrected_weight_decay with a schedule needs max_lr_snapshot=, the rate that "
                "timm's optimizer was made with"
            )
        max_lr_snapshot = checks.number("lr, with corrected_weight_decay,", lr, above=0)
    peak = checks.number("max_lr_snapshot", max_lr_snapshot, above=0)
    return {"corrected_weight_decay": True, "max_lr_snapshot": peak}
