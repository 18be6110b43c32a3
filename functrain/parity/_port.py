"""A live torch optimizer and scheduler, as ours."""

import inspect
import math
from dataclasses import dataclass
from typing import Any

from functrain import interop, optim
from functrain._base.types import PyTree
from functrain._mapping.entries import NameMapping
from functrain._mapping.translation import Translation
from functrain._torch_classes.expression import Expression
from functrain._torch_classes.live import (
    group_names,
    group_options,
    named_parameters,
    scheduler_state,
    unwrapped,
)
from functrain._torch_classes.optimizers import OPTIMIZERS, arguments_of, rule_of_class
from functrain._torch_classes.schedulers import Scheduled, position_of, schedule_for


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
) -> Port:
    """The functrain optimizer that matches a torch optimizer and its scheduler.

    The scheduler is taken to step once for each update. What cannot be translated exactly, such
    as a subclass, is an error that names it.

    Args:
        model: The torch module, which gives the names.
        optimizer: Its optimizer.
        scheduler: Its scheduler, if it has one.
        params: Your JAX parameters. The result then uses their names, and has a `state`.
        mapping: As for `interop.import_weights`.
        total_steps: How far to tabulate a scheduler's own Python function.

    >>> print(port(model, torch.optim.AdamW(model.parameters(), 3e-4)))  # doctest: +SKIP
    """
    optimizer, parameters = unwrapped(optimizer), named_parameters(model)
    rule = rule_of_class(type(optimizer))
    if rule is None:
        raise ValueError(
            f"cannot port {type(optimizer).__qualname__}: it is not among the classes of "
            "torch.optim that functrain has, and a subclass may do anything"
        )
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        raise ValueError("cannot port the optimizer's step hooks")
    if scheduler is None and any("initial_lr" in group for group in optimizer.param_groups):
        raise ValueError("the optimizer has a scheduler: pass it too")
    members = group_names(optimizer, parameters)
    ours = dict(zip(parameters, parameters, strict=True))
    if params is not None:
        ours = dict(
            zip(parameters, Translation(params, mapping).ordered(parameters, ()), strict=True)
        )

    calls = [_call(rule, optimizer, scheduler, index, total_steps) for index in range(len(members))]
    trained = [
        [ours[name] for name in names if parameters[name].requires_grad] for names in members
    ]
    expression = _grouped(
        [(call, names) for call, names in zip(calls, trained, strict=True) if names]
    )
    moving = {name for names in trained for name in names}
    if frozen := [name for name in ours.values() if name not in moving]:
        expression = Expression(optim.freeze, expression, frozen)

    built, state = expression.build(), None
    if params is not None:
        saved = optimizer.state_dict(), built, params, members
        state = interop.import_optimizer_state(
            *saved, scheduler and scheduler.state_dict(), mapping
        )
    modules = "optim, schedules" if scheduler is not None else "optim"
    return Port(built, f"from functrain import {modules}\n\nopt = {expression.source()}\n", state)


def _call(
    rule: str, optimizer: Any, scheduler: Any, index: int, total_steps: int | None
) -> Expression:
    row, group = OPTIMIZERS[rule], optimizer.param_groups[index]
    options = arguments_of(rule, group_options(group))
    rate = options.pop("lr")
    if scheduler is not None:
        state = scheduler_state(scheduler, optimizer)
        current, rate = rate, schedule_for(Scheduled(state, group, index, total_steps))
        schedule, position = rate.build(), position_of(state)
        if not math.isclose(
            found := float(schedule(position)),
            current,
            rel_tol=1e-5,
            abs_tol=1e-6 * float(schedule(0)),
        ):
            raise ValueError(
                f"cannot port the rate of param_group {index}: {type(scheduler).__name__} gives "
                f"{found:g} at step {position}, but the group has {current:g}. "
                "Does something else change it?"
            )
    return Expression(
        row.factory, rate, **{k: v for k, v in options.items() if v != row.defaults[k]}
    )


def _grouped(groups: list[tuple[Expression, list[str]]]) -> Expression:
    if not groups:
        raise ValueError("the optimizer has no parameter that requires a gradient")
    if len(groups) == 1:
        return groups[0][0]
    if len(groups) == 2:
        for (call, _), (other, spared) in (groups, groups[::-1]):
            default = inspect.signature(other.function).parameters.get("weight_decay")
            undecayed = default and other.keywords.get("weight_decay", default.default) == 0
            if (
                undecayed
                and call.having(weight_decay=0).source() == other.having(weight_decay=0).source()
            ):
                return call.having(no_decay=spared)
    return Expression(
        optim.groups, {f"group{i}": (names, call) for i, (call, names) in enumerate(groups)}
    )
