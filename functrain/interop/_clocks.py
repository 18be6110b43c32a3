"""A scheduler may count updates, epochs or something else. Our schedules count updates."""

import math
from fractions import Fraction
from typing import Any, NamedTuple

from functrain._core.tensors import plain
from functrain.interop._optimizer_parts import StateDict


class Reading(NamedTuple):
    update: int
    """The number of the next update."""
    note: str | None = None


def tick_length(schedule: Any) -> Fraction:
    """How many updates make one step of the torch scheduler that `schedule` stands for."""
    return Fraction(getattr(schedule, "steps_per_epoch", None) or 1).limit_denominator(1000)


def gives_rate(schedule: Any, step: int, group: StateDict) -> bool:
    """Whether `schedule` has the rate of the saved `param_group` at `step`."""
    rate = float(schedule(step) if callable(schedule) else schedule)
    floor = 1e-6 * plain(group.get("initial_lr", 0))
    return math.isclose(rate, plain(group.get("lr", rate)), rel_tol=2e-6, abs_tol=floor)


def next_update(schedule: Any, group: StateDict, ticks: int, updates: int | None) -> Reading:
    """Where our `schedule` goes on, after `ticks` steps of the scheduler and `updates` updates."""
    length = tick_length(schedule)
    if length != 1:
        return _in_epochs(length, ticks, updates)
    if updates is None or ticks == updates:
        return Reading(ticks)
    is_multiple = updates > 0 and ticks % updates == 0
    if ticks > updates and not is_multiple:
        return Reading(ticks)  # a scheduler also steps where a GradScaler skips the update
    if not callable(schedule):
        return Reading(max(ticks, updates))
    fitting = [step for step in (ticks, updates) if gives_rate(schedule, step, group)]
    if len(fitting) == 1:
        chosen, reason = fitting[0], "the only one of the two with the saved rate"
    else:
        chosen, reason = max(ticks, updates), "though the saved rate does not tell them apart"
    note = f"the scheduler stands at {ticks} and the optimizer at update {updates}"
    note += f": the schedule goes on from {chosen}, {reason}"
    if ticks < updates:
        known = updates // ticks if ticks and updates % ticks == 0 else "steps_per_epoch"
        note += f". If the scheduler counts epochs, use schedules.per_epoch(schedule, {known})"
    return Reading(chosen, note)


def _in_epochs(length: Fraction, ticks: int, updates: int | None) -> Reading:
    first, following = math.ceil(ticks * length), math.ceil((ticks + 1) * length)
    if updates is None:
        return Reading(first)
    # At `following`, the file was saved between an epoch's last update and the scheduler's step.
    if first <= updates <= following:
        return Reading(updates)
    if first - length < updates < first:
        return Reading(first)  # some updates were skipped
    return Reading(
        updates,
        f"the scheduler stands at {ticks}, which with steps_per_epoch={float(length):g} is update "
        f"{first}, but the optimizer has made {updates}: the schedule goes on from {updates}",
    )
