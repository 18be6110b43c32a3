"""Our optimizer's state, as torch's optimizer and scheduler want it."""

import bisect
import itertools
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import optax

from functrain import optim
from functrain._base import checks
from functrain._base.types import PyTree
from functrain._mapping.entries import NameMapping
from functrain._mapping.slots import states_to_torch
from functrain._mapping.translation import Translation
from functrain._stages import positions
from functrain._stages.driver import Driver
from functrain._stages.optax_state import OptaxFields, schedule_count
from functrain._stages.optimizer import as_stage, trained_leaves
from functrain._stages.stage import Part, parts
from functrain._torch_classes.optimizers import FLAG_DEFAULTS, TorchOptimizer, row_of_rule
from functrain._trees.leaves import unbox
from functrain.interop._optimizer_parts import (
    Order,
    check_optax_fields,
    check_optimizer_dict,
    flat_order,
    translated,
)
from functrain.interop._tensors import owned

_KEPT = {*FLAG_DEFAULTS, "initial_lr"}


def export_optimizer_state(
    state: Any,
    optimizer: optax.GradientTransformation,
    params: PyTree,
    order: Order,
    mapping: NameMapping | None = None,
    *,
    like: Mapping[str, Any] | None = None,
    group: str | None = None,
    flat: bool = False,
    optax_fields: OptaxFields | None = None,
) -> dict[str, Any]:
    """A torch optimizer's complete `state_dict()`, in which `lr` is the next rate.

    Args:
        state: The state of `optimizer`.
        optimizer: Ours, with any wrappers. For a trainer, `trainer.optimizer`.
        params: The weights.
        order: torch's parameter names, in the order in which its optimizer holds them. Neighbours
            with the same group and decay here form a `param_group`, unless this is a list of lists.
        mapping: As for `import_weights`.
        like: The `state_dict()` of the optimizer that will load the result. It gives the groups,
            and the entries that only torch has, such as `fused` or OneCycleLR's `max_lr`.
        group: Export only this one of `optim.groups`, for a run with several torch optimizers.
        flat: Export one flat parameter, as AniGen has.
        optax_fields: For a plain optax transformation, as for `optim.read_state`. Its
            hyperparameters cannot be read, so `like` must give them.

    >>> from functrain import optim
    >>> opt, params = optim.sgd(0.5), {"bias": jnp.zeros(2)}
    >>> export_optimizer_state(opt.init(params), opt, params, ["bias"])["param_groups"][0]["lr"]
    0.5
    """
    params, translation = translated(params, mapping)
    chosen = _chosen_parts(state, optimizer, params, group)
    by_name = optim.read_state(optimizer, state, params, optax_fields=optax_fields)
    check_optax_fields(chosen, optax_fields)
    names = translation.torch_order(flat_order(order), (n for part in chosen for n in part.params))
    settings: dict[str, tuple[str, dict[str, Any]]] = {}
    states: dict[str, dict[str, Any]] = {}
    for part in chosen:
        if not isinstance(part.stage, Driver):
            _check_optax_has_like(part, like, optax_fields or {})
        settings |= _settings(part, translation)
        own = states_to_torch(translation, {name: by_name[name] for name in part.params})
        states |= _in_torch_form(own, _row_of(part), like)
    sizes = _group_sizes(names, settings, order, None if flat else like)
    if flat:
        if len(sizes) != 1:
            raise ValueError("one flat parameter cannot have leaves with different settings")
        merged = _flattened([states.get(name) for name in names])
        states, names, sizes = ({names[0]: merged} if merged else {}), names[:1], [1]

    groups = []
    ends = list(itertools.accumulate(sizes))
    extras = [{}] * len(sizes) if like is None else like["param_groups"]
    for start, end, extra in zip([0, *ends], ends, extras, strict=False):
        members = [name for name in names[start:end] if name in settings]
        if differing := [name for name in members if settings[name] != settings[members[0]]]:
            first, other = (translation.leaves_of(name)[0] for name in (members[0], differing[0]))
            raise ValueError(
                f"{first!r} and {other!r} are in one param_group of torch, "
                "but have different settings here"
            )
        # A group that is empty or frozen here has no settings of its own.
        _, options = settings[members[0]] if members else next(iter(settings.values()))
        kept = {k: v for k, v in extra.items() if not members or k not in options or k in _KEPT}
        groups.append({**options, **kept, "params": list(range(start, end))})
    indexed = {index: states[name] for index, name in enumerate(names) if name in states}
    return {"state": indexed, "param_groups": groups}


def export_scheduler_state(
    state: Any,
    optimizer: optax.GradientTransformation,
    params: PyTree,
    exported: Mapping[str, Any],
    *,
    like: Mapping[str, Any] | None = None,
    group: str | None = None,
    optax_fields: OptaxFields | None = None,
) -> dict[str, Any]:
    """A torch scheduler's `state_dict()`, at the position of our schedule.

    `exported` is the result of `export_optimizer_state`, and `group` is as there. `like` is the
    `state_dict()` of the scheduler that will load the result; SequentialLR, ChainedScheduler and
    CosineAnnealingWarmRestarts need it, since they hold more than a position.

    >>> from functrain import optim
    >>> opt, params = optim.sgd(0.5), {"bias": jnp.zeros(2)}
    >>> exported = export_optimizer_state(state := opt.init(params), opt, params, ["bias"])
    >>> export_scheduler_state(state, opt, params, exported)["last_epoch"]
    0
    """
    check_optimizer_dict("exported", exported)
    chosen = _chosen_parts(state, optimizer, translated(params, None)[0], group, warn=False)
    counts = {positions.position_of(part, optax_fields or {}) for part in chosen if part.params}
    if len(counts) != 1:
        raise ValueError(f"the groups' schedules stand at {sorted(counts)}; choose one with group=")
    rates = [entry["lr"] for entry in exported["param_groups"]]
    position = {"last_epoch": 0, "lr_lambdas": [None] * len(rates)} if like is None else like
    return _moved_to(position, counts.pop(), rates)


