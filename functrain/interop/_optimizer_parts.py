"""What importing and exporting an optimizer's state share."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from functrain._core.leaves import is_instance
from functrain._core.types import PyTree
from functrain.interop._mapping import NameMapping
from functrain.interop._translation import Translation
from functrain.optim._driver import Driver
from functrain.optim._stage import Part

Order: TypeAlias = Sequence[str] | Sequence[Sequence[str]]


def translated(params: PyTree, mapping: NameMapping | None) -> tuple[PyTree, Translation]:
    """An nnx module stands for its `nnx.Param`s, and its layers' types decide their layouts."""
    translation = Translation(params, mapping)
    if is_instance(params, "flax.nnx", "Module"):
        nnx = sys.modules["flax.nnx"]
        params = nnx.state(params, nnx.Param)
    return params, translation


def flat_order(order: Order) -> list[str]:
    if isinstance(order, str):
        raise TypeError(f"order must be a list of torch's parameter names, got {order!r}")
    return [name for item in order for name in ([item] if isinstance(item, str) else item)]


def driver_of(part: Part) -> Driver:
    if not isinstance(part.stage, Driver):
        where = f" of group {part.group!r}" if part.group else ""
        raise TypeError(
            f"the optimizer{where} is a plain optax transformation, whose state has no "
            "counterpart in torch. Use one of functrain.optim."
        )
    return part.stage


def options_by_leaf(part: Part) -> dict[str, dict[str, Any]]:
    """For each leaf, the entries of its torch `param_group` at the next update."""
    driver = driver_of(part)
    options = {key: plain(value) for key, value in driver.options_at(part.state.count).items()}
    spared = {**options, "weight_decay": 0.0} if "weight_decay" in options else options
    undecayed = driver.undecayed(part.params)
    return {name: spared if name in undecayed else options for name in part.params}


def plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(plain, value))
    return value.item() if hasattr(value, "item") and np.prod(value.shape) == 1 else value


def check_optimizer_dict(argument: str, saved: Any) -> None:
    if not isinstance(saved, Mapping) or not {"state", "param_groups"} <= set(saved):
        found = (
            f"the keys {list(saved)[:8]}" if isinstance(saved, Mapping) else type(saved).__name__
        )
        raise ValueError(
            f"{argument} must be a torch optimizer's state_dict(), with 'state' and "
            f"'param_groups'; got {found}"
        )
