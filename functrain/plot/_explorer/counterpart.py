"""The PyTorch scheduler that a schedule's call stands for, and how its rates compare."""

import importlib
import inspect
import math
import warnings
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from functrain import schedules
from functrain._core.types import HostArray, Schedule
from functrain.interop.classes.expression import Expression
from functrain.interop.classes.schedulers import SCHEDULERS
from functrain.plot._curves import EVERY_STEP, rates_at
from functrain.plot._difference import in_words

if TYPE_CHECKING:
    from torch.optim import Optimizer
    from torch.optim.lr_scheduler import LRScheduler

_TIMM_CLASSES = {
    "cosine": "CosineLRScheduler",
    "multistep": "MultiStepLRScheduler",
    "poly": "PolyLRScheduler",
    "step": "StepLRScheduler",
    "tanh": "TanhLRScheduler",
}
_TORCH_CLASSES = {row.factory: row.class_name for row in SCHEDULERS}


class NoCounterpart(Exception):
    """Its text tells the user why there is no curve of PyTorch's."""


class Comparison(NamedTuple):
    rates: HostArray
    """PyTorch's, at each step from 0 on."""
    words: str
    can_go_on: bool


def compare(call: Expression, schedule: Schedule, steps: int, limit: int) -> Comparison:
    """Run PyTorch's scheduler for `steps` updates, but step it at most `limit` times."""
    steps_per_tick = 1
    while call.function is schedules.per_epoch:
        given = _arguments(call)
        call, steps_per_tick = given["schedule"], steps_per_tick * given["steps_per_epoch"]
    reached = min(steps, max(int(limit * steps_per_tick), 1), EVERY_STEP)
    name, ticks = _rates(call, math.ceil(reached / steps_per_tick))
    theirs = ticks[(np.arange(reached) / steps_per_tick + 1e-9).astype(int)]
    verdict = in_words(rates_at(schedule, np.arange(reached)), theirs)
    if reached == steps:
        return Comparison(theirs, f"Compared with {name} at all {steps:,} steps. {verdict}", False)
    words = f"Compared with {name} at the first {reached:,} of {steps:,} steps. {verdict}"
    return Comparison(theirs, words, reached < EVERY_STEP)


def _rates(call: Expression, count: int) -> tuple[str, HostArray]:
    """The scheduler's name, and its first rates."""
    is_timm_s = call.function is schedules.from_timm
    is_transformers = call.function in (schedules.from_transformers, schedules.linear_warmup_decay)
    if is_timm_s:
        name = f"timm's {_TIMM_CLASSES[call.arguments[0]]}"
    elif is_transformers:
        name = "transformers' get_scheduler"
    else:
        call = _of_torch_classes(call)
        name = f"torch's {_TORCH_CLASSES[call.function]}"

    torch = _imported("torch")
    optimizer, rates = torch.optim.SGD([torch.zeros(1)], lr=_base_rate(call)), np.empty(count)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that its optimizer has not stepped
            scheduler = (_timm_scheduler_on if is_timm_s else _scheduler_on)(optimizer, call)
            for tick in range(count):
                if is_timm_s:
                    scheduler.step(tick)
                elif tick:
                    scheduler.step()
                rates[tick] = optimizer.param_groups[0]["lr"]
    except (ArithmeticError, AssertionError, TypeError, ValueError) as error:
        raise NoCounterpart(f"With these arguments, {name} raises {error!r}.") from error
    return name, rates


def _of_torch_classes(call: Expression) -> Expression:
    """A schedule for which torch has no class, put together from those that it has."""
    if call.function in _TORCH_CLASSES:
        return call
    given = _arguments(call)
    lr = _base_rate(call)
    if call.function is schedules.switch:
        factor = Expression(schedules.constant_lr, lr, given["mult"], given["switch_step"])
        return Expression(schedules.chained_scheduler, [given["schedule"], factor])
    warmup = given["warmup_steps"]
    rise = Expression(schedules.linear_lr, lr, 1 / max(warmup, 1), 1.0, max(warmup - 1, 1))
    if call.function is schedules.linear_warmup:
        return rise
    length, floor = max(given["total_steps"] - warmup, 1), lr * given["min_ratio"]
    fall = Expression(schedules.cosine_annealing_lr, lr, length, floor)
    return Expression(schedules.sequential_lr, [rise, fall], [warmup]) if warmup else fall


def _base_rate(call: Expression) -> float:
    """The rate of the optimizer under this scheduler."""
    given = _arguments(call)
    for name in ("lr", "max_lr"):
        if name in given:
            return float(given[name])
    return _base_rate(given.get("schedule") or given["schedules"][0])


def _scheduler_on(optimizer: "Optimizer", call: Expression) -> "LRScheduler":
    given = _arguments(call)
    if call.function is schedules.linear_warmup_decay:
        get_scheduler = _imported("transformers.optimization").get_scheduler
        return get_scheduler("linear", optimizer, given["warmup_steps"], given["total_steps"])
    if call.function is schedules.from_transformers:
        get_scheduler = _imported("transformers.optimization").get_scheduler
        lengths = given.get("num_warmup_steps"), given.get("num_training_steps")
        return get_scheduler(given["name"], optimizer, *lengths, given.get("kwargs"))

    classes = vars(_imported("torch.optim.swa_utils")) | vars(_imported("torch.optim.lr_scheduler"))
    cls = classes[_TORCH_CLASSES[call.function]]
    theirs = {}
    for name, argument in given.items():
        if name == "schedules":
            theirs["schedulers"] = [_scheduler_on(optimizer, inner) for inner in argument]
        elif isinstance(argument, Expression):
            theirs[name] = argument.build()
        elif name in inspect.signature(cls).parameters:  # not `lr`, which the optimizer has
            theirs[name] = argument
    return cls(optimizer=optimizer, **theirs)


def _timm_scheduler_on(optimizer: "Optimizer", call: Expression) -> Any:
    cls = getattr(_imported("timm.scheduler"), _TIMM_CLASSES[call.arguments[0]])
    return cls(optimizer, **call.keywords)


def _arguments(call: Expression) -> dict[str, Any]:
    return inspect.signature(call.function).bind(*call.arguments, **call.keywords).arguments


def _imported(module: str) -> ModuleType:
    package = module.partition(".")[0]
    try:
        importlib.import_module(package)
        return importlib.import_module(module)
    except Exception as error:  # a broken install raises anything
        if isinstance(error, ModuleNotFoundError) and error.name == package:
            raise NoCounterpart(f"It needs {package}, which is not installed.") from error
        raise NoCounterpart(f"It needs {package}, whose import raises {error!r}.") from error
