"""What the explorer shows first: the user's run, from its arguments or from a checkpoint."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from functrain._core.types import Schedule
from functrain._io.files import StrPath
from functrain.interop.classes.expression import Expression
from functrain.interop.runs.saved_schedules import SavedSchedule, schedules_and_calls
from functrain.interop.runs.torch_run import TorchRun
from functrain.plot._curves import points_of
from functrain.plot._explorer.chart import Position

Checkpoint: TypeAlias = StrPath | Mapping[str, StrPath]

_SHORTEST_GUESS = 10


class Written(NamedTuple):
    """A schedule with the Python that makes it, where that is known."""

    label: str
    schedule: Schedule
    source: str
    call: Expression | None = None


@dataclass
class Start:
    lr: float = 1e-3
    total_steps: int = 10_000
    steps_per_epoch: int | None = None
    own: list[Written] = field(default_factory=list)
    """The run's own schedules, which stay in the picture."""
    position: Position | None = None
    notes: list[str] = field(default_factory=list)


def from_checkpoint(run: TorchRun, steps_per_epoch: int | None, needs_length: bool) -> Start:
    pairs = schedules_and_calls(run, {"steps_per_epoch": steps_per_epoch})
    groups = [group for group, _ in pairs]
    first = groups[0]
    start = Start(own=_distinct_schedules(pairs))
    if first.step is None:
        start.notes.append("The checkpoint does not tell how many steps the run has made.")
    else:
        saved = [group.lr for group in groups if group.step == first.step]
        rates = list(dict.fromkeys(rate for rate in saved if rate is not None))
        start.position = Position(first.step, rates)
        listed = ", ".join(f"{rate:.7g}" for rate in rates)
        where = f", where its lr is {listed}" if rates else ""
        start.notes.append(f"The run stands at step {first.step:,}{where}.")

    # A fraction is no epoch: such a scheduler steps several times in each update.
    epoch = getattr(first.schedule, "steps_per_epoch", None)
    start.steps_per_epoch = epoch if isinstance(epoch, int) else steps_per_epoch

    step = first.step or 0
    if first.total_steps is not None and first.total_steps >= step:
        start.total_steps = first.total_steps
    else:
        unit = start.steps_per_epoch or 1
        start.total_steps = unit * max(math.ceil(2 * step / unit), _SHORTEST_GUESS)
        if needs_length:
            start.notes.append("The checkpoint does not tell the run's length. Type it above.")

    start.lr = first.lr or start.lr
    if first.schedule is not None:
        start.lr = peak_of(first.schedule, start.total_steps) or start.lr
    for note in dict.fromkeys(note for group in groups for note in group.notes):
        start.notes.append(note.replace("pass steps_per_epoch= with", "type in steps_per_epoch"))
    return start


def peak_of(schedule: Schedule, steps: int) -> float:
    """The largest rate, without the digits that float32 has added to it."""
    # After a warm-up, timm's curves have already fallen below the optimizer's rate.
    base = getattr(schedule, "initial_lr", None) or 0
    return float(f"{max(points_of(schedule, 0, steps).values.max(), base):.6g}")


def _distinct_schedules(pairs: Sequence[tuple[SavedSchedule, Expression | None]]) -> list[Written]:
    by_source: dict[str, Written] = {}
    for index, (group, call) in enumerate(pairs):
        if group.schedule is not None and group.source is not None:
            written = Written(f"your run, group {index}", group.schedule, group.source, call)
            by_source.setdefault(group.source, written)
    distinct = list(by_source.values())
    if len(distinct) == 1 and all(call for _, call in pairs):
        return [distinct[0]._replace(label="your run")]
    return distinct
