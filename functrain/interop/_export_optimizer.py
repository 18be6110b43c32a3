"""Our optimizer's state, as torch's optimizer and scheduler want it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import optax

from functrain import optim
from functrain._core import checks
from functrain._core.leaves import unbox
from functrain._core.types import PyTree
from functrain._io.streaming import unless_deferred
from functrain._mapping.entries import NameMapping
from functrain._mapping.slots import states_to_torch
from functrain._mapping.translation import Translation
from functrain.interop._lbfgs import joined_lbfgs, lbfgs_by_tensor
from functrain.interop._optimizer_parts import (
    Order,
    check_optax_fields,
    check_optimizer_dict,
    flat_order,
    translated,
)
from functrain.interop._order import HOW_TO_GET_IT, find_order
from functrain.interop._saved_parameters import is_ignored
from functrain.interop._tensors import owned
from functrain.interop.classes.live import is_torch_module
from functrain.interop.classes.optimizers import (
    FLAG_DEFAULTS,
    TorchOptimizer,
    is_lbfgs,
    row_of_rule,
)
from functrain.optim.stages import positions
from functrain.optim.stages.optimizer import as_stage, trained_leaves
from functrain.optim.stages.plain_optax import schedule_count
from functrain.optim.stages.rule_mapping import check_rule_sees_tensors
from functrain.optim.stages.stage import OptaxFields, Part, parts
from functrain.optim.stages.states import LBFGSState

_KEPT = {*FLAG_DEFAULTS, "initial_lr"}


class _Settings(NamedTuple):
    group: str
    """Its name in `optim.groups`."""
    options: dict[str, Any]
    """The entries of its `param_group`."""


def export_optimizer_state(
    state: Any,
    optimizer: optax.GradientTransformation,
    params: PyTree,
    order: Order | None = None,
    mapping: NameMapping | None = None,
    *,
    like: Mapping[str, Any] | None = None,
    group: str | None = None,
    flat: bool = False,
    optax_fields: OptaxFields | None = None,
    lr: float | None = None,
) -> dict[str, Any]:
    """A torch optimizer's complete `state_dict()`, in which `lr` is the next rate.

    Args:
        state: The state of `optimizer`.
        optimizer: Ours, with any wrappers. For a trainer, `trainer.optimizer`.
        params: The weights.
        order: torch's parameter names, in the order in which its optimizer holds them. Neighbours
            with the same group and decay here form a `param_group`, unless this is a list of lists.
            With `like`, it may be the torch module, and is not needed if `like` has the names.
        mapping: As for `import_weights`.
        like: The `state_dict()` of the optimizer that will load the result. It gives the groups,
            and the entries that only torch has, such as `fused` or OneCycleLR's `max_lr`.
        group: Export only this one of `optim.groups`, for a run with several torch optimizers.
        flat: Export the state of one flat parameter that holds all the weights.
        optax_fields: For a plain optax transformation, as for `optim.read_state`. Its
            hyperparameters cannot be read, so `like` must give them.
        lr: The next rate of a plain optax transformation that has a schedule.

    >>> from functrain import optim
    >>> opt, params = optim.sgd(0.5), {"bias": jnp.zeros(2)}
    >>> export_optimizer_state(opt.init(params), opt, params, ["bias"])["param_groups"][0]["lr"]
    0.5
    """
    params, translation = translated(params, mapping)
    if like is not None:
        check_optimizer_dict("like", like)
        order = find_order([like], order, translation.first_name)[0]
    elif order is None or is_torch_module(order):
        raise ValueError(f"without like=, order must be a list of names. {HOW_TO_GET_IT}")
    chosen = chosen_parts(state, optimizer, params, group)
    required = [name for part in chosen for name in part.params]
    translation.torch_order(
        [n for n in flat_order(order) if not is_ignored(n, translation)], required
    )
    for part in chosen:
        if part.rule is None:
            _check_optax_has_like(part, like, optax_fields or {}, lr)
    settings, states = by_tensor(state, optimizer, params, translation, chosen, like, optax_fields)
    if lr is not None:
        for name, own in settings.items():
            settings[name] = own._replace(options={"lr": float(lr)} | own.options)
    return as_state_dict(order, settings, states, translation, like, flat)


def chosen_parts(state: Any, optimizer: Any, params: PyTree, group: str | None) -> list[Part]:
    stage = as_stage(optimizer, "optimizer")
    found = list(parts(stage, state, trained_leaves(stage, params)))
    if group is not None:
        checks.one_of("group", group, [part.group for part in found])
    return [part for part in found if group in (None, part.group)]


def by_tensor(
    state: Any,
    optimizer: optax.GradientTransformation,
    params: PyTree,
    translation: Translation,
    chosen: Sequence[Part],
    like: Mapping[str, Any] | None,
    fields: OptaxFields | None,
    *,
    deferred: bool = False,
) -> tuple[dict[str, _Settings], dict[str, dict[str, Any]]]:
    """The settings and the state of each of torch's tensors that the `chosen` parts train."""
    stage = as_stage(optimizer, "optimizer")
    windows = positions.open_windows(stage, state, trained_leaves(stage, params))
    if any(unbox(window.has_grad).any() for window in windows):
        raise ValueError(
            "a window of accumulate is open, and torch's state has no place for its gradients. "
            "Finish the window, or call flush."
        )
    by_name = optim.read_state(optimizer, state, params, optax_fields=fields)
    check_optax_fields(chosen, fields)
    settings: dict[str, _Settings] = {}
    states: dict[str, dict[str, Any]] = {}
    for part in chosen:
        check_rule_sees_tensors(part, translation)
        settings |= _settings(part, translation)
        if isinstance(part.state, LBFGSState):
            states |= lbfgs_by_tensor(part.state, translation)
            continue
        row = _row_of(part)
        for link in translation.links_of(translation.without_aliases(part.params)):
            own = {name: by_name[name] for name in link.leaves if name in part.params}
            theirs = states_to_torch(translation, own, deferred=deferred)
            states |= _in_torch_form(theirs, row, like)
    return settings, states


