"""The one clock: how many updates a PyTorch run has made, and what its scheduler counts.

Our schedules count updates. A torch scheduler counts its own steps, called ticks here, which may be
updates, batches or epochs. What the counts do not prove comes out as `None`, for the caller to ask.
"""

import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, NamedTuple

from functrain._core.tensors import plain

_ONE = Fraction(1)
_MOST_EARLY_SKIPS = 20


class Counts(NamedTuple):
    """What is known about one optimizer and its scheduler."""

    ticks: int | None = None
    applied: int | None = None
    """The optimizer's own count, which leaves out skipped updates. SGD and Muon keep none."""
    step: int | None = None
    """The updates so far, skipped ones included."""
    tick_length: Fraction | None = None
    """The updates from one tick to the next."""
    steps_per_epoch: int | None = None
    epochs_done: int | None = None
    """Only if the run stands at an epoch's end."""
    may_skip: bool = False
    scheduler_waits: bool | None = None
    """Whether the scheduler does not tick on a skipped update."""
    may_precede_tick: bool = True
    """Whether it may have been saved between an update and the tick that follows."""
    step_counter: int | None = None
    """A script's own. It may count from 0 or from 1, and may count batches or epochs."""
    epoch_counter: int | None = None
    """A script's own. It may count from 0 or from 1."""
    our_tick_length: Fraction | None = None
    """What the user's schedule or answers imply. It counts where nothing else tells."""


class Clock(NamedTuple):
    step: int | None
    position: int | None
    """What our schedule is given at the next update. It is `step`, unless the scheduler has waited
    on skipped updates or has ticked before the first."""
    tick_length: Fraction | None
    steps_per_epoch: int | None
    may_lack_skips: bool = False
    """Whether `step` may be too low, since nothing has counted the skipped updates."""


def read_clock(counts: Counts) -> Clock:
    epochs = _epochs_done(counts)
    step = _step(counts, epochs)
    by_epochs = epochs is not None and counts.steps_per_epoch is not None
    is_counted = counts.step is not None or by_epochs or step == counts.step_counter
    by_ticks = counts.ticks == step and counts.scheduler_waits is False
    may_lack_skips = counts.may_skip and step == counts.applied and not (is_counted or by_ticks)
    clock = _with_ticks(counts, step, None if may_lack_skips else epochs)
    return clock._replace(may_lack_skips=may_lack_skips)


def _with_ticks(counts: Counts, step: int | None, epochs: int | None) -> Clock:
    length = counts.steps_per_epoch
    if length is None and step and epochs and step % epochs == 0:
        length = step // epochs
    if step is None or counts.ticks is None:
        return Clock(step, step, counts.tick_length, length)
    tick_length = counts.tick_length or _tick_length(counts, counts.ticks, step, length)
    tick_length = tick_length or counts.our_tick_length
    if tick_length is None:
        return Clock(step, step, None, length)
    return Clock(step, _position(counts, counts.ticks, step, tick_length), tick_length, length)


def tick_length_of(schedule: object) -> Fraction | None:
    """What a `schedules.per_epoch` says."""
    length = getattr(schedule, "steps_per_epoch", None)
    return None if length is None else Fraction(length).limit_denominator(1000)


def gives_rate(schedule: Any, step: int, group: Mapping[str, Any]) -> bool:
    """Whether `schedule` has the rate of the saved `param_group` at `step`."""
    rate = float(schedule(step) if callable(schedule) else schedule)
    floor = 1e-6 * plain(group.get("initial_lr", 0))
    return math.isclose(rate, plain(group.get("lr", rate)), rel_tol=2e-6, abs_tol=floor)


def _epochs_done(counts: Counts) -> int | None:
    if counts.epochs_done is not None or counts.epoch_counter is None:
        return counts.epochs_done
    # Only after an epoch's end is a scheduler that counts epochs ahead of the script's counter.
    is_ahead = counts.ticks == counts.epoch_counter + 1
    return counts.ticks if is_ahead and counts.ticks != counts.applied else None


def _step(counts: Counts, epochs: int | None) -> int | None:
    if counts.step is not None:
        return counts.step
    if counts.applied is not None and not counts.may_skip:
        return counts.applied
    if epochs is not None and counts.steps_per_epoch is not None:
        return epochs * counts.steps_per_epoch
    if counts.applied is not None:
        return _step_with_skips(counts, counts.applied)
    return None if counts.ticks is None else _step_from_ticks(counts, counts.ticks)


def _step_with_skips(counts: Counts, applied: int) -> int | None:
    ticks, counter = counts.ticks, counts.step_counter
    # A scaler finds its level in a few skips, so a count that is far ahead counts something else.
    plausible = range(applied, max(applied + applied // 2, applied + _MOST_EARLY_SKIPS))
    if counter is not None and ticks == counter + 1 and ticks in plausible:
        return ticks
    if counter is not None and counter in plausible:
        return counter
    if ticks is None or ticks == applied or (counts.scheduler_waits and ticks > applied):
        return applied
    if counts.tick_length is not None:
        return max(applied, math.ceil(ticks * counts.tick_length))
    if ticks in plausible and (applied == 0 or ticks % applied):
        return ticks
    if ticks < applied and counts.steps_per_epoch is not None:
        return max(applied, ticks * counts.steps_per_epoch)
    return None


def _step_from_ticks(counts: Counts, ticks: int) -> int | None:
    length, counter = counts.tick_length, counts.step_counter
    if length is None and counts.epoch_counter is not None and ticks > counts.epoch_counter + 1:
        length = _ONE  # it has ticked too often to count epochs
    length = length or counts.our_tick_length
    if length is None:
        return None
    first = math.ceil(ticks * length)
    if length > 1 and counter is not None and first <= counter <= first + length:
        return counter
    return first


def _tick_length(counts: Counts, ticks: int, step: int, epoch: int | None) -> Fraction | None:
    if ticks == 0:
        return None
    if ticks in (step, counts.applied) or ticks == step - 1 > 1:
        return _ONE
    if ticks > step:
        # A tick for each of several batches would make at least three ticks in two updates.
        if 2 * ticks < 3 * step:
            return _ONE
        updates = counts.applied if counts.scheduler_waits else step
        return Fraction(updates, ticks) if updates and ticks % updates == 0 else None
    if epoch is None:
        return None
    # One tick in two epochs may also come from a scheduler that ticks every second epoch.
    is_saved_before_tick = ticks > 1 and step == (ticks + 1) * epoch
    return Fraction(epoch) if ticks == step // epoch or is_saved_before_tick else None


def _position(counts: Counts, ticks: int, step: int, length: Fraction) -> int:
    first = math.ceil(ticks * length)
    if length <= 1:
        may_have_waited = ticks == counts.applied or counts.scheduler_waits
        is_saved_before_tick = counts.may_precede_tick and ticks == step - 1 and not may_have_waited
        return step if is_saved_before_tick else first
    if not first - length < step <= first + length:
        raise ValueError(
            f"the scheduler has stepped {ticks} times in {step} updates, so it does not step once "
            f"in {float(length):g} updates"
        )
    return max(step, first)  # it is behind only by updates that were skipped and not counted
