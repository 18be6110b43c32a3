"""Starting an average, and moving it."""

import jax
import jax.numpy as jnp

from functrain._core.leaves import flatten, refuse, shown
from functrain._core.numerics import dtype_of, lerp, working_dtype
from functrain._core.placement import copy, widened_copy
from functrain._core.sharding import in_place_of, typed_like
from functrain._core.tracing import once_per_shape
from functrain._core.types import PyTree, Scalar, ScalarOrSchedule
from functrain.ema._decay import weight_of


def init(t: PyTree) -> PyTree:
    """An average that starts from `t`: a copy, with its floating leaves in at least float32.

    >>> init({"w": jnp.ones(2, jnp.bfloat16)})
    {'w': Array([1., 1.], dtype=float32)}
    """
    return widened_copy(t)


def update(
    average: PyTree, t: PyTree, decay: ScalarOrSchedule = 0.9998, *, step: Scalar | None = None
) -> PyTree:
    """`average + (1 - decay) * (t - average)` for floating leaves; every other leaf is copied.

    The detector's `ModelEMA.update`, and torch's `get_ema_multi_avg_fn`. There is no debiasing.
    An infinite element of the average stays as it is. `decay` may be a schedule, such as
    `decay_schedule` or `equal_weights`; then `step` is the number of this call, from 0.

    >>> update(init({"w": 1.0}), {"w": 3.0}, decay=0.75)
    {'w': Array(1.5, dtype=float32)}
    """
    weight = weight_of(decay, step)
    leaves = flatten(average)
    current = leaves.match(t, "the tree to average")
    floating = leaves.floating()
    refuse(
        "the average would stall in low precision; make it with ema.init",
        [
            f"{shown(name)}: expected {working_dtype(leaf)}, found {dtype_of(leaf)}"
            for name, leaf in floating.items()
            if dtype_of(leaf) != working_dtype(leaf)
        ],
    )
    blend = once_per_shape(lambda old, new: _blend(old, new, weight))
    return leaves.build(
        {
            name: in_place_of(blend(leaves[name], leaf), leaves[name])
            if name in floating
            else copy(leaf)
            for name, leaf in current.items()
        }
    )


def _blend(average: jax.Array, value: jax.Array, weight: Scalar) -> jax.Array:
    dtype = dtype_of(average)
    weight = weight.astype(dtype) if isinstance(weight, jax.Array) else weight
    start = jnp.asarray(average, dtype)
    blended = lerp(start, typed_like(jnp.asarray(value, dtype), start), weight)
    # A buffer may be infinite on purpose, as an attention mask is; inf - inf would make it NaN.
    return jnp.where(jnp.isinf(start), start, blended)
