"""The public face of every optimizer: trees in, trees out."""

import math
import textwrap
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from functrain._core.arithmetic import both, widen, working_dtype
from functrain._core.leaves import Leaves, ancestors, flatten, is_array, quoted, refuse
from functrain._core.placement import replicate_uncommitted
from functrain._core.tables import aligned
from functrain._core.types import Arrays, Flag, PyTree, Shape
from functrain.optim.stages.plain_optax import OUTER_ACTIVE, PlainOptax
from functrain.optim.stages.rule import Rule
from functrain.optim.stages.stage import Call, Innermost, Stage, parts

_HEADER = ("group", "rule", "leaves", "elements", "window", "weight_decay", "lr")


class Optimizer(optax.GradientTransformationExtraArgs):  # type: ignore[misc]
    """What every factory and wrapper of `optim` returns: an optax transformation, and more.

    `init(params)` makes the state. `update(grads, state, params)` is optax's contract: it returns
    the float32 difference that `step` would make, and takes the same keywords.

    >>> from functrain import optim
    >>> opt, params = optim.sgd(0.25), {"w": jnp.ones(1)}
    >>> params, state = opt.step({"w": jnp.ones(1)}, opt.init(params), params)
    >>> params["w"].tolist(), float(opt.next_lr(state))
    ([0.75], 0.25)
    """

    __slots__ = ()

    def step(
        self,
        grads: PyTree,
        state: optax.OptState,
        params: PyTree,
        *,
        active: PyTree = True,
        **extra: Any,
    ) -> tuple[PyTree, optax.OptState]:
        """The new parameters and state, like torch's `optimizer.step()`.

        A leaf whose gradient is `None`, or whose `active` is false, keeps its value, its moments
        and its step count. Leaves that are not floating pass through.

        Args:
            grads: A tree like `params`, in which a leaf or a whole branch may be `None`.
            state: What `init` or the last call returned.
            params: The parameters before the step.
            active: A bool, traced or not, or a tree of them, in which one bool may stand for a
                whole branch.
            **extra: Keywords for the rule, such as the `rows` of `sparse_adam` and the `value` and
                `value_fn` of `lbfgs`, or for an optax transformation.
        """
        leaves, moved, state = _step(as_stage(self), grads, state, params, active, extra)
        return leaves.merge(moved), state

    def flush(
        self, state: optax.OptState, params: PyTree, **extra: Any
    ) -> tuple[PyTree, optax.OptState]:
        """Apply what `accumulate` holds as a last, short window. An empty window does nothing.

        Args:
            state: What `init` or the last call returned.
            params: The parameters before the update.
            **extra: Keywords for the rule or for an optax transformation, as in `step`.
        """
        stage = as_stage(self)
        leaves = trained_leaves(stage, params)
        moved, state = stage.flush(state, leaves, extra)
        return leaves.merge(moved), state

    def next_lr(self, state: optax.OptState) -> Any:
        """The rate of the next update, like torch's `get_last_lr()`; for `groups`, a dict of them.

        A plain optax transformation has no rate that can be read, and nor has a rule whose `lr` is
        `None`. Such a group is left out, and such an optimizer gives `None`.

        Args:
            state: What `init` or the last call returned.
        """
        return next_lr(as_stage(self), state)

    def describe(self, params: PyTree) -> str:
        """A table of each group's rule, rate, decay, window and leaves.

        Args:
            params: The parameters to train. Only their names, shapes and dtypes matter.
        """
        return _table(as_stage(self), params)

    def __repr__(self) -> str:
        return repr(as_stage(self))


