"""Different optimizers for different leaves."""

from collections.abc import Mapping
from typing import TypeAlias

import jax
import optax

from functrain._core.leaves import Leaves, quoted, refuse
from functrain._core.selectors import check_selector
from functrain._core.types import Arrays, Schedule, Selector
from functrain.optim.stages.optimizer import Optimizer, as_optimizer, as_stage
from functrain.optim.stages.stage import (
    Call,
    Child,
    Stage,
    check_state_type,
    join_groups,
    refuse_if_it_needs_loss,
    with_grad_norms,
)

_DEFAULT = "default"
_States: TypeAlias = dict[str, optax.OptState]


class _Groups(Stage):
    """The state is a dict from each group's name to its optimizer's state."""

    def __init__(self, selectors: dict[str, Selector], stages: dict[str, Stage]) -> None:
        for stage in stages.values():
            refuse_if_it_needs_loss(stage, "groups")
        self.selectors, self.stages = selectors, stages

    def _split(self, params: Leaves) -> dict[str, Leaves]:
        params = params.as_group()
        members: dict[str, Leaves] = {}
        owner: dict[str, str] = {}
        overlaps = []
        for group, selector in self.selectors.items():
            members[group] = params.select(selector, f"group {group!r}")
            for name in members[group]:
                if owner.setdefault(name, group) != group:
                    overlaps.append(f"{quoted(name)} is in both {owner[name]!r} and {group!r}")
        refuse("groups overlap", overlaps)
        leftovers = params.without(owner)
        if len(self.stages) > len(self.selectors):
            members[_DEFAULT] = leftovers
        else:
            refuse("leaves are in no group, and there is no default", list(map(quoted, leftovers)))
        return members

    def trained(self, params: Leaves) -> Leaves:
        members = self._split(params)
        names: list[str] = []
        for group, stage in self.stages.items():
            names.extend(stage.trained(members[group]))
        return params.only(names)

    def leaves_by_norm(self, params: Leaves) -> dict[str, list[str]]:
        by_rule: dict[str, list[str]] = {}
        for group, members in self._split(params).items():
            for rule, names in self.stages[group].leaves_by_norm(members).items():
                by_rule.setdefault(rule, []).extend(names)
        return by_rule

    def init(self, params: Leaves) -> _States:
        states = {}
        for group, members in self._split(params).items():
            states[group] = self.stages[group].init(members)
        return states

    def children(self, state: _States, params: Leaves) -> list[Child]:
        check_state_type(state, dict)
        if set(state) != set(self.stages):
            raise ValueError(f"state: expected groups {list(self.stages)}, found {list(state)}")
        children = []
        for group, members in self._split(params).items():
            children.append(Child(group, self.stages[group], state[group], members))
        return children

    def with_children(self, state: _States, states: list[optax.OptState]) -> _States:
        return dict(zip(self.stages, states, strict=True))

    def step(
        self, grads: Arrays, state: _States, params: Leaves, call: Call
    ) -> tuple[Arrays, _States]:
        moved: Arrays = {}
        states = {}
        call = with_grad_norms(self, grads, params, call)
        for group, stage, group_state, members in self.children(state, params):
            group_grads = {name: grads[name] for name in members if name in grads}
            group_moved, states[group] = stage.step(group_grads, group_state, members, call)
            moved |= group_moved
        return moved, states

    def rates(self, state: _States) -> dict[str, jax.Array]:
        rates = {}
        for group, stage in self.stages.items():
            for inner_group, rate in stage.rates(state[group]).items():
                rates[join_groups(group, inner_group)] = rate
        return rates

    def schedules(self) -> dict[str, Schedule]:
        schedules = {}
        for group, stage in self.stages.items():
            for inner_group, schedule in stage.schedules().items():
                schedules[join_groups(group, inner_group)] = schedule
        return schedules

    def __repr__(self) -> str:
        named = {group: (sel, self.stages[group]) for group, sel in self.selectors.items()}
        default = None if _DEFAULT in named else self.stages.get(_DEFAULT)
        return f"groups({named!r}, default={default!r})"


def groups(
    groups: Mapping[str, tuple[Selector, optax.GradientTransformation]],
    default: optax.GradientTransformation | None = None,
) -> Optimizer:
    """One optimizer for each named `(selector, optimizer)` pair, like torch's `param_groups`.

    A leaf in two groups, or in none when there is no default, is an error.

    Args:
        groups: For each group's name, the selector of its leaves and their optimizer.
        default: The optimizer of all other leaves. Their group is named `"default"`.

    >>> from functrain import optim
    >>> opt = groups({"head": ("head.*", optim.sgd(0.5))}, default=optim.adamw(0.25))
    >>> rates = opt.next_lr(opt.init({"body": 1.0, "head": {"w": 1.0}}))
    >>> {name: float(rate) for name, rate in rates.items()}
    {'head': 0.5, 'default': 0.25}
    """
    if not isinstance(groups, Mapping) or (not groups and default is None):
        raise ValueError(f"groups must map names to (selector, optimizer) pairs, got {groups!r}")
    selectors, stages = {}, {}
    for name, pair in groups.items():
        if not isinstance(name, str) or not name:
            raise ValueError(f"groups must have non-empty strings as names, got {name!r}")
        if type(pair) not in (tuple, list) or len(pair) != 2:
            raise ValueError(f"groups[{name!r}] must be (selector, optimizer), got {pair!r}")
        selectors[name] = check_selector(f"groups[{name!r}][0]", pair[0])
        stages[name] = as_stage(pair[1], f"groups[{name!r}][1]")
    if default is not None:
        if _DEFAULT in stages:
            raise ValueError(f"groups cannot have one named {_DEFAULT!r} beside the default")
        stages[_DEFAULT] = as_stage(default, "default")
    return as_optimizer(_Groups(selectors, stages))
