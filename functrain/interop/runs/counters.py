"""A script's own counters. An export moves each by the unit that its value shows, or asks."""

from collections.abc import Mapping

import numpy as np

from functrain._core import checks
from functrain._core.tensors import plain
from functrain.interop.runs.plan import Plan
from functrain.interop.runs.torch_run import Entry, Headway

_OF_DATA = {"examples", "nimg", "samples", "seen", "tokens"}
_OF_STEPS = {"batches", "idx", "iter", "iteration", "offset", "step", "steps"}


def advance(plan: Plan, headway: Headway, given: Mapping[str, int]) -> None:
    for place, value in given.items():
        entry = plan.run.entry(place)
        if entry is None or entry.kind not in ("counter", "harmless"):
            known = [counter.place for counter in plan.run.all("counter")]
            raise ValueError(f"counters has {place!r}, but the file's counters are {known}")
        _set(entry, checks.integer(f"counters[{place!r}]", value))
    if headway.now == headway.before or "step" in plan.questions:
        return
    stuck = {}
    for counter in plan.run.all("counter"):
        if counter.place in given:
            continue
        value = int(plain(counter.value))
        counts_epochs = bool(counter.words & {"epoch", "epochs"}) and not counter.words & _OF_STEPS
        if counts_epochs and headway.steps_per_epoch is None:
            plan.ask("steps_per_epoch", f"with the updates in an epoch, to move {counter.place!r}.")
            continue
        amounts = (
            _by_epochs(value, headway) if counts_epochs else _by_steps(counter, value, headway)
        )
        if len(amounts) == 1:
            _set(counter, value + amounts.pop())
        else:
            stuck[counter.place] = value
    if stuck:
        position = f"from update {headway.before} to {headway.now}"
        if headway.steps_per_epoch is not None:
            position += f", with {headway.steps_per_epoch} in an epoch"
        plan.ask(
            "counters",
            f"with new values for {stuck}. The run has gone {position}, and the file does not show "
            "what the script would have counted.",
            "{" + ", ".join(f"{place!r}: ..." for place in stuck) + "}",
        )


def _by_epochs(value: int, headway: Headway) -> set[int]:
    length = headway.steps_per_epoch
    if length is None or abs(value - headway.before // length) > 1:
        return set()
    # A script that saves at an epoch's end cannot resume in mid-epoch, and the other way round.
    if (headway.before % length == 0) != (headway.now % length == 0):
        return set()
    return {headway.now // length - headway.before // length}


def _by_steps(counter: Entry, value: int, headway: Headway) -> set[int]:
    """For each unit that the counter may have, how far it would move."""
    before, now, length = headway.before, headway.now, headway.steps_per_epoch
    if counter.words & _OF_DATA:
        return {value // before * (now - before)} if before and value % before == 0 else set()
    units = [(before, now), (headway.batches_at(before), headway.batches_at(now))]
    if length is not None and before >= length:
        units.append((before % length * headway.accumulate, now % length * headway.accumulate))
        units.append((before // length, now // length))
    exact = {end - start for start, end in units if value == start}
    return exact or {end - start for start, end in units if abs(value - start) == 1}


def _set(counter: Entry, value: int) -> None:
    if isinstance(counter.parent, tuple):
        raise ValueError(
            f"a tuple holds {counter.place!r}, so an export cannot move it. To leave it as it is, "
            f"pass ignore={[counter.place]}."
        )
    old = counter.value
    counter.replace_with(np.asanyarray(old * 0 + value) if isinstance(old, np.ndarray) else value)
