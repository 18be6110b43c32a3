"""PyTorch's training behaviour for JAX, as pure functions over pytrees."""

from functrain import (
    bundles,
    devices,
    ema,
    gradients,
    init,
    optim,
    precision,
    schedules,
    train,
    tree,
)
from functrain.train import make_trainer

__all__ = [
    "bundles",
    "devices",
    "ema",
    "gradients",
    "init",
    "make_trainer",
    "optim",
    "precision",
    "schedules",
    "train",
    "tree",
]
