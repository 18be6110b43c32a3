"""The schedule of each saved `param_group`, checked against the rate that the file holds."""

import math
from fractions import Fraction

from functrain import schedules
from functrain._core.tensors import plain
from functrain._core.types import Schedule
from functrain.interop._clocks import gives_rate
from functrain.interop._optimizer_parts import StateDict
from functrain.interop._plateau import is_plateau, plateau_call
from functrain.interop.classes.expression import Expression, Given
from functrain.interop.classes.schedulers import Scheduled, foreign_attributes, row_of, schedule_for
from functrain.interop.classes.timm_schedulers import is_timm_s, timm_call
from functrain.interop.runs.report import Fact, RunReport
from functrain.interop.runs.saved_run import Recipe, SavedRun
from functrain.interop.runs.timing import Timing


class UnknownSchedule(ValueError):
    def __init__(self, group: StateDict, reason: str) -> None:
        self.reason = reason
        rate = plain(group.get("initial_lr", group["lr"]))
        super().__init__(
            f"cannot tell the run's schedule: {reason}. Pass schedule=, such as "
            f"schedules.lambda_lr({rate:g}, function), in schedules.per_epoch if it counts epochs."
        )


def rate_of(run: SavedRun, timing: Timing, report: RunReport, optimizer: int, index: int) -> Fact:
    """A number or a call, for the group `index` of one optimizer."""
    group = run.optimizers[optimizer].value["param_groups"][index]
    scheduler = timing.schedulers[optimizer]
    if scheduler is not None and is_plateau(scheduler):
        return Fact(plateau_call(scheduler, index, plain(group["lr"])), "the scheduler's state")
    recipe = run.recipe(group, scheduler, timing.steps_per_epoch)
    if recipe is None and scheduler is not None:
        recipe = _from_state(scheduler, group, index)
    if recipe is None and "initial_lr" in group:
        raise UnknownSchedule(group, "a scheduler set the rate, but the file holds no state of it")
    if recipe is None:
        report.assume("the rate is constant. If the loop sets it by hand, pass schedule=")
        return Fact(plain(group["lr"]), "the optimizer's state")

    position, length = timing.position(optimizer), timing.tick_length(optimizer)
    if recipe.counts_epochs:
        length = Fraction(timing.steps_per_epoch())
    if position is None:
        timing.steps_per_epoch()  # with which the epoch would tell
        raise UnknownSchedule(group, "the file does not tell how many updates the run has made")
    calls = [_in_updates(_scaled(call, group.get("lr_scale", 1)), length) for call in recipe.calls]
    for call in calls:
        # A file may hold the last rate, if it was saved before the next one was set.
        if any(gives_rate(call.build(), max(position - late, 0), group) for late in (0, 1)):
            return Fact(call, recipe.source)
    expected = float(calls[0].build()(position))
    raise UnknownSchedule(
        group,
        f"{calls[0].source(200)} gives {expected:g} at update {position}, but the file's rate is "
        f"{plain(group['lr']):g}, so something else changes it",
    )


def given_rate(schedule: Schedule | None, groups: list[StateDict], index: int) -> Fact:
    """The user's schedule is that of the first group. The others keep their ratio to it."""
    key = "initial_lr" if "initial_lr" in groups[0] else "lr"
    first, own = plain(groups[0][key]), plain(groups[index][key])
    ratio = 1 if own == first else own / first
    return Fact(_scaled(Given("schedule", schedule), ratio), "schedule=")


def _from_state(scheduler: StateDict, group: StateDict, index: int) -> Recipe:
    source = "the scheduler's state"
    if is_timm_s(scheduler):
        call = timm_call(scheduler, index)
        if call is None:
            raise UnknownSchedule(group, "functrain lacks this one of timm's schedulers")
        return Recipe([call], source, scheduler["t_in_epochs"])
    foreign = foreign_attributes(scheduler)
    if foreign == ["warmup_steps"] and row_of(scheduler) is None:  # AniGen's
        rate, length = scheduler["base_lrs"][index], scheduler["warmup_steps"]
        return Recipe([Expression(schedules.linear_warmup, rate, length)], source)
    if foreign or row_of(scheduler) is None:
        raise UnknownSchedule(group, f"the scheduler is none of torch's own: it keeps {foreign}")
    if _needs_function(scheduler):
        raise UnknownSchedule(
            group, "a file does not hold the function of a LambdaLR or a CyclicLR"
        )
    return Recipe([schedule_for(Scheduled(scheduler, group, index))], source)


def _needs_function(scheduler: StateDict) -> bool:
    if "lr_lambdas" in scheduler or scheduler.get("_scale_fn_custom") is not None:
        return True
    return any(map(_needs_function, scheduler.get("_schedulers", ())))


def _scaled(call: Expression, factor: float) -> Expression:
    return call if factor == 1 else Expression(schedules.switch, call, factor, math.inf)


def _in_updates(call: Expression, length: Fraction) -> Expression:
    if length == 1:
        return call
    return Expression(schedules.per_epoch, call, int(length) if length > 1 else float(length))
