"""Linear algebra on stacks of matrices."""

# mypy: disable-error-code="no-any-return"
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


@jax.checkpoint
def grouped_matmul(x: Array, weights: Array, ends: Array) -> Array:
    """The rows of `x` up to `ends[0]` times `weights[0]`, those up to `ends[1]` times the next."""
    sizes = jnp.diff(ends, prepend=0).astype(jnp.int32)
    if jax.default_backend() == "tpu":  # elsewhere, this multiplies each row by every weight
        return jax.lax.ragged_dot(x, weights, sizes)
    # Each group fills whole tiles of the mean group's size, so there are under twice as many.
    count, height = 2 * len(weights) - 1, max(-(-len(x) // len(weights)), 1)
    padded_sizes = -(-sizes // height) * height
    padded_ends, rows = jnp.cumsum(padded_sizes), jnp.arange(len(x))
    shifts = (padded_ends - padded_sizes - (ends - sizes))[(rows[:, None] >= ends).sum(1)]
    places = jnp.where(rows < ends[-1], rows + shifts, count * height)
    tiles = jnp.zeros((count * height, x.shape[1]), x.dtype).at[places].set(x, mode="drop")
    owners = (jnp.arange(count)[:, None] * height >= padded_ends[:-1]).sum(1)
    y = tiles.reshape(count, height, -1) @ weights[owners]
    return y.reshape(count * height, -1).at[places].get(mode="fill", fill_value=0)


def per_matrix(function: Callable[..., Any], *arrays: Array) -> Any:
    """`function` of each matrix in the arrays, whose leading axes broadcast."""
    batch = jnp.broadcast_shapes(*(x.shape[:-2] for x in arrays))
    arrays = tuple(jnp.broadcast_to(x, batch + x.shape[-2:]) for x in arrays)
    stacks = [x.reshape(np.prod(batch, dtype=int), *x.shape[-2:]) for x in arrays]
    if jax.default_backend() == "cpu":  # two batched LAPACK calls can wait for each other for ever
        results = jax.lax.map(lambda matrices: function(*matrices), stacks)
    else:
        results = jax.vmap(function)(*stacks)
    return jax.tree.map(lambda y: y.reshape(batch + y.shape[1:]), results)


def solve_triangular(
    x: Array, B: Array, upper: bool, left: bool = True, unitriangular: bool = False
) -> Array:
    options = {"left_side": left, "lower": not upper, "unit_diagonal": unitriangular}
    return per_matrix(lambda a, b: jax.lax.linalg.triangular_solve(a, b, **options), x, B)
