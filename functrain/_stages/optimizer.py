"""The public face of every optimizer: trees in, trees out."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from functrain._base.types import Arrays, Flag, PyTree
from functrain._numerics.arithmetic import both, widen, working_dtype
from functrain._numerics.placement import beside
from functrain._stages.description import table
from functrain._stages.plain_optax import OUTER_ACTIVE, PlainOptax
from functrain._stages.rows import row_masks
from functrain._stages.stage import Call, Stage
from functrain._trees.leaves import Leaves, ancestors, flatten, is_array, refuse, shown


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
        self, grads: PyTree, state: Any, params: PyTree, *, active: PyTree = True, **extra: Any
    ) -> tuple[PyTree, Any]:
        """The new parameters and state, like torch's `optimizer.step()`.

        A leaf whose gradient is `None`, or whose `active` is false, keeps its value, its moments
        and its step count. `active` is a bool, traced or not, or a tree of them, in which one bool
        may stand for a whole branch. Leaves that are not floating pass through. Other keywords
        go on to the rule, such as the `rows` of `sparse_adam`, or to an optax transformation.
        """
        leaves, moved, state = _step(as_stage(self), grads, state, params, active, extra)
        return leaves.merge(moved), state

    def flush(self, state: Any, params: PyTree, **extra: Any) -> tuple[PyTree, Any]:
        """Apply what `accumulate` holds as a last, short window. An empty window does nothing."""
        stage = as_stage(self)
        leaves = trained_leaves(stage, params)
        moved, state = stage.flush(state, leaves, extra)
        return leaves.merge(moved), state

    def next_lr(self, state: Any) -> Any:
        """The rate of the next update, like torch's `get_last_lr()`; for `groups`, a dict of them.

        A plain optax transformation has no rate that can be read: it is left out, or gives `None`.
        """
        return next_lr(as_stage(self), state)

    def describe(self, params: PyTree) -> str:
        """A table of each group's rule, rate, decay, window and leaves."""
        return table(as_stage(self), params)

    def __repr__(self) -> str:
        return repr(as_stage(self))


class _Contract:
    """optax's two functions for a stage.

    An `Optimizer` is a tuple of their bound methods and nothing else, so it survives being rebuilt
    as a pytree.
    """

    def __init__(self, stage: Stage) -> None:
        self.stage = stage

    def init(self, params: PyTree) -> Any:
        leaves = trained_leaves(self.stage, params)
        return beside(self.stage.init(leaves), leaves.values())

    def update(
        self, updates: PyTree, state: Any, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, Any]:
        if params is None:
            raise ValueError("update needs params: call update(grads, state, params)")
        active = extra.pop("active", True)
        leaves, moved, state = _step(self.stage, updates, state, params, active, extra)
        whole = leaves.holding(leaves.source.leaves)
        floating = whole.floating()
        differences = {
            name: widen(moved[name]) - widen(leaf) if name in moved else _no_change(leaf)
            for name, leaf in whole.items()
            if name in floating or _is_integral(leaf)
        }
        return leaves.build(differences), state


def as_optimizer(stage: Stage) -> Optimizer:
    contract = _Contract(stage)
    return Optimizer(contract.init, contract.update)


def as_stage(optimizer: Any, argument: str = "opt") -> Stage:
    """The stage inside one of our optimizers, or one around a plain optax transformation."""
    init, update = getattr(optimizer, "init", None), getattr(optimizer, "update", None)
    if not (callable(init) and callable(update)):
        raise TypeError(
            f"{argument} must be a functrain optimizer or an optax transformation, such as "
            f"optim.adamw(1e-3), got {optimizer!r}"
        )
    contract = getattr(update, "__self__", None)
    return contract.stage if isinstance(contract, _Contract) else PlainOptax(optimizer)


def trained_leaves(stage: Stage, params: PyTree) -> Leaves:
    return stage.trained(flatten(params).floating())


def next_lr(stage: Stage, state: Any) -> Any:
    rates = stage.rates(state)
    return rates.get("", rates or None)


def open_call(
    stage: Stage,
    grads: Arrays,
    state: Any,
    params: Leaves,
    active: PyTree,
    extra: Mapping[str, Any],
) -> tuple[Arrays, Call]:
    """The gradients that may count, and for each whether it does."""
    asked, unfrozen = _flags(active, params), stage.unfrozen(state, params)
    outer = extra.get(OUTER_ACTIVE, {})
    flags = {
        name: both(both(asked[name], outer.get(name, True)), unfrozen.get(name, True))
        for name in grads
    }
    extra = {key: value for key, value in extra.items() if key != OUTER_ACTIVE}
    counted = {name: grad for name, grad in grads.items() if flags[name] is not False}
    return counted, Call(flags, extra=extra, rows=row_masks(extra.get("rows"), params))


def _step(
    stage: Stage, grads: PyTree, state: Any, params: PyTree, active: PyTree, extra: dict[str, Any]
) -> tuple[Leaves, Arrays, Any]:
    leaves = trained_leaves(stage, params)
    given = leaves.match(grads, "grads", none_ok=True)
    counted, call = open_call(stage, given, state, leaves, active, extra)
    return leaves, *stage.step(counted, state, leaves, call)


def _flags(active: PyTree, params: Leaves) -> dict[str, Flag]:
    given = {name: _as_flag(name, flag) for name, flag in flatten(active).items()}
    known = {""} | {branch for name in params.source.names for branch in ancestors(name)}
    owners = {name: next((b for b in ancestors(name) if b in given), None) for name in params}
    refuse(
        "active does not fit params",
        [f"{shown(name)}: expected no such leaf" for name in given if name not in known]
        + [f"{shown(n)}: expected a bool, found nothing" for n, b in owners.items() if b is None],
    )
    return {name: given[branch] for name, branch in owners.items() if branch is not None}


def _as_flag(name: str, flag: Any) -> Flag:
    if np.shape(flag) != () or not (isinstance(flag, bool) or getattr(flag, "dtype", 0) == np.bool):
        raise TypeError(f"active must hold single bools, but {shown(name)} is {flag!r}")
    return flag if isinstance(flag, jax.Array) else bool(flag)


def _is_integral(leaf: Any) -> bool:
    """Whether `optax.apply_updates` can add zero to this leaf that is not floating."""
    return is_array(leaf) and any(jnp.issubdtype(leaf.dtype, k) for k in (jnp.integer, jnp.bool))


def _no_change(leaf: Any) -> jax.Array:
    # Adding -0.0 keeps every bit; +0.0 would turn -0.0 into 0.0.
    if _is_integral(leaf):
        return jnp.zeros_like(leaf)
    return jnp.full_like(leaf, -0.0, working_dtype(leaf))
