"""Normalization layers. Their statistics are at least float32."""

# mypy: disable-error-code="no-any-return"
import jax
import jax.numpy as jnp
from jax import Array


def widened(x: Array) -> Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def standardized(x: Array, axes: tuple[int, ...], eps: float) -> Array:
    x = widened(x)
    centered = x - x.mean(axes, keepdims=True)
    return centered * jax.lax.rsqrt(jnp.square(centered).mean(axes, keepdims=True) + eps)


def affine(x: Array, weight: Array | None, bias: Array | None, trailing: int = 0) -> Array:
    """`x * weight + bias`, where `x` has `trailing` more axes after those of the weight."""
    if weight is not None:
        x = x * weight.reshape(weight.shape + (1,) * trailing)
    if bias is not None:
        x = x + bias.reshape(bias.shape + (1,) * trailing)
    return x


def layer_norm(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
    axes: int = 1,
) -> Array:
    return affine(standardized(x, tuple(range(-axes, 0)), eps), weight, bias).astype(x.dtype)


def rms_norm(
    x: Array, weight: Array | None = None, eps: float | None = None, axes: int = 1
) -> Array:
    wide = widened(x)
    mean_square = jnp.square(wide).mean(tuple(range(-axes, 0)), keepdims=True)
    normal = wide * jax.lax.rsqrt(mean_square + (jnp.finfo(wide.dtype).eps if eps is None else eps))
    return affine(normal, weight, None).astype(x.dtype)


def group_norm(
    x: Array,
    num_groups: int,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
) -> Array:
    groups = x.reshape(len(x), num_groups, x.shape[1] // num_groups, *x.shape[2:])
    normal = standardized(groups, tuple(range(2, groups.ndim)), eps).reshape(x.shape)
    return affine(normal, weight, bias, x.ndim - 2).astype(x.dtype)


def batch_norm(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    mean: Array | None = None,
    variance: Array | None = None,
    eps: float = 1e-5,
) -> Array:
    """Without `mean` and `variance`, it uses those of the batch."""
    last = jnp.moveaxis(x, 1, -1)  # as the convolutions around it have it
    if mean is None or variance is None:
        if x.size == x.shape[1]:
            raise ValueError(f"BatchNorm needs more than 1 value for each channel, got {x.shape}")
        normal = standardized(last, tuple(range(x.ndim - 1)), eps)
    else:
        normal = (widened(last) - mean) * jax.lax.rsqrt(widened(variance) + eps)
    return jnp.moveaxis(affine(normal, weight, bias), -1, 1).astype(x.dtype)


def running_statistics(
    x: Array, mean: Array, variance: Array, momentum: float
) -> tuple[Array, Array]:
    """`mean` and `variance`, moved towards the batch's mean and its unbiased variance."""
    x, axes = widened(jnp.moveaxis(jax.lax.stop_gradient(x), 1, -1)), tuple(range(x.ndim - 1))
    count = x.size // x.shape[-1]
    if count == 0:
        return mean, variance
    batch_mean = x.mean(axes, keepdims=True)
    batch_variance = jnp.square(x - batch_mean).mean(axes, keepdims=True) * (count / (count - 1))
    new_mean = (1 - momentum) * mean + momentum * batch_mean.ravel()
    new_variance = (1 - momentum) * variance + momentum * batch_variance.ravel()
    return new_mean.astype(mean.dtype), new_variance.astype(variance.dtype)
