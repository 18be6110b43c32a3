"""A live torch optimizer and scheduler, as ours."""

import inspect
import itertools
import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from functrain import interop, optim, schedules
from functrain._core import checks
from functrain._core.types import PyTree
from functrain._mapping.entries import NameMapping
from functrain._mapping.translation import Translation
from functrain.interop.classes.expression import Expression, Given
from functrain.interop.classes.groups import grouped_call, refuse_separate_norms, rule_call
from functrain.interop.classes.live import (
    group_names,
    group_options,
    named_parameters,
    scheduler_state,
    unwrapped,
)
from functrain.interop.classes.optimizers import OPTIMIZERS, arguments_of, rule_of_class
from functrain.interop.classes.schedulers import Scheduled, position_of, schedule_for
from functrain.interop.classes.timm_schedulers import timm_call


@dataclass(frozen=True, repr=False)
class Port:
    """What `port` returns. It prints as its source.

    Attributes:
        optimizer: The matching functrain optimizer.
        source: Python that builds it, to paste.
        state: Its state, where the torch optimizer stands, if `params` were given.
    """

    optimizer: optim.Optimizer
    source: str
    state: Any = None

    def __repr__(self) -> str:
        return self.source


def port(
    model: Any,
    optimizer: Any,
    scheduler: Any = None,
    *,
    params: PyTree = None,
    mapping: NameMapping | None = None,
    total_steps: int | None = None,
    steps_per_epoch: int | None = None,
    step: int | None = None,
) -> Port:
    """The functrain optimizer that matches a torch optimizer and its scheduler.

    What cannot be translated exactly, such as a subclass, is an error that names it. A warning
    tells if the rate seems to be set by hand, or if the scheduler seems to count epochs.

    Args:
        model: The torch module, which gives the names.
        optimizer: Its optimizer, or a list of them.
        scheduler: Its scheduler if it has one, or a list with one or `None` for each optimizer.
        params: Your JAX parameters. The result then uses their names, and has a `state`.
        mapping: As for `interop.import_weights`.
        total_steps: How far to tabulate a scheduler's own Python function.
        steps_per_epoch: How many updates make an epoch, if the scheduler steps once an epoch.
        step: How many updates the run has made, if neither the optimizer nor the scheduler counts
            them. timm's schedulers do not.

    >>> print(port(model, torch.optim.AdamW(model.parameters(), 3e-4)))  # doctest: +SKIP
    """
    given = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
    optimizers, parameters = [unwrapped(one) for one in given], named_parameters(model)
    schedulers = list(scheduler) if isinstance(scheduler, list | tuple) else [scheduler]
    if scheduler is None:
        schedulers *= len(optimizers)
    if len(schedulers) != len(optimizers):
        raise ValueError(f"got {len(optimizers)} optimizers but {len(schedulers)} schedulers")
    if steps_per_epoch is not None:
        steps_per_epoch = checks.integer("steps_per_epoch", steps_per_epoch, at_least=1)
    by_optimizer, members = [], []
    for one, its_scheduler in zip(optimizers, schedulers, strict=True):
        by_optimizer.append(_group_calls(one, its_scheduler, total_steps, steps_per_epoch))
        members += group_names(one, parameters)
    refuse_separate_norms(by_optimizer)
    calls = list(itertools.chain(*by_optimizer))

    leaves_of = {name: [name] for name in parameters}
    if params is not None:
        resolved = interop.resolve_mapping(params, mapping, state_dict=parameters)
        translation = Translation(params, resolved)
        tensors = translation.torch_order(parameters, ())
        leaves_of = dict(zip(parameters, map(translation.leaves_of, tensors), strict=True))
        if mapping is not None:
            calls = [_with_mapping(call, resolved) for call in calls]
    expression = _whole_call(calls, members, parameters, leaves_of)

    built, state = expression.build(), None
    if params is not None:
        saved = list(map(_saved, optimizers, schedulers))
        positions = [one and one.state_dict() for one in schedulers]
        state = interop.import_optimizer_state(
            saved, built, params, members, positions, resolved, step=step
        )
    modules = "optim, schedules" if any(schedulers) else "optim"
    return Port(built, f"from functrain import {modules}\n\nopt = {expression.source()}\n", state)


def _saved(optimizer: Any, scheduler: Any) -> dict[str, Any]:
    saved: dict[str, Any] = optimizer.state_dict()
    if _is_from_timm(scheduler):
        for group in saved["param_groups"]:  # these are copies
            group.pop("lr_scale", None)  # it is in the schedule
    return saved


def _is_from_timm(scheduler: object) -> bool:
    return type(scheduler).__module__.startswith("timm.scheduler")


