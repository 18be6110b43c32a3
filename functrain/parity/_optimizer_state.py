"""A JAX optimizer's state in the terms of a trace: reading it, and setting it from a step."""

from collections.abc import Container, Iterable
from typing import Any

import jax
import numpy as np
import optax

from functrain import optim
from functrain._core.types import PyTree
from functrain.interop.classes.optimizers import row_of_rule
from functrain.optim.stages.optimizer import as_stage, trained_leaves
from functrain.optim.stages.stage import OptaxFields, Part, parts
from functrain.parity._trace import Options, Step, updates_so_far

# The fields of optax's states, and the slots of torch's that hold the same thing.
_OPTAX_FIELDS = {
    "mu": ("exp_avg", "grad_avg"),
    "nu": ("exp_avg_sq", "square_avg", "exp_inf"),
    "trace": ("momentum_buffer",),
    "sum_of_squares": ("sum",),
    "e_g": ("square_avg",),
    "e_x": ("acc_delta",),
}


def options_of(optimizer_parts: Iterable[Part]) -> dict[str, Options]:
    """Each leaf's hyperparameters at the next update. Plain optax does not tell."""
    by_leaf: dict[str, Options] = {}
    for part in optimizer_parts:
        if part.rule is not None:
            can_rerun = row_of_rule(part.rule) and not part.stage.needs_loss
            rule = part.rule.name if can_rerun else None
            for name, options in part.options_by_leaf().items():
                by_leaf[name] = {"rule": rule, **options}
    return by_leaf


def looks_at_whole_leaves(part: Part) -> bool:
    return part.rule is not None and (part.rule.whole_tensor or part.rule.sparse_rows)


def slots_of(
    optimizer: optax.GradientTransformation,
    state: Any,
    params: PyTree,
    names: Container[str],
    optax_fields: OptaxFields,
) -> dict[str, dict[str, Any]]:
    """The arrays are the state's own. As in torch, a leaf that has had no update has none."""
    if as_stage(optimizer).needs_loss:  # LBFGS's history is large, and torch's is not by leaf
        return {}
    slots = {}
    for name, own in optim.read_state(optimizer, state, params, optax_fields=optax_fields).items():
        if name in names and "step" in own:
            slots[name] = own if own["step"] else {}
    return slots


def adam_fields(optimizer_parts: Iterable[Part]) -> OptaxFields:
    """The fields to read from a plain optax state. Only Adam's are sure to mean what torch's do."""
    for part in optimizer_parts:
        if part.rule is not None:
            continue
        nodes = jax.tree.leaves(part.state, is_leaf=lambda node: hasattr(node, "mu"))
        with_moments = [node for node in nodes if hasattr(node, "mu")]
        if [type(node) for node in with_moments] != [optax.ScaleByAdamState]:
            return {}
    return {"mu": "exp_avg", "nu": "exp_avg_sq"}


def optax_fields_for(step: Step) -> OptaxFields:
    """For the usual fields of optax's states, the recorded slots that hold the same thing."""
    recorded: set[str] = set()
    for state in step.state_before.values():
        recorded.update(state)
    fields = {}
    for field, slots in _OPTAX_FIELDS.items():
        fields[field] = next((slot for slot in slots if slot in recorded), field)
    return fields


def seeded(optimizer: optax.GradientTransformation, params: PyTree, step: Step) -> Any:
    """A fresh state with the slots and counts from before `step`, as far as their fields agree."""
    stage, state, fields = as_stage(optimizer), optimizer.init(params), optax_fields_for(step)
    fresh = optim.read_state(optimizer, state, params, optax_fields=fields)
    by_name: dict[str, dict[str, Any]] = {}
    for part in parts(stage, state, trained_leaves(stage, params)):
        counts = {name: updates_so_far(step.state_before.get(name, {})) for name in part.params}
        for name, count in counts.items():
            # Adagrad has a state before its first step. Taking it over would hide a wrong start.
            recorded: dict[str, Any] = dict(step.state_before[name]) if count else {}
            # optax has one count for all leaves.
            recorded["step"] = count if part.rule is not None else max(counts.values())
            by_name[name] = {}
            for field, value in recorded.items():
                if field in fresh[name] and np.shape(value) == np.shape(fresh[name][field]):
                    by_name[name][field] = value
    return optim.write_state(optimizer, state, params, by_name, optax_fields=fields)
