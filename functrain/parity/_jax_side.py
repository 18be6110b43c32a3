"""What one of our optimizers holds, in the terms of a trace."""

from collections.abc import Collection
from typing import Any

import numpy as np
import optax

from functrain import optim
from functrain._base.types import PyTree
from functrain._stages.driver import Driver
from functrain._stages.optimizer import as_stage, trained_leaves
from functrain._stages.positions import options_by_leaf
from functrain._stages.stage import parts
from functrain._torch_classes.optimizers import row_of_rule
from functrain.parity._trace import Array


def options_of(
    optimizer: optax.GradientTransformation, state: Any, params: PyTree
) -> dict[str, dict[str, Any]]:
    """Each leaf's hyperparameters at the next update. Plain optax does not tell."""
    stage, by_leaf = as_stage(optimizer), {}
    for part in parts(stage, state, trained_leaves(stage, params)):
        if isinstance(part.stage, Driver):
            rule = part.stage.rule.name if row_of_rule(part.stage.rule) else None
            for name, options in options_by_leaf(part).items():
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
