"""An optimizer from the arithmetic for one leaf. Every rule of ours comes through here too."""

import keyword
import re
from collections.abc import Mapping, Sequence
from typing import Any

from functrain._core import checks
from functrain._core.selectors import check_selector
from functrain._core.stored_types import own_named_tuple
from functrain._core.types import Selector
from functrain._mapping.entries import NameMapping, ParsedMapping
from functrain.optim.stages.driver import Driver, OnPlateau
from functrain.optim.stages.optimizer import Optimizer, as_optimizer
from functrain.optim.stages.rule import Precompute, Rule, Slot, Update
from functrain.schedules import Plateau

_COUNTERS = ("count", "step")


def from_rule(
    name: str,
    update: Update,
    slots: Sequence[str] | Mapping[str, Slot | None] = (),
    *,
    no_decay: Selector | None = None,
    precompute: Precompute | None = None,
    whole_tensor: bool = False,
    mapping: NameMapping | None = None,
    any_axis_order: bool = False,
    sparse_rows: bool = False,
    needs_grad_norm: bool = False,
    shared_step: bool = False,
    state_name: str | None = None,
    **options: Any,
) -> Optimizer:
    """An optimizer that applies `update` to each leaf that has a gradient.

    It works with schedules, wrappers, sharding, checkpoints, the hand-over and `parity`. Give
    slots and options the names that they have in the torch class, and they cross by themselves.

    Args:
        name: What the optimizer is called when it is printed.
        update: `update(param, grad, state, options, step) -> (param, state)`, for one leaf in at
            least float32. `state` is a dict of its slots, and `step` is the number of this update
            of the leaf, an integer from 1. `options` has each option as an attribute.
        slots: The names of the arrays to keep for each leaf, which have its shape and start at 0.
            For other arrays, map each name to a `Slot`, or to `None` if these options need none.
        no_decay: Selects the leaves for which `options.weight_decay` is 0. `update` applies the
            decay itself, as it does every option.
        precompute: `precompute(options, steps) -> dict`, for numbers that depend on the step
            alone, such as bias corrections. It runs once, on a float vector of all leaves' steps,
            which is faster. `update` finds its own leaf's values among the options.
        whole_tensor: Whether an element's update depends on the others, as through a norm. The
            rule then sees a flax `kernel` with torch's order of axes, and never a part of a leaf.
        mapping: With `whole_tensor`, the model's mapping, as for `interop.export_weights`. The
            rule then sees each of torch's tensors by itself, also where leaves are stacked, joined
            or split, or have an axis for the heads.
        any_axis_order: With `whole_tensor`, let a kernel keep its own order of axes, which is
            faster. So do its slots of as many axes. `options.axes[i]` tells where torch's axis `i`
            is. A rule that only takes norms need not read that.
        sparse_rows: Keep the result only in the rows that the gradient touches; see `sparse_adam`.
        needs_grad_norm: Give `update` the 2-norm of all gradients as `options.grad_norm`. As with
            torch's `param_groups`, it covers all of `optim.groups` whose rule has this `name`.
        shared_step: Count each update of the optimizer for every leaf, with a gradient or not,
            as a class does that keeps `step` in its `param_group`.
        state_name: The name of the state's class, which checkpoints hold. It follows from `name`.
        **options: The hyperparameters. Each function among them, also in a tuple, is a schedule.
            One for `lr` that cycles the momentum replaces `momentum` or the first of `betas`.

    >>> def update(param, grad, state, options, step):
    ...     buffer = options.momentum * state["buffer"] + grad
    ...     return param - options.lr * jnp.sign(buffer), {"buffer": buffer}
    >>> opt = from_rule("signum", update, ["buffer"], lr=0.25, momentum=0.9)
    >>> float(opt.step(3.0, opt.init(1.0), 1.0)[0])
    0.75
    """
    if not isinstance(name, str) or not name:
        raise TypeError(f"name must be a string, got {name!r}")
    checks.function("update", update)
    if precompute is not None:
        checks.function("precompute", precompute)
    if no_decay is not None and "weight_decay" not in options:
        raise ValueError(f"no_decay needs an option called weight_decay, and {name} has none")
    if mapping is not None and (sparse_rows or not whole_tensor):
        raise ValueError("mapping is for a rule with whole_tensor=True and without sparse_rows")
    for given, is_given in (("grad_norm", needs_grad_norm), ("axes", any_axis_order)):
        if is_given and given in options:
            raise ValueError(f"no option of {name} can be called {given}: the rule is given that")
    parsed = None if mapping is None else ParsedMapping(mapping)
    slot_table = _checked_slots(slots)
    state_type = own_named_tuple(state_name or _class_name(name), (*_COUNTERS, *slot_table))
    rule = Rule(
        name,
        update,
        slot_table,
        checked_options(name, options),
        state_type,
        precompute=precompute,
        whole_tensor=whole_tensor,
        any_axis_order=any_axis_order,
        sparse_rows=sparse_rows,
        mapping=parsed,
        needs_grad_norm=needs_grad_norm,
        shared_step=shared_step,
    )
    undecayed = () if no_decay is None else check_selector("no_decay", no_decay)
    return with_plateau(Driver(rule, undecayed), options.get("lr"))


def with_plateau(driver: Driver, lr: object) -> Optimizer:
    """The driver as an optimizer, whose state also holds `lr` if that is a `Plateau`."""
    return as_optimizer(OnPlateau(driver, lr) if isinstance(lr, Plateau) else driver)


def _checked_slots(slots: Sequence[str] | Mapping[str, Slot | None]) -> dict[str, Slot | None]:
    if isinstance(slots, str):
        raise TypeError(f"slots must be a list of names, got {slots!r}")
    if not isinstance(slots, Mapping):
        slots = dict.fromkeys(slots, Slot())
    for field, slot in slots.items():
        if field in _COUNTERS:
            raise ValueError(f"a slot cannot be called {field!r}: every state keeps that itself")
        if not re.fullmatch(r"[a-zA-Z]\w*", str(field)) or keyword.iskeyword(field):
            raise ValueError(f"a slot's name must be one that an attribute can have, got {field!r}")
        if not isinstance(slot, Slot | None):
            raise TypeError(f"slots[{field!r}] must be an optim.Slot or None, got {slot!r}")
    return dict(slots)


def checked_options(name: str, given: Mapping[str, Any]) -> dict[str, Any]:
    options = dict(given)
    for key, value in given.items():
        if key == "lr" and value is None:  # the rule finds its rate itself
            continue
        if key == "lr" and isinstance(value, Plateau):
            value = value.lr
        if key in ("lr", "weight_decay"):
            options[key] = checks.number_or_schedule(key, value, at_least=0)
        elif isinstance(value, list):
            options[key] = tuple(value)
    # As in torch, a schedule that cycles the momentum overrides the optimizer's own.
    momentum = getattr(options.get("lr"), "momentum", None)
    if momentum is None:
        return options
    if "betas" in options:
        return {**options, "betas": (momentum, *options["betas"][1:])}
    if "momentum" in options:
        return {**options, "momentum": momentum}
    raise ValueError(
        f"{name} has no momentum for lr={options['lr']!r} to cycle. "
        "Give the schedule cycle_momentum=False."
    )


def _class_name(name: str) -> str:
    words = re.findall("[a-zA-Z][a-zA-Z0-9]*", name)
    return "".join(word.capitalize() for word in words) + "State"
