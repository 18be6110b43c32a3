"""`export_run`."""

import itertools
import warnings
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import jax
import numpy as np

from functrain._core.types import HostArray
from functrain._mapping.entries import NameMapping
from functrain._mapping.translation import Translation
from functrain.interop._export_optimizer import assembled, by_tensor, chosen_parts
from functrain.interop._export_scheduler import exported_plateau, moved_scheduler
from functrain.interop._loss_scale import export_loss_scale
from functrain.interop._optimizer_parts import Order, StateDict
from functrain.interop._order import saved_names
from functrain.interop._plateau import is_plateau
from functrain.interop._saved_parameters import is_ignored
from functrain.interop.runs.averages import SavedAverage
from functrain.interop.runs.importing import ORIGINS, Origin, epoch_length, listed_parameters
from functrain.interop.runs.members import run_order
from functrain.interop.runs.report import RunReport
from functrain.interop.runs.saved_run import Progress, SavedRun
from functrain.interop.runs.sources import RunPath, read_run
from functrain.interop.runs.timing import Timing
from functrain.interop.runs.weights import Mapped, Model
from functrain.optim.stages.stage import Part
from functrain.optim.stages.states import PlateauState
from functrain.precision import DynamicScale, LogScale
from functrain.schedules import Plateau
from functrain.train import Trainer, TrainerState


def export_run(
    path: RunPath,
    trainer: Trainer,
    state: TrainerState,
    original: RunPath,
    mapping: NameMapping | None = None,
    *,
    order: Order | None = None,
    steps_per_epoch: int | None = None,
    ties: Mapping[str, str] | None = None,
) -> None:
    """Write the run as the kind of checkpoint that it came from, for its program to resume.

    All that JAX did not change goes along, such as the script's arguments and its random states.
    The result takes its name only once it is whole. For a trainer that `import_run` made, the last
    four arguments are those that it was given.

    Args:
        path: Where to write.
        trainer: The run's trainer.
        state: Its state, with no window of `accumulate` open.
        original: The checkpoint that the run came from. It is not changed.
        mapping: As for `import_weights`.
        order: As for `import_run`.
        steps_per_epoch: As for `import_run`. A script's `epoch` moves on by it.
        ties: As for `import_weights`.

    >>> export_run("out/checkpoint-900", trainer, state, "out/checkpoint-500")  # doctest: +SKIP
    """
    if not isinstance(trainer, Trainer) or not isinstance(state, TrainerState):
        raise TypeError("export_run takes (path, trainer, state, original), in that order")
    if state.pending_calls:
        raise ValueError(
            "a window of accumulate is open, and a PyTorch checkpoint has no place for its "
            "gradients. Finish the window, or call trainer.flush."
        )
    origin = ORIGINS.get(trainer, Origin(None, None, [], None, None))
    run, model = read_run(original), Model(state.params, state.buffers)
    mapped = Mapped(run, model, origin.mapping if mapping is None else mapping, ties or origin.ties)
    names = origin.order
    if order is not None or not names:
        names = run_order(run, order, mapped.params.first_name, mapped.is_buffer).names
    found = chosen_parts(state.opt_state, trainer.optimizer, state.params, None)
    length = steps_per_epoch or origin.steps_per_epoch or epoch_length(trainer.optimizer)
    timing = Timing(run, length, RunReport(""))
    tick_lengths = [_tick_length(timing, number) for number in range(len(run.optimizers))]
    passes = (trainer.settings.accumulate or 1) * trainer.settings.microbatches
    progress = Progress(timing.step, int(state.step), timing.known_steps_per_epoch(), passes)
    mapped.check_covers([name for part in found for name in part.params])
    _check_progress(progress, found)

    averages = []
    if state.ema is not None:
        listed = origin.module_order or listed_parameters(run, order, mapped)
        averages = [SavedAverage(run, one, listed) for one in run.averages]
    _put_optimizers(run, trainer, state, mapped.params, names, found)
    _put_schedulers(run, timing.schedulers, tick_lengths, state, mapped.params, names, found)
    _put_weights(run, mapped, model, progress)
    _put_averages(run, averages, trainer, state, mapped, progress)
    _put_scale(run, state)
    run.advance(progress)
    run.write(path)


def _tick_length(timing: Timing, number: int) -> Fraction | None:
    try:
        return timing.tick_length(number)
    except ValueError as error:  # the user has given the schedule, so the import could go on
        warnings.warn(f"the scheduler stays where it was: {error}", stacklevel=3)
        return None


def _check_progress(progress: Progress, found: list[Part]) -> None:
    made = max(part.position() for part in found)
    if progress.now < min(made, progress.before) - 1:
        raise ValueError(
            f"state.step is {progress.now}, but the optimizer is at update {made}. Set state.step "
            "to the number of updates, as import_run does."
        )