def as_state_dict(
    order: Order,
    settings: Mapping[str, _Settings],
    states: Mapping[str, dict[str, Any]],
    translation: Translation,
    like: Mapping[str, Any] | None,
    flat: bool,
) -> dict[str, Any]:
    """The `state_dict()` of the optimizer that holds the tensors `order`."""
    names = [translation.first_name(name) or name for name in flat_order(order)]
    sizes = _group_sizes(names, settings, order, None if flat else like)
    if any(is_lbfgs(one.options) for one in settings.values()):
        joined = joined_lbfgs(states, names, translation)
        states = {names[0]: joined} if joined else {}
        if flat:
            names, sizes = names[:1], [1]
    elif flat:
        if len(sizes) != 1:
            raise ValueError("one flat parameter cannot have leaves with different settings")
        merged = _flattened([states.get(name) for name in names])
        states, names, sizes = ({names[0]: merged} if merged else {}), names[:1], [1]
    saved: dict[str, Any] = {"state": {}, "param_groups": []}
    start = 0
    for index, size in enumerate(sizes):
        members, old = names[start : start + size], like["param_groups"][index] if like else {}
        # `get_state_dict` keys each state by its parameter's name, where torch has its number.
        is_named = any(isinstance(key, str) for key in old.get("params", ()))
        keys = list(old["params"] if is_named else range(start, start + size))
        group = {**_group_entries(members, settings, old, translation), "params": keys}
        for key, name in zip(keys, members, strict=True):
            if name in states:
                saved["state"][key] = dict(states[name])
            elif like and translation.first_name(name) is None and key in like["state"]:
                saved["state"][key] = like["state"][key]  # a tensor that the mapping ignores
        if "step" in group:  # timm's Lamb and apex's fused optimizers count for the whole group
            steps = [saved["state"][key].pop("step", 0) for key in keys if key in saved["state"]]
            group["step"] = int(max(steps, default=group["step"]))
        saved["param_groups"].append(group)
        start += size
    return saved


def _group_entries(
    names: Sequence[str],
    settings: Mapping[str, _Settings],
    old: Mapping[str, Any],
    translation: Translation,
) -> dict[str, Any]:
    members = [name for name in names if name in settings]
    if not members:  # a group that is empty or frozen here has no settings of its own
        return {**next(iter(settings.values())).options, **old}
    own = settings[members[0]]
    for name in members:
        if settings[name].options != own.options:
            first, other = (translation.leaves_of(one)[0] for one in (members[0], name))
            raise ValueError(
                f"{first!r} and {other!r} are in one param_group of torch, "
                "but have different settings here"
            )
    kept = {key: value for key, value in old.items() if key not in own.options or key in _KEPT}
    if own.options.get("lr", 0) is None and "lr" in old:
        kept["lr"] = old["lr"]  # the rule has no use for it, but a scheduler logs it
    return {**own.options, **kept}


def _check_optax_has_like(
    part: Part, like: Mapping[str, Any] | None, fields: OptaxFields, lr: float | None
) -> None:
    if like is None:
        raise ValueError(
            "optax does not tell its hyperparameters. Pass like=, the state_dict() of the torch "
            "optimizer that will load the result."
        )
    if lr is None and schedule_count(part.state, fields) is not None:
        raise ValueError(
            "the rate of an optax schedule cannot be read. Pass "
            f"lr=schedule({part.position(fields)})."
        )


def _row_of(part: Part) -> TorchOptimizer | None:
    return row_of_rule(part.rule) if part.rule is not None else None


def _settings(part: Part, translation: Translation) -> dict[str, _Settings]:
    row, options = _row_of(part), part.options_by_leaf()
    extra: dict[str, Any] = {flag: FLAG_DEFAULTS[flag] for flag in (row.flags if row else ())}
    if part.rule is not None:
        if part.rule.shared_step:
            extra["step"] = 0  # `as_state_dict` moves the count here
        initial = getattr(part.rule.options.get("lr"), "initial_lr", None)
        if initial is not None:
            extra["initial_lr"] = float(initial)  # torch's schedulers want it when they resume
    settings = {}
    for name in part.params:
        for tensor in translation.tensors_of(name):
            settings[tensor] = _Settings(part.group, options.get(name, {}) | extra)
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
        entry = {f: unless_deferred(owned, slot) for f, slot in state.items() if f != "step"}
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
        field: np.concatenate([np.ravel(state[field]) for state in present])
        if any(np.ndim(state[field]) for state in present)
        else value
        for field, value in present[0].items()
    }
