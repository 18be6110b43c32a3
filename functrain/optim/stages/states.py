"""What the wrappers and `lbfgs` keep. Checkpoints hold these classes by name, with these fields."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from functrain._core import checks
from functrain._core.arithmetic import COUNT_LIMIT
from functrain._core.placement import copied_like
from functrain._core.stored_types import stored_as
from functrain._core.tracing import is_traced
from functrain._core.types import PyTree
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


@stored_as("LBFGSState")
class LBFGSState(NamedTuple):
    """It has torch's names. Each of torch's flat vectors is a tree like the weights."""

    count: jax.Array  # type: ignore[assignment]  # it hides `tuple.count`, as in optax's states
    step: jax.Array
    d: PyTree
    """The last iteration's direction."""
    prev_flat_grad: PyTree
    """The gradient where that iteration began."""
    old_dirs: PyTree
    """Past changes of the gradient, in a ring along each array's first axis."""
    old_stps: PyTree
    """The steps that led to them."""
    ro: jax.Array
    """For each such pair, 1 over its dot product."""
    H_diag: jax.Array
    """The scale of the inverse Hessian that the pairs improve on."""
    t: jax.Array
    """The last iteration's step length."""
    prev_loss: jax.Array
    n_iter: jax.Array
    func_evals: jax.Array
    pairs: jax.Array
    """How many places of the rings are filled."""
    next_pair: jax.Array
    """The place that the next pair takes."""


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


def in_place_of_counter(counter: Any, values: Any) -> Any:
    """`values`, placed like `counter`, which flax may have boxed."""
    new: Any
    if is_traced(values):
        new = jnp.asarray(values)
    else:
        new = np.array(values)
        checks.number("a count of steps", new.max(initial=0), at_most=COUNT_LIMIT)
    return jax.tree.map(lambda old: copied_like(new, old), counter)