def _by_optimizer(run: SavedRun, names: list[str]) -> list[list[str]]:
    if len(run.optimizers) == 1:
        return [names]
    remaining = iter(names)
    sizes = [len(saved_names([found.value])) for found in run.optimizers]
    return [list(itertools.islice(remaining, size)) for size in sizes]


def _put_optimizers(
    run: SavedRun,
    trainer: Trainer,
    state: TrainerState,
    translation: Translation,
    names: list[str],
    found: list[Part],
) -> None:
    known = [name for name in names if not is_ignored(name, translation)]
    translation.torch_order(known, [name for part in found for name in part.params])
    first = run.optimizers[0].value
    settings, states = by_tensor(
        state.opt_state,
        trainer.optimizer,
        state.params,
        translation,
        found,
        first,
        None,
        deferred=True,
    )
    for saved, own in zip(run.optimizers, _by_optimizer(run, names), strict=True):
        is_flat = len(own) > len(saved_names([saved.value]))
        exported = assembled(own, settings, states, translation, saved.value, is_flat)
        saved.replace_with({**saved.value, **exported})


def _put_schedulers(
    run: SavedRun,
    schedulers: list[StateDict | None],
    tick_lengths: list[Fraction | None],
    state: TrainerState,
    translation: Translation,
    names: list[str],
    found: list[Part],
) -> None:
    """After the optimizers, whose new rates the schedulers keep too."""
    part_of = {
        t: part for part in found for name in part.params for t in translation.tensors_of(name)
    }
    for number, own in enumerate(_by_optimizer(run, names)):
        scheduler, exported = schedulers[number], run.optimizers[number].value
        parts = [part_of[t] for t in map(translation.first_name, own) if t in part_of]
        length = tick_lengths[number]
        if scheduler is None or "base_values" in scheduler or not (parts and length):
            continue  # timm's schedulers keep no position
        if is_plateau(scheduler):
            plateau = _plateau_of(state.opt_state, parts[0])
            moved = exported_plateau(plateau, scheduler, exported["param_groups"])
        else:
            moved = moved_scheduler(scheduler, parts[0].position() // length, exported)
        next(one for one in run.schedulers if one.value is scheduler).replace_with(moved)


def _plateau_of(opt_state: Any, part: Part) -> Plateau | None:
    nodes = jax.tree.leaves(opt_state, is_leaf=lambda node: isinstance(node, PlateauState))
    holders = [node for node in nodes if isinstance(node, PlateauState)]
    return next((one.plateau for one in holders if one.inner.count is part.state.count), None)


def _put_weights(run: SavedRun, mapped: Mapped, model: Model, progress: Progress) -> None:
    new = mapped.exported(model)
    for prefix, found in run.models:
        mapped.refill(found.value, {key: run.name_of(prefix + key) for key in found.value}, new)
        if model.buffers is not None:
            _count_batches(found.value, progress)


def _count_batches(tensors: dict[str, HostArray], progress: Progress) -> None:
    batches = (progress.now - progress.before) * progress.calls_per_update
    for name, count in tensors.items():
        if name.endswith("num_batches_tracked"):
            tensors[name] = np.asarray(count + batches, count.dtype)


def _put_averages(
    run: SavedRun,
    averages: list[SavedAverage],
    trainer: Trainer,
    state: TrainerState,
    mapped: Mapped,
    progress: Progress,
) -> None:
    decay = trainer.settings.ema_decay
    if isinstance(decay, tuple):
        buffers = state.ema_buffers or [None] * len(decay)
        ours = list(zip(decay, map(Model, state.ema, buffers), strict=True))
    else:
        ours = [] if decay is None else [(decay, Model(state.ema, state.ema_buffers))]
    if len(ours) != len(run.averages):
        fate = (
            "so those of the original stay as they were" if run.averages else "so ours are left out"
        )
        message = f"the trainer has {len(ours)} averages and the original {len(run.averages)}"
        warnings.warn(f"{message}, {fate}", stacklevel=3)
        return
    for average, (one_decay, model) in zip(averages, ours, strict=True):
        mapped.refill(average.tensors, average.names, mapped.exported(model))
        steps = np.arange(progress.before, progress.now)
        moves = int(np.sum(jax.vmap(one_decay)(steps) < 1)) if callable(one_decay) else len(steps)
        average.advance(len(steps), moves)


def _put_scale(run: SavedRun, state: TrainerState) -> None:
    for found in run.scalers:
        kind = DynamicScale if isinstance(found.value, Mapping) else LogScale
        if isinstance(state.loss_scale, kind):
            found.replace_with(export_loss_scale(state.loss_scale))
        else:
            message = f"the trainer has no {kind.__name__}, so {found.place} stays as it was"
            warnings.warn(message, stacklevel=3)
