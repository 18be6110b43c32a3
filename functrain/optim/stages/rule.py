"""What an update rule states. `optim.from_rule` checks it, and the driver applies it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import jax

from functrain._core.types import Arrays, Scalar, Shape
from functrain._mapping.entries import ParsedMapping

Options = SimpleNamespace
"""A rule's options as attributes, with each schedule replaced by its value for this update."""
Updated: TypeAlias = tuple[jax.Array, Arrays]
"""One leaf's new value, and its new slots."""
Update: TypeAlias = Callable[[jax.Array, jax.Array, Arrays, Options, jax.Array], Updated]
Precompute: TypeAlias = Callable[[Options, jax.Array], Mapping[str, Scalar]]


class Slot(NamedTuple):
    """One array that a rule keeps for each leaf, for `from_rule`.

    Attributes:
        fill: The value that each element starts with.
        shape: By default the leaf's. It may be a function of the leaf's name and shape, which
            returns `None` for a leaf that has no such slot.

    >>> slots = {"sum": Slot(0.1), "norm": Slot(shape=())}
    """

    fill: Scalar = 0.0
    shape: Shape | Callable[[str, Shape], Shape | None] | None = None

    def _shape_for(self, name: str, leaf_shape: Shape) -> Shape | None:
        if callable(self.shape):
            return self.shape(name, leaf_shape)
        return leaf_shape if self.shape is None else self.shape


@dataclass(frozen=True)
class Rule:
    """The arguments of `optim.from_rule`, which explains them."""

    name: str
    update: Update | None
    """`None` if the rule has a driver of its own, which moves all leaves together."""
    slots: Mapping[str, Slot | None]
    options: Mapping[str, Any]
    state_type: type[Any]
    """A NamedTuple with `count`, `step` and one field for each slot."""
    precompute: Precompute | None = None
    whole_tensor: bool = False
    any_axis_order: bool = False
    sparse_rows: bool = False
    mapping: ParsedMapping | None = None
    needs_grad_norm: bool = False
    shared_step: bool = False

    @property
    def reads_axes(self) -> bool:
        """Whether the rule looks at a tensor's shape, as one that takes only its norm does not."""
        return any(slot is not None and callable(slot.shape) for slot in self.slots.values())
