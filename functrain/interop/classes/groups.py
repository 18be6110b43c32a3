"""Saved `param_group`s: which rule wrote them, and the call that builds the same optimizer."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from functrain import optim
from functrain._core.tensors import plain
from functrain.interop.classes.expression import Expression
from functrain.interop.classes.optimizers import FLAG_DEFAULTS, OPTIMIZERS

Group = Mapping[str, Any]

# What optimizers and schedulers note in a group, beside the hyperparameters.
_RECORDS = {"params", "param_names", "step", "initial_lr", "max_lr", "min_lr", "swa_lr"}
_RECORDS |= {"base_momentum", "max_momentum", *FLAG_DEFAULTS}
# Options of look-alike classes, each with the value at which it changes nothing.
_SWITCHED_OFF = {
    "amsgrad": False,
    "bias_correction": True,
    "caution": False,
    "corrected_weight_decay": False,
    "decoupled_weight_decay": False,
    "maximize": False,
    "set_grad_none": True,
}
_OF_LOOK_ALIKES = ("bias_correction", "caution", "corrected_weight_decay", "set_grad_none")
_OF_TORCH = ("foreach", "differentiable")  # its classes have had both since version 2.0
# Options that mark a rule whose slots look like another's, as Lamb's do like Adam's.
_MARKS = {"trust_clip", "trust_coeff", "trust_coefficient", "always_adapt", "use_nvlamb"}
_MARKS |= {"lr_in_momentum", "relative_step", "line_search_fn"}
_NO_OPTIONS = ("no_decay", "mapping", "max_lr_snapshot")  # though factories take them
# torch and timm added these options later, so an older file lacks them.
_ADDED_LATER = {"maximize", "decoupled_weight_decay"}
_ADDED_LATER |= {"caution", "corrected_weight_decay", "decoupled_decay"}


def unknown_keys(group: Group, options: Collection[str]) -> list[str]:
    """The keys of `group` that are none of a rule's `options`, and are not known to be harmless."""
    unknown = []
    for key, value in group.items():
        is_off = key in _SWITCHED_OFF and plain(value) == _SWITCHED_OFF[key]
        # In a class that we lack, such as timm's SGDW, this key may be the only sign of it.
        is_idle = key == "max_lr_snapshot" and "corrected_weight_decay" in options
        if not (key in options or key in _RECORDS or is_off or is_idle):
            unknown.append(key)
    return unknown


def refuse_other_rules(rule: str, group: Group, options: Collection[str]) -> None:
    foreign = [key for key in group if key in _MARKS and key not in options]
    lacking = [key for key in options if key in _MARKS and key not in group]
    if foreign:
        sign = f"has the options {', '.join(foreign)}, which {rule} lacks"
    elif lacking and rule in OPTIMIZERS and "lr" in group:
        sign = f"lacks the options {', '.join(lacking)}, which {rule} has"
    else:
        return
    remedy = "Write it with optim.from_rule"
    for name in fitting_rules(group, ()):
        if not unknown_keys(group, OPTIMIZERS[name].rule.options):
            remedy = f"Its options are those of optim.{name}"
    raise ValueError(
        f"the saved optimizer {sign}: it is another rule, whose steps would differ. {remedy}."
    )


def fitting_rules(group: Group, slots: Collection[str]) -> list[str]:
    """The rules that may have written this group and these slots, with the fewest unknown keys."""
    misfits = {}
    for name, row in OPTIMIZERS.items():
        if row.defaults.keys() - {*group, *_ADDED_LATER, *_NO_OPTIONS}:
            continue
        rule = row.rule
        if any(key not in group and key not in _ADDED_LATER for key in rule.options):
            continue
        if set(slots) <= {*rule.state_type._fields, *row.scratch}:
            missing = [key for key in rule.options if key not in group]
            unused = [key for key in group if key not in rule.options]
            misfits[name] = len(unknown_keys(group, rule.options)), len(unused), len(missing)
    fitting = [name for name, misfit in misfits.items() if misfit == min(misfits.values())]
    if fitting != ["adam", "adamw"]:
        return fitting
    if "decoupled_weight_decay" in group:
        return ["adamw" if group["decoupled_weight_decay"] else "adam"]
    return fitting  # before torch 2.6, their states looked the same


class UnknownRule(Exception):
    """Its text follows the optimizer's name, and says why its rule is not certain."""


