"""A torch optimizer's state, as ours."""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import optax

from functrain._core.leaves import Leaves, refuse, shown
from functrain._core.types import PyTree
from functrain.interop._layouts import torch_shape
from functrain.interop._mapping import NameMapping
from functrain.interop._optimizer_parts import (
    Order,
    check_optimizer_dict,
    driver_of,
    flat_order,
    options_by_leaf,
    plain,
    translated,
)
from functrain.interop._tensors import as_leaf, on_host
from functrain.interop._translation import Translation
from functrain.optim._driver import Driver
from functrain.optim._optimizer import as_stage, trained_leaves
from functrain.optim._stage import Part, Stage, parts, replace_parts

StateDict = Mapping[str, Any]


class _Saved(NamedTuple):
    """What the files say about one parameter."""

    slots: dict[str, Any]
    step: int
    group: StateDict
    position: int | None
    """Where its optimizer's scheduler stands."""
    name: str | None
    """Known only if the optimizer was made from `named_parameters()`."""


def import_optimizer_state(
    saved: StateDict | Sequence[StateDict],
    optimizer: optax.GradientTransformation,
    params: PyTree,
    order: Order,
    scheduler: StateDict | Sequence[StateDict] | None = None,
    mapping: NameMapping | None = None,
) -> Any:
    """The state in which `optimizer` goes on where a torch optimizer stopped.

    It warns where the saved hyperparameters differ from those of `optimizer`, which are the ones
    that count. A single flat parameter, as in AniGen, is cut into the leaves of `order`.

    Args:
        saved: The torch optimizer's `state_dict()`, or a list of them.
        optimizer: Ours, with any wrappers. For a trainer, `trainer.optimizer`.
        params: The weights, already imported. Master weights are copied from them.
        order: torch's parameter names, in the order in which its optimizers hold them.
        scheduler: The scheduler's `state_dict()`, or one for each optimizer. Without it, schedules
            go on from the largest step count, which is too early if steps were skipped.
        mapping: As for `import_weights`.

    >>> from functrain import optim
    >>> saved = {"state": {0: {"momentum_buffer": np.ones(2)}}, "param_groups": [{"params": [0]}]}
    >>> opt = optim.sgd(0.1, momentum=0.9)
    >>> import_optimizer_state(saved, opt, {"bias": jnp.zeros(2)}, ["bias"]).momentum_buffer
    {'bias': Array([1., 1.], dtype=float32)}
    """
    params, translation = translated(params, mapping)
    stage = as_stage(optimizer, "optimizer")
    leaves = trained_leaves(stage, params)
    names = translation.ordered(flat_order(order), leaves)
    entries = _by_leaf(list(_read(saved, scheduler)), names, translation)
    _check_order(entries, translation)
    notes = [
        f"{shown(name)} is frozen here, so its saved state is left out"
        for name, entry in entries.items()
        if entry.slots and name not in leaves
    ]
    latest = max((entry.step for entry in entries.values()), default=0)

    def restore(part: Part) -> Any:
        own = [entries[name] for name in sorted(part.params)]
        steps = [entry.step for entry in own]
        guess = latest if isinstance(saved, Mapping) else max(steps, default=0)
        positions = {guess if entry.position is None else entry.position for entry in own}
        if len(positions) > 1:
            raise ValueError(f"schedulers at {sorted(positions)} would share one schedule here")
        slots = _slots(part, entries, translation)
        return part.state._replace(
            **slots,
            count=as_leaf(np.array(max(positions, default=0)), part.state.count),
            step=as_leaf(np.array(steps), part.state.step),
        )

    state = replace_parts(stage, optimizer.init(params), leaves, restore)
    state = positioned(stage, state, leaves, notes)
    for part in parts(stage, state, leaves):
        notes += _disagreements(part, entries)
    if notes:
        summary = "the saved optimizer and this one disagree:"
        warnings.warn("\n  ".join([summary, *notes]), stacklevel=2)
    return state


def _read(saved: Any, scheduler: Any) -> Iterator[_Saved]:
    optimizers = list(saved) if isinstance(saved, list | tuple) else [saved]
    schedulers = scheduler if isinstance(scheduler, list | tuple) else [scheduler] * len(optimizers)
    if len(schedulers) != len(optimizers):
        raise ValueError(f"got {len(optimizers)} optimizers but {len(schedulers)} schedulers")
    for one, its_scheduler in zip(optimizers, schedulers, strict=True):
        check_optimizer_dict("saved", one)
        position = None if its_scheduler is None else scheduler_position(its_scheduler)
        for group in one["param_groups"]:
            names = group.get("param_names") or [None] * len(group["params"])
            for index, name in zip(group["params"], names, strict=True):
                slots = {k: v for k, v in one["state"].get(index, {}).items() if v is not None}
                # SGD and Muon count no steps; that a leaf has had one is all that matters there.
                step = int(plain(slots.pop("step", bool(slots))))
                yield _Saved({k: on_host(v) for k, v in slots.items()}, step, group, position, name)


