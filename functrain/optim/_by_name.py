"""An optimizer's state, leaf by leaf and under torch's names."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import optax

from functrain._core import checks
from functrain._core.arithmetic import COUNT_LIMIT
from functrain._core.leaves import Leaves, quoted, refuse
from functrain._core.placement import copies_like
from functrain._core.selectors import near_names
from functrain._core.tracing import is_traced
from functrain._core.types import PyTree
from functrain.optim.stages.optimizer import as_stage, trained_leaves
from functrain.optim.stages.stage import OptaxFields, Part, parts, replace_parts, vector_order

ByName = Mapping[str, Mapping[str, Any]]


def read_state(
    opt: optax.GradientTransformation,
    state: Any,
    params: PyTree,
    *,
    optax_fields: OptaxFields | None = None,
) -> dict[str, dict[str, Any]]:
    """Each trained leaf's slots and its `step`, like torch's `optimizer.state`.

    The arrays are the state's own, in the layout of their leaf. `step` is the number of updates
    that the leaf has had.

    Args:
        opt: The optimizer, with any wrappers. For a trainer, `trainer.optimizer`.
        state: Its state.
        params: The weights.
        optax_fields: For a plain optax transformation, torch's name for each field to read, such
            as `{"mu": "exp_avg", "nu": "exp_avg_sq"}`. There is no `step` if it counts none.

    >>> from functrain import optim
    >>> opt, params = optim.sgd(0.1, momentum=0.9), {"w": jnp.ones(1)}
    >>> params, state = opt.step(params, opt.init(params), params)
    >>> read_state(opt, state, params)
    {'w': {'step': 1, 'momentum_buffer': Array([1.], dtype=float32)}}
    """
    stage = as_stage(opt)
    leaves = trained_leaves(stage, params)
    by_name: dict[str, dict[str, Any]] = {name: {} for name in leaves}
    for part in parts(stage, state, leaves):
        trees = _slot_trees(part, optax_fields)
        for name, step in _steps(part, optax_fields or {}).items():
            by_name[name]["step"] = step
        for field, tree in trees.items():
            for name in tree.only(part.params):
                by_name[name][field] = tree[name]
    return by_name


def write_state(
    opt: optax.GradientTransformation,
    state: Any,
    params: PyTree,
    by_name: ByName,
    *,
    optax_fields: OptaxFields | None = None,
) -> Any:
    """`state` with the slots and steps of `by_name`. Whatever that leaves out stays as it is.

    Each array is copied, and takes the dtype and the sharding of the one that it replaces. The
    schedule does not move: its position is the state's `count`.

    Args:
        opt: The optimizer, with any wrappers. For a trainer, `trainer.optimizer`.
        state: Its state.
        params: The weights.
        by_name: All or part of what `read_state` returns.
        optax_fields: As for `read_state`.

    >>> from functrain import optim
    >>> opt, params = optim.adam(), {"w": jnp.ones(1)}
    >>> state = write_state(opt, opt.init(params), params, {"w": {"step": 7, "exp_avg": [0.5]}})
    >>> state.step.tolist(), state.exp_avg["w"].tolist()
    ([7], [0.5])
    """
    current = read_state(opt, state, params, optax_fields=optax_fields)
    _check_fit(by_name, current)
    stage, copies = as_stage(opt), _new_arrays(by_name, current)

    def write(part: Part) -> Any:
        trees = {
            field: tree.merge({n: copies[n, field] for n in tree if (n, field) in copies})
            for field, tree in _slot_trees(part, optax_fields).items()
        }
        steps = _steps(part, optax_fields or {})
        for name in steps.keys() & by_name.keys():
            steps[name] = by_name[name].get("step", steps[name])
        return part.stage.with_slots(part.state, trees, steps, optax_fields or {})

    return replace_parts(stage, state, trained_leaves(stage, params), write)


def _slot_trees(part: Part, fields: OptaxFields | None) -> dict[str, Leaves]:
    if part.rule is None and fields is None:
        where = f" of group {part.group!r}" if part.group else ""
        raise TypeError(
            f"the optimizer{where} is a plain optax transformation. Say which of its fields is "
            "which of torch's slots, as in optax_fields={'mu': 'exp_avg', 'nu': 'exp_avg_sq'}."
        )
    return part.stage.slots(part.state, part.params, fields or {})


def _steps(part: Part, fields: OptaxFields) -> dict[str, Any]:
    counts = part.stage.update_counts(part.state, part.params, fields)
    if counts is None:
        return {}
    values = list(counts) if is_traced(counts) else np.asarray(counts).tolist()
    return dict(zip(vector_order(part.params), values, strict=True))


def _new_arrays(by_name: ByName, current: ByName) -> dict[tuple[str, str], jax.Array]:
    pairs = {}
    for name, values in by_name.items():
        for field in values:
            if field != "step":
                pairs[name, field] = values[field], current[name][field]
    return copies_like(pairs, "loading the optimizer's state")


def _check_fit(by_name: ByName, current: ByName) -> None:
    problems = []
    for name, values in by_name.items():
        if name not in current:
            problems.append(f"{name!r} is no trained leaf. {near_names(name, current)}")
            continue
        for field, value in values.items():
            if field not in current[name]:
                problems.append(f"{quoted(name)} keeps {sorted(current[name])}, not {field!r}")
            elif np.shape(value) != np.shape(current[name][field]):
                problems.append(
                    f"{field} of {quoted(name)}: expected shape {np.shape(current[name][field])}, "
                    f"found {np.shape(value)}"
                )
            elif field == "step" and not is_traced(value):
                step = checks.integer(f"the step of {quoted(name)}", value)
                checks.number(f"the step of {quoted(name)}", step, at_most=COUNT_LIMIT)
    refuse("by_name does not fit the state", problems)
