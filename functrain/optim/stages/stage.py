"""The private contract between the driver, the wrappers and the trainer.

Trees are flattened once, at the outside. Stages pass leaves by name, and return new parameters,
never updates. A leaf without a gradient is absent from `grads`.
"""

import abc
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from functrain._core import cpu
from functrain._core.arithmetic import both, either
from functrain._core.leaves import Leaves
from functrain._core.norms import global_norm
from functrain._core.types import Arrays, Flag, PyTree, Schedule
from functrain.optim.stages.rule import Rule

KNOWN_NORM = "functrain_grad_norm"
"""The keyword by which a replay that has only some of the gradients tells the norm of all."""
EVALUATE = "functrain_evaluate"
"""The keyword by which the trainer gives an `Evaluate` to a stage that needs the loss."""

OptaxFields: TypeAlias = Mapping[str, str]
"""For fields of optax's states, such as `mu`, torch's name for the slot, such as `exp_avg`."""
Evaluate: TypeAlias = Callable[[Arrays], tuple[jax.Array, Arrays]]
"""From values for the trained leaves to the loss and its gradients."""

# Why a stage that evaluates the loss itself cannot have these wrappers and options of the trainer.
_CLASHES_WITH_LOSS = {
    "accumulate": "it would see only the last call's loss. Use microbatches= of make_trainer",
    "clipped": "it needs the true gradients of its loss",
    "max_grad_norm": "it needs the true gradients of its loss",
    "groups": "as in torch, it moves all its leaves together",
    "loss_scale": "a step cannot be skipped halfway, and torch's GradScaler refuses it too",
    "has_buffers": "torch would update them at each trial step. Let loss_fn close over them",
}


@dataclass(frozen=True)
class Call:
    """What holds for one call, besides its gradients."""

    active: Mapping[str, Flag]
    """For each gradient, whether it counts."""
    skipped: Flag = False
    """The call was found not finite: no leaf moves, and its window is dropped."""
    pauses_schedules: Flag = False
    """The call was skipped, and schedules must not advance."""
    extra: Mapping[str, Any] = field(default_factory=dict)
    """The caller's other keywords."""
    rows: Arrays = field(default_factory=dict)
    """For sparse rules, a bool for each row of the leaves whose touched rows the caller gave."""
    grad_norms: Arrays = field(default_factory=dict)
    """For the leaves of a rule that needs the gradients' norm, that norm, if it is known."""

    def skipping(self, flag: Flag, advance_schedule: bool) -> "Call":
        pauses = either(self.pauses_schedules, both(flag, not advance_schedule))
        return replace(self, skipped=either(self.skipped, flag), pauses_schedules=pauses)

    def touched_rows(self, name: str, grad: jax.Array) -> jax.Array:
        """The rows that the caller gave for this leaf, or else those whose gradient is not 0."""
        if name in self.rows:
            return self.rows[name]
        return jnp.any(grad != 0, axis=tuple(range(1, np.ndim(grad))))


class Child(NamedTuple):
    group: str
    """Empty unless the parent is `groups`."""
    stage: "Stage"
    state: PyTree
    params: Leaves


