"""New state that owns its buffers and lies where its parameters lie."""

import contextlib
import contextvars
import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeGuard, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from functrain._core.arithmetic import dtype_of, working_dtype
from functrain._core.leaves import flatten
from functrain._core.tensors import on_host
from functrain._core.tracing import is_traced
from functrain._core.transfer import Job, put, release, run_jobs, sharding_of
from functrain._core.types import PyTree, Scalar, Shape

_Key = TypeVar("_Key")
_POSTPONES_FILLS = contextvars.ContextVar("postpones_fills", default=False)


def copy(leaf: Any, dtype: DTypeLike | None = None) -> Any:
    """A strongly typed copy that can be donated. Leaves that are not arrays pass through."""
    if dtype is None and not isinstance(leaf, jax.Array | np.ndarray | np.generic):
        return leaf
    if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return leaf.copy()
    if dtype is None:
        dtype = jnp.result_type(leaf)
    return jnp.array(leaf, dtype, copy=True)


def widened_copy(tree: PyTree, keep_dtype: Iterable[str] = (), adopt: Iterable[str] = ()) -> PyTree:
    """A copy of `tree` with its floating leaves in at least float32.

    The leaves in `adopt` belong to no one else, and are taken as they are if their dtype fits.
    """
    leaves = flatten(tree)
    widened, adopted = leaves.floating().without(keep_dtype), set(adopt)
    copies = {}
    for name, leaf in leaves.items():
        dtype = working_dtype(leaf) if name in widened else None
        if name in adopted and (dtype is None or dtype == dtype_of(leaf)):
            copies[name] = leaf
        else:
            copies[name] = copy(leaf, dtype)
    return leaves.build(copies)


def filled_like(param: Any, fill: Scalar = 0.0, shape: Shape | None = None) -> jax.Array:
    """State for `param`, in its working dtype and sharded like it.

    With another `shape`, it is split along the axes that are not reduced to 1, or else not at all.
    """
    dtype = working_dtype(param)
    if shape is not None and shape != np.shape(param):
        sizes = zip(shape, np.shape(param), strict=False)
        if len(shape) != np.ndim(param) or any(size not in (1, whole) for size, whole in sizes):
            return jnp.full(shape, fill, dtype)
        reduced_axes = tuple(i for i, size in enumerate(np.shape(param)) if size != shape[i])
        return filled_like(param, fill).max(reduced_axes, keepdims=True, initial=fill)
    is_slot = shape is not None
    if is_slot and _POSTPONES_FILLS.get() and _is_concrete(param):
        return cast(jax.Array, _Unfilled(param, fill))
    filled = jnp.full_like(param, fill, dtype)
    if isinstance(param, jax.core.Tracer):
        # Under jit a constant would be replicated; sharding follows the flow of data.
        return jnp.where(jnp.zeros_like(param, bool), param.astype(dtype), filled)
    return filled


class _Unfilled:
    """The shape, dtype and sharding of what `filled_like(param, fill)` would make."""

    def __init__(self, param: jax.Array, fill: Scalar) -> None:
        self.param, self.fill = param, fill
        self.shape, self.dtype = param.shape, working_dtype(param)
        self.sharding = sharding_of(param)


@contextlib.contextmanager
def fills_postponed() -> Iterator[None]:
    """Inside, a rule's `init` makes shapes in place of slots, for a caller who will replace them.

    `with_fills` makes the arrays that are still missing afterwards.
    """
    token = _POSTPONES_FILLS.set(True)
    try:
        yield
    finally:
        _POSTPONES_FILLS.reset(token)


def with_fills(state: PyTree) -> PyTree:
    def fill(leaf: object) -> object:
        return filled_like(leaf.param, leaf.fill) if isinstance(leaf, _Unfilled) else leaf

    return jax.tree.map(fill, state)


def copied_like(values: Any, like: Any) -> jax.Array:
    """A copy of `values`, from any framework, with the dtype and the sharding of `like`."""
    dtype = dtype_of(like)
    if isinstance(values, jax.core.Tracer):
        return jnp.asarray(values, dtype)
    if isinstance(values, jax.Array):
        placed: jax.Array = jax.device_put(jnp.array(values, dtype, copy=True), sharding_of(like))
        return placed
    source = on_host(values)
    placed = put(np.asarray(source, dtype), sharding_of(like))
    release(source)
    return placed


def copies_like(pairs: Mapping[_Key, tuple[Any, Any]], activity: str) -> dict[_Key, jax.Array]:
    """`copied_like(values, like)` for each pair. The host holds only a few of them at a time."""
    if is_traced(list(pairs.values())):
        return {key: copied_like(*pair) for key, pair in pairs.items()}
    jobs = {}
    for key, (values, like) in pairs.items():
        nbytes = math.prod(np.shape(like)) * dtype_of(like).itemsize
        jobs[key] = Job(nbytes, functools.partial(copied_like, values, like))
    return run_jobs(jobs, activity)


def placed_like(value: jax.Array, leaf: object) -> jax.Array:
    """`value` on the devices of `leaf`, if that is committed to any."""
    if _is_concrete(leaf) and leaf.committed:
        value = jax.device_put(value, leaf.sharding)
    return value


def counter(shape: Shape = ()) -> jax.Array:
    return jnp.zeros(shape, jnp.int32)


def replicate_uncommitted(state: PyTree, params: Iterable[object]) -> PyTree:
    """Replicate the uncommitted leaves of `state` over the devices that hold `params`.

    A step returns its counters there, so leaving them elsewhere would compile it twice.
    """
    shardings = [param.sharding for param in params if _is_concrete(param) and param.committed]
    if not shardings:
        return state
    target = max(shardings, key=lambda sharding: sharding.num_devices)
    if isinstance(target, NamedSharding):
        target = NamedSharding(target.mesh, PartitionSpec())

    def place(leaf: object) -> object:
        if _is_concrete(leaf) and not leaf.committed:
            return jax.device_put(leaf, target)
        return leaf

    return jax.tree.map(place, state)


def _is_concrete(leaf: object) -> TypeGuard[jax.Array]:
    return isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
