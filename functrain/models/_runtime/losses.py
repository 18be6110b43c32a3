"""Losses. Classes are along axis 1, or along the only axis."""

# mypy: disable-error-code="no-any-return"
import jax
import jax.numpy as jnp
from jax import Array

from functrain.models._runtime.norms import widened


def reduced(losses: Array, reduction: str, count: Array | int) -> Array:
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.sum() / count


def at_class(x: Array, target: Array) -> Array:
    """Each target's entry in the last axis of `x`. A class that is out of range gives NaN."""
    return jnp.take_along_axis(x, jnp.where(target < 0, x.shape[-1], target)[..., None], -1)[..., 0]


def nll_loss(
    x: Array,
    target: Array,
    weight: Array | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
) -> Array:
    x = jnp.moveaxis(x, min(1, x.ndim - 1), -1)
    counted = target.astype(int).reshape(x.shape[:-1]) != ignore_index
    target = jnp.where(counted, target.astype(int).reshape(counted.shape), 0)
    shares = counted if weight is None else counted * weight[target]
    losses = jnp.where(counted, -at_class(x, target) * shares, 0)
    return reduced(losses, reduction, shares.sum())


def cross_entropy(
    logits: Array,
    target: Array,
    weight: Array | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Array:
    x = widened(jnp.moveaxis(logits, min(1, logits.ndim - 1), -1))
    counted = target.astype(int).reshape(x.shape[:-1]) != ignore_index
    target = jnp.where(counted, target.astype(int).reshape(counted.shape), 0)
    shares = counted if weight is None else counted * weight[target]
    log_odds = jax.nn.log_softmax(x)
    losses = -at_class(log_odds, target) * shares
    if label_smoothing:
        spread = -(log_odds if weight is None else log_odds * weight).mean(-1)
        losses = (1 - label_smoothing) * losses + label_smoothing * spread
    return reduced(jnp.where(counted, losses, 0), reduction, shares.sum()).astype(logits.dtype)


def soft_cross_entropy(
    logits: Array,
    target: Array,
    weight: Array | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Array:
    """`target` has a probability for each class."""
    axis = min(1, logits.ndim - 1)
    log_odds = jax.nn.log_softmax(widened(jnp.moveaxis(logits, axis, -1)))
    target = jnp.moveaxis(target, axis, -1)
    target = (1 - label_smoothing) * target + label_smoothing / target.shape[-1]
    losses = -(log_odds * (target if weight is None else target * weight)).sum(-1)
    return reduced(losses, reduction, losses.size).astype(logits.dtype)


def binary_cross_entropy(
    x: Array, target: Array, weight: Array | None = None, reduction: str = "mean"
) -> Array:
    """As in torch, a logarithm is at least -100, and the gradient's divisor at least 1e-12."""
    fixed, fixed_target = jax.lax.stop_gradient((x, target))
    log_yes, log_no = jnp.maximum(jnp.log(fixed), -100), jnp.maximum(jnp.log1p(-fixed), -100)
    slope = (fixed - fixed_target) / jnp.maximum(fixed * (1 - fixed), 1e-12)
    losses = -target * log_yes - (1 - target) * log_no + slope * (x - fixed)
    return reduced(losses if weight is None else losses * weight, reduction, losses.size)
