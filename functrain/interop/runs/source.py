"""`trainer_source`."""

import glob
import re
import textwrap
from collections.abc import Collection, Sequence
from typing import Any

from functrain._core.selectors import NameIndex
from functrain._core.tables import printable
from functrain._mapping.translation import without_wrappers
from functrain.interop._optimizer_parts import Order
from functrain.interop._order import saved_names, saved_shapes, state_dict_candidates
from functrain.interop.classes.expression import Expression, Given
from functrain.interop.classes.live import is_torch_module
from functrain.interop.runs.members import ask_whether_frozen
from functrain.interop.runs.options import (
    TRAINER_DEFAULTS,
    counts_steps,
    optimizer_call,
    trainer_options,
)
from functrain.interop.runs.plan import Plan
from functrain.interop.runs.sources import RunPath, read_run
from functrain.train import make_trainer

_AS_PYTHON = ("schedule", "ema_decay", "loss_scale", "microbatch_weight")
_PACKAGES = ("ema", "optim", "precision", "schedules")


def trainer_source(
    path: RunPath,
    *,
    order: Order | None = None,
    rule: str | None = None,
    schedule: Any = ...,
    steps_per_epoch: int | None = None,
    scheduler_every: float | None = None,
    step: int | None = None,
    ignore: Sequence[str] = (),
    together: bool = False,
    **keywords: Any,
) -> str:
    """The trainer that `import_run` would make, as Python to paste. It needs no torch.

    It asks for the same facts. The source takes a `loss_fn` for granted, and selects leaves by
    torch's names. A function that you pass stands in it under the name of its keyword. In place of
    a schedule, a decay, a loss scale or a `microbatch_weight`, you may pass Python as a string.

    Args:
        path: As for `import_run`.
        order: As for `import_run`. It is needed only if the groups cannot be told without it.
        rule: As for `import_run`, by name.
        schedule: As for `import_run`.
        steps_per_epoch: As for `import_run`.
        scheduler_every: As for `import_run`.
        step: As for `import_run`.
        ignore: As for `import_run`.
        together: As for `import_run`.
        **keywords: For `make_trainer`.

    >>> print(trainer_source("out/checkpoint-500"))  # doctest: +SKIP
    """
    unknown = keywords.keys() - TRAINER_DEFAULTS.keys()
    if unknown:
        raise TypeError(
            f"neither trainer_source nor make_trainer takes {', '.join(sorted(unknown))}"
        )
    answers: dict[str, Any] = keywords | {
        "order": order,
        "rule": rule,
        "schedule": schedule,
        "steps_per_epoch": steps_per_epoch,
        "scheduler_every": scheduler_every,
        "step": step,
        "ignore": ignore,
        "together": together,
    }
    for name in _AS_PYTHON:
        if isinstance(answers.get(name), str):
            answers[name] = Given(answers[name], None)
    plan = Plan(read_run(path, order if is_torch_module(order) else None), answers)
    has_roles, calls = plan.check_entries(), plan.group_calls()
    tensors = {
        without_wrappers(one.name): one.shape for one in state_dict_candidates(plan.run.weights())
    }
    members = _members(plan, calls, tensors) if has_roles else []
    trained = {name for names in members for name in names}
    options = trainer_options(plan, trained)
    position = plan.step(is_needed=counts_steps(options))
    idle = _without_state(plan, members)
    ask_whether_frozen(plan, idle)
    if plan.run.spellings and "frozen" not in plan.answers:
        plan.ask("frozen", "with globs for the base model's leaves, which the file does not hold.")
    plan.questions.raise_if_any()

    def as_selector(names: Collection[str]) -> list[str]:
        return _globs(names, tensors)

    for name, chosen in (("frozen", tensors.keys() - trained), ("may_be_unused", idle)):
        given = options.get(name) or []
        if chosen and not callable(given):
            options[name] = [*as_selector(chosen), *([given] if isinstance(given, str) else given)]
    return _module(plan, optimizer_call(calls, members, as_selector), options, position)


def _module(plan: Plan, optimizer: Expression, options: dict[str, Any], step: int) -> str:
    for name, value in options.items():
        if not _is_printable(value):
            options[name] = Given(name, value)
    trainer = Expression(make_trainer, Given("loss_fn", None), Given("optimizer", None), **options)
    body = (
        f"optimizer = {optimizer.source()}\ntrainer = {trainer.source().removeprefix('train.')}\n"
    )
    packages = [name for name in _PACKAGES if re.search(rf"(?<![\w.'])({name})\.", body)]
    imports = f"from functrain import {', '.join(sorted(['make_trainer', *packages]))}\n"
    if "jnp." in body:
        imports = f"import jax.numpy as jnp\n\n{imports}"
    remark = printable(f"The trainer of {plan.run.description}, at step {step}.")
    comment = textwrap.fill(remark, 88, initial_indent="# ", subsequent_indent="# ")
    return "\n".join([imports, comment, body])


def _is_printable(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_printable, value))
    return value is None or isinstance(value, int | float | str | Expression)


def _members(plan: Plan, calls: Sequence[Expression], tensors: dict[str, Any]) -> list[list[str]]:
    """The tensors of each group. Their order within it does not matter here."""
    optimizers = [entry.value for entry in plan.optimizers]
    shapes = saved_shapes(optimizers)
    has_all = len(saved_names(optimizers)) == len(tensors) and "order" not in plan.answers
    if has_all and all(shape is not None for own in shapes for shape in own):
        if len({call.source() for call in calls}) == 1:
            return [list(tensors), *[[]] * (len(calls) - 1)]
        by_shape = [set(own) for own in shapes]
        if sum(map(len, by_shape)) == len(set(tensors.values())):  # no shape is in two groups
            return [[name for name in tensors if tensors[name] in own] for own in by_shape]
    order = plan.order(lambda name: name, lambda name: False)
    if order is None:
        return []
    return [list(map(without_wrappers, names)) for names in plan.by_group(order)]


def _without_state(plan: Plan, members: list[list[str]]) -> list[str]:
    groups = saved_shapes([entry.value for entry in plan.optimizers])
    idle = []
    for names, shapes in zip(members, groups, strict=False):
        if len(names) == len(shapes) and any(shape is not None for shape in shapes):
            idle += [name for name, shape in zip(names, shapes, strict=True) if shape is None]
    return idle


def _globs(chosen: Collection[str], known: Collection[str]) -> list[str]:
    """Few globs that select exactly `chosen`. A whole layer is named without its tensors' names."""
    index, wanted = NameIndex(known), set(chosen)
    globs, covered = [], set[str]()
    tried = set()
    for name in sorted(wanted):
        if name in covered:
            continue
        parts = [glob.escape(part) for part in name.split(".")]
        any_layer = ["*" if part.isdigit() else part for part in parts]
        candidates = [f"*.{parts[-1]}"] if parts[-1] == "bias" else []
        for own in (any_layer, parts):
            candidates += [".".join([*own[:end], "*"]) for end in range(1, len(own))]
            candidates.append(".".join(own))
        for candidate in candidates:
            if candidate in tried:
                continue
            tried.add(candidate)
            matched = set(index.matching(candidate))
            if name in matched and matched <= wanted:
                globs.append(candidate)
                covered |= matched
                break
    return globs
