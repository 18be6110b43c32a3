"""All weights as one vector, for exchange with PyTorch."""

import collections
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from functrain._core import leaves as named
from functrain._core.arithmetic import dtype_of, working_dtype
from functrain._core.selectors import near_names
from functrain._core.types import PyTree


def flatten(t: PyTree, order: Sequence[str] | None = None) -> jax.Array:
    """The floating leaves of `t` as one vector in at least float32.

    Args:
        t: Any tree, such as the weights or their gradients.
        order: Names every floating leaf once. JAX sorts dict keys and PyTorch does not, so for
            PyTorch's vector give the names of its `named_parameters()`.

    >>> flatten({"bias": jnp.zeros(1), "weight": jnp.ones(2)}, order=["weight", "bias"]).tolist()
    [1.0, 1.0, 0.0]
    """
    leaves = named.flatten(t).floating()
    dtype = max(map(working_dtype, leaves.values()), default=np.dtype(np.float32))
    pieces = [jnp.asarray(leaves[name], dtype).ravel() for name in _ordered(leaves, order)]
    return jnp.concatenate([jnp.zeros(0, dtype), *pieces])


def unflatten(vector: jax.Array, like: PyTree, order: Sequence[str] | None = None) -> PyTree:
    """The inverse of `flatten`: `like` with the values of `vector`, in the dtypes of `like`.

    Args:
        vector: One element for each element of the floating leaves of `like`.
        like: The tree that gives the structure, the shapes and the dtypes.
        order: The order of the leaves in `vector`, as for `flatten`.

    >>> unflatten(jnp.array([1.0, 2.0]), {"a": 0.0, "b": jnp.zeros(1, jnp.float16)})
    {'a': Array(1., dtype=float32), 'b': Array([2.], dtype=float16)}
    """
    leaves = named.flatten(like).floating()
    sizes = {name: math.prod(np.shape(leaves[name])) for name in _ordered(leaves, order)}
    total = sum(sizes.values())
    if np.shape(vector) != (total,):
        raise ValueError(f"vector must have shape ({total},) to fill like, got {np.shape(vector)}")
    values, start = {}, 0
    for name, size in sizes.items():
        piece = jnp.array(vector[start : start + size], dtype_of(leaves[name]))
        values[name] = piece.reshape(np.shape(leaves[name]))
        start += size
    return leaves.merge(values)


def _ordered(leaves: named.Leaves, order: Sequence[str] | None) -> list[str]:
    if order is None:
        return list(leaves)
    if isinstance(order, str):
        raise TypeError(f"order must be a list of names, got {order!r}")
    times = collections.Counter(list(order))
    problems = []
    for name in times:
        if name not in leaves:
            problems.append(f"{name!r} is no floating leaf. {near_names(name, leaves)}")
    for name in leaves:
        if times[name] != 1:
            problems.append(f"{name!r} is named {times[name]} times")
    named.refuse("order must name every floating leaf once", problems)
    return list(times)
