"""`read_schedules`."""

import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from functrain import schedules
from functrain._core.types import Schedule
from functrain.interop.classes.expression import Expression
from functrain.interop.classes.optimizers import rate_of_group
from functrain.interop.runs.plan import Plan
from functrain.interop.runs.sources import RunPath, read_run
from functrain.interop.runs.torch_run import TorchRun, UnknownSchedule

_LENGTHS = ("total_steps", "num_training_steps", "T_max", "t_initial", "total_iters")


@dataclass(frozen=True)
class SavedSchedule:
    """The schedule of one `param_group` of a PyTorch run, and where that run stands.

    Attributes:
        schedule: The rate at each update. None if the file does not hold it, and `notes` says why.
        source: The same as Python, or None.
        step: The number of the next update. None if the file does not count updates.
        lr: The group's rate in the file. None if the rule finds its own.
        total_steps: The length of the run by its settings, or else that of its schedule, or None.
        notes: Why there is no schedule.
    """

    schedule: Schedule | None
    source: str | None
    step: int | None
    lr: float | None
    total_steps: int | None
    notes: tuple[str, ...]


def read_schedules(
    path: RunPath,
    *,
    steps_per_epoch: int | None = None,
    scheduler_every: float | None = None,
    step: int | None = None,
) -> list[SavedSchedule]:
    """The schedule of each `param_group` of a PyTorch run. It needs no model and no torch.

    Args:
        path: As for `import_run`.
        steps_per_epoch: As for `import_run`.
        scheduler_every: As for `import_run`.
        step: As for `import_run`.

    >>> first, *others = read_schedules("out/checkpoint-500")  # doctest: +SKIP
    >>> first.schedule(first.step)  # doctest: +SKIP
    """
    answers = {"steps_per_epoch": steps_per_epoch, "scheduler_every": scheduler_every, "step": step}
    return [saved for saved, _ in schedules_and_calls(read_run(path, needs_names=False), answers)]


def schedules_and_calls(
    run: TorchRun, answers: Mapping[str, Any]
) -> list[tuple[SavedSchedule, Expression | None]]:
    plan = Plan(run, answers)
    saved: list[tuple[SavedSchedule, Expression | None]] = []
    for number, optimizer in enumerate(plan.optimizers):
        for index, group in enumerate(optimizer.value["param_groups"]):
            position, lr, total = plan.clocks[number].position, rate_of_group(group), _total(plan)
            try:
                call = _call(plan, number, index, lr)
            except UnknownSchedule as unknown:
                note = f"The run's schedule is not known: {unknown}."
                saved.append((SavedSchedule(None, None, position, lr, total, (note,)), None))
            else:
                total = total or _length_of(call)
                known = SavedSchedule(call.build(), call.source(), position, lr, total, ())
                saved.append((known, call))
    return saved


def _call(plan: Plan, number: int, index: int, lr: float | None) -> Expression:
    if lr is None:
        raise UnknownSchedule("the optimizer finds its own rate")
    rate = plan.saved_rate(number, index)
    if rate is None:
        wishes = [f"pass {key}= {one.text}" for key, one in plan.questions.open.items()]
        raise UnknownSchedule(" Also, ".join(wishes).rstrip("."))
    if not isinstance(rate.value, Expression):
        return Expression(schedules.constant_lr, rate.value, factor=1.0)
    if rate.value.function is schedules.reduce_lr_on_plateau:
        raise UnknownSchedule(
            "ReduceLROnPlateau follows a metric, so its rate is no function of the step"
        )
    return rate.value


def _total(plan: Plan) -> int | None:
    """How many updates the whole run is to make, if its settings tell."""
    if "total_steps" in plan.run.facts:
        return int(plan.run.facts["total_steps"].value)
    settings = plan.run.settings()
    for key, unit in (("max_steps", 1), ("max_iters", 1), ("epochs", plan.steps_per_epoch())):
        count = settings.get(key)
        if unit is not None and isinstance(count, int) and count > 0:
            return count * unit
    return None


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
