"""What a traced value's type says about where it lies, under each kind of mesh axis."""

import itertools
from collections.abc import Hashable
from typing import Any, TypeAlias, TypeVar

import jax
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata

try:
    from jax.experimental.shard_alike import shard_alike
except ImportError:  # gone in jax 0.12, where only explicit axes or `out_shardings` can say it
    shard_alike = None  # type: ignore[assignment]

AxisNames: TypeAlias = tuple[Hashable, ...]

_Array = TypeVar("_Array")
_PAIRS = itertools.count()


def varying_axes(value: object) -> AxisNames:
    """The `shard_map` axes along which `value` is one piece of a larger array."""
    if not isinstance(value, jax.core.Tracer):
        return ()
    return tuple(sorted(jax.typeof(value).manual_axis_type.varying))


def typed_like(value: Any, other: Any) -> Any:
    """`value` split like `other` along explicit axes, where JAX will not choose by itself."""
    if not (isinstance(value, jax.Array) and isinstance(other, jax.Array)):
        return value
    sharding = jax.typeof(other).sharding
    if not sharding.mesh.explicit_axes or value.shape != other.shape:
        return value
    if jax.typeof(value).sharding == sharding:
        return value
    return jax.sharding.reshard(value, getattr(other, "sharding", sharding))


def in_place_of(new: _Array, old: object) -> _Array:
    """`new` with the sharding of the array that it replaces.

    Left alone, replicated weights would take the sharding of split moments, or the other way round.
    """
    if not isinstance(old, jax.Array) or not np.ndim(old):
        return new
    new = typed_like(new, old)
    if shard_alike is None or not jax.typeof(old).sharding.mesh.auto_axes:
        return new
    placed: _Array
    if isinstance(new, jax.core.Tracer) or isinstance(old, jax.core.Tracer):
        # JAX lowers like operations once, which would tie all arrays of one shape together.
        with set_xla_metadata(sharding_pair=next(_PAIRS)):
            placed, _ = shard_alike(new, old)
    else:
        placed = jax.device_put(new, old.sharding)
    return placed


def kept_whole(new: jax.Array) -> jax.Array:
    """`new` on every device, where `in_place_of` cannot tie it to the array that it replaces."""
    mesh = jax.typeof(new).sharding.mesh
    if shard_alike is not None or not isinstance(new, jax.core.Tracer):
        return new
    if not mesh.auto_axes or mesh.explicit_axes or mesh.manual_axes:
        return new
    whole: jax.Array = jax.lax.with_sharding_constraint(new, jax.NamedSharding(mesh, jax.P()))
    return whole
