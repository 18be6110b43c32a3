"""The trainer's public face."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike

from functrain import optim, precision
from functrain._core import checks
from functrain._core.arithmetic import COUNT_LIMIT, both
from functrain._core.leaves import Leaves, flatten
from functrain._core.norms import check_max_norm
from functrain._core.placement import copy, counter, replicate_uncommitted, widened_copy
from functrain._core.selectors import check_selector
from functrain._core.types import Arrays, PyTree, Scalar, ScalarOrSchedule, Selector
from functrain.gradients import PercentileClip
from functrain.optim.stages.optimizer import (
    Optimizer,
    active_by_name,
    as_optimizer,
    as_stage,
    trained_leaves,
)
from functrain.optim.stages.stage import EVALUATE, Stage, refuse_if_it_needs_loss
from functrain.optim.stages.window import empty_window
from functrain.precision import LossScale, StaticScale
from functrain.train._accumulation import Accumulator, Contribution
from functrain.train._backward import Objective, conformed
from functrain.train._settings import Reduction, TrainerSettings
from functrain.train._state import TrainerState
from functrain.train._update import Metrics, Updater


class Trainer:
    """Pure functions over a `TrainerState`. Made by `make_trainer`."""

    def __init__(self, settings: TrainerSettings) -> None:
        optimizer = settings.optimizer
        if settings.frozen is not None:
            optimizer = optim.freeze(optimizer, settings.frozen)
        stage = as_stage(optimizer)
        self._settings, self._objective = settings, Objective(settings)
        self._clip, max_norm = None, None
        if isinstance(settings.max_grad_norm, PercentileClip):
            self._clip = settings.max_grad_norm
        else:
            max_norm = settings.max_grad_norm
        self._updater = Updater(stage, max_norm, settings.ema_decay, settings.advance_on_skip)
        self._accumulator = None
        if settings.accumulate is not None and settings.accumulate > 1:
            self._accumulator = Accumulator(
                self._updater, settings.accumulate, settings.reduce, settings.batches_per_epoch
            )
        self._optimizer = as_optimizer(stage)  # made once, so that `jit` knows it again

    @property
    def settings(self) -> TrainerSettings:
        """The arguments of `make_trainer`, as read-only attributes."""
        return self._settings

    @property
    def optimizer(self) -> Optimizer:
        """The optimizer that `state.opt_state` belongs to, with the frozen leaves left out."""
        return self._optimizer

    def init(
        self,
        params: PyTree,
        *,
        key: jax.Array | None = None,
        buffers: PyTree = None,
        donate: Selector = (),
    ) -> TrainerState:
        """The state before the first step. It shares no buffer with the arguments.

        Args:
            params: The model's weights, in any floating dtype.
            key: The run's random key, if the trainer has `has_key=True`.
            buffers: The first buffers, if it has `has_buffers=True`.
            donate: Selects weights that nothing else uses. The state takes them without a copy.
        """
        settings = self._settings
        _check_given("key", key, settings.has_key)
        _check_given("buffers", buffers, settings.has_buffers)
        if key is not None:
            checks.key(key)
        for name in ("frozen", "keep_float32", "may_be_unused"):
            flatten(params).select(getattr(settings, name) or (), name)  # refuses a bad glob
        frozen = flatten(params).without(self._trained(params))
        masters = widened_copy(
            params, keep_dtype=frozen, adopt=flatten(params).select(donate, "donate")
        )
        trained = self._trained(masters)
        buffers = jax.tree.map(lambda leaf: copy(jnp.asarray(leaf)), buffers)
        state = TrainerState(
            params=masters,
            opt_state=self._updater.stage.init(trained),
            ema=self._updater.first_average(masters),
            loss_scale=jax.tree.map(copy, settings.loss_scale),
            step=counter(),
            skipped_steps=counter(),
            buffers=buffers,
            ema_buffers=self._updater.first_average(buffers),
            key=copy(key),
            clip=jax.tree.map(copy, self._clip),
        )
        if self._accumulator is not None:
            window = empty_window(self._updater.stage, state.opt_state, trained)
            state = state._replace(window=window)
        placed: TrainerState = replicate_uncommitted(state, trained.values())
        return placed

    def step(
        self, state: TrainerState, batch: PyTree, **extra: Any
    ) -> tuple[TrainerState, Metrics]:
        """One training step. The metrics are those of `apply_gradients`, `loss`, and any `aux`.

        Args:
            state: From `init`, or from the step before.
            batch: The second argument of the loss.
            **extra: Keywords for the optimizer, such as the `rows` of `sparse_adam`.
        """
        state, metrics, _ = self.step_with_gradients(state, batch, **extra)
        return state, metrics

    def step_with_gradients(
        self, state: TrainerState, batch: PyTree, active: PyTree = True, **extra: Any
    ) -> tuple[TrainerState, Metrics, Arrays]:
        """`step`, which also returns the gradients by leaf name, still scaled and not clipped.

        Under `accumulate`, they are those of the window so far.

        Args:
            state: From `init`, or from the step before.
            batch: The second argument of the loss.
            active: As for `apply_gradients`.
            **extra: Keywords for the optimizer.
        """
        self._check_state(state)
        trained = self._trained(state.params)
        backward = self._objective.backward(state, trained, batch)
        active = jax.tree.map(lambda flag: both(flag, backward.has_data), active)
        if self._settings.may_be_unused is not None:
            active = active_by_name(active, trained)
            for name in trained.select(self._settings.may_be_unused, "may_be_unused"):
                active[name] = both(active[name], jnp.any(backward.grads[name] != 0))
        if self._updater.stage.needs_loss:
            evaluate = functools.partial(self._objective.at_other_weights, state, trained, batch)
            extra = {**extra, "value": backward.loss, EVALUATE: evaluate}
        contribution = Contribution(backward.grads, backward.weight, self._objective.divisor)
        state, metrics, grads = self._apply(
            state, trained, contribution, backward.buffers, active, extra
        )
        metrics = {"loss": backward.loss, **metrics}
        if self._settings.has_aux:
            metrics["aux"] = backward.aux
        return state, metrics, grads

    def apply_gradients(
        self,
        state: TrainerState,
        grads: PyTree,
        *,
        buffers: PyTree = None,
        active: PyTree = True,
        **extra: Any,
    ) -> tuple[TrainerState, Metrics]:
        """The part of a step after the backward pass.

        The metrics are `grad_norm` (unscaled, before clipping), `loss_scale` and `lr` (those just
        used; `lr` is a dict for groups and absent for plain optax), and `skipped`. With
        `accumulate`, `updated` tells whether this call closed a window.

        Args:
            state: From `init`, or from the step before.
            grads: The gradients as they come: still scaled, and not divided by `accumulate`.
                A leaf whose gradient is `None` is left alone.
            buffers: The new buffers, if they changed.
            active: Which gradients count: a bool, traced or not, or a tree of them.
            **extra: Keywords for the optimizer.
        """
        self._check_state(state)
        trained = self._trained(state.params)
        given = Contribution(trained.match(grads, "grads", none_ok=True))
        buffers = state.buffers if buffers is None else conformed(buffers, state.buffers)
        state, metrics, _ = self._apply(state, trained, given, buffers, active, extra)
        return state, metrics

    def flush(self, state: TrainerState, **extra: Any) -> TrainerState:
        """Close a last, short window. An empty window changes nothing.

        The window of `accumulate=k` makes a whole update from its calls. What
        `optim.accumulate` holds only moves the weights: the averages and `step` stay.

        Args:
            state: The state after the last call.
            **extra: Keywords for the optimizer.
        """
        self._check_state(state)
        if self._accumulator is not None:
            state = self._accumulator.flush(state, self._trained(state.params), extra)
        params, opt_state = self.optimizer.flush(state.opt_state, state.params, **extra)
        return state._replace(params=params, opt_state=opt_state)

    def _apply(
        self,
        state: TrainerState,
        trained: Leaves,
        contribution: Contribution,
        buffers: PyTree,
        active: PyTree,
        extra: Mapping[str, Any],
    ) -> tuple[TrainerState, Metrics, Arrays]:
        if self._accumulator is not None:
            return self._accumulator.apply(state, trained, contribution, buffers, active, extra)
        grads = contribution.grads
        state, metrics = self._updater.apply(state, trained, grads, buffers, active, extra)
        if self._settings.accumulate == 1:  # so that one loop serves every length of window
            metrics["updated"] = jnp.ones((), bool)
        return state, metrics, grads

    def _check_state(self, state: TrainerState) -> None:
        if not isinstance(state, TrainerState):
            raise TypeError(f"state must come from trainer.init, got a {type(state).__name__}")
        if state.window is not None and self._accumulator is None:
            raise ValueError(
                "the state has a window of gradients, but this trainer does not accumulate. Flush "
                "it with the trainer that made it, and go on with state._replace(window=None)"
            )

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
    advance_on_skip: bool | Literal["averages"] = True,
    autocast: bool = False,
    keep_float32: Selector | None = None,
    accumulate: int | None = None,
    reduce: Reduction = "mean",
    batches_per_epoch: int | None = None,
    may_be_unused: Selector | None = None,
) -> Trainer:
    """A training step in the order of a PyTorch loop.

    One step scales the loss, differentiates, unscales, clips, updates unless a gradient is not
    finite, advances the schedule, averages, and adjusts the scale.

    Args:
        loss_fn: `loss_fn(params, batch) -> loss`. With all three `has_` options it is
            `loss_fn(params, batch, key=..., buffers=...) -> (loss, buffers, aux)`.
        optimizer: One of `optim`, or a plain optax transformation.
        dtype: The precision of the forward pass. Without `autocast`, the float32 masters are cast
            to it, and the batch and the buffers are not.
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
            With `"averages"`, only those do, as under accelerate.
        autocast: Run the loss under `precision.autocast` in `dtype`, and cast no weights.
        keep_float32: Selects the weights that stay float32 when the others are cast to `dtype`.
        accumulate: How many calls make one update. The unscaling, the clip, the schedule, the
            averages, the scale and `state.step` go by updates.
        reduce: What an update takes from the gradients of its calls: their `"mean"`, their `"sum"`,
            or `"sum_over_k"`, the sum divided by `accumulate` even if the window is short.
        batches_per_epoch: With `accumulate`, the last call of each epoch closes its window, however
            short. Epochs are counted from step 0.
        may_be_unused: Selects leaves that some batches do not reach. A gradient of all zeros then
            counts as torch's `None`: the leaf does not decay, and its step count waits.

    >>> from functrain import optim
    >>> trainer = make_trainer(lambda params, x: (params["w"] * x).mean(), optim.sgd(0.25))
    >>> state = trainer.init({"w": jnp.ones(())})
    >>> state, metrics = jax.jit(trainer.step, donate_argnums=0)(state, jnp.ones(4))
    >>> float(state.params["w"]), float(metrics["loss"])
    (0.75, 1.0)
    """
    if microbatch_weight is not None:
        checks.function("microbatch_weight", microbatch_weight)
    if accumulate is not None:
        accumulate = checks.integer("accumulate", accumulate, at_least=1)
        checks.number("accumulate", accumulate, at_most=COUNT_LIMIT)
    if batches_per_epoch is not None:
        batches_per_epoch = checks.integer("batches_per_epoch", batches_per_epoch, at_least=1)
        checks.number("batches_per_epoch", batches_per_epoch, at_most=COUNT_LIMIT)
    checks.one_of("advance_on_skip", advance_on_skip, (True, False, "averages"))
    checks.one_of("reduce", reduce, get_args(Reduction))
    if loss_scale is not None and not isinstance(loss_scale, LossScale):
        loss_scale = StaticScale(checks.number("loss_scale", loss_scale, above=0))
    if max_grad_norm is not None and not isinstance(max_grad_norm, PercentileClip):
        max_grad_norm = check_max_norm("max_grad_norm", max_grad_norm)
    settings = TrainerSettings(
        loss_fn=loss_fn,
        optimizer=optimizer,
        dtype=_check_precision(dtype, autocast, keep_float32),
        loss_scale=loss_scale,
        max_grad_norm=max_grad_norm,
        microbatches=checks.integer("microbatches", microbatches, at_least=1),
        ema_decay=_check_decay(ema_decay),
        frozen=_optional_selector("frozen", frozen),
        has_key=has_key,
        has_buffers=has_buffers,
        has_aux=has_aux,
        microbatch_weight=microbatch_weight,
        advance_on_skip="averages" if advance_on_skip == "averages" else bool(advance_on_skip),
        autocast=autocast,
        keep_float32=_optional_selector("keep_float32", keep_float32),
        accumulate=accumulate,
        reduce=reduce,
        batches_per_epoch=batches_per_epoch,
        may_be_unused=_optional_selector("may_be_unused", may_be_unused),
    )
    _check_optimizer_fits(as_stage(optimizer, "optimizer"), settings)
    return Trainer(settings)


def _optional_selector(argument: str, selector: Selector | None) -> Selector | None:
    return None if selector is None else check_selector(argument, selector)


def _check_optimizer_fits(stage: Stage, settings: TrainerSettings) -> None:
    is_used = {
        "max_grad_norm": settings.max_grad_norm is not None,
        "loss_scale": settings.loss_scale is not None,
        "accumulate": (settings.accumulate or 1) > 1,
        "has_buffers": settings.has_buffers,
    }
    for option in is_used:
        if is_used[option]:
            refuse_if_it_needs_loss(stage, option)


def _check_precision(
    dtype: DTypeLike | None, autocast: bool, keep_float32: Selector | None
) -> np.dtype[Any] | None:
    if not isinstance(autocast, bool):
        raise TypeError(
            f"autocast must be True or False, with the dtype in dtype; got {autocast!r}"
        )
    if autocast and keep_float32 is not None:
        raise ValueError(
            "give autocast or keep_float32, not both: under autocast every weight stays float32. "
            "To keep a part of the model in float32, wrap it in precision.no_autocast."
        )
    if dtype is None:
        if autocast or keep_float32 is not None:
            option = "autocast" if autocast else "keep_float32"
            raise ValueError(f"{option} needs a dtype, such as dtype=jnp.bfloat16")
        return None
    if autocast:
        precision.autocast(jnp.matmul, dtype)  # refuses a dtype now, not at the first step
    return checks.floating_dtype("dtype", dtype)


def _check_decay(
    decay: ScalarOrSchedule | Sequence[ScalarOrSchedule] | None,
) -> ScalarOrSchedule | tuple[ScalarOrSchedule, ...] | None:
    def check(one: object) -> ScalarOrSchedule:
        checked: ScalarOrSchedule = checks.number_or_schedule(
            "ema_decay", one, at_least=0, at_most=1
        )
        return checked

    if decay is None:
        return None
    if isinstance(decay, list | tuple):
        return tuple(check(one) for one in decay)
    return check(decay)


def _check_given(name: str, value: PyTree, wanted: bool) -> None:
    if wanted and value is None:
        raise ValueError(f"init needs {name}=..., since the trainer has has_{name}=True")
    if value is not None and not wanted:
        raise ValueError(f"init got {name}, but the trainer has has_{name}=False")