class Stage(abc.ABC):
    """An update rule, a plain optax transformation, or a wrapper around other stages."""

    window = 1
    """How many calls make one call of the children."""

    first_window = 1
    """How many make the first one."""

    takes_rows = False
    """Whether this stage reads `Call.rows`."""

    needs_loss = False
    """Whether this stage, or one inside it, evaluates the loss at weights of its own choice."""

    @abc.abstractmethod
    def init(self, params: Leaves) -> PyTree: ...

    @abc.abstractmethod
    def step(
        self, grads: Arrays, state: PyTree, params: Leaves, call: Call
    ) -> tuple[Arrays, PyTree]:
        """The parameters that may have moved, and the next state."""

    @abc.abstractmethod
    def rates(self, state: PyTree) -> dict[str, jax.Array]:
        """Each group's next rate. Without groups, the one key is the empty name."""

    def schedules(self) -> dict[str, Schedule]:
        """Each group's rate as a function of its count, with the keys of `rates`."""
        return {}

    def trained(self, params: Leaves) -> Leaves:
        """The leaves that can ever move. Every other method is given these alone."""
        return params

    def leaves_by_norm(self, params: Leaves) -> dict[str, list[str]]:
        """For each rule that needs the norm of the gradients as they are given here, its leaves."""
        return {}

    def children(self, state: PyTree, params: Leaves) -> list[Child]:
        return []

    def with_children(self, state: PyTree, states: list[PyTree]) -> PyTree:
        return state

    def unfrozen(self, state: PyTree, params: Leaves) -> dict[str, Flag]:
        """For leaves that are frozen for a time, whether the next call may move them.

        It is asked at the outside, so a frozen leaf is out of every wrapper's norm and finite
        check, whichever way round the wrappers are.
        """
        flags: dict[str, Flag] = {}
        for child in self.children(state, params):
            flags |= child.stage.unfrozen(child.state, child.params)
        return flags

    def flush(
        self, state: PyTree, params: Leaves, extra: Mapping[str, Any]
    ) -> tuple[Arrays, PyTree]:
        """Close every open window."""
        moved: Arrays = {}
        states = []
        for child in self.children(state, params):
            child_moved, child_state = child.stage.flush(child.state, child.params, extra)
            moved |= child_moved
            states.append(child_state)
        return moved, self.with_children(state, states)


class Wrapper(Stage):
    """A stage around one other. Its state is a NamedTuple with an `inner` field, or, if it keeps
    nothing of its own, the inner state itself."""

    state_type: type | None = None

    def __init__(self, inner: Stage) -> None:
        self.inner = inner
        self.needs_loss = inner.needs_loss

    def init(self, params: Leaves) -> PyTree:
        return self.inner.init(params)

    def step(
        self, grads: Arrays, state: PyTree, params: Leaves, call: Call
    ) -> tuple[Arrays, PyTree]:
        return self.inner.step(grads, state, params, call)

    def rates(self, state: PyTree) -> dict[str, jax.Array]:
        return self.inner.rates(self._inner_state(state))

    def schedules(self) -> dict[str, Schedule]:
        return self.inner.schedules()

    def trained(self, params: Leaves) -> Leaves:
        return self.inner.trained(params)

    def leaves_by_norm(self, params: Leaves) -> dict[str, list[str]]:
        return self.inner.leaves_by_norm(params)

    def children(self, state: PyTree, params: Leaves) -> list[Child]:
        return [Child("", self.inner, self._inner_state(state), params)]

    def with_children(self, state: PyTree, states: list[PyTree]) -> PyTree:
        (inner,) = states
        if self.state_type is None:
            return inner
        return state._replace(inner=inner)

    def _inner_state(self, state: PyTree) -> PyTree:
        if self.state_type is None:
            return state
        check_state_type(state, self.state_type)
        return state.inner


class Innermost(Stage):
    """A stage that moves the leaves itself: a rule's driver, or a plain optax transformation.

    Whoever reads or writes an optimizer's state does so through these methods. `fields` says which
    fields of an optax state are which of torch's slots, and a driver ignores it.
    """

    rule: Rule | None = None
    """`None` for plain optax, which tells neither its options nor its rate."""

    @abc.abstractmethod
    def slots(self, state: PyTree, params: Leaves, fields: OptaxFields) -> dict[str, Leaves]:
        """Each slot's arrays by leaf name."""

    @abc.abstractmethod
    def update_counts(self, state: PyTree, params: Leaves, fields: OptaxFields) -> jax.Array | None:
        """Each leaf's number of updates, in `vector_order`. `None` if none are counted."""

    @abc.abstractmethod
    def with_slots(
        self,
        state: PyTree,
        trees: Mapping[str, PyTree],
        counts: Mapping[str, Any],
        fields: OptaxFields,
    ) -> PyTree:
        """`state` with these slots, and these numbers of updates by leaf name."""

    @abc.abstractmethod
    def position(self, state: PyTree, fields: OptaxFields) -> int:
        """The number of the next update, which is what schedules are given."""

    @abc.abstractmethod
    def with_position(self, state: PyTree, position: int, fields: OptaxFields) -> PyTree: ...

    def options_by_leaf(self, state: PyTree, params: Leaves) -> dict[str, dict[str, Any]]:
        """For each leaf, the entries of its `param_group` at the next update, if they are known."""
        return {}

    def undecayed(self, params: Leaves) -> Leaves:
        return params.only(())


