"""A JAX optimizer's state in the terms of a trace: reading it, and setting it from a step."""

from collections.abc import Collection
from typing import Any

import numpy as np
import optax

from functrain import optim
from functrain._base.types import PyTree
from functrain._stages import positions
from functrain._stages.driver import Driver
from functrain._stages.optimizer import as_stage, trained_leaves
from functrain._stages.stage import Part, parts
from functrain._torch_classes.optimizers import row_of_rule
from functrain.parity._trace import Array, Step

# The fields of optax's states, and the slots of torch's that hold the same thing.
_OPTAX_FIELDS = {
    "mu": ("exp_avg", "grad_avg"),
    "nu": ("exp_avg_sq", "square_avg", "exp_inf"),
    "trace": ("momentum_buffer",),
    "sum_of_squares": ("sum",),
    "e_g": ("square_avg",),
    "e_x": ("acc_delta",),
}


def options_of(
    optimizer: optax.GradientTransformation, state: Any, params: PyTree
) -> dict[str, dict[str, Any]]:
    """Each leaf's hyperparameters at the next update. Plain optax does not tell."""
    stage, by_leaf = as_stage(optimizer), {}
    for part in parts(stage, state, trained_leaves(stage, params)):
        if isinstance(part.stage, Driver):
            rule = part.stage.rule.name if row_of_rule(part.stage.rule) else None
            for name, options in positions.options_by_leaf(part).items():
                by_leaf[name] = {"rule": rule, **options}
    return by_leaf


def slots_of(
    optimizer: optax.GradientTransformation, state: Any, params: PyTree, names: Collection[str]
) -> dict[str, dict[str, Array]]:
    """As in torch, a leaf that has had no update has no state."""
    slots = {}
    for name, own in optim.read_state(optimizer, state, params, optax_fields={}).items():
        if name in names and own:
            slots[name] = {f: np.array(value) for f, value in own.items()} if own["step"] else {}
    return slots


def seeded(optimizer: optax.GradientTransformation, params: PyTree, step: Step) -> Any:
    """The optimizer's state as it was before `step`. Leaves that `step` lacks are fresh."""
    stage, state, fields = as_stage(optimizer), optimizer.init(params), _optax_fields(step)
    leaves = trained_leaves(stage, params)
    fresh = optim.read_state(optimizer, state, params, optax_fields=fields)
    by_name = {}
    for part in parts(stage, state, leaves):
        counts = {name: _count(step.state_before.get(name, {})) for name in part.params}
        for name, count in counts.items():
            # Adagrad has a state before its first step. Taking it over would hide a wrong start.
            recorded = step.state_before[name] if count else {}
            own: dict[str, Any] = {**recorded, "step": count}
            if not isinstance(part.stage, Driver):
                own["step"] = max(counts.values())  # optax has one count for all leaves
            by_name[name] = {
                field: value
                for field, value in own.items()
                if field in fresh[name] and np.shape(value) == np.shape(fresh[name][field])
            }
    state = optim.write_state(optimizer, state, params, by_name, optax_fields=fields)

    def position(part: Part) -> int:
        return max((step.position.get(name, 0) for name in part.params), default=0)

    return positions.moved_to(stage, state, leaves, position, fields)


def _count(state: dict[str, Any]) -> int:
    return int(state.get("step", bool(state)))


def _optax_fields(step: Step) -> dict[str, str]:
    recorded = {slot for state in step.state_before.values() for slot in state}
    fields = {}
    for field, slots in _OPTAX_FIELDS.items():
        fields[field] = next((slot for slot in slots if slot in recorded), field)
    return fields
