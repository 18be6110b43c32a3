"""`read_schedules`."""

import inspect
import math
from dataclasses import dataclass

from functrain import schedules
from functrain._core import checks
from functrain._core.tensors import plain
from functrain._core.types import Schedule
from functrain.interop.classes.expression import Expression
from functrain.interop.runs.rates import UnknownSchedule, rate_of
from functrain.interop.runs.report import RunReport
from functrain.interop.runs.saved_run import SavedRun
from functrain.interop.runs.sources import RunPath, read_run
from functrain.interop.runs.timing import Timing

_LENGTHS = ("total_steps", "num_training_steps", "T_max", "t_initial", "total_iters")


@dataclass(frozen=True)
class SavedSchedule:
    """The schedule of one `param_group` of a PyTorch run, and where that run stands.

    Attributes:
        schedule: The rate at each update. None if the file does not hold it, and `notes` says why.
        source: The same as Python, or None.
        step: The number of the next update. None if the file does not count updates.
        lr: The group's rate in the file.
        total_steps: The length of the run by its settings, or else that of its schedule, or None.
        notes: What was assumed, and why there is no schedule.
    """

    schedule: Schedule | None
    source: str | None
    step: int | None
    lr: float
    total_steps: int | None
    notes: tuple[str, ...]


def read_schedules(path: RunPath, *, steps_per_epoch: int | None = None) -> list[SavedSchedule]:
    """The schedule of each `param_group` of a PyTorch run. It needs no model and no torch.

    Args:
        path: As for `import_run`.
        steps_per_epoch: As for `import_run`.

    >>> first, *others = read_schedules("out/checkpoint-500")  # doctest: +SKIP
    >>> first.schedule(first.step)  # doctest: +SKIP
    """
    if steps_per_epoch is not None:
        steps_per_epoch = checks.integer("steps_per_epoch", steps_per_epoch, at_least=1)
    run = read_run(path)
    report = RunReport(run.description)
    timing = Timing(run, steps_per_epoch, report)
    saved = []
    for number, optimizer in enumerate(run.optimizers):
        for index in range(len(optimizer.value["param_groups"])):
            saved.append(_of_group(run, timing, report, number, index))
    return saved


def _of_group(
    run: SavedRun, timing: Timing, report: RunReport, optimizer: int, index: int
) -> SavedSchedule:
    lr = float(plain(run.optimizers[optimizer].value["param_groups"][index]["lr"]))
    call, reason = None, None
    try:
        rate = rate_of(run, timing, report, optimizer, index).value
    except UnknownSchedule as unknown:
        reason = unknown.reason
    else:
        if not isinstance(rate, Expression):
            call = Expression(schedules.constant_lr, rate, factor=1.0)
        elif rate.function is schedules.reduce_lr_on_plateau:
            reason = "ReduceLROnPlateau follows a metric, so its rate is no function of the step"
        else:
            call = rate

    step = timing.position(optimizer)
    total_steps = run.total_steps(timing.known_steps_per_epoch())
    notes = [f"Assumed: {text}." for text in report.assumed]
    if call is None:
        notes.append(f"The run's schedule is not known: {reason}.")
        return SavedSchedule(None, None, step, lr, total_steps, tuple(notes))
    total_steps = total_steps or _length_of(call)
    return SavedSchedule(call.build(), call.source(), step, lr, total_steps, tuple(notes))


def _length_of(call: Expression) -> int | None:
    """The step at which a schedule ends, if it is one that does."""
    given = inspect.signature(call.function).bind(*call.arguments, **call.keywords).arguments
    given |= given.pop("kwargs", {})
    if "schedule" in given:  # it wraps another
        length = _length_of(given["schedule"])
        return length and math.ceil(length * given.get("steps_per_epoch", 1))
    if call.function is schedules.sequential_lr:
        length = _length_of(given["schedules"][-1])
        return length and length + max(given["milestones"], default=0)
    if call.function is schedules.linear_lr and given["start_factor"] < given["end_factor"]:
        return None  # a warm-up
    if call.function is schedules.constant_lr:
        return None
    for name in _LENGTHS:
        if name in given and math.isfinite(given[name]):
            return math.ceil(float(given[name]))
    return None