def _moved_to(scheduler: Mapping[str, Any], step: int, rates: list[float]) -> dict[str, Any]:
    moved = {**scheduler, "_last_lr": rates}
    if "last_epoch" in moved:
        moved |= {"last_epoch": step, "_step_count": step + 1}
    if "T_cur" in moved:
        moved |= {"T_cur": step, "T_i": moved["T_0"]}
        while moved["T_cur"] >= moved["T_i"]:
            moved |= {"T_cur": moved["T_cur"] - moved["T_i"], "T_i": moved["T_i"] * moved["T_mult"]}
    if "_milestones" in moved:
        inner, index = list(moved["_schedulers"]), bisect.bisect_right(moved["_milestones"], step)
        inner[index] = _moved_to(inner[index], step - [0, *moved["_milestones"]][index], rates)
        moved["_schedulers"] = inner
    elif "_schedulers" in moved:
        moved["_schedulers"] = [_moved_to(inner, step, rates) for inner in moved["_schedulers"]]
    return moved


def _chosen_parts(
    state: Any, optimizer: Any, params: PyTree, group: str | None, warn: bool = True
) -> list[Part]:
    stage = as_stage(optimizer, "optimizer")
    leaves = trained_leaves(stage, params)
    windows = positions.open_windows(stage, state, leaves)
    if warn and any(unbox(window.has_grad).any() for window in windows):
        message = "a window of accumulate is open, and torch's state has no place for its gradients"
        warnings.warn(f"{message}. Call flush first to keep them.", stacklevel=3)
    found = list(parts(stage, state, leaves))
    if group is not None:
        checks.one_of("group", group, [part.group for part in found])
    return [part for part in found if group in (None, part.group)]


def _check_optax_has_like(part: Part, like: Mapping[str, Any] | None, fields: OptaxFields) -> None:
    if like is None:
        raise ValueError(
            "optax does not tell its hyperparameters. Pass like=, the state_dict() of the torch "
            "optimizer that will load the result."
        )
    if schedule_count(part.state, fields) is not None:
        warnings.warn(
            "the rate of an optax schedule cannot be read, so lr is that of like. Set it to "
            f"schedule({positions.position_of(part, fields)}) in each param_group.",
            stacklevel=3,
        )


def _row_of(part: Part) -> TorchOptimizer | None:
    return row_of_rule(part.stage.rule) if isinstance(part.stage, Driver) else None


def _settings(part: Part, translation: Translation) -> dict[str, tuple[str, dict[str, Any]]]:
    """For each of torch's tensors, its group here and the entries of its `param_group`."""
    row, options = _row_of(part), positions.options_by_leaf(part)
    extra: dict[str, Any] = {flag: FLAG_DEFAULTS[flag] for flag in (row.flags if row else ())}
    if isinstance(part.stage, Driver):
        initial = getattr(part.stage.rule.options.get("lr"), "initial_lr", None)
        if initial is not None:
            extra["initial_lr"] = float(initial)  # torch's schedulers want it when they resume
    settings = {}
    for name in part.params:
        for tensor in translation.tensors_of(name):
            settings[tensor] = part.group, options.get(name, {}) | extra
    return settings


def _in_torch_form(
    states: Mapping[str, Mapping[str, Any]],
    row: TorchOptimizer | None,
    like: Mapping[str, Any] | None,
) -> dict[str, dict[str, Any]]:
    """Each state as the torch class keeps it. A tensor that has had no update has none."""
    step_form = row.step if row else _step_form(like)
    formed = {}
    for name, state in states.items():
        entry = {field: owned(slot) for field, slot in state.items() if field != "step"}
        if step_form is not None and "step" in state:
            step = state["step"]
            entry["step"] = step if step_form == "int" else np.array(step, np.float32)
        if entry and (state.get("step", 1) or (row and row.state_is_eager)):
            formed[name] = entry
    return formed


def _step_form(like: Mapping[str, Any] | None) -> str | None:
    """For a class that is not in the table. torch's own turn an int into a tensor as they load."""
    example = next(iter(like["state"].values()), None) if like else None
    if not example:
        return "int"
    if "step" not in example:
        return None
    return "int" if isinstance(example["step"], int) else "tensor"


def _group_sizes(
    names: list[str], settings: Mapping[str, Any], order: Order, like: Mapping[str, Any] | None
) -> list[int]:
    if like is not None:
        check_optimizer_dict("like", like)
        sizes = [len(group["params"]) for group in like["param_groups"]]
        if sum(sizes) != len(names):
            raise ValueError(f"order has {len(names)} names, but like has {sum(sizes)} parameters")
        return sizes
    if not any(isinstance(item, str) for item in order):
        return [len(item) for item in order]
    sizes, current = [0], None
    for name in names:
        if current is not None and settings.get(name, current) != current:
            sizes.append(0)
        sizes[-1] += 1
        current = settings.get(name, current)
    return sizes


def _flattened(states: list[dict[str, Any] | None]) -> dict[str, Any] | None:
    present = [state for state in states if state]
    if not present:
        return None
    if len(present) < len(states) or len({float(s.get("step", 0)) for s in present}) > 1:
        raise ValueError(
            "one flat parameter has one step count, but these leaves have had different numbers "
            "of updates. precision.master_grads gives each a gradient on every step."
        )
    return {
        field: np.concatenate([state[field].ravel() for state in present])
        if any(np.ndim(state[field]) for state in present)
        else value
        for field, value in present[0].items()
    }
