"""A torch optimizer's state, as ours."""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import optax

from functrain import optim
from functrain._base.types import HostArray, PyTree
from functrain._frameworks.tensors import on_host, plain
from functrain._mapping.entries import NameMapping
from functrain._mapping.slots import States, states_from_torch
from functrain._mapping.translation import Translation
from functrain._stages import positions
from functrain._stages.driver import Driver
from functrain._stages.optax_state import OptaxFields
from functrain._stages.optimizer import as_stage, trained_leaves
from functrain._stages.stage import Part, parts
from functrain._torch_classes import schedulers
from functrain._trees.leaves import refuse, shown
from functrain.interop._optimizer_parts import (
    Order,
    StateDict,
    check_optax_fields,
    check_optimizer_dict,
    flat_order,
    translated,
)


class _Saved(NamedTuple):
    """What the files say about one parameter."""

    slots: dict[str, HostArray]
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
    *,
    optax_fields: OptaxFields | None = None,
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
        optax_fields: For a plain optax transformation, as for `optim.read_state`. Its
            hyperparameters cannot be read, so they are not compared.

    >>> from functrain import optim
    >>> saved = {"state": {0: {"momentum_buffer": np.ones(2)}}, "param_groups": [{"params": [0]}]}
    >>> opt = optim.sgd(0.1, momentum=0.9)
    >>> import_optimizer_state(saved, opt, {"bias": jnp.zeros(2)}, ["bias"]).momentum_buffer
    {'bias': Array([1., 1.], dtype=float32)}
    """
    params, translation = translated(params, mapping)
    stage = as_stage(optimizer, "optimizer")
    leaves, state = trained_leaves(stage, params), optimizer.init(params)
    fresh = optim.read_state(optimizer, state, params, optax_fields=optax_fields)
    fresh_parts = list(parts(stage, state, leaves))
    check_optax_fields(fresh_parts, optax_fields)
    names = translation.torch_order(flat_order(order), leaves)
    entries = _by_name(list(_read(saved, scheduler)), names, translation)
    _check_order(entries, translation)
    _check_slots(fresh_parts, fresh, entries, translation)

    theirs = {name: {"step": entry.step, **entry.slots} for name, entry in entries.items()}
    by_name = states_from_torch(translation, theirs, fresh)
    for name in by_name:
        if "step" not in fresh[name]:
            del by_name[name]["step"]
    state = optim.write_state(optimizer, state, params, by_name, optax_fields=optax_fields)
    latest = max((entry.step for entry in entries.values()), default=0)

    def position(part: Part) -> int:
        own = [entries[tensor] for name in part.params for tensor in translation.tensors_of(name)]
        guess = latest if isinstance(saved, Mapping) else max((e.step for e in own), default=0)
        found = {guess if entry.position is None else entry.position for entry in own}
        if len(found) > 1:
            raise ValueError(f"schedulers at {sorted(found)} would share one schedule here")
        return max(found, default=0)

    state = positions.moved_to(stage, state, leaves, position, optax_fields or {})
    notes = [
        f"{shown(name)} is frozen here, so its saved state is left out"
        for name in translation.links
        if name not in leaves and _has_slots(name, entries, translation)
    ]
    for window in positions.open_windows(stage, state, leaves):
        notes.append(f"a window was open, and torch saved none of its {window.calls} gradients")
    for part in parts(stage, state, leaves):
        notes += _disagreements(part, entries, translation)
    if notes:
        summary = "the saved optimizer and this one disagree:"
        warnings.warn("\n  ".join([summary, *notes]), stacklevel=2)
    return state


def _read(saved: Any, scheduler: Any) -> Iterator[_Saved]:
    optimizers = list(saved) if isinstance(saved, list | tuple) else [saved]
    states = scheduler if isinstance(scheduler, list | tuple) else [scheduler] * len(optimizers)
    if len(states) != len(optimizers):
        raise ValueError(f"got {len(optimizers)} optimizers but {len(states)} schedulers")
    for one, its_scheduler in zip(optimizers, states, strict=True):
        check_optimizer_dict("saved", one)
        position = None if its_scheduler is None else schedulers.position_of(its_scheduler)
        for group in one["param_groups"]:
            names = group.get("param_names") or [None] * len(group["params"])
            for index, name in zip(group["params"], names, strict=True):
                slots = {k: v for k, v in one["state"].get(index, {}).items() if v is not None}
                # SGD and Muon count no steps; that a leaf has had one is all that matters there.
                step = int(plain(slots.pop("step", bool(slots))))
                yield _Saved({k: on_host(v) for k, v in slots.items()}, step, group, position, name)


def _by_name(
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
            f"saved has {entry.name!r} where order has {name!r}"
            for name, entry in entries.items()
            if entry.name and translation.first_name(entry.name) not in (None, name)
        ],
    )


def _check_slots(
    found: Sequence[Part], fresh: States, entries: Mapping[str, _Saved], translation: Translation
) -> None:
    problems = []
    for part in found:
        rule = part.stage.rule.name if isinstance(part.stage, Driver) else "optax"
        for name in part.params:
            kept = sorted(fresh[name].keys() - {"step"})
            for tensor in translation.tensors_of(name):
                saved = sorted(entries[tensor].slots)
                if saved and saved != kept:
                    problems.append(f"{tensor!r}: {rule} keeps {kept}, but saved has {saved}")
    refuse("the saved state does not fit this optimizer", problems)


def _has_slots(name: str, entries: Mapping[str, _Saved], translation: Translation) -> bool:
    tensors = translation.tensors_of(name)
    return any(entries[tensor].slots for tensor in tensors if tensor in entries)


def _disagreements(
    part: Part, entries: Mapping[str, _Saved], translation: Translation
) -> list[str]:
    leaves: dict[str, list[str]] = {}
    for name, options in positions.options_by_leaf(part).items():
        group = entries[translation.tensors_of(name)[0]].group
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
