"""Global reductions over gradients: their norm, and whether they are finite."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from functrain._core import checks
from functrain._core.numerics import select, widen, working_dtype
from functrain._core.types import Arrays, Flag, Scalar

_CLIP_EPS = 1e-6  # torch adds it to the norm


def check_max_norm(name: str, value: Any) -> Any:
    return checks.number(name, value, at_least=0, finite=False)


def check_norm_type(norm_type: Any) -> float:
    value = math.inf if norm_type == "inf" else norm_type
    return float(checks.number("norm_type", value, above=0, finite=False))


def global_norm(
    grads: Arrays, norm_type: float = 2.0, active: Mapping[str, Flag] | None = None
) -> jax.Array:
    if norm_type == math.inf:
        largest = {name: jnp.max(jnp.abs(widen(g)), initial=0) for name, g in grads.items()}
        return jnp.max(_stack(largest, active))
    if norm_type == 2:
        return jnp.sqrt(_total({name: jnp.square(widen(g)) for name, g in grads.items()}, active))
    powers = {name: jnp.abs(widen(g)) ** norm_type for name, g in grads.items()}
    return _total(powers, active) ** (1 / norm_type)


def norm_and_finite(
    grads: Arrays, active: Mapping[str, Flag] | None = None
) -> tuple[jax.Array, jax.Array]:
    """The 2-norm and whether every element is finite, from one pass over the gradients.

    `g * 0` is NaN just where `g` is not finite, so the total is NaN for such a gradient but
    infinite for finite ones whose squares overflow. torch skips the first and not the second.
    """
    wide = {name: widen(g) for name, g in grads.items()}
    total = _total({name: g * g + g * 0 for name, g in wide.items()}, active)
    return jnp.sqrt(total), ~jnp.isnan(total)


def clip_factor(norm: jax.Array, max_norm: Scalar) -> jax.Array:
    limit = jnp.asarray(max_norm, norm.dtype)
    return jnp.minimum(limit / (norm + _CLIP_EPS), 1)


def scaled(grads: Arrays, factor: jax.Array) -> Arrays:
    """Each gradient times `factor`, in at least float32."""
    return {name: widen(g) * factor.astype(working_dtype(g)) for name, g in grads.items()}


def _total(terms: Arrays, active: Mapping[str, Flag] | None) -> jax.Array:
    return jnp.sum(_stack({name: jnp.sum(term) for name, term in terms.items()}, active))


def _stack(scalars: Arrays, active: Mapping[str, Flag] | None) -> jax.Array:
    if not scalars:
        return jnp.zeros(1, jnp.float32)
    dtype = functools.reduce(max, (scalar.dtype for scalar in scalars.values()))
    gated = [s if active is None else select(active[n], s, 0) for n, s in scalars.items()]
    return jnp.stack([jnp.asarray(scalar, dtype) for scalar in gated])
