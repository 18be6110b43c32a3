"""Global reductions over gradients: their norm, and whether they are finite."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from functrain._core import checks, cpu, elementary
from functrain._core.arithmetic import select, widen
from functrain._core.sharding import AxisNames, varying_axes
from functrain._core.tracing import once_per_shape
from functrain._core.types import Arrays, Flag, Scalar

_CLIP_EPS = 1e-6  # torch adds it to the norm


def check_max_norm(name: str, value: object) -> Any:
    return checks.number(name, value, at_least=0, finite=False)


def check_norm_type(norm_type: object) -> float:
    value = math.inf if norm_type == "inf" else norm_type
    return float(checks.number("norm_type", value, above=0, finite=False))


def global_norm(
    grads: Arrays, norm_type: float = 2.0, active: Mapping[str, Flag] | None = None
) -> jax.Array:
    """The norm of the `active` gradients as one vector; by default, of all."""
    if norm_type == math.inf:
        largest = {name: jnp.max(jnp.abs(widen(g)), initial=0) for name, g in grads.items()}
        return _combined(largest, active, jnp.max, _largest_across)
    if norm_type == 2:
        return jnp.sqrt(_total(lambda g: jnp.square(widen(g)), grads, active))
    total = _total(lambda g: elementary.power(jnp.abs(widen(g)), norm_type), grads, active)
    return elementary.power(total, 1 / norm_type)


def tensor_norm(tensor: jax.Array) -> jax.Array:
    """The 2-norm of one tensor."""
    return jnp.sqrt(jnp.sum(tensor * tensor))


def norm_and_finite(
    grads: Arrays, active: Mapping[str, Flag] | None = None
) -> tuple[jax.Array, jax.Array]:
    """The 2-norm of the gradients, and whether all are finite, in one pass.

    `g * 0` is NaN just where `g` is not finite, so the total is NaN for such a gradient but
    infinite for finite ones whose squares overflow. torch skips the first and not the second.
    """

    def term(grad: jax.Array) -> jax.Array:
        wide = widen(grad)
        return wide * wide + wide * 0

    total = _total(term, grads, active)
    return jnp.sqrt(total), ~jnp.isnan(total)


def clip_factor(norm: jax.Array, max_norm: Scalar) -> jax.Array:
    limit = jnp.asarray(max_norm, norm.dtype)
    return jnp.minimum(limit / (norm + _CLIP_EPS), 1)


def scaled(grads: Arrays, *factors: jax.Array) -> Arrays:
    """Each gradient times one factor after the other, in at least float32."""
    scale = once_per_shape(_times)
    return {name: scale(grad, factors) for name, grad in grads.items()}


def _times(grad: jax.Array, factors: tuple[jax.Array, ...]) -> jax.Array:
    product = widen(grad)
    for factor in factors:
        product = product * factor.astype(product.dtype)
    return product


def _total(
    term: Callable[[jax.Array], jax.Array], grads: Arrays, active: Mapping[str, Flag] | None
) -> jax.Array:
    return _combined(cpu.sums(term, grads), active, jnp.sum, jax.lax.psum)


def _combined(
    scalars: Arrays,
    active: Mapping[str, Flag] | None,
    reduce: Callable[[jax.Array], jax.Array],
    across: Callable[[jax.Array, AxisNames], jax.Array],
) -> jax.Array:
    """One scalar from each active leaf, reduced; under `shard_map`, also across a leaf's pieces."""
    dtype = max((scalar.dtype for scalar in scalars.values()), default=jnp.float32)
    by_axes: dict[AxisNames, list[jax.Array]] = {(): [jnp.zeros((), dtype)]}
    for name, scalar in scalars.items():
        gated = select(active is None or active[name], scalar, 0)
        by_axes.setdefault(varying_axes(scalar), []).append(jnp.asarray(gated, dtype))
    results = {axes: reduce(jnp.stack(group)) for axes, group in by_axes.items()}
    for axes, on_this_device in results.items():
        if axes:
            results[axes] = across(on_this_device, axes)
    return reduce(jnp.stack(list(results.values())))


def _largest_across(value: jax.Array, axes: AxisNames) -> jax.Array:
    # pmax may drop a NaN; a sum cannot.
    largest: jax.Array = jax.lax.pmax(value, axes) + jax.lax.psum(jnp.minimum(value, 0), axes)
    return largest
