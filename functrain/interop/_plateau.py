"""A `ReduceLROnPlateau`'s state, in both directions."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from functrain import schedules
from functrain._core import checks
from functrain._core.placement import copied_like
from functrain._core.records import settings_of
from functrain._core.tensors import plain
from functrain.interop._optimizer_parts import StateDict
from functrain.interop.classes.expression import Expression
from functrain.schedules import Plateau

_COUNTERS = ("best", "num_bad_epochs", "cooldown_counter")
_SETTINGS = ("mode", "factor", "patience", "threshold", "threshold_mode", "cooldown", "eps")


def import_plateau(saved: StateDict, *, group: int = 0, lr: float | None = None) -> Plateau:
    """The `Plateau` that goes on where torch's `ReduceLROnPlateau` stood, with its settings.

    Args:
        saved: The scheduler's `state_dict()`.
        group: The number of the `param_group` whose rate it is to hold.
        lr: That group's rate. By default it is the last one that the scheduler set.

    >>> saved = export_plateau(schedules.reduce_lr_on_plateau(0.5).update(3.0))
    >>> float(import_plateau(saved).best)
    3.0
    """
    if not is_plateau(saved):
        raise ValueError(f"saved must be a ReduceLROnPlateau's state_dict(), got {saved!r:.200}")
    checks.one_of("group", group, range(len(saved["min_lrs"])))
    if lr is None and "_last_lr" not in saved:
        raise ValueError("this scheduler's state holds no rate: pass its param_group's as lr=")
    rate = plain(saved["_last_lr"][group]) if lr is None else lr
    return with_counters(plateau_call(saved, group, rate).build(), saved, rate)


def export_plateau(plateau: Plateau, *, like: StateDict | None = None) -> dict[str, Any]:
    """A `ReduceLROnPlateau`'s `state_dict()`. torch takes the rate itself from the optimizer.

    Args:
        plateau: Ours.
        like: The `state_dict()` of the scheduler that will load the result, whose settings stay.
            Without it, the result is for an optimizer with one `param_group`.

    >>> plateau = schedules.reduce_lr_on_plateau(0.5).update(3.0).update(4.0)
    >>> export_plateau(plateau)["num_bad_epochs"]
    1
    """
    if like is None:
        like = {key: getattr(plateau, key) for key in _SETTINGS}
        worst = math.inf if plateau.mode == "min" else -math.inf
        like = {**like, "min_lrs": [plateau.min_lr], "mode_worse": worst}
    state = {**like, **{key: plain(getattr(plateau, key)) for key in _COUNTERS}}
    if len(state["min_lrs"]) == 1:
        state["_last_lr"] = [float(plateau.lr)]
    return state


def is_plateau(scheduler: object) -> bool:
    return isinstance(scheduler, Mapping) and all(key in scheduler for key in _COUNTERS)


def plateau_call(saved: StateDict, group: int, lr: float) -> Expression:
    settings = {key: plain(saved[key]) for key in _SETTINGS}
    return Expression(
        schedules.reduce_lr_on_plateau, lr, min_lr=saved["min_lrs"][group], **settings
    )


def with_counters(plateau: Plateau, saved: StateDict, lr: float) -> Plateau:
    values = {"lr": lr, **{key: plain(saved[key]) for key in _COUNTERS}}
    arrays = {key: copied_like(np.array(x), getattr(plateau, key)) for key, x in values.items()}
    return plateau.replace(**arrays)


def differing_settings(plateau: Plateau, saved: StateDict, group: int) -> list[str]:
    theirs = {**saved, "min_lr": saved["min_lrs"][group]}
    return [
        f"the plateau's {key} is {theirs[key]} there and {ours} here"
        for key, ours in settings_of(plateau).items()
        if theirs[key] != ours
    ]
