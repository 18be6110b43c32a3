"""Cutting a batch into microbatches, and each one's share of the mean."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from functrain._core.arithmetic import widest_float
from functrain._core.leaves import path_name, quoted, refuse
from functrain._core.tracing import scan
from functrain._core.types import PyTree


class Microbatches:
    """`count` consecutive slices of every array's first axis. Scalars go to each unchanged."""

    def __init__(self, batch: PyTree, count: int) -> None:
        pairs, self._treedef = jax.tree_util.tree_flatten_with_path(batch)
        self._leaves = [leaf for _, leaf in pairs]
        sizes = {path_name(path): np.shape(leaf)[0] for path, leaf in pairs if np.ndim(leaf)}
        _check_sizes(sizes, count)
        self.stacked = [_stack(leaf, count) if np.ndim(leaf) else None for leaf in self._leaves]

    def assemble(self, pieces: list[jax.Array | None]) -> PyTree:
        """One microbatch, from one row of `stacked`."""
        pairs = zip(self._leaves, pieces, strict=True)
        leaves = [whole if piece is None else piece for whole, piece in pairs]
        return jax.tree.unflatten(self._treedef, leaves)

    def weights(self, weigh: Callable[[PyTree], Any]) -> jax.Array:
        def weigh_row(_: None, row: PyTree) -> tuple[None, jax.Array]:
            return None, weight_of(weigh, self.assemble(row))

        weights: jax.Array = scan(weigh_row, None, self.stacked)[1]
        return weights


def _check_sizes(sizes: dict[str, int], count: int) -> None:
    if not sizes:
        raise ValueError(f"the batch has no array to divide into microbatches={count}")
    first, size = next(iter(sizes.items()))
    problems = []
    for name, rows in sizes.items():
        if rows != size:
            problems.append(f"{quoted(name)} has {rows} rows, but {quoted(first)} has {size}")
        elif rows == 0 or rows % count:
            problems.append(f"{quoted(name)} has {rows} rows")
    refuse(f"the batch does not divide into microbatches={count}", problems)


def _stack(leaf: Any, count: int) -> jax.Array:
    shape = (count, leaf.shape[0] // count, *leaf.shape[1:])
    sharding = jax.typeof(leaf).sharding
    if not sharding.mesh.explicit_axes:
        return jnp.reshape(leaf, shape)
    # Each microbatch is split as the batch was.
    return jnp.reshape(leaf, shape, out_sharding=sharding.update(spec=jax.P(None, *sharding.spec)))


def weight_of(weigh: Callable[[PyTree], Any], batch: PyTree) -> jax.Array:
    weight = jnp.asarray(weigh(batch), widest_float())
    if weight.shape != ():
        raise ValueError(f"microbatch_weight must return a scalar, got shape {weight.shape}")
    return weight


def shares_of(weights: jax.Array) -> jax.Array:
    total = jnp.sum(weights)
    return weights / jnp.where(total == 0, 1, total)
