"""`trainer_source`."""

import textwrap
from collections.abc import Sequence

from functrain._core.types import Shape
from functrain.interop._order import UnknownOrder, find_order, saved_shapes
from functrain.interop.classes.expression import Expression, Given
from functrain.interop.classes.groups import grouped_call
from functrain.interop.runs.members import by_group
from functrain.interop.runs.plan import Choices, Plan
from functrain.interop.runs.saved_run import SavedRun
from functrain.interop.runs.sources import RunPath, read_run
from functrain.train import make_trainer


def trainer_source(
    path: RunPath,
    *,
    rule: str | None = None,
    steps_per_epoch: int | None = None,
) -> str:
    """The trainer that `import_run` would make, as Python to paste. It needs no torch and no order.

    The source takes a `loss_fn` for granted. Where the file does not hold a schedule or an
    average's decay, it takes `schedule` or `ema_decay` for granted too, and a comment says so.

    Args:
        path: As for `import_run`.
        rule: As for `import_run`, by name.
        steps_per_epoch: As for `import_run`.

    >>> print(trainer_source("out/checkpoint-500"))  # doctest: +SKIP
    """
    plan = Plan(read_run(path), Choices(rule, None, steps_per_epoch, leaves_gaps=True))
    calls = plan.group_calls()
    optimizer = grouped_call(_with_selectors(plan, calls))
    options = plan.options()
    trainer = Expression(make_trainer, Given("loss_fn", None), Given("optimizer", None), **options)
    body = (
        f"optimizer = {optimizer.source()}\ntrainer = {trainer.source().removeprefix('train.')}\n"
    )

    packages = [name for name in ("ema", "optim", "precision", "schedules") if f"{name}." in body]
    imports = f"from functrain import {', '.join(sorted(['make_trainer', *packages]))}\n"
    if "jnp." in body:
        imports = f"import jax.numpy as jnp\n\n{imports}"
    remarks = [f"The trainer of {plan.run.description}, at step {plan.timing.step}."]
    remarks += [f"Assumed: {text}." for text in plan.report.assumed]
    comments = [
        textwrap.fill(_one_line(text), 88, initial_indent="# ", subsequent_indent="#   ")
        for text in remarks
    ]
    return "\n".join([imports, *comments, body])


def _one_line(text: str) -> str:
    """Names come from the file, and must not end the comment that they stand in."""
    return "".join(character if character.isprintable() else " " for character in text)


def _with_selectors(plan: Plan, calls: Sequence[Expression]) -> list[tuple[Expression, object]]:
    """Each distinct call, with the best selector that the file allows."""
    optimizers = [found.value for found in plan.run.optimizers]
    sources, all_shapes = [call.source() for call in calls], saved_shapes(optimizers)
    shapes: dict[int, list[Shape | None]] = {}
    for index, own in enumerate(all_shapes):
        if own:
            shapes.setdefault(sources.index(sources[index]), []).extend(own)
    if len(shapes) == 1:
        return [(calls[index], "*") for index in shapes]

    ranks = [
        {None if shape is None else len(shape) > 1 for shape in own} for own in shapes.values()
    ]
    if ranks in ([{True}, {False}], [{False}, {True}]):
        plan.report.assume(
            "leaves have as many axes as torch's tensors, by which the groups are told apart here. "
            "A stack of layers has one more"
        )
        tests = ["leaf.ndim > 1" if rank == {True} else "leaf.ndim <= 1" for rank in ranks]
        selectors = [Given(f"lambda name, leaf: {test}", None) for test in tests]
        return list(zip([calls[index] for index in shapes], selectors, strict=True))

    names: dict[int, list[str]] = {index: [] for index in shapes}
    try:
        # The base class reads the order off the file alone, where a source might ask torch.
        order = find_order(
            optimizers,
            None,
            lambda name: name,
            lambda: SavedRun.candidates(plan.run, lambda name: False),
        )
        for index, members in enumerate(by_group(plan.run, order.names)):
            names.get(sources.index(sources[index]), []).extend(members)
        plan.report.assume("your leaves have torch's names; if not, change the selectors")
    except UnknownOrder:
        names = {
            index: [f"<the {len(own)} tensors of param_group {index}>"]
            for index, own in shapes.items()
        }
        plan.report.assume(
            "you fill in each group's selector, since the file has no names for them"
        )
    return [(calls[index], names[index]) for index in shapes]