class _Contract:
    """optax's two functions for a stage.

    An `Optimizer` is a tuple of their bound methods and nothing else, so it survives being rebuilt
    as a pytree.
    """

    def __init__(self, stage: Stage) -> None:
        self.stage = stage

    def init(self, params: PyTree) -> optax.OptState:
        leaves = trained_leaves(self.stage, params)
        return replicate_uncommitted(self.stage.init(leaves), leaves.values())

    def update(
        self, updates: PyTree, state: optax.OptState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, optax.OptState]:
        if params is None:
            raise ValueError("update needs params: call update(grads, state, params)")
        active = extra.pop("active", True)
        leaves, moved, state = _step(self.stage, updates, state, params, active, extra)
        all_leaves = leaves.holding(leaves.source.leaves)
        floating = all_leaves.floating()
        differences = {}
        for name, leaf in all_leaves.items():
            if name in moved:
                differences[name] = widen(moved[name]) - widen(leaf)
            elif name in floating or _is_integral(leaf):
                differences[name] = _no_change(leaf)
        return leaves.build(differences), state


def as_optimizer(stage: Stage) -> Optimizer:
    contract = _Contract(stage)
    return Optimizer(contract.init, contract.update)


def as_stage(optimizer: object, argument: str = "opt") -> Stage:
    """The stage inside one of our optimizers, or one around a plain optax transformation."""
    init, update = getattr(optimizer, "init", None), getattr(optimizer, "update", None)
    if not (callable(init) and callable(update)):
        raise TypeError(
            f"{argument} must be a functrain optimizer or an optax transformation, such as "
            f"optim.adamw(1e-3), got {optimizer!r}"
        )
    contract = getattr(update, "__self__", None)
    if isinstance(contract, _Contract):
        return contract.stage
    return PlainOptax(optimizer)


def rule_of(optimizer: Optimizer) -> Rule:
    """For an optimizer without wrappers."""
    stage = as_stage(optimizer)
    assert isinstance(stage, Innermost)
    assert stage.rule is not None
    return stage.rule


def trained_leaves(stage: Stage, params: PyTree) -> Leaves:
    return stage.trained(flatten(params).floating())


def next_lr(stage: Stage, state: optax.OptState) -> Any:
    rates = stage.rates(state)
    if "" in rates:  # there are no groups
        return rates[""]
    return rates or None


def open_call(
    stage: Stage,
    grads: Arrays,
    state: optax.OptState,
    params: Leaves,
    active: PyTree,
    extra: Mapping[str, Any],
) -> tuple[Arrays, Call]:
    """The gradients that may count, and for each whether it does."""
    requested = active_by_name(active, params)
    unfrozen = stage.unfrozen(state, params)
    extra = dict(extra)
    outer = extra.pop(OUTER_ACTIVE, {})
    flags = {}
    counted = {}
    for name, grad in grads.items():
        flag = both(requested[name], outer.get(name, True))
        flags[name] = both(flag, unfrozen.get(name, True))
        if flags[name] is not False:
            counted[name] = grad
    return counted, Call(flags, extra=extra, rows=_row_masks(extra.get("rows"), params))


def _step(
    stage: Stage,
    grads: PyTree,
    state: optax.OptState,
    params: PyTree,
    active: PyTree,
    extra: dict[str, Any],
) -> tuple[Leaves, Arrays, optax.OptState]:
    leaves = trained_leaves(stage, params)
    given = leaves.match(grads, "grads", none_ok=True)
    counted, call = open_call(stage, given, state, leaves, active, extra)
    moved, state = stage.step(counted, state, leaves, call)
    return leaves, moved, state


def active_by_name(active: PyTree, params: Leaves) -> dict[str, Flag]:
    """For each leaf, its own flag in `active`, or that of the nearest branch above it."""
    given = {name: _as_flag(name, flag) for name, flag in flatten(active).items()}
    known = {""}
    for name in params.source.names:
        known.update(ancestors(name))
    problems = [f"{quoted(name)}: expected no such leaf" for name in given if name not in known]
    flags = {}
    for name in params:
        for branch in ancestors(name):
            if branch in given:
                flags[name] = given[branch]
                break
        if name not in flags:
            problems.append(f"{quoted(name)}: expected a bool, found nothing")
    refuse("active does not fit params", problems)
    return flags


