"""Which rows of a leaf a sparse gradient touches."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from functrain._core.leaves import Leaves, flatten, quoted, refuse
from functrain._core.types import Arrays, PyTree, Shape


def row_masks(rows: PyTree, params: Leaves) -> Arrays:
    """The user's `rows`, as a bool for each row of each leaf that it names."""
    if rows is None:
        return {}
    given = flatten(rows)
    unknown = [name for name in given if name not in params.source.leaves]
    refuse("rows does not fit params", [f"{quoted(n)}: expected no such leaf" for n in unknown])
    masks = {}
    for name, value in given.only(params).items():
        masks[name] = _mask(name, value, np.shape(params[name])[:1])
    return masks


def touched_rows(masks: Arrays, name: str, grad: jax.Array) -> jax.Array:
    """The rows that the user gave for this leaf, or else those whose gradient is not all zero."""
    if name in masks:
        return masks[name]
    return jnp.any(grad != 0, axis=tuple(range(1, np.ndim(grad))))


def _mask(name: str, given: ArrayLike, shape: Shape) -> jax.Array:
    rows = jnp.asarray(given)
    if rows.dtype == bool and rows.shape == shape:
        return rows
    if not shape or not jnp.issubdtype(rows.dtype, jnp.integer):
        raise ValueError(
            f"rows of {quoted(name)} must be indices, or bools of shape {shape}; "
            f"got {rows.dtype} of shape {rows.shape}"
        )
    if not isinstance(rows, jax.core.Tracer) and jnp.any((rows < -shape[0]) | (rows >= shape[0])):
        raise ValueError(f"rows of {quoted(name)} must be below {shape[0]}, got {rows}")
    return jnp.zeros(shape, bool).at[rows.ravel()].set(True, mode="drop")