class Part(NamedTuple):
    """The one view of an optimizer: an innermost stage, with what its wrappers add up to."""

    group: str
    window: int
    stage: Innermost
    state: PyTree
    params: Leaves

    @property
    def rule(self) -> Rule | None:
        return self.stage.rule

    @property
    def rate(self) -> Any:
        """The rule's `lr`, a number or a schedule. `None` if it has none that can be read."""
        return None if self.rule is None else self.rule.options.get("lr")

    @property
    def shares_step(self) -> bool:
        return self.rule is not None and self.rule.shared_step

    def position(self, fields: OptaxFields | None = None) -> int:
        return self.stage.position(self.state, fields or {})

    def options_by_leaf(self) -> dict[str, dict[str, Any]]:
        return self.stage.options_by_leaf(self.state, self.params)


def with_grad_norms(stage: Stage, grads: Arrays, params: Leaves, call: Call) -> Call:
    """`call`, with the norms that the rules under `stage` need and that it lacks."""
    lacking: Arrays = {}
    for names in stage.leaves_by_norm(params).values():
        if all(name in call.grad_norms for name in names):
            continue
        if KNOWN_NORM in call.extra:
            norm = call.extra[KNOWN_NORM]
        else:
            own = {name: grads[name] for name in names if name in grads}
            norm = global_norm(own, active=call.active)
        lacking |= dict.fromkeys(names, norm)
    if not lacking:
        return call
    return replace(call, grad_norms={**call.grad_norms, **lacking})


def step_if_finite(
    stage: Stage,
    grads: Arrays,
    state: PyTree,
    params: Leaves,
    call: Call,
    finite: jax.Array,
    advance_schedule: bool,
    prepare: Callable[[Arrays], Arrays] = lambda grads: grads,
) -> tuple[Arrays, PyTree]:
    """A step that is left out unless `finite`. `prepare` runs inside it, so its results are never
    stored."""

    def update(skipped: Flag) -> tuple[Arrays, PyTree]:
        ready = grads if skipped is True else prepare(grads)
        moved, after = stage.step(ready, state, params, call.skipping(skipped, advance_schedule))
        return {**params, **moved}, after

    return cpu.unless_skipped(~finite, update, (dict(params), state))


def parts(stage: Stage, state: PyTree, params: Leaves) -> Iterator[Part]:
    """The innermost stages under `stage`, in the order of its groups."""
    if isinstance(stage, Innermost):
        yield Part("", 1, stage, state, params)
    for child in stage.children(state, params):
        for part in parts(child.stage, child.state, child.params):
            group = join_groups(child.group, part.group)
            yield part._replace(group=group, window=stage.window * part.window)


def replace_parts(
    stage: Stage, state: PyTree, params: Leaves, new: Callable[[Part], PyTree]
) -> PyTree:
    """`state` with `new(part)` as the state of each innermost stage."""
    states = iter([new(part) for part in parts(stage, state, params)])

    def rebuild(stage: Stage, state: PyTree, params: Leaves) -> PyTree:
        children = stage.children(state, params)
        if not children:
            return next(states)
        rebuilt = [rebuild(child.stage, child.state, child.params) for child in children]
        return stage.with_children(state, rebuilt)

    return rebuild(stage, state, params)


def refuse_if_it_needs_loss(stage: Stage, feature: str, reason: str | None = None) -> None:
    if stage.needs_loss:
        reason = reason or _CLASHES_WITH_LOSS[feature]
        raise ValueError(f"lbfgs does not work with {feature}: {reason}")


def vector_order(params: Leaves) -> list[str]:
    """The order of the leaves in a state's vector that has one element for each."""
    return sorted(params)


def join_groups(outer: str, inner: str) -> str:
    return ".".join(name for name in (outer, inner) if name)


def check_state_type(state: object, expected: type) -> None:
    if not isinstance(state, expected):
        raise TypeError(
            f"state must come from this optimizer's init: expected {expected.__name__}, found "
            f"{type(state).__name__}. The order of the arguments is (grads, state, params)."
        )
