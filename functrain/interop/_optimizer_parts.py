"""What importing and exporting an optimizer's state share."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from functrain._core.leaves import is_instance, refuse
from functrain._core.types import PyTree
from functrain._mapping.entries import NameMapping
from functrain._mapping.translation import Translation
from functrain.optim.stages.plain_optax import unnamed_fields
from functrain.optim.stages.stage import OptaxFields, Part

Order: TypeAlias = Sequence[str] | Sequence[Sequence[str]]
StateDict: TypeAlias = Mapping[str, Any]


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
    names: list[str] = []
    for item in order:
        names += [item] if isinstance(item, str) else item
    return names


def check_optax_fields(parts: Sequence[Part], fields: OptaxFields | None) -> None:
    """All that a plain optax state holds for each leaf must cross."""
    for part in parts:
        if fields is not None and part.rule is None:
            unnamed = unnamed_fields(part.state, fields, part.params)
            refuse("optax_fields gives no slot of torch's for these fields of the state", unnamed)


def check_optimizer_dict(argument: str, saved: Any) -> None:
    if isinstance(saved, Mapping) and {"state", "param_groups"} <= set(saved):
        return
    found = f"the keys {list(saved)[:8]}" if isinstance(saved, Mapping) else type(saved).__name__
    raise ValueError(
        f"{argument} must be a torch optimizer's state_dict(), with 'state' and 'param_groups'; "
        f"got {found}"
    )
