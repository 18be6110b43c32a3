"""Gradient norms and clipping, with PyTorch's arithmetic. `None` gradients are passed over."""

from functrain.gradients._clipping import (
    PercentileClip,
    all_finite,
    clip_grad_norm,
    clip_grad_value,
    total_norm,
)

__all__ = ["PercentileClip", "all_finite", "clip_grad_norm", "clip_grad_value", "total_norm"]
