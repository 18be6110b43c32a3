"""The trainer's public face."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from functrain import optim
from functrain._base import checks
from functrain._base.types import Arrays, PyTree, Scalar, ScalarOrSchedule, Selector
from functrain._numerics.arithmetic import both
from functrain._numerics.norms import check_max_norm
from functrain._numerics.placement import beside, copy, counter, widened_copy
from functrain._stages.optimizer import Optimizer, as_optimizer, as_stage, trained_leaves
from functrain._trees.leaves import Leaves, flatten
from functrain._trees.selectors import check_selector
from functrain.gradients import PercentileClip
from functrain.precision import LossScale, StaticScale
from functrain.train._backward import Objective, conformed
from functrain.train._state import TrainerState
from functrain.train._update import Updater


class Trainer:
    """Pure functions over a `TrainerState`. Made by `make_trainer`."""

    def __init__(
        self,
        objective: Objective,
        updater: Updater,
        loss_scale: LossScale | None,
        clip: PercentileClip | None,
        frozen: Selector | None,
    ) -> None:
        self._objective, self._updater = objective, updater
        self._loss_scale, self._clip, self._frozen = loss_scale, clip, frozen
        self._optimizer = as_optimizer(updater.stage)  # made once, so that `jit` knows it again

    @property
    def optimizer(self) -> Optimizer:
        """The optimizer that `state.opt_state` belongs to, with the frozen leaves left out."""
        return self._optimizer

    def init(
        self, params: PyTree, *, key: jax.Array | None = None, buffers: PyTree = None
    ) -> TrainerState:
        """The state before the first step. It shares no buffer with the arguments."""
        objective = self._objective
        for name, value, wanted in (
            ("key", key, objective.has_key),
            ("buffers", buffers, objective.has_buffers),
        ):
            if wanted and value is None:
                raise ValueError(f"init needs {name}=..., since the trainer has has_{name}=True")
            if value is not None and not wanted:
                raise ValueError(f"init got {name}, but the trainer has has_{name}=False")
        if key is not None:
            checks.key(key)
        if self._frozen is not None:
            flatten(params).select(self._frozen, "frozen")  # a bad glob, by its argument's name
        frozen = flatten(params).without(self._trained(params))
        masters = widened_copy(params, keep_dtype=frozen)
        trained = self._trained(masters)
        buffers = jax.tree.map(lambda leaf: copy(jnp.asarray(leaf)), buffers)
        state = TrainerState(
            params=masters,
            opt_state=self._updater.stage.init(trained),
            ema=self._updater.first_average(masters),
            loss_scale=jax.tree.map(copy, self._loss_scale),
            step=counter(),
            skipped_steps=counter(),
            buffers=buffers,
            ema_buffers=self._updater.first_average(buffers),
            key=copy(key),
            clip=jax.tree.map(copy, self._clip),
        )
        placed: TrainerState = beside(state, trained.values())
        return placed

    def step(
        self, state: TrainerState, batch: PyTree, **extra: Any
    ) -> tuple[TrainerState, dict[str, Any]]:
        """One training step. The metrics are those of `apply_gradients`, `loss`, and any `aux`.

        Keywords go to the optimizer, such as the `rows` of `sparse_adam`.
        """
        return self._step_and_gradients(state, batch, **extra)[:2]

    def _step_and_gradients(
        self, state: TrainerState, batch: PyTree, active: PyTree = True, **extra: Any
    ) -> tuple[TrainerState, dict[str, Any], Arrays]:
        trained = self._trained(_checked(state).params)
        back = self._objective.backward(state, trained, batch)
        active = jax.tree.map(lambda flag: both(flag, back.has_data), active)
        state, metrics = self._updater.apply(
            state, trained, back.grads, back.buffers, active, extra
        )
        aux = {"aux": back.aux} if self._objective.has_aux else {}
        return state, {"loss": back.loss, **metrics, **aux}, back.grads

    def apply_gradients(
        self,
        state: TrainerState,
        grads: PyTree,
        *,
        buffers: PyTree = None,
        active: PyTree = True,
        **extra: Any,
    ) -> tuple[TrainerState, dict[str, Any]]:
        """The part of a step after the backward pass, for gradients as they come: still scaled.

        `buffers` are the new buffers, if they changed; the other keywords are the optimizer's.
        The metrics are `grad_norm` (unscaled, before clipping), `loss_scale` and `lr` (those just
        used; `lr` is a dict for groups and absent for plain optax), and `skipped`.
        """
        trained = self._trained(_checked(state).params)
        given = trained.match(grads, "grads", none_ok=True)
        buffers = state.buffers if buffers is None else conformed(buffers, state.buffers)
        return self._updater.apply(state, trained, given, buffers, active, extra)

    def flush(self, state: TrainerState, **extra: Any) -> TrainerState:
        """Apply what `optim.accumulate` still holds. The averages and `step` do not move."""
        params, opt_state = self.optimizer.flush(_checked(state).opt_state, state.params, **extra)
        return state._replace(params=params, opt_state=opt_state)

    def _trained(self, params: PyTree) -> Leaves:
        return trained_leaves(self._updater.stage, params)


def make_trainer(
    loss_fn: Callable[..., Any],
    optimizer: optax.GradientTransformation,
    dtype: DTypeLike | None = None,
    loss_scale: LossScale | float | None = None,
    max_grad_norm: Scalar | PercentileClip | None = None,
    microbatches: int = 1,
    ema_decay: ScalarOrSchedule | Sequence[ScalarOrSchedule] | None = None,
    frozen: Selector | None = None,
    *,
    has_key: bool = False,
    has_buffers: bool = False,
    has_aux: bool = False,
    microbatch_weight: Callable[[PyTree], Any] | None = None,
    advance_on_skip: bool = True,
) -> Trainer:
    """A training step in the order of a PyTorch loop.

    One step scales the loss, differentiates, unscales, clips, updates unless a gradient is not
    finite, advances the schedule, averages, and adjusts the scale.

    Args:
        loss_fn: `loss_fn(params, batch) -> loss`. With all three `has_` options it is
            `loss_fn(params, batch, key=..., buffers=...) -> (loss, buffers, aux)`.
        optimizer: One of `optim`, or a plain optax transformation.
        dtype: What the float32 masters are cast to for the forward pass. The batch and the
            buffers are not cast.
        loss_scale: One of `precision`'s scales, or a number for a static one.
        max_grad_norm: The 2-norm to clip to, or a `gradients.PercentileClip`.
        microbatches: Into how many consecutive slices the batch is cut. Their gradients are
            averaged in float32, for one update.
        ema_decay: The decay of an average of the weights and buffers, or a tuple of decays. A decay
            may be a schedule over the average's updates.
        frozen: Selects the leaves that get no gradient, no master and no optimizer state.
        has_key: Pass the loss a fresh `key` for each step and microbatch, from `init(key=...)`.
        has_buffers: Pass the loss `buffers`, from `init(buffers=...)`, and take new ones back.
        has_aux: The loss also returns any pytree, which becomes `metrics["aux"]`. With
            microbatches, its leaves are stacked along a new first axis.
        microbatch_weight: A function from a microbatch to its weight in the mean, such as its
            number of tokens. Weight 0 leaves it out; if all are 0, no weight moves.
        advance_on_skip: Whether schedules and averages advance on a skipped step, as in PyTorch.

    >>> from functrain import optim
    >>> trainer = make_trainer(lambda params, x: (params["w"] * x).mean(), optim.sgd(0.25))
    >>> state = trainer.init({"w": jnp.ones(())})
    >>> state, metrics = jax.jit(trainer.step, donate_argnums=0)(state, jnp.ones(4))
    >>> float(state.params["w"]), float(metrics["loss"])
    (0.75, 1.0)
    """
    if microbatch_weight is not None:
        checks.function("microbatch_weight", microbatch_weight)
    objective = Objective(
        loss_fn,
        None if dtype is None else checks.floating_dtype("dtype", dtype),
        checks.integer("microbatches", microbatches, at_least=1),
        has_key,
        has_buffers,
        has_aux,
        microbatch_weight,
    )
    stage = as_stage(optimizer, "optimizer")
    if frozen is not None:
        frozen = check_selector("frozen", frozen)
        stage = as_stage(optim.freeze(optimizer, frozen))
    if loss_scale is not None and not isinstance(loss_scale, LossScale):
        loss_scale = StaticScale(checks.number("loss_scale", loss_scale, above=0))
    clip, max_norm = None, None
    if isinstance(max_grad_norm, PercentileClip):
        clip = max_grad_norm
    elif max_grad_norm is not None:
        max_norm = check_max_norm("max_grad_norm", max_grad_norm)
    updater = Updater(stage, max_norm, _check_decay(ema_decay), advance_on_skip)
    return Trainer(objective, updater, loss_scale, clip, frozen)


def _check_decay(decay: Any) -> Any:
    if isinstance(decay, list | tuple):
        return tuple(
            checks.number_or_schedule("ema_decay", d, at_least=0, at_most=1) for d in decay
        )
    if decay is None:
        return None
    return checks.number_or_schedule("ema_decay", decay, at_least=0, at_most=1)


def _checked(state: TrainerState) -> TrainerState:
    if not isinstance(state, TrainerState):
        raise TypeError(f"state must come from trainer.init, got a {type(state).__name__}")
    return state