def live_rule(saved: Group, name: str | None) -> str:
    """`name` is that of our rule for the optimizer's class, or else the class's own."""
    if name is None or name not in OPTIMIZERS:
        raise UnknownRule(f"is a {name}, which functrain lacks, and a subclass may do anything")
    for group in saved["param_groups"]:
        if name == "adamw" and not group.get("decoupled_weight_decay", True):
            raise UnknownRule("is an AdamW whose group turns decoupled_weight_decay off")
    return name


def saved_rule(saved: Group, named: str | None, understood: Collection[str]) -> str:
    """The rule that has written this state. `named` is what the run's settings call it."""
    group = saved["param_groups"][0]
    slots = {field for state in saved["state"].values() for field in state} - {"step"}
    names = fitting_rules(group, slots)
    if names == ["adam", "adamw"]:
        if not any(plain(one["weight_decay"]) for one in saved["param_groups"]):
            names = ["adam"]  # without decay they are the same
        elif named is not None:
            names = [named]
    if len(names) != 1:
        which = f"may be {' or '.join(names)}" if names else "is none that functrain has"
        options = unknown_keys(group, ())
        raise UnknownRule(f"has the options {options} and the slots {sorted(slots)}, and {which}")
    (name,) = names
    row = OPTIMIZERS[name]
    options = [*row.rule.options, *understood]
    for one in saved["param_groups"]:
        refuse_other_rules(name, one, options)
        # A string is a group's label. Anything else may be part of another rule.
        extra = [key for key in unknown_keys(one, options) if not isinstance(one[key], str)]
        lacking = []
        if row.package == "torch.optim":  # which many libraries' classes nearly copy
            extra += [key for key in _OF_LOOK_ALIKES if key in one and key not in options]
            if "decoupled_weight_decay" not in one:
                lacking = [key for key in _OF_TORCH if key in row.flags and key not in one]
        if extra or lacking:
            sign = f"also has the options {extra}" if extra else f"lacks torch's {lacking}"
            raise UnknownRule(
                f"looks like {name}, but {sign}, so it may be another library's. If it takes the "
                f"same steps, pass rule={name!r}"
            )
    return name


def rule_call(factory: Callable[..., optim.Optimizer], group: Group, rate: Any) -> Expression:
    """`factory(rate, ...)` with each option of `group` that is not its default."""
    keywords = {}
    for key, parameter in list(inspect.signature(factory).parameters.items())[1:]:
        if key in group and plain(group[key]) != parameter.default:
            keywords[key] = plain(group[key])
    if not group.get("corrected_weight_decay", True):
        keywords.pop("max_lr_snapshot", None)  # timm notes it even where nothing reads it
    return Expression(factory, rate, **keywords)


def grouped_call(groups: Sequence[tuple[Expression, Any]]) -> Expression:
    """One optimizer for pairs of a rule's call and the selector of its leaves."""
    if not groups:
        raise ValueError("the optimizer has no parameter that requires a gradient")
    if len(groups) == 1:
        return groups[0][0]
    if len(groups) == 2:
        for (call, _), (other, selector) in (groups, groups[::-1]):
            if _is_without_decay(other, call):
                return call.having(no_decay=selector)
    by_name = {f"group{index}": (selector, call) for index, (call, selector) in enumerate(groups)}
    return Expression(optim.groups, by_name)


def refuse_separate_norms(optimizers: Sequence[Sequence[Expression]]) -> None:
    """Given each optimizer's calls. As groups of one, they would share the gradients' norm."""
    clipping = 0
    for calls in optimizers:
        lambs = [call for call in calls if call.function is optim.lamb]
        clipping += any(call.keywords.get("max_grad_norm", 1) is not None for call in lambs)
    if clipping > 1:
        raise ValueError(
            "several Lamb optimizers each clip by their own gradients' norm, but groups of "
            "optim.lamb share one. Build the optimizer yourself, with "
            "optim.clipped(optim.lamb(..., max_grad_norm=None), max_norm) for each."
        )


def _is_without_decay(call: Expression, other: Expression) -> bool:
    """Whether `call` is `other` with no weight decay."""
    parameters = inspect.signature(call.function).parameters
    if "no_decay" not in parameters or "weight_decay" not in parameters:
        return False
    if call.keywords.get("weight_decay", parameters["weight_decay"].default) != 0:
        return False
    return call.having(weight_decay=0).source() == other.having(weight_decay=0).source()
