"""PyTorch's training behaviour for JAX, as pure functions over pytrees."""

from functrain import (
    bundles,
    checkpoint,
    devices,
    ema,
    gradients,
    init,
    interop,
    models,
    optim,
    parity,
    plot,
    precision,
    schedules,
    train,
    tree,
)
from functrain._take_over import Run, take_over
from functrain.train import make_trainer

__all__ = [
    "Run",
    "bundles",
    "checkpoint",
    "devices",
    "ema",
    "gradients",
    "init",
    "interop",
    "make_trainer",
    "models",
    "optim",
    "parity",
    "plot",
    "precision",
    "schedules",
    "take_over",
    "train",
    "tree",
]

__version__ = "0.1.0"