def _group_calls(
    optimizer: Any, scheduler: Any, total_steps: int | None, steps_per_epoch: int | None
) -> list[Expression]:
    rule = rule_of_class(type(optimizer))
    if rule is None:
        raise ValueError(
            f"cannot port {type(optimizer).__qualname__}: it is not among the classes of "
            "torch, timm and transformers that functrain has, and a subclass may do anything"
        )
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        raise ValueError("cannot port the optimizer's step hooks")
    if optimizer.defaults.get("relative_step"):
        scheduler = None  # the rule finds its own rate, which a scheduler can only log
    elif scheduler is None:
        _check_constant_rate(optimizer)
    elif steps_per_epoch is None and not _is_from_timm(scheduler):
        _check_counts_updates(optimizer, scheduler)
    calls = []
    for index, group in enumerate(optimizer.param_groups):
        options = arguments_of(rule, group_options(group))
        rate = options["lr"]
        if _is_from_timm(scheduler):
            rate = _timm_schedule(scheduler, optimizer, index, steps_per_epoch)
        elif scheduler is not None:
            rate = _schedule(
                Scheduled(scheduler_state(scheduler, optimizer), group, index, total_steps)
            )
            if steps_per_epoch is not None:
                rate = Expression(schedules.per_epoch, rate, steps_per_epoch)
        calls.append(rule_call(OPTIMIZERS[rule].factory, options, rate))
    return calls


def _check_constant_rate(optimizer: Any) -> None:
    if any("initial_lr" in group for group in optimizer.param_groups):
        raise ValueError("the optimizer has a scheduler: pass it too")
    # A group may have been given a rate of its own, so only a change in all of them tells.
    rates, first = (
        [float(group["lr"]) for group in optimizer.param_groups],
        optimizer.defaults["lr"],
    )
    if float(first) not in rates and (optimizer.state or len(rates) == 1):
        warnings.warn(
            f"the optimizer was made with lr={float(first):g}, and now has {rates[0]:g}. If the "
            "loop sets the rate by hand, put its schedule in place of this constant.",
            stacklevel=4,
        )


def _check_counts_updates(optimizer: Any, scheduler: Any) -> None:
    updates = max((int(state.get("step", 0)) for state in optimizer.state.values()), default=0)
    ticks = position_of(scheduler_state(scheduler, optimizer))
    if ticks < updates - 1:
        warnings.warn(
            f"the scheduler has stepped {ticks} times in {updates} updates. If it steps once an "
            "epoch, pass steps_per_epoch=.",
            stacklevel=4,
        )


def _schedule(scheduled: Scheduled) -> Expression:
    call, position = schedule_for(scheduled), position_of(scheduled.state)
    schedule, current = call.build(), float(scheduled.group["lr"])
    found = float(schedule(position))
    if not math.isclose(found, current, rel_tol=1e-5, abs_tol=1e-6 * float(schedule(0))):
        raise ValueError(
            f"cannot port the rate of param_group {scheduled.index}: {scheduled.state['class']} "
            f"gives {found:g} at step {position}, but the group has {current:g}. "
            "Does something else change it?"
        )
    return call


def _timm_schedule(
    scheduler: Any, optimizer: Any, index: int, steps_per_epoch: int | None
) -> Expression:
    kind, call = type(scheduler).__name__, timm_call(vars(scheduler), index)
    if call is None:
        raise ValueError(f"cannot port timm's {kind}")
    if unwrapped(scheduler.optimizer) is not optimizer:
        raise ValueError(f"the {kind} belongs to another optimizer")
    scale = optimizer.param_groups[index].get("lr_scale", 1)
    if scale != 1:
        call = Expression(schedules.switch, call, scale, math.inf)
    if not scheduler.t_in_epochs:
        return call
    if steps_per_epoch is None:
        raise ValueError(f"the {kind} counts epochs: pass steps_per_epoch=")
    return Expression(schedules.per_epoch, call, steps_per_epoch)


def _with_mapping(call: Expression, mapping: NameMapping) -> Expression:
    """A rule that looks at whole tensors must see torch's."""
    takes_one = "mapping" in inspect.signature(call.function).parameters
    return call.having(mapping=Given("mapping", mapping)) if takes_one else call


def _whole_call(
    calls: list[Expression],
    members: list[list[str]],
    parameters: Mapping[str, Any],
    leaves_of: Mapping[str, list[str]],
) -> Expression:
    groups, moving = [], set()
    for call, names in zip(calls, members, strict=True):
        trained = [name for name in names if parameters[name].requires_grad]
        leaves = list(dict.fromkeys(leaf for name in trained for leaf in leaves_of[name]))
        moving.update(leaves)
        if leaves:
            groups.append((call, leaves))
    every_leaf = dict.fromkeys(leaf for leaves in leaves_of.values() for leaf in leaves)
    frozen = [leaf for leaf in every_leaf if leaf not in moving]
    call = grouped_call(groups)
    return Expression(optim.freeze, call, frozen) if frozen else call
