"""What one of our optimizers holds, in the terms of a trace."""

from collections.abc import Collection, Iterator
from typing import Any

import jax
import numpy as np

from functrain._core.leaves import Leaves, flatten, is_box, unbox
from functrain.interop._optimizer_parts import options_by_leaf
from functrain.optim._driver import Driver
from functrain.optim._stage import Part, Stage, parts
from functrain.parity._trace import Array


def options_of(stage: Stage, state: Any, params: Leaves) -> dict[str, dict[str, Any]]:
    """Each leaf's hyperparameters at the next update. Plain optax does not tell."""
    return {
        name: {"rule": driver.rule.name, **options}
        for driver, part in _rules(stage, state, params)
        for name, options in options_by_leaf(part).items()
    }


def slots_of(
    stage: Stage, state: Any, params: Leaves, names: Collection[str]
) -> dict[str, dict[str, Array]]:
    slots = {}
    for driver, part in _rules(stage, state, params):
        fields = {field: flatten(getattr(part.state, field)) for field in driver.slot_names}
        for name, count in zip(sorted(part.params), np.array(part.state.step), strict=True):
            if name in names:
                own = {field: np.array(x[name]) for field, x in fields.items() if name in x}
                slots[name] = {**own, "step": np.array(count)} if count else {}
    return slots


def _rules(stage: Stage, state: Any, params: Leaves) -> Iterator[tuple[Driver, Part]]:
    for part in parts(stage, jax.tree.map(unbox, state, is_leaf=is_box), params):
        if isinstance(part.stage, Driver):
            yield part.stage, part
