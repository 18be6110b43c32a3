"""`export_run`."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from functrain._mapping.entries import NameMapping
from functrain._mapping.translation import Translation
from functrain.interop._export_optimizer import as_state_dict, by_tensor, chosen_parts
from functrain.interop._export_scheduler import exported_plateau, moved_scheduler, plateau_of
from functrain.interop._loss_scale import export_loss_scale
from functrain.interop._optimizer_parts import Order
from functrain.interop._order import saved_names
from functrain.interop._plateau import is_plateau
from functrain.interop._saved_parameters import is_ignored, ticks_of, updates_of
from functrain.interop.classes.live import is_torch_module
from functrain.interop.runs import counters as script_counters
from functrain.interop.runs import members
from functrain.interop.runs.destination import export_to
from functrain.interop.runs.importing import ImportedTrainer, Origin
from functrain.interop.runs.plan import Plan
from functrain.interop.runs.sources import RunPath, read_run
from functrain.interop.runs.torch_run import Headway
from functrain.interop.runs.weights import MappedRun, Trees
from functrain.optim.stages.stage import Part
from functrain.precision import DynamicScale, LogScale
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
    scheduler_every: float | None = None,
    step: int | None = None,
    ignore: Sequence[str] = (),
    together: bool = False,
    counters: Mapping[str, int] | None = None,
    ties: Mapping[str, str] | None = None,
) -> None:
    """Write the run as the kind of checkpoint that it came from, for its program to resume.

    All that JAX did not change goes along, such as the script's arguments and its random states.
    A counter or a part that cannot be moved on is asked about. A trainer from `import_run` knows
    what that call was told.

    Args:
        path: Where to write. It must be new or empty, or hold an earlier export, which is replaced
            whole or not at all.
        trainer: The run's trainer.
        state: Its state, with no window of `accumulate` open.
        original: The checkpoint that the run came from. It is not changed.
        mapping: As for `import_weights`.
        order: As for `import_run`.
        steps_per_epoch: As for `import_run`. A script's `epoch` moves on by it.
        scheduler_every: As for `import_run`.
        step: As for `import_run`: the number of updates in `original`.
        ignore: The entries that may stay as they were.
        together: As for `import_run`.
        counters: New values for a script's counters, by their names in the file.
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
    origin = trainer.origin if isinstance(trainer, ImportedTrainer) else _origin_of(trainer)
    module = order if is_torch_module(order) else origin.module
    run = read_run(original, module)
    answers = origin.answers | {"optimizer": trainer.optimizer}
    if run.title != origin.title:
        answers.pop("step", None)  # it was that of another file
    given = {
        "order": order,
        "steps_per_epoch": steps_per_epoch,
        "scheduler_every": scheduler_every,
        "step": step,
        "together": together or None,
        "ignore": [*answers.get("ignore", ()), *([ignore] if isinstance(ignore, str) else ignore)],
    }
    plan = Plan(run, answers | {name: one for name, one in given.items() if one is not None})
    if not plan.check_entries(is_for_export=True):
        plan.questions.raise_if_any()
    trees = Trees(state.params, state.buffers)
    mapped = MappedRun(
        run, trees, origin.mapping if mapping is None else mapping, ties or origin.ties
    )
    _put_state(plan, mapped, trainer, state, module, counters or {})
    plan.questions.raise_if_any()
    assert run.files is not None
    assert run.write is not None
    export_to(path, run.files, run.write)


def _origin_of(trainer: Trainer) -> Origin:
    settings = trainer.settings
    answers = {"accumulate": settings.accumulate, "batches_per_epoch": settings.batches_per_epoch}
    return Origin("", None, None, {name: one for name, one in answers.items() if one}, None)


def _put_state(
    plan: Plan,
    mapped: MappedRun,
    trainer: Trainer,
    state: TrainerState,
    module: Any,
    counters: Mapping[str, int],
) -> None:
    """Changes the run's tree. Large arrays are made only when they are written."""
    order = plan.order(mapped.params.first_name, mapped.is_buffer)
    if order is None:
        return
    parts = chosen_parts(state.opt_state, trainer.optimizer, state.params, None)
    mapped.check_covers([name for part in parts for name in part.params])
    before, now = plan.step(is_needed=False), int(state.step)
    made = max(part.position() for part in parts)
    if now < min(made, before) - 1:
        raise ValueError(
            f"state.step is {now}, but the optimizer is at update {made}. Set state.step to the "
            "number of updates, as import_run does."
        )
    moves = _put_averages(plan, mapped, trainer, state, order, module, np.arange(before, now))
    headway = Headway(
        before,
        now,
        plan.steps_per_epoch(),
        plan.value("accumulate") or 1,
        plan.value("batches_per_epoch"),
        moves,
    )
    _put_optimizers(plan, trainer, state, mapped.params, order, parts)
    _put_weights(plan, mapped, Trees(state.params, state.buffers), headway)
    _put_scale(plan, state)
    # If another network of this file has been written back already, the loop's counters have moved.
    others = [entry.value for entry in plan.run.all("ignored") if _is_optimizer(entry.value)]
    if now in map(updates_of, others):
        headway = headway._replace(before=now)
    script_counters.advance(plan, headway, counters)
    if plan.run.advance is not None:
        plan.run.advance(headway, plan.questions)


