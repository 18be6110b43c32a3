"""Losses. Classes are along axis 1, or along the only axis."""

# mypy: disable-error-code="no-any-return"
from typing import Any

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
    # As a sum, its gradient is fused into the next operation, and needs no array of zeros.
    chosen = jnp.where(jnp.arange(x.shape[-1]) == target[..., None], x, 0).sum(-1)
    return jnp.where((target >= 0) & (target < x.shape[-1]), chosen, jnp.nan)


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
    x = x - jax.lax.stop_gradient(x.max(-1, keepdims=True))
    log_total = jnp.log(jnp.exp(x).sum(-1))
    losses = (log_total - at_class(x, target)) * shares
    if label_smoothing:
        log_odds = x - log_total[..., None]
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


def ctc_loss(
    log_probs: Array,
    targets: Array,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Array:
    """`log_probs` is (time, batch, classes). `targets` is padded rows, or all rows in one."""
    input_lengths, target_lengths = jnp.asarray(input_lengths), jnp.asarray(target_lengths)
    if targets.ndim == 1:
        starts = jnp.cumsum(target_lengths) - target_lengths
        targets = jnp.take(targets, starts[:, None] + jnp.arange(len(targets)), mode="clip")
    never = -1e30
    states = jnp.full((len(targets), 2 * targets.shape[1] + 1), blank).at[:, 1::2].set(targets)

    def shifted(x: Array, by: int, fill: float) -> Array:
        return jnp.pad(x, ((0, 0), (by, 0)), constant_values=fill)[:, :-by]

    def step(paths: Array, frame: tuple[Array, Array]) -> tuple[Array, None]:
        skipping = jnp.where(states != shifted(states, 2, blank), shifted(paths, 2, never), never)
        reached = jax.nn.logsumexp(jnp.stack([paths, shifted(paths, 1, never), skipping]), 0)
        emitted = jnp.take_along_axis(frame[1], states, 1, mode="clip")
        return jnp.where((frame[0] < input_lengths)[:, None], reached + emitted, paths), None

    start = jnp.full(states.shape, never, log_probs.dtype).at[:, 0].set(0)
    paths, _ = jax.lax.scan(step, start, (jnp.arange(len(log_probs)), log_probs))
    last = 2 * target_lengths
    losses = -jnp.logaddexp(at_class(paths, last), at_class(shifted(paths, 1, never), last))
    # torch's gradient includes that of a softmax, which changes nothing behind `log_softmax`.
    is_read = jnp.arange(len(log_probs))[:, None] < input_lengths
    total = jnp.where(is_read, jnp.exp(log_probs).sum(-1), 0).sum(0)
    losses += total - jax.lax.stop_gradient(total)
    losses = jnp.where(losses > -never / 2, 0 if zero_infinity else jnp.inf, losses)
    if reduction == "mean":
        losses /= jnp.maximum(target_lengths, 1)
    return reduced(losses, reduction, len(losses))
