"""What the wrappers keep. Checkpoints hold these classes by name, with these fields."""

from typing import Any, NamedTuple

import jax

from functrain._base.types import PyTree
from functrain._trees.stored_types import stored_as
from functrain.schedules import Plateau


@stored_as("AccumulateState")
class AccumulateState(NamedTuple):
    windows: jax.Array
    """How many windows have closed."""
    calls: jax.Array
    """How many calls the open window has had."""
    grad_sum: PyTree
    has_grad: jax.Array
    """For each leaf, in `vector_order`, whether the window has a gradient."""
    rows: PyTree
    """For the leaves of sparse rules, the rows that the window has touched."""
    skipped: jax.Array
    """Whether a call of the window was skipped, which drops the window."""
    held: jax.Array
    """Whether that skip also pauses the schedules."""
    inner: Any


@stored_as("FreezeState")
class FreezeState(NamedTuple):
    calls: jax.Array
    inner: Any


@stored_as("MasterState")
class MasterState(NamedTuple):
    master: PyTree
    inner: Any


@stored_as("PlateauState")
class PlateauState(NamedTuple):
    plateau: Plateau
    inner: Any


@stored_as("SkipState")
class SkipState(NamedTuple):
    skipped: jax.Array
    skipped_steps: jax.Array
    inner: Any
