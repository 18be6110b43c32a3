"""The schedule of a saved `param_group`, checked against the rate that it holds."""

import math
from fractions import Fraction

from functrain import schedules
from functrain._core.tensors import plain
from functrain.interop._optimizer_parts import StateDict
from functrain.interop.classes.expression import Expression
from functrain.interop.classes.schedulers import Scheduled, foreign_attributes, row_of, schedule_for
from functrain.interop.classes.timm_schedulers import is_timm_s, timm_call
from functrain.interop.clock import gives_rate
from functrain.interop.runs.torch_run import Recipe, UnknownSchedule

# These multiply whatever rate a group has, so a group that was added later follows the others.
_MULTIPLYING = ("StepLR", "MultiStepLR", "ExponentialLR", "ConstantLR", "LinearLR", "PolynomialLR")
_STATE = "the scheduler's state"


def recipe_of(
    scheduler: StateDict, groups: list[StateDict], index: int, total: int | None
) -> Recipe:
    """`total` is how far to tabulate the Python function of a live scheduler."""
    if is_timm_s(scheduler):
        call = timm_call(scheduler, index)
        if call is None:
            raise UnknownSchedule("functrain lacks this one of timm's schedulers")
        return Recipe([call], _STATE, scheduler["t_in_epochs"])
    if "class" not in scheduler:  # a live one names its class
        foreign = foreign_attributes(scheduler)
        if foreign == ["warmup_steps"] and row_of(scheduler) is None:  # AniGen's
            rate, length = scheduler["base_lrs"][index], scheduler["warmup_steps"]
            return Recipe([Expression(schedules.linear_warmup, rate, length)], _STATE)
        if foreign or row_of(scheduler) is None:
            raise UnknownSchedule(f"the scheduler is none of torch's own: it keeps {foreign}")
        if _needs_function(scheduler):
            raise UnknownSchedule("a file does not hold the function of a LambdaLR or a CyclicLR")
    if index >= len(scheduler.get("base_lrs", groups)):
        return _of_later_group(scheduler, groups, index)
    try:
        return Recipe([schedule_for(Scheduled(scheduler, groups[index], index, total))], _STATE)
    except ValueError as error:
        raise UnknownSchedule(str(error)) from None


def checked_call(recipe: Recipe, group: StateDict, position: int, length: Fraction) -> Expression:
    """The recipe's call, in updates. `length` is the number of updates in one of its steps."""
    calls = [_in_updates(scaled(call, group.get("lr_scale", 1)), length) for call in recipe.calls]
    for call in calls:
        # A file may hold the last rate, if it was saved before the next one was set.
        if any(gives_rate(call.build(), max(position - late, 0), group) for late in (0, 1)):
            return call
    raise UnknownSchedule(
        f"{calls[0].source(200):.200} gives {float(calls[0].build()(position)):g} at update "
        f"{position}, but the group has {plain(group['lr']):g}, so something else changes it"
    )


def ratio_to_first(groups: list[StateDict], index: int) -> float | None:
    """How a group's rate stands to that of the first. `None` if that is 0 and this one is not."""
    has_initial = "initial_lr" in groups[0] and "initial_lr" in groups[index]
    key = "initial_lr" if has_initial else "lr"
    first, own = plain(groups[0][key]), plain(groups[index][key])
    if own == first:
        return 1
    return own / first if first else None


def scaled(call: Expression, factor: float) -> Expression:
    return call if factor == 1 else Expression(schedules.switch, call, factor, math.inf)


def _of_later_group(scheduler: StateDict, groups: list[StateDict], index: int) -> Recipe:
    row, ratio = row_of(scheduler), ratio_to_first(groups, index)
    if row is None or row.class_name not in _MULTIPLYING or ratio is None:
        raise UnknownSchedule(f"param_group {index} was added after the scheduler was made")
    return Recipe([scaled(schedule_for(Scheduled(scheduler, groups[0], 0)), ratio)], _STATE)


def _needs_function(scheduler: StateDict) -> bool:
    if "lr_lambdas" in scheduler or scheduler.get("_scale_fn_custom") is not None:
        return True
    return any(map(_needs_function, scheduler.get("_schedulers", ())))


def _in_updates(call: Expression, length: Fraction) -> Expression:
    if length == 1:
        return call
    whole = length.denominator == 1
    return Expression(schedules.per_epoch, call, int(length) if whole else float(length))
