"""A rate that falls when a metric stops improving."""

import math
from typing import Literal, Self

import jax
import jax.numpy as jnp
import numpy as np

from functrain._core import checks
from functrain._core.arithmetic import widest_float
from functrain._core.placement import counter
from functrain._core.records import Record
from functrain._core.stored_types import stored_as
from functrain._core.types import PyTree, Scalar
from functrain.schedules._steps import LAST_STEP, check_fixed_length, check_rate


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
        """The state after one more value of the metric: torch's `scheduler.step(metric)`.

        Args:
            metric: A single number, such as the validation loss.
        """
        if np.ndim(metric):
            raise ValueError(f"metric must be a single number, got shape {np.shape(metric)}")
        metric = jnp.asarray(metric, self.best.dtype)
        is_better = self._is_better(metric)
        is_cooling = self.cooldown_counter > 0
        one_more = jnp.minimum(self.num_bad_epochs, LAST_STEP - 1) + 1
        bad_epochs = jnp.where(is_better | is_cooling, 0, one_more)
        is_due = bad_epochs > self.patience
        cooldown_left = jnp.maximum(self.cooldown_counter - 1, 0)
        return self.replace(
            lr=jnp.where(is_due, self._reduced_rate(), self.lr),
            best=jnp.where(is_better, metric, self.best),
            num_bad_epochs=jnp.where(is_due, 0, bad_epochs),
            cooldown_counter=jnp.where(is_due, self.cooldown, cooldown_left),
        )

    def _is_better(self, metric: jax.Array) -> jax.Array:
        margin = self.threshold if self.mode == "max" else -self.threshold
        to_beat = self.best * (1 + margin) if self.threshold_mode == "rel" else self.best + margin
        return metric > to_beat if self.mode == "max" else metric < to_beat

    def _reduced_rate(self) -> jax.Array:
        if self.factor > 0.9:
            # Such a factor is applied often, and the error of rounding it to float32 would add up.
            reduced = self.lr - self.lr * (1 - self.factor)
        else:
            reduced = self.lr * self.factor
        reduced = jnp.maximum(reduced, self.min_lr)
        return jnp.where(self.lr - reduced > self.eps, reduced, self.lr)


def reduce_lr_on_plateau(
    lr: Scalar,
    mode: Literal["min", "max"] = "min",
    factor: float = 0.1,
    patience: float = 10,
    threshold: float = 1e-4,
    threshold_mode: Literal["rel", "abs"] = "rel",
    cooldown: float = 0,
    min_lr: float = 0.0,
    eps: float = 1e-8,
) -> Plateau:
    """`ReduceLROnPlateau`: `lr` times `factor` after more than `patience` values without progress.

    This one is state, not a function of the step. Give it to an optimizer as its `lr`, and feed
    the state with `update_plateau`. Or keep it yourself, and feed it with `update(metric)`.

    Args:
        lr: The first rate.
        mode: Whether the metric should fall (`"min"`) or rise (`"max"`).
        factor: What each reduction multiplies the rate by, below 1.
        patience: How many values without progress are tolerated.
        threshold: By how much a value must beat the best one to count as progress.
        threshold_mode: Whether `threshold` is a share of the best value (`"rel"`) or an amount.
        cooldown: How many values after a reduction are not counted against `patience`.
        min_lr: The rate is not reduced below this.
        eps: A reduction that would change the rate by no more than this is left out.

    >>> plateau = reduce_lr_on_plateau(1.0, factor=0.5, patience=1)
    >>> for loss in (3.0, 3.0, 3.0):
    ...     plateau = plateau.update(loss)
    >>> float(plateau.lr)
    0.5
    """
    checks.one_of("mode", mode, ("min", "max"))
    checks.one_of("threshold_mode", threshold_mode, ("rel", "abs"))
    return Plateau().replace(
        lr=jnp.array(check_rate(lr), widest_float()),
        best=jnp.array(math.inf if mode == "min" else -math.inf, widest_float()),
        num_bad_epochs=counter(),
        cooldown_counter=counter(),
        mode=mode,
        factor=float(checks.number("factor", factor, at_least=0, below=1)),
        patience=min(math.floor(check_fixed_length("patience", patience)), LAST_STEP),
        threshold=float(checks.number("threshold", threshold)),
        threshold_mode=threshold_mode,
        cooldown=min(math.ceil(check_fixed_length("cooldown", cooldown)), LAST_STEP),
        min_lr=float(check_rate(min_lr, "min_lr")),
        eps=float(check_rate(eps, "eps")),
    )


def update_plateau(state: PyTree, metric: Scalar) -> PyTree:
    """`state` after torch's `scheduler.step(metric)`, for each plateau that it holds.

    Args:
        state: A trainer's or an optimizer's state, whose rate is a `reduce_lr_on_plateau`.
        metric: A single number, such as the validation loss.

    >>> from functrain import optim
    >>> opt = optim.sgd(reduce_lr_on_plateau(1.0, factor=0.5, patience=0))
    >>> float(opt.next_lr(update_plateau(update_plateau(opt.init(0.0), 3.0), 3.0)))
    0.5
    """

    def is_plateau(node: object) -> bool:
        return isinstance(node, Plateau)

    if not any(map(is_plateau, jax.tree.leaves(state, is_leaf=is_plateau))):
        raise ValueError("the state holds no plateau: give the optimizer one as its lr")
    return jax.tree.map(
        lambda node: node.update(metric) if is_plateau(node) else node, state, is_leaf=is_plateau
    )
