"""A rate that falls when a metric stops improving."""

import math
from typing import Literal, Self

import jax
import jax.numpy as jnp
import numpy as np

from functrain._core import checks
from functrain._core.numerics import widest_float
from functrain._core.placement import counter
from functrain._core.records import Record
from functrain._core.stored_types import stored_as
from functrain._core.types import Scalar
from functrain.schedules._steps import (
    check_rate,
)


@stored_as("Plateau")
class Plateau(Record):
    """The state of `reduce_lr_on_plateau`, as a pytree. `lr` is the current rate."""

    _arrays = ("lr", "best", "num_bad_epochs", "cooldown_counter")
    _settings = (
        "mode",
        "factor",
        "patience",
        "threshold",
        "threshold_mode",
        "cooldown",
        "min_lr",
        "eps",
    )

    lr: jax.Array
    best: jax.Array
    num_bad_epochs: jax.Array
    cooldown_counter: jax.Array
    mode: str
    factor: float
    patience: int
    threshold: float
    threshold_mode: str
    cooldown: int
    min_lr: float
    eps: float

    def update(self, metric: Scalar) -> Self:
        """The state after one more value of the metric: torch's `scheduler.step(metric)`."""
        if np.ndim(metric):
            raise ValueError(f"metric must be a single number, got shape {np.shape(metric)}")
        metric = jnp.asarray(metric, self.best.dtype)
        margin = self.threshold if self.mode == "max" else -self.threshold
        bar = self.best * (1 + margin) if self.threshold_mode == "rel" else self.best + margin
        better = metric > bar if self.mode == "max" else metric < bar
        cooling = self.cooldown_counter > 0
        bad_epochs = jnp.where(better | cooling, 0, self.num_bad_epochs + 1)
        due = bad_epochs > self.patience
        lower = jnp.maximum(self.lr * self.factor, self.min_lr)
        return self._with(
            lr=jnp.where(due & (self.lr - lower > self.eps), lower, self.lr),
            best=jnp.where(better, metric, self.best),
            num_bad_epochs=jnp.where(due, 0, bad_epochs),
            cooldown_counter=jnp.where(
                due, self.cooldown, jnp.maximum(self.cooldown_counter - 1, 0)
            ),
        )


def reduce_lr_on_plateau(
    lr: Scalar,
    mode: Literal["min", "max"] = "min",
    factor: float = 0.1,
    patience: int = 10,
    threshold: float = 1e-4,
    threshold_mode: Literal["rel", "abs"] = "rel",
    cooldown: int = 0,
    min_lr: float = 0.0,
    eps: float = 1e-8,
) -> Plateau:
    """`ReduceLROnPlateau`: `lr` times `factor` after more than `patience` values without progress.

    This one is state, not a function of the step. Feed it with `update(metric)`, and build the
    optimizer from its `lr` inside the jitted step: a new rate compiles nothing.

    >>> plateau = reduce_lr_on_plateau(1.0, factor=0.5, patience=1)
    >>> [float((plateau := plateau.update(loss)).lr) for loss in (3.0, 3.0, 3.0)]
    [1.0, 1.0, 0.5]
    """
    checks.one_of("mode", mode, ("min", "max"))
    checks.one_of("threshold_mode", threshold_mode, ("rel", "abs"))
    return Plateau()._with(
        lr=jnp.array(check_rate(lr), widest_float()),
        best=jnp.array(math.inf if mode == "min" else -math.inf, widest_float()),
        num_bad_epochs=counter(),
        cooldown_counter=counter(),
        mode=mode,
        factor=float(checks.number("factor", factor, at_least=0, below=1)),
        patience=checks.integer("patience", patience),
        threshold=float(checks.number("threshold", threshold)),
        threshold_mode=threshold_mode,
        cooldown=checks.integer("cooldown", cooldown),
        min_lr=float(check_rate(min_lr, "min_lr")),
        eps=float(check_rate(eps, "eps")),
    )