def _is_optimizer(value: object) -> bool:
    return isinstance(value, Mapping) and "param_groups" in value


def _put_optimizers(
    plan: Plan,
    trainer: Trainer,
    state: TrainerState,
    ours: Translation,
    order: list[str],
    parts: list[Part],
) -> None:
    known = [name for name in order if not is_ignored(name, ours)]
    ours.torch_order(known, [name for part in parts for name in part.params])
    first = plan.optimizers[0].value
    settings, states = by_tensor(
        state.opt_state, trainer.optimizer, state.params, ours, parts, first, None, deferred=True
    )
    part_of: dict[str, Part] = {}
    for part in parts:
        for name in part.params:
            part_of |= dict.fromkeys(ours.tensors_of(name), part)

    start = 0
    for number, entry in enumerate(plan.optimizers):
        size = len(saved_names([entry.value]))
        own = order if len(plan.optimizers) == 1 else order[start : start + size]
        start += size
        is_counted = ticks_of(entry.scheduler_state) is not None
        tick_length = plan.tick_length(number) if is_counted else None  # before the counts change
        exported = as_state_dict(own, settings, states, ours, entry.value, flat=len(own) > size)
        entry.replace_with({**entry.value, **exported})
        trained = [part_of[name] for name in map(ours.first_name, own) if name in part_of]
        if entry.scheduler is None or not trained:
            continue
        scheduler = entry.scheduler
        if tick_length is not None:
            ticks = trained[0].position() // tick_length
            scheduler.replace_with(moved_scheduler(scheduler.value, ticks, entry.value))
        elif is_plateau(scheduler.value):
            plateau = plateau_of(trained[:1], state.opt_state, trainer.optimizer, state.params)
            if plateau is None:
                plan.questions.ask_to_ignore(
                    scheduler.place, "is a plateau, and the trainer has none"
                )
            else:
                groups = exported["param_groups"]
                scheduler.replace_with(exported_plateau(plateau, scheduler.value, groups))


def _put_weights(plan: Plan, mapped: MappedRun, trees: Trees, headway: Headway) -> None:
    new = mapped.exported(trees)
    batches = headway.batches_at(headway.now) - headway.batches_at(headway.before)
    for entry in (*plan.run.all("weights"), *plan.run.all("copy")):
        tensors, names = entry.value, plan.run.names_in(entry)
        mapped.refill(tensors, names, new)
        for key, name in names.items():
            is_count = key.endswith("num_batches_tracked") and not mapped.is_buffer(name)
            if is_count and trees.buffers is not None:
                tensors[key] = np.asarray(tensors[key] + batches, tensors[key].dtype)


def _put_averages(
    plan: Plan,
    mapped: MappedRun,
    trainer: Trainer,
    state: TrainerState,
    order: list[str],
    module: Any,
    steps: np.ndarray[Any, Any],
) -> int:
    """Returns how many of the updates numbered `steps` have moved the last average."""
    ours, saved = members.averages_in(state, trainer), plan.run.all("average")
    if len(ours) != len(saved):
        counted = f"the trainer has {len(ours)} averages and the original {len(saved)}"
        for entry in saved:
            plan.questions.ask_to_ignore(entry.place, f"would stay as it was, since {counted}")
        if not saved:
            plan.questions.ask_to_ignore("ema", f"would be left out, since {counted}")
        return 0
    decays, moves = trainer.settings.ema_decay, 0
    for number, average in enumerate(members.averages(plan, mapped, order, module)):
        decay = decays[number] if isinstance(decays, tuple) else decays
        mapped.refill(average.tensors, average.names, mapped.exported(ours[number]))
        moves = int(np.sum(jax.vmap(decay)(steps) < 1)) if callable(decay) else len(steps)
        average.advance(len(steps), moves)
    return moves


def _put_scale(plan: Plan, state: TrainerState) -> None:
    for entry in plan.run.all("scaler"):
        kind = DynamicScale if isinstance(entry.value, Mapping) else LogScale
        if isinstance(state.loss_scale, kind):
            entry.replace_with(export_loss_scale(state.loss_scale))
        else:
            reason = f"would stay as it was, since the trainer has no {kind.__name__}"
            plan.questions.ask_to_ignore(entry.place, reason)
