"""Starting an average, and moving it."""

import jax
import jax.numpy as jnp

from functrain._core.arithmetic import dtype_of, lerp, working_dtype
from functrain._core.leaves import flatten, quoted, refuse
from functrain._core.placement import copy, widened_copy
from functrain._core.sharding import in_place_of, typed_like
from functrain._core.tracing import once_per_shape
from functrain._core.types import PyTree, Scalar, ScalarOrSchedule
from functrain.ema._decay import weight_of


def init(t: PyTree) -> PyTree:
    """An average that starts from `t`: a copy, with its floating leaves in at least float32.

    Args:
        t: The weights, with any buffers.

    >>> init({"w": jnp.ones(2, jnp.bfloat16)})
    {'w': Array([1., 1.], dtype=float32)}
    """
    return widened_copy(t)


def update(
    average: PyTree, t: PyTree, decay: ScalarOrSchedule = 0.9998, *, step: Scalar | None = None
) -> PyTree:
    """`average + (1 - decay) * (t - average)` for floating leaves; every other leaf is copied.

    This is torch's `get_ema_multi_avg_fn`. There is no bias correction.
    An infinite element of the average stays as it is.

    Args:
        average: The result of `init`, or of the last `update`.
        t: The current weights, with the same names and shapes.
        decay: A number from 0 to 1, or a schedule such as `decay_schedule` or `equal_weights`.
        step: The number of this call, from 0 to 2**31 - 1. Only a schedule needs it.

    >>> update(init({"w": 1.0}), {"w": 3.0}, decay=0.75)
    {'w': Array(1.5, dtype=float32)}
    """
    weight = weight_of(decay, step)
    leaves = flatten(average)
    current = leaves.match(t, "the tree to average")
    floating = leaves.floating()
    too_narrow = []
    for name, leaf in floating.items():
        if dtype_of(leaf) != working_dtype(leaf):
            expected, found = working_dtype(leaf), dtype_of(leaf)
            too_narrow.append(f"{quoted(name)}: expected {expected}, found {found}")
    refuse("the average would stall in low precision; make it with ema.init", too_narrow)

    blend = once_per_shape(lambda old, new: _blend(old, new, weight))
    updated = {}
    for name, leaf in current.items():
        if name in floating:
            updated[name] = in_place_of(blend(leaves[name], leaf), leaves[name])
        else:
            updated[name] = copy(leaf)
    return leaves.build(updated)


def _blend(average: jax.Array, value: jax.Array, weight: Scalar) -> jax.Array:
    dtype = dtype_of(average)
    if isinstance(weight, jax.Array):
        weight = weight.astype(dtype)
    start = jnp.asarray(average, dtype)
    blended = lerp(start, typed_like(jnp.asarray(value, dtype), start), weight)
    # A buffer may be infinite on purpose, as an attention mask is; inf - inf would make it NaN.
    return jnp.where(jnp.isinf(start), start, blended)