def scheduler_position(scheduler: Any) -> int:
    if isinstance(scheduler, Mapping) and "last_epoch" in scheduler:
        return int(scheduler["last_epoch"])
    if isinstance(scheduler, Mapping) and scheduler.get("_schedulers"):  # ChainedScheduler
        return scheduler_position(scheduler["_schedulers"][0])
    raise ValueError(f"scheduler must be a torch scheduler's state_dict(), got {scheduler!r:.200}")


def _by_leaf(
    entries: list[_Saved], names: list[str], translation: Translation
) -> dict[str, _Saved]:
    if len(entries) == len(names):
        return dict(zip(names, entries, strict=True))
    if len(entries) != 1 or any(value.ndim > 1 for value in entries[0].slots.values()):
        raise ValueError(f"order has {len(names)} names, but saved has {len(entries)} parameters")
    (flat,) = entries
    pieces = {
        field: translation.split(value, names, f"the flat {field}")
        if value.ndim
        else dict.fromkeys(names, value)
        for field, value in flat.slots.items()
    }
    return {
        n: flat._replace(name=None, slots={f: values[n] for f, values in pieces.items()})
        for n in names
    }


def _check_order(entries: Mapping[str, _Saved], translation: Translation) -> None:
    """Only names of the whole model count: a group may be named from one of its layers."""
    refuse(
        "order is not that of the saved optimizer",
        [
            f"saved has {entry.name!r} where order has {translation.links[name].names[0]!r}"
            for name, entry in entries.items()
            if entry.name
            and translation.is_known(saved := translation.unwrapped(entry.name))
            and saved not in translation.links[name].names
        ],
    )


def _slots(part: Part, entries: Mapping[str, _Saved], translation: Translation) -> dict[str, Any]:
    driver = driver_of(part)
    fields = driver.read_slots(part.state, part.params)
    values: dict[str, dict[str, Any]] = {field: {} for field in fields}
    problems = []
    for name in part.params:
        saved, link = entries[name].slots, translation.links[name]
        fresh = {field: leaves[name] for field, leaves in fields.items() if name in leaves}
        if saved and set(saved) != set(fresh):
            needs = f"{driver.rule.name} keeps {sorted(fresh)}"
            problems.append(f"{link.names[0]!r}: {needs}, but saved has {sorted(saved)}")
            continue
        for field, value in saved.items():
            like = fresh[field]
            expected = torch_shape(link.layout, like.shape) if like.ndim else ()
            if value.shape != expected:
                found = f"expected shape {expected}, found {value.shape}"
                problems.append(f"{field} of {link.names[0]!r}: {found}. Is order right?")
            else:
                ours = link.layout.from_torch(value) if like.ndim else value
                values[field][name] = as_leaf(ours, like)
    refuse("the saved state does not fit this optimizer", problems)
    return {field: fields[field].merge(values[field]) for field in fields}


def positioned(stage: Stage, state: Any, params: Leaves, notes: list[str]) -> Any:
    """`state` with its fresh wrappers' counters set to fit the rules' counts."""
    return _at_call(stage, state, params, _calls_made(stage, state, params), notes)


def _calls_made(stage: Stage, state: Any, params: Leaves) -> int:
    """The fewest calls that explain every rule's count."""
    children = stage.children(state, params)
    if not children:
        return int(state.count) if isinstance(stage, Driver) else 0
    return stage.calls_for(max(_calls_made(*child[1:]) for child in children))


def _at_call(stage: Stage, state: Any, params: Leaves, calls: int, notes: list[str]) -> Any:
    state, inner_calls = stage.at_call(state, calls)
    if lost := calls - stage.calls_for(inner_calls):
        notes.append(f"a window was open, and torch saved none of its {lost} gradients")
    children = stage.children(state, params)
    return stage.with_children(state, [_at_call(*c[1:], inner_calls, notes) for c in children])


def _disagreements(part: Part, entries: Mapping[str, _Saved]) -> list[str]:
    leaves: dict[str, list[str]] = {}
    for name, options in options_by_leaf(part).items():
        group = entries[name].group
        for key, ours in options.items():
            floor = 1e-6 * plain(group.get("initial_lr", 0)) if key == "lr" else 0
            if key in group and not _agree(ours, saved := plain(group[key]), floor):
                leaves.setdefault(f"{key} is {saved} there and {ours} here", []).append(name)
        # Only this key tells the two AdamWs apart.
        if "betas" in group and ("correct_bias" in group) != ("correct_bias" in options):
            leaves.setdefault("just one of the two is transformers' AdamW", []).append(name)
    return [
        f"{text}, for {shown(names[0])}" + f" and {len(names) - 1} more" * (len(names) > 1)
        for text, names in leaves.items()
    ]


def _agree(ours: Any, saved: Any, floor: float) -> bool:
    if isinstance(ours, tuple) and isinstance(saved, tuple) and len(ours) == len(saved):
        return all(_agree(a, b, floor) for a, b in zip(ours, saved, strict=True))
    if isinstance(ours, float) and isinstance(saved, int | float):
        return math.isclose(ours, saved, rel_tol=2e-6, abs_tol=floor)
    return bool(ours == saved)
