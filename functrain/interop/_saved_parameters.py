"""What torch's optimizers and schedulers have saved, parameter by parameter."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from functrain._core.tensors import on_host, plain
from functrain._io.streaming import unless_deferred
from functrain._mapping.translation import Translation
from functrain.interop._matching import Tensor
from functrain.interop._optimizer_parts import StateDict, check_optimizer_dict
from functrain.interop._plateau import is_plateau
from functrain.interop.classes.optimizers import is_lbfgs
from functrain.interop.classes.schedulers import position_of
from functrain.interop.classes.timm_schedulers import is_timm_s


class SavedParameter(NamedTuple):
    slots: dict[str, Tensor]
    step: int
    group: StateDict
    optimizer: StateDict
    scheduler: StateDict | None
    updates: int | None
    """How many its optimizer has made, if it counts them."""
    position: int = 0
    """The number of the next update, once the clock has been read."""
    understood: Sequence[str] = ()
    """Keys of its group that are none of the rule's options, and have been taken care of."""
    is_rule_told: bool = False
    """Whether the user has said which rule wrote it."""


def as_list(saved: Any, scheduler: Any) -> tuple[list[StateDict], list[StateDict | None]]:
    """One optimizer or several, and a scheduler or `None` for each."""
    optimizers = list(saved) if isinstance(saved, list | tuple) else [saved]
    for optimizer in optimizers:
        check_optimizer_dict("saved", optimizer)
        listed = {key for group in optimizer["param_groups"] for key in group["params"]}
        strays = [key for key, state in optimizer["state"].items() if state and key not in listed]
        if strays:
            raise ValueError(
                f"the saved optimizer has a state for {strays[0]!r}, which is in no group"
            )
    if not isinstance(scheduler, list | tuple):
        return optimizers, [scheduler] * len(optimizers)
    if not scheduler:  # as Lightning saves a run without one
        return optimizers, [None] * len(optimizers)
    if len(scheduler) != len(optimizers):
        raise ValueError(f"got {len(optimizers)} optimizers but {len(scheduler)} schedulers")
    return optimizers, list(scheduler)


def updates_of(optimizer: StateDict) -> int | None:
    """The largest step count. apex's fused optimizers keep theirs in the `param_group`."""
    holders = [*optimizer["state"].values(), *optimizer["param_groups"]]
    counts = [int(plain(one["step"])) for one in holders if "step" in one]
    keeps_state = any(group.get("momentum", True) for group in optimizer["param_groups"])
    if not counts and keeps_state and not any(optimizer["state"].values()):
        return 0
    return max(counts, default=None)


def ticks_of(scheduler: StateDict | None) -> int | None:
    """How often it has stepped. A plateau counts metrics, and timm's schedulers keep no count."""
    if scheduler is None or is_plateau(scheduler) or is_timm_s(scheduler):
        return None
    return position_of(scheduler)


def saved_parameters(
    optimizers: Sequence[StateDict],
    schedulers: Sequence[StateDict | None],
    order: Sequence[str],
    translation: Translation,
) -> dict[str, SavedParameter]:
    """By the first of each tensor's names. Tensors that the mapping ignores are left out."""
    entries = [entry for pair in zip(optimizers, schedulers, strict=True) for entry in _read(*pair)]
    if len(entries) == len(order):
        kept = [
            (n, e) for n, e in zip(order, entries, strict=True) if not is_ignored(n, translation)
        ]
        names = translation.torch_order([name for name, _ in kept], ())
        return dict(zip(names, [entry for _, entry in kept], strict=True))
    names = translation.torch_order(order, ())
    if len(entries) != 1 or any(slot.ndim > 1 for slot in entries[0].slots.values()):
        listed = set(names)
        unlisted = [n for n in translation.links if translation.tensors_of(n)[0] not in listed]
        hint = f"; {translation.only_ours(unlisted[0])}" if unlisted else ""
        raise ValueError(
            f"order has {len(order)} names, but saved has {len(entries)} parameters{hint}"
        )
    return _cut_apart(entries[0], names, translation)


def is_ignored(torch_name: str, translation: Translation) -> bool:
    is_ours = translation.first_name(torch_name) is not None
    return not is_ours and translation.mapping.ignores(translation.unwrapped(torch_name))


def _read(optimizer: StateDict, scheduler: StateDict | None) -> Iterator[SavedParameter]:
    updates = updates_of(optimizer)
    for group in optimizer["param_groups"]:
        for key in group["params"]:
            if is_lbfgs(group):  # its one state spans all parameters, and crosses by itself
                has_stepped = any(optimizer["state"].values())
                yield SavedParameter({}, int(has_stepped), group, optimizer, scheduler, updates)
                continue
            state = optimizer["state"].get(key, {})
            slots = {f: _slot(f, x) for f, x in state.items() if x is not None and f != "step"}
            # SGD and Muon count no steps; that a leaf has had one is all that matters there.
            shared_step = group.get("step", 1) if slots else 0
            step = int(plain(state.get("step", shared_step)))
            yield SavedParameter(slots, step, group, optimizer, scheduler, updates)


def _slot(field: str, value: Any) -> Tensor:
    try:
        return unless_deferred(on_host, value)
    except ValueError as error:
        raise ValueError(f"the saved state's {field!r} is not an array: {error}") from None


def _cut_apart(
    flat: SavedParameter, names: list[str], translation: Translation
) -> dict[str, SavedParameter]:
    slots: dict[str, dict[str, Tensor]] = {name: {} for name in names}
    for field, slot in flat.slots.items():
        vector = np.asarray(slot)
        pieces = dict.fromkeys(names, vector)
        if vector.ndim:
            pieces = translation.split(vector, names, f"the flat {field}")
        for name, piece in pieces.items():
            slots[name][field] = piece
    return {name: flat._replace(slots=slots[name]) for name in names}
