"""Norms and clipping."""

import math
from typing import Self

import jax
import jax.numpy as jnp

from functrain._core import checks, norms
from functrain._core.arithmetic import (
    COUNT_LIMIT,
    dtype_of,
    increment,
    lerp,
    select,
    widest_float,
)
from functrain._core.leaves import flatten
from functrain._core.placement import counter
from functrain._core.records import Record
from functrain._core.stored_types import stored_as
from functrain._core.types import PyTree, Scalar


def total_norm(grads: PyTree, norm_type: float = 2.0) -> jax.Array:
    """The norm of all gradients as one vector, in at least float32: torch's `get_total_norm`.

    Args:
        grads: A tree of gradients. `None`s and leaves that are not floating are passed over.
        norm_type: The order of the norm, which may be infinite.

    >>> total_norm({"w": jnp.array([300, 400], jnp.float16)})
    Array(500., dtype=float32)
    """
    return norms.global_norm(dict(flatten(grads).floating()), norms.check_norm_type(norm_type))


def all_finite(grads: PyTree) -> jax.Array:
    """Whether no gradient holds a NaN or an infinity: the opposite of GradScaler's `found_inf`.

    Args:
        grads: A tree of gradients. `None`s and leaves that are not floating are passed over.

    >>> all_finite({"w": jnp.array([1.0, jnp.inf])})
    Array(False, dtype=bool)
    """
    _, finite = norms.norm_and_finite(dict(flatten(grads).floating()))
    return finite


def clip_grad_norm(
    grads: PyTree, max_norm: Scalar, norm_type: float = 2.0
) -> tuple[PyTree, jax.Array]:
    """The gradients times `min(1, max_norm / (norm + 1e-6))`, and their norm before that.

    torch's `clip_grad_norm_`. Each gradient keeps its dtype.

    Args:
        grads: A tree of gradients. `None`s and leaves that are not floating are passed over.
        max_norm: The largest norm of all gradients together.
        norm_type: The order of the norm, which may be infinite.

    >>> clipped, norm = clip_grad_norm({"w": jnp.array([3.0, 4.0])}, 10.0)
    >>> clipped["w"].tolist(), float(norm)
    ([3.0, 4.0], 5.0)
    """
    max_norm = norms.check_max_norm("max_norm", max_norm)
    leaves = flatten(grads).floating()
    norm = norms.global_norm(dict(leaves), norms.check_norm_type(norm_type))
    scaled = norms.scaled(dict(leaves), norms.clip_factor(norm, max_norm))
    clipped = {name: grad.astype(dtype_of(leaves[name])) for name, grad in scaled.items()}
    return leaves.merge(clipped), norm


def clip_grad_value(grads: PyTree, clip_value: Scalar) -> PyTree:
    """Each element limited to `[-clip_value, clip_value]`: torch's `clip_grad_value_`.

    Args:
        grads: A tree of gradients. `None`s and leaves that are not floating are passed over.
        clip_value: The largest size of an element.

    >>> clip_grad_value({"w": jnp.array([-3.0, 0.5])}, 1.0)["w"].tolist()
    [-1.0, 0.5]
    """
    limit = norms.check_max_norm("clip_value", clip_value)
    leaves = flatten(grads).floating()
    bounds = {name: jnp.asarray(limit, dtype_of(grad)) for name, grad in leaves.items()}
    clipped = {name: jnp.clip(leaves[name], -bound, bound) for name, bound in bounds.items()}
    return leaves.merge(clipped)


@stored_as("PercentileClip")
class PercentileClip(Record):
    """A clipping threshold that follows the run's recent gradient norms, as a pytree.

    `threshold` is `max_norm` until `window` finite norms are known. From then on it is the smaller
    of `max_norm` and the `percentile` of the last `window`, interpolated as numpy does. Clip with
    the threshold first and `update` afterwards, or give it to `make_trainer` as `max_grad_norm`.

    Args:
        max_norm: The upper limit of the threshold.
        percentile: Which percentile of the recent norms to clip to, from 0 to 100.
        window: How many recent norms to keep.

    >>> clip = PercentileClip(10.0, percentile=50, window=2)
    >>> float(clip.threshold), float(clip.update(1.0).update(3.0).threshold)
    (10.0, 2.0)
    """

    _arrays = ("norms", "count")
    _settings = ("max_norm", "percentile", "window")

    def __init__(
        self, max_norm: float = 1.0, *, percentile: float = 95.0, window: int = 1000
    ) -> None:
        self.max_norm = float(norms.check_max_norm("max_norm", max_norm))
        self.percentile = float(checks.number("percentile", percentile, at_least=0, at_most=100))
        self.window = checks.integer("window", window, at_least=1)
        self.norms = jnp.zeros(self.window, widest_float())
        self.count = counter()

    @property
    def threshold(self) -> jax.Array:
        """The norm to clip the next gradients to."""
        rank = self.percentile / 100 * (self.window - 1)
        ordered = jnp.sort(self.norms)
        value = lerp(ordered[math.floor(rank)], ordered[math.ceil(rank)], rank % 1)
        return select(self.count < self.window, self.max_norm, jnp.minimum(value, self.max_norm))

    def update(self, norm: Scalar) -> Self:
        """The state after one more step.

        Args:
            norm: The step's gradient norm before clipping. One that is not finite is ignored.
        """
        finite = jnp.isfinite(norm)
        recorded = self.norms.at[self.count % self.window].set(jnp.asarray(norm, self.norms.dtype))
        # At the counter's limit, go on from the lowest full count that points at the next place.
        restart = self.window + (COUNT_LIMIT + 1) % self.window
        count = jnp.where(self.count == COUNT_LIMIT, restart, increment(self.count))
        return self.replace(
            norms=select(finite, recorded, self.norms), count=select(finite, count, self.count)
        )
