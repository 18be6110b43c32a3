"""A live torch optimizer and scheduler, as ours."""

import glob
from dataclasses import dataclass
from types import EllipsisType
from typing import Any

from functrain import optim
from functrain._core.types import PyTree, ScalarOrSchedule
from functrain._mapping.entries import NameMapping
from functrain.interop.classes.expression import Expression
from functrain.interop.runs import members
from functrain.interop.runs.plan import Plan
from functrain.interop.runs.sources.live import read_live
from functrain.interop.runs.weights import MappedRun, Trees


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
    scheduler_every: float | None = None,
    step: int | None = None,
    rule: str | None = None,
    schedule: ScalarOrSchedule | EllipsisType | None = ...,
) -> Port:
    """The functrain optimizer that matches a torch optimizer and its scheduler.

    It reads the objects as `interop.import_run` reads a file, and asks for what they do not tell,
    such as the rule of a subclass. A scheduler that has not stepped yet counts updates, unless you
    pass `steps_per_epoch` or `scheduler_every`.

    Args:
        model: The torch module, which gives the names.
        optimizer: Its optimizer, or a list of them.
        scheduler: Its scheduler if it has one, or a list with one or `None` for each optimizer.
        params: Your JAX parameters. The result then uses their names, and has a `state`.
        mapping: As for `interop.import_weights`.
        total_steps: How far to tabulate a scheduler's own Python function.
        steps_per_epoch: How many updates make an epoch, if the scheduler steps once an epoch.
        scheduler_every: As for `interop.import_run`.
        step: How many updates the run has made, if neither the optimizer nor the scheduler counts
            them. timm's schedulers do not.
        rule: As for `interop.import_run`.
        schedule: As for `interop.import_run`.

    >>> print(port(model, torch.optim.AdamW(model.parameters(), 3e-4)))  # doctest: +SKIP
    """
    run = read_live(model, optimizer, scheduler)
    run.prove("total_steps=", total_ticks=total_steps)
    if scheduler_every is None and members.is_unstepped(run):
        scheduler_every = steps_per_epoch or 1
    answers = {
        "steps_per_epoch": steps_per_epoch,
        "scheduler_every": scheduler_every,
        "step": step,
        "rule": rule,
        "schedule": schedule,
    }
    plan = Plan(run, answers)
    calls = plan.group_calls()
    plan.questions.raise_if_any()

    like = members.shapes_of(run) if params is None else params
    mapped = MappedRun(run, Trees(like, None), mapping, None)
    ours, order = mapped.params, plan.value("order")
    saved = members.saved_tensors(plan, order, ours)
    frozen, _ = members.frozen_and_unused(plan, saved, ours, like)
    resolved = None if mapping is None else mapped.mapping
    call = members.whole_call(plan, calls, order, ours, resolved, frozen, _as_globs)
    if frozen:
        call = Expression(optim.freeze, call, _as_globs(frozen))
    built, source = call.build(), call.source()
    state = None if params is None else members.optimizer_state(built, params, ours, saved)
    modules = "optim, schedules" if "schedules." in source else "optim"
    return Port(built, f"from functrain import {modules}\n\nopt = {source}\n", state)


def _as_globs(names: list[str]) -> list[str]:
    return [glob.escape(name) for name in names]
