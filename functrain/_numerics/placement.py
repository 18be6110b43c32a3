"""New state that owns its buffers and lies where its parameters lie."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from functrain._base.types import PyTree, Scalar
from functrain._frameworks.tensors import on_host
from functrain._numerics.arithmetic import dtype_of, working_dtype
from functrain._trees.leaves import flatten


def copy(leaf: Any, dtype: Any = None) -> Any:
    """A strongly typed copy that can be donated. Leaves that are not arrays pass through."""
    if dtype is None and not isinstance(leaf, jax.Array | np.ndarray | np.generic):
        return leaf
    if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return leaf.copy()
    return jnp.array(leaf, jnp.result_type(leaf) if dtype is None else dtype, copy=True)


def widened_copy(tree: PyTree, keep_dtype: Iterable[str] = ()) -> PyTree:
    """A copy of `tree` with its floating leaves in at least float32."""
    leaves = flatten(tree)
    widened = set(leaves.floating().without(keep_dtype))
    return leaves.build(
        {n: copy(leaf, working_dtype(leaf) if n in widened else None) for n, leaf in leaves.items()}
    )


def filled_like(param: Any, fill: Scalar = 0.0, shape: tuple[int, ...] | None = None) -> jax.Array:
    """State for `param`, in its working dtype and sharded like it.

    With another `shape`, it is split along the axes that are not reduced to 1, or else not at all.
    """
    dtype = working_dtype(param)
    if shape is not None and shape != np.shape(param):
        sizes = zip(shape, np.shape(param), strict=False)
        if len(shape) != np.ndim(param) or any(size not in (1, whole) for size, whole in sizes):
            return jnp.full(shape, fill, dtype)
        averaged = tuple(i for i, size in enumerate(np.shape(param)) if size != shape[i])
        return filled_like(param, fill).max(averaged, keepdims=True, initial=fill)
    filled = jnp.full_like(param, fill, dtype)
    if isinstance(param, jax.core.Tracer):
        # Under jit a constant would be replicated; sharding follows the flow of data.
        return jnp.where(jnp.zeros_like(param, bool), param.astype(dtype), filled)
    return filled


def copied_like(values: Any, like: Any) -> jax.Array:
    """A copy of `values`, from any framework, with the dtype and the sharding of `like`."""
    dtype = dtype_of(like)
    if isinstance(values, jax.core.Tracer):
        return jnp.asarray(values, dtype)
    if isinstance(values, jax.Array):
        owned: Any = jnp.array(values, dtype, copy=True)
    else:
        owned = np.array(on_host(values), dtype, order="C")
    is_bound = not isinstance(like, jax.core.Tracer) and getattr(like, "committed", True)
    placed: jax.Array = jax.device_put(owned, getattr(like, "sharding", None) if is_bound else None)
    return placed


def placed_like(value: jax.Array, leaf: Any) -> jax.Array:
    placed: jax.Array = (
        jax.device_put(value, leaf.sharding) if _is_concrete(leaf) and leaf.committed else value
    )
    return placed


def counter(shape: tuple[int, ...] = ()) -> jax.Array:
    return jnp.zeros(shape, jnp.int32)


def beside(state: PyTree, params: Iterable[Any]) -> PyTree:
    """Replicate the unplaced leaves of `state` over the devices that hold `params`.

    A step returns its counters there, so leaving them elsewhere would compile it twice.
    """
    placed = [p.sharding for p in params if _is_concrete(p) and p.committed]
    if not placed:
        return state
    home = max(placed, key=lambda sharding: sharding.num_devices)
    if isinstance(home, NamedSharding):
        home = NamedSharding(home.mesh, PartitionSpec())

    def place(leaf: Any) -> Any:
        return jax.device_put(leaf, home) if _is_concrete(leaf) and not leaf.committed else leaf

    return jax.tree.map(place, state)


def _is_concrete(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
