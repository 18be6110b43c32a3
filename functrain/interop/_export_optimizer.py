"""Our optimizer's state, as torch's optimizer and scheduler want it."""

import bisect
import itertools
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import optax

from functrain._core import checks
from functrain._core.leaves import Leaves, flatten, is_box, unbox
from functrain._core.types import PyTree
from functrain.interop._mapping import NameMapping
from functrain.interop._optimizer_parts import (
    Order,
    check_optimizer_dict,
    driver_of,
    flat_order,
    options_by_leaf,
    translated,
)
from functrain.interop._tensors import owned
from functrain.interop._translation import Translation
from functrain.optim._optimizer import as_stage, trained_leaves
from functrain.optim._stage import Part, Stage, parts
from functrain.schedules._described import base_rate

# The entries of a param_group that choose an implementation and change no number.
_FLAG_DEFAULTS = {"foreach": None, "differentiable": False, "capturable": False, "fused": None}
_KEPT = {*_FLAG_DEFAULTS, "initial_lr"}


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

    >>> from functrain import optim
    >>> opt, params = optim.sgd(0.5), {"bias": jnp.zeros(2)}
    >>> export_optimizer_state(opt.init(params), opt, params, ["bias"])["param_groups"][0]["lr"]
    0.5
    """
    params, translation = translated(params, mapping)
    chosen = _chosen_parts(state, optimizer, params, group)
    names = translation.ordered(flat_order(order), (n for part in chosen for n in part.params))
    settings = {name: entry for part in chosen for name, entry in _settings(part).items()}
    states = {name: s for part in chosen for name, s in _states(part, translation).items()}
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
            raise ValueError(
                f"{members[0]!r} and {differing[0]!r} are in one param_group of torch, "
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
    counts = {int(part.state.count) for part in chosen if driver_of(part) and part.params}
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
    state, leaves = jax.tree.map(unbox, state, is_leaf=is_box), trained_leaves(stage, params)
    if warn and _has_open_window(stage, state, leaves):
        message = "a window of accumulate is open, and torch's state has no place for its gradients"
        warnings.warn(f"{message}. Call flush first to keep them.", stacklevel=3)
    found = list(parts(stage, state, leaves))
    if group is not None:
        checks.one_of("group", group, [part.group for part in found])
    return [part for part in found if group in (None, part.group)]


def _has_open_window(stage: Stage, state: Any, params: Leaves) -> bool:
    children = stage.children(state, params)
    return stage.is_open(state) or any(_has_open_window(*child[1:]) for child in children)


def _settings(part: Part) -> dict[str, tuple[str, dict[str, Any]]]:
    rule = driver_of(part).rule
    extra: dict[str, Any] = {flag: _FLAG_DEFAULTS[flag] for flag in rule.torch_flags}
    if (initial := base_rate(rule.options["lr"])) is not None:
        extra["initial_lr"] = float(initial)  # torch's schedulers want it when they resume
    return {name: (part.group, own | extra) for name, own in options_by_leaf(part).items()}


def _states(part: Part, translation: Translation) -> dict[str, dict[str, Any]]:
    driver = driver_of(part)
    rule, states = driver.rule, {}
    fields = {field: flatten(getattr(part.state, field)) for field in driver.slot_names}
    for name, step in zip(sorted(part.params), np.asarray(part.state.step), strict=True):
        layout = translation.links[name].layout
        slots = {field: np.asarray(v[name]) for field, v in fields.items() if name in v}
        state: dict[str, Any] = {
            field: owned(layout.to_torch(x) if x.ndim else x) for field, x in slots.items()
        }
        if rule.torch_step is not None:
            state["step"] = int(step) if rule.torch_step == "int" else np.array(step, np.float32)
        if state and (step or rule.torch_state_is_eager):
            states[name] = state
    return states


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
