"""Our schedule's position, as torch's scheduler wants it."""

import bisect
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import optax

from functrain._core.leaves import Leaves
from functrain._core.types import PyTree
from functrain.interop._export_optimizer import chosen_parts
from functrain.interop._optimizer_parts import StateDict, check_optimizer_dict, translated
from functrain.interop._plateau import export_plateau, is_plateau
from functrain.interop.classes.schedulers import Scheduled, schedule_for
from functrain.interop.classes.timm_schedulers import is_timm_s
from functrain.interop.clock import gives_rate, tick_length_of
from functrain.optim.stages.optimizer import as_stage, trained_leaves
from functrain.optim.stages.stage import OptaxFields, Part, Stage
from functrain.optim.stages.states import PlateauState
from functrain.schedules import Plateau


def export_scheduler_state(
    state: Any,
    optimizer: optax.GradientTransformation,
    params: PyTree,
    exported: StateDict,
    *,
    like: StateDict | None = None,
    group: str | None = None,
    optax_fields: OptaxFields | None = None,
) -> dict[str, Any]:
    """A torch scheduler's `state_dict()`, at the position of our schedule.

    Under `schedules.per_epoch`, the position is in epochs.

    Args:
        state: The state of `optimizer`.
        optimizer: Ours, with any wrappers. For a trainer, `trainer.optimizer`.
        params: The weights.
        exported: The result of `export_optimizer_state`.
        like: The `state_dict()` of the scheduler that will load the result. SequentialLR,
            ChainedScheduler and CosineAnnealingWarmRestarts need it, since they hold more than a
            position. With it, a warning tells if torch's scheduler would give another rate.
        group: As for `export_optimizer_state`.
        optax_fields: As for `export_optimizer_state`.

    >>> from functrain import interop, optim
    >>> opt, params = optim.sgd(0.5), {"bias": jnp.zeros(2)}
    >>> exported = interop.export_optimizer_state(state := opt.init(params), opt, params, ["bias"])
    >>> export_scheduler_state(state, opt, params, exported)["last_epoch"]
    0
    """
    check_optimizer_dict("exported", exported)
    if like is not None and is_timm_s(like):
        return dict(like)  # it keeps no position: the script tells it the epoch
    groups = exported["param_groups"]
    params = translated(params, None)[0]
    chosen = chosen_parts(state, optimizer, params, group)
    plateau = plateau_of(chosen, state, optimizer, params)
    if is_plateau(like) or (like is None and plateau is not None):
        return exported_plateau(plateau, like, groups)
    ticks = {_ticks(part, optax_fields or {}) for part in chosen if part.params}
    if len(ticks) != 1:
        raise ValueError(f"the groups' schedules stand at {sorted(ticks)}; choose one with group=")
    if like is None:
        like = {"last_epoch": 0, "lr_lambdas": [None] * len(groups)}
        if all("initial_lr" in one for one in groups):
            like = {**like, "base_lrs": [one["initial_lr"] for one in groups]}
    return moved_scheduler(like, ticks.pop(), exported)


def moved_scheduler(like: StateDict, ticks: int, exported: StateDict) -> dict[str, Any]:
    groups = exported["param_groups"]
    # A group that is empty or frozen here has no rate of its own.
    trained = (i for i, one in enumerate(groups) if exported["state"].keys() & set(one["params"]))
    index = next(trained, 0)
    try:
        schedule = schedule_for(Scheduled(like, groups[index], index)).build()
    except (ValueError, LookupError, TypeError):
        schedule = None  # its function is not in its state, so there is nothing to check against
    if schedule is not None and not gives_rate(schedule, ticks, groups[index]):
        warnings.warn(
            f"at step {ticks} torch's scheduler gives {float(schedule(ticks)):g}, but the rate "
            f"here is {groups[index]['lr']:g}. If it counts epochs, use schedules.per_epoch.",
            stacklevel=3,
        )
    return _moved_to(like, ticks, [one["lr"] for one in groups])


def plateau_of(
    chosen: Sequence[Part], state: Any, optimizer: optax.GradientTransformation, params: PyTree
) -> Plateau | None:
    """The first that sets the rate of a `chosen` part. One scheduler has one set of counters."""
    names = {name for part in chosen for name in part.params}

    def plateaus(stage: Stage, state: Any, own: Leaves) -> Iterator[Plateau]:
        if isinstance(state, PlateauState) and names.intersection(own):
            yield state.plateau
        for child in stage.children(state, own):
            yield from plateaus(child.stage, child.state, child.params)

    stage = as_stage(optimizer, "optimizer")
    return next(plateaus(stage, state, trained_leaves(stage, params)), None)


def exported_plateau(
    plateau: Plateau | None, like: StateDict | None, groups: Sequence[StateDict]
) -> dict[str, Any]:
    rates = [one["lr"] for one in groups]
    if plateau is None:
        raise ValueError(
            "like is a ReduceLROnPlateau's state, but this state holds no plateau. For one that "
            "you keep apart, call interop.export_plateau."
        )
    exported = export_plateau(plateau, like=like)
    if like is None:
        del exported["min_lrs"]  # one for each group, which the scheduler has already
    return {**exported, "_last_lr": rates}


def _ticks(part: Part, fields: OptaxFields) -> int:
    schedule = part.rate
    return part.position(fields) // (tick_length_of(schedule) or 1)


def _moved_to(scheduler: StateDict, step: int, rates: list[float]) -> dict[str, Any]:
    moved = {**scheduler, "_last_lr": rates}
    if "last_epoch" in moved:
        moved |= {"last_epoch": step, "_step_count": step + 1}
    if "T_cur" in moved:
        elapsed, length = step, moved["T_0"]
        if moved["T_mult"] == 1:
            elapsed %= length
        while elapsed >= length:
            elapsed, length = elapsed - length, length * moved["T_mult"]
        moved |= {"T_cur": elapsed, "T_i": length}
    if "_milestones" in moved:
        inner, index = list(moved["_schedulers"]), bisect.bisect_right(moved["_milestones"], step)
        inner[index] = _moved_to(inner[index], step - [0, *moved["_milestones"]][index], rates)
        moved["_schedulers"] = inner
    elif "_schedulers" in moved:
        moved["_schedulers"] = [_moved_to(inner, step, rates) for inner in moved["_schedulers"]]
    return moved
