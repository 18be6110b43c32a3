"""A loss scale's state, in both directions."""

import math
import warnings
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from functrain._core import checks
from functrain._core.placement import copied_like
from functrain._core.records import settings_of
from functrain._core.tensors import plain
from functrain.precision import DynamicScale, LogScale

_Scale = TypeVar("_Scale", DynamicScale, LogScale)


def import_loss_scale(saved: Mapping[str, Any] | float, like: _Scale) -> _Scale:
    """`like`, moved to where torch's scale stood. It keeps its settings, and warns if they differ.

    Args:
        saved: A `GradScaler`'s `state_dict()` for a `DynamicScale`, and the saved exponent for
            a `LogScale`.
        like: Our loss scale, such as the one in a trainer's fresh state.

    >>> float(import_loss_scale(12.0, LogScale(init=20.0)).value)
    4096.0
    """
    if isinstance(like, LogScale):
        good, bad = _steps_to(checks.number("saved", plain(saved)), like)
        return like.replace(
            good_steps=copied_like(np.array(good), like.good_steps),
            bad_steps=copied_like(np.array(bad), like.bad_steps),
        )
    _check_kind("like", like)
    if not isinstance(saved, Mapping) or "scale" not in saved:
        raise ValueError(f"saved must be an enabled GradScaler's state_dict(), got {saved!r:.200}")
    for key, ours in settings_of(like).items():
        if saved.get(key, ours) != ours:
            warnings.warn(
                f"{key} is {saved[key]} in the saved scaler and {ours} here", stacklevel=2
            )
    return like.replace(
        value=copied_like(np.array(plain(saved["scale"])), like.value),
        growth_tracker=copied_like(np.array(plain(saved["_growth_tracker"])), like.growth_tracker),
    )


def export_loss_scale(scale: DynamicScale | LogScale) -> Any:
    """A `GradScaler`'s `state_dict()` for a `DynamicScale`, or `log_scale` for a `LogScale`.

    Args:
        scale: Our loss scale, such as the one in a trainer's state.

    >>> export_loss_scale(DynamicScale(8.0))["scale"]
    8.0
    """
    _check_kind("scale", scale)
    if isinstance(scale, LogScale):
        return scale.init + int(scale.good_steps) * scale.growth - int(scale.bad_steps)
    settings = settings_of(scale)
    return {"scale": float(scale.value), **settings, "_growth_tracker": int(scale.growth_tracker)}


def _check_kind(argument: str, scale: Any) -> None:
    if not isinstance(scale, DynamicScale | LogScale):
        raise TypeError(f"{argument} must be a DynamicScale or a LogScale, got {scale!r}")


def _steps_to(log_scale: float, like: LogScale) -> tuple[int, int]:
    """Counts of good and bad steps that lead from `like.init` to `log_scale`."""
    rise = log_scale - like.init
    fewest = max(0, math.ceil(-rise - 1e-6))
    for bad in range(fewest, fewest + 10_000):
        good = round((rise + bad) / like.growth) if like.growth else 0
        if abs(good * like.growth - bad - rise) < 1e-7:
            return good, bad
    raise ValueError(
        f"no run from init={like.init} with growth={like.growth} reaches the log_scale "
        f"{log_scale}. Start a LogScale(init={log_scale}) instead."
    )