def _row_masks(rows: PyTree, params: Leaves) -> Arrays:
    """The user's `rows`, as a bool for each row of each leaf that it names."""
    if rows is None:
        return {}
    given = flatten(rows)
    unknown = [name for name in given if name not in params.source.leaves]
    refuse("rows does not fit params", [f"{quoted(n)}: expected no such leaf" for n in unknown])
    masks = {}
    for name, value in given.only(params).items():
        masks[name] = _row_mask(name, value, np.shape(params[name])[:1])
    return masks


def _row_mask(name: str, given: ArrayLike, shape: Shape) -> jax.Array:
    rows = jnp.asarray(given)
    if rows.dtype == bool and rows.shape == shape:
        return rows
    if not shape or not jnp.issubdtype(rows.dtype, jnp.integer):
        raise ValueError(
            f"rows of {quoted(name)} must be indices, or bools of shape {shape}; "
            f"got {rows.dtype} of shape {rows.shape}"
        )
    if not isinstance(rows, jax.core.Tracer) and jnp.any((rows < -shape[0]) | (rows >= shape[0])):
        raise ValueError(f"rows of {quoted(name)} must be below {shape[0]}, got {rows}")
    return jnp.zeros(shape, bool).at[rows.ravel()].set(True, mode="drop")


def _as_flag(name: str, flag: Any) -> Flag:
    is_bool = isinstance(flag, bool) or getattr(flag, "dtype", 0) == np.bool
    if np.shape(flag) != () or not is_bool:
        raise TypeError(f"active must hold single bools, but {quoted(name)} is {flag!r}")
    if isinstance(flag, jax.Array):
        return flag
    return bool(flag)


def _is_integral(leaf: Any) -> bool:
    """Whether `optax.apply_updates` can add zero to this leaf that is not floating."""
    if not is_array(leaf):
        return False
    return jnp.issubdtype(leaf.dtype, jnp.integer) or jnp.issubdtype(leaf.dtype, jnp.bool)


def _no_change(leaf: Any) -> jax.Array:
    # Adding -0.0 keeps every bit; +0.0 would turn -0.0 into 0.0.
    if _is_integral(leaf):
        return jnp.zeros_like(leaf)
    return jnp.full_like(leaf, -0.0, working_dtype(leaf))


def _table(stage: Stage, params: PyTree) -> str:
    floating = flatten(params).floating()
    trained = stage.trained(floating)
    rows: list[tuple[tuple[str, ...], Leaves]] = []

    def add(group: str, rule: str, leaves: Leaves, *settings: object) -> None:
        if leaves:
            elements = sum(math.prod(np.shape(leaf)) for leaf in leaves.values())
            cells = (group or "-", rule, str(len(leaves)), f"{elements:,}", *map(_text, settings))
            rows.append((cells, leaves))

    state = jax.eval_shape(lambda values: stage.init(trained.holding(values)), dict(trained))
    for part in parts(stage, state, trained):
        if part.rule is not None:
            rule = part.rule
            lr = rule.options.get("lr", "-")
            decay = rule.options.get("weight_decay", 0.0)
            undecayed = part.stage.undecayed(part.params)
            add(part.group, rule.name, part.params.without(undecayed), part.window, decay, lr)
            add(part.group, rule.name, undecayed, part.window, 0.0, lr)
        else:
            add(part.group, "optax", part.params, part.window, "?", "?")
    add("", "frozen", floating.without(trained), "-", "-", "-")

    header, *texts = aligned([_HEADER, *(cells for cells, _ in rows)])
    lines = [header]
    for text, (_, leaves) in zip(texts, rows, strict=True):
        names = textwrap.wrap(", ".join(leaves), 96, break_long_words=False, break_on_hyphens=False)
        lines.append(text)
        for line in names:
            lines.append(f"    {line}")
    return "\n".join(lines)


def _text(setting: object) -> str:
    if isinstance(setting, float):
        return f"{setting:g}"
    return str(getattr(setting, "__name__", setting))
