"""`import_run`."""

import inspect
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax
import numpy as np
import optax

from functrain._core.leaves import flatten
from functrain._core.placement import copied_like, fills_postponed
from functrain._core.selectors import LeafNames
from functrain._core.types import PyTree, Schedule
from functrain._mapping.entries import NameMapping
from functrain.interop._clocks import tick_length
from functrain.interop._import_optimizer import imported_state, warn_of
from functrain.interop._loss_scale import import_loss_scale
from functrain.interop._optimizer_parts import Order, flat_order
from functrain.interop._order import Candidate, module_candidates
from functrain.interop._saved_parameters import SavedParameter, as_list, saved_parameters
from functrain.interop.classes.expression import Expression, Given
from functrain.interop.runs.averages import SavedAverage
from functrain.interop.runs.members import by_group, optimizer_call, run_order
from functrain.interop.runs.plan import Choices, Factory, Plan
from functrain.interop.runs.report import Fact, RunReport
from functrain.interop.runs.saved_run import SavedRun
from functrain.interop.runs.sources import RunPath, read_run
from functrain.interop.runs.weights import Mapped, Model, Ties
from functrain.optim.stages.optimizer import as_stage
from functrain.train import Trainer, TrainerState, make_trainer

_BUFFER_COLLECTIONS = ("buffers", "batch_stats")


class ImportedRun(tuple[Trainer, TrainerState]):
    """The pair `(trainer, state)`. It prints as what was found, from where, and what was assumed.

    >>> trainer, state = run = import_run("checkpoint-500", loss_fn, like)  # doctest: +SKIP
    >>> print(run)  # doctest: +SKIP
    """

    _report: str

    def __new__(cls, trainer: Trainer, state: TrainerState, report: str) -> Self:
        run = super().__new__(cls, (trainer, state))
        run._report = report
        return run

    def __repr__(self) -> str:
        return self._report


class Origin(NamedTuple):
    """What `import_run` was told or found, so that `export_run` need not be told it again."""

    mapping: NameMapping | None
    ties: Ties
    order: list[str]
    steps_per_epoch: int | None
    module_order: list[Candidate] | None
    """All parameters, if an average has listed them."""


ORIGINS: weakref.WeakKeyDictionary[Trainer, Origin] = weakref.WeakKeyDictionary()


def import_run(
    path: RunPath,
    loss_fn: Callable[..., Any],
    like: PyTree,
    mapping: NameMapping | None = None,
    *,
    optimizer: optax.GradientTransformation | None = None,
    order: Order | None = None,
    rule: str | Factory | None = None,
    schedule: Schedule | None = None,
    steps_per_epoch: int | None = None,
    ties: Mapping[str, str] | None = None,
    **keywords: Any,
) -> ImportedRun:
    """A trainer and its whole state, which go on where a PyTorch run stopped.

    What the file cannot tell is asked for by an error that names the keyword. Print the result to
    see what was found and what was assumed.

    Args:
        path: A folder of Hugging Face's `Trainer`, of accelerate or of
            `torch.distributed.checkpoint`; a Lightning `.ckpt`; a script's own file; or, for a
            script with a file for each part, a dict of paths.
        loss_fn: As for `make_trainer`.
        like: Your parameters, which may be `jax.ShapeDtypeStruct`s with shardings. With PEFT
            adapters, it holds the values of the base model, which stays frozen.
        mapping: As for `import_weights`.
        optimizer: Use this one, and not the file's. A warning lists where they differ.
        order: torch's parameter names in its optimizers' order, or the torch module.
        rule: The optimizer's factory or its name, where the file does not tell. It gets the
            saved options by name, so it may be a function of your own around `optim.from_rule`.
        schedule: The first group's rate at each update, where the file does not hold it. The
            other groups keep their ratio to it.
        steps_per_epoch: How many updates make an epoch, where the file does not tell.
        ties: As for `import_weights`.
        **keywords: For `make_trainer` and `trainer.init`. They win over the file. `buffers` is a
            template like `like`, which is filled from the file.

    >>> trainer, state = import_run("out/checkpoint-500", loss_fn, like)  # doctest: +SKIP
    """
    if optimizer is not None and (rule is not None or schedule is not None):
        raise ValueError("optimizer has its own rule and schedule: pass either it or those")
    like_model, key, options = _split_keywords(loss_fn, like, keywords)
    if steps_per_epoch is None:
        steps_per_epoch = epoch_length(optimizer, schedule)
    run = read_run(path)
    plan = Plan(run, Choices(rule, schedule, steps_per_epoch, dict(options)))
    mapped = Mapped(run, like_model, mapping, ties)
    found_order = run_order(run, order, mapped.params.first_name, mapped.is_buffer)
    plan.report.facts["order"] = Fact(LeafNames(found_order.names), found_order.source)
    if found_order.is_assumed:
        plan.report.assume(f"each param_group keeps {found_order.source}; if not, pass order=")

    matching, kept = mapped.matched()
    if kept:
        plan.report.assume(f"{LeafNames(kept)} keep the values passed, since the file has none")
    entries = _entries(plan, mapped, found_order.names)
    frozen = _frozen(plan.report, mapped, entries, like_model.params, freeze_idle=optimizer is None)
    if optimizer is None:
        optimizer = _optimizer(plan, mapped, found_order.names, frozen, like_model.params)
    else:
        plan.report.facts["optimizer"] = Fact(repr(optimizer), "optimizer=")
    options = Expression(dict, **plan.options()).build() | options
    if frozen:
        also_frozen = flatten(like_model.params).select(options.get("frozen") or (), "frozen")
        options["frozen"] = LeafNames([*frozen, *also_frozen])
    trainer = make_trainer(loss_fn, optimizer, **options)

    # No array is made twice: the weights become the masters, and the slots wait for their values.
    model, new = mapped.imported(matching, frozen)
    with fills_postponed():
        state = trainer.init(model.params, key=key, buffers=model.buffers, donate=LeafNames(new))
    listed = None if state.ema is None else listed_parameters(run, order, mapped)
    averages = [] if state.ema is None else [SavedAverage(run, one, listed) for one in run.averages]
    state = _with_averages(
        state, averages, mapped, isinstance(options.get("ema_decay"), tuple | list)
    )
    opt_state, notes = imported_state(
        trainer.optimizer, state.params, mapped.params, entries, None, None, state.opt_state
    )
    state = state._replace(
        opt_state=opt_state,
        step=copied_like(np.array(plan.timing.step), state.step),
        skipped_steps=copied_like(np.array(plan.timing.skipped_steps), state.skipped_steps),
    )
    if run.scalers and "loss_scale" not in keywords:
        state = state._replace(loss_scale=import_loss_scale(run.scalers[0].value, state.loss_scale))

    plan.report.unused += _left_behind(run, state)
    length = plan.timing.known_steps_per_epoch()
    ORIGINS[trainer] = Origin(mapping, ties, found_order.names, length, listed)
    warn_of(notes)
    for doubt in plan.report.doubts:
        warnings.warn(f"{run.path}: assumed that {doubt}", stacklevel=2)
    return ImportedRun(trainer, state, str(plan.report))


def epoch_length(optimizer: Any, schedule: Schedule | None = None) -> int | None:
    """What a `schedules.per_epoch` says, as the schedule or inside the optimizer."""
    inside = [] if optimizer is None else as_stage(optimizer, "optimizer").schedules().values()
    length = max(map(tick_length, [schedule, *inside]))
    return int(length) if length > 1 else None


def listed_parameters(run: SavedRun, order: Any, mapped: Mapped) -> list[Candidate] | None:
    """The module's parameters in its order, if an average has them in a list without names."""
    if not any("shadow_params" in found.value for found in run.averages):
        return None
    if hasattr(order, "named_parameters"):
        return module_candidates(order, ())
    group_counts = [len(found.value["param_groups"]) for found in run.optimizers]
    if order is not None and not run.has_model_order and group_counts == [1]:
        weights = run.weights()
        return [Candidate(n, weights[n].shape) for n in flat_order(order) if n in weights]
    return run.candidates(mapped.is_buffer)


def _split_keywords(
    loss_fn: Callable[..., Any], like: PyTree, keywords: Mapping[str, Any]
) -> tuple[Model, jax.Array | None, dict[str, Any]]:
    """The templates, the key, and the keywords for `make_trainer`."""
    options = dict(keywords)
    key, buffers = options.pop("key", None), options.pop("buffers", None)
    unknown = options.keys() - inspect.signature(make_trainer).parameters.keys()
    if unknown:
        raise TypeError(f"neither import_run nor make_trainer takes {', '.join(sorted(unknown))}")
    takes_buffers = callable(loss_fn) and "buffers" in inspect.signature(loss_fn).parameters
    if buffers is None and options.get("has_buffers", takes_buffers) and isinstance(like, Mapping):
        for name in _BUFFER_COLLECTIONS:  # such as linen's variables
            if set(like) == {"params", name}:
                like, buffers = like["params"], like[name]
                break
    for name, value in (("has_key", key), ("has_buffers", buffers)):
        if value is not None:
            options.setdefault(name, True)
    return Model(like, buffers), key, options


def _entries(plan: Plan, mapped: Mapped, order: list[str]) -> dict[str, SavedParameter]:
    """Each tensor's state. It goes on from where the plan has found its optimizer to be."""
    optimizers, _ = as_list([found.value for found in plan.run.optimizers], None)
    entries = saved_parameters(optimizers, plan.timing.schedulers, order, mapped.params)
    numbers = {id(one): number for number, one in enumerate(optimizers)}
    understood = plan.understood_keys()
    placed = {}
    for name, entry in entries.items():
        placed[name] = entry._replace(
            position=plan.timing.position(numbers[id(entry.optimizer)]), understood=understood
        )
    return placed


def _frozen(
    report: RunReport,
    mapped: Mapped,
    entries: Mapping[str, SavedParameter],
    params: PyTree,
    freeze_idle: bool,
) -> list[str]:
    """The leaves that torch does not train."""
    with_state = {id(entry.group) for entry in entries.values() if entry.step}
    with_state |= {id(entry.group) for entry in entries.values() if entry.updates}
    outside, idle = [], []
    for name in flatten(params).floating().only(mapped.params.links):
        own = [entries.get(tensor) for tensor in mapped.params.tensors_of(name)]
        if all(entry is None for entry in own):
            outside.append(name)
        elif freeze_idle and all(e and not e.step and id(e.group) in with_state for e in own):
            idle.append(name)
    if outside:
        report.facts["frozen"] = Fact(LeafNames(outside), "the optimizer, which lacks them")
    statistics = [
        name for name in outside if mapped.params.tensors_of(name)[0].endswith("running_mean")
    ]
    if statistics:
        report.assume(
            f"BatchNorm's statistics, such as {statistics[0]}, are frozen. If the run updates "
            "them, pass them as buffers=",
            in_doubt=True,
        )
    if idle:
        report.assume(
            f"what has never had a gradient stays frozen: {LeafNames(idle)}. If it is to train, "
            "pass optimizer=",
            in_doubt=True,
        )
    return outside + idle


def _optimizer(
    plan: Plan, mapped: Mapped, order: list[str], frozen: list[str], params: PyTree
) -> optax.GradientTransformation:
    calls = plan.group_calls()
    for index, call in enumerate(calls):
        if "mapping" in inspect.signature(call.function).parameters:  # it looks at whole tensors
            calls[index] = call.having(mapping=Given("mapping", mapped.mapping))
    trained = list(flatten(params).floating().without(frozen))
    call = optimizer_call(calls, by_group(plan.run, order), mapped.params, trained)
    places = ", ".join(found.place for found in plan.run.optimizers)
    plan.report.facts["optimizer"] = Fact(call.source(), places)
    return call.build()


def _with_averages(
    state: TrainerState, averages: list[SavedAverage], mapped: Mapped, several: bool
) -> TrainerState:
    if not averages:
        return state
    starts = state.ema if several else (state.ema,)
    if len(starts) != len(averages):
        raise ValueError(
            f"the file holds {len(averages)} averages, but ema_decay gives {len(starts)} decays"
        )
    has_buffers = state.ema_buffers is not None
    start_buffers = (
        state.ema_buffers if several and has_buffers else [state.ema_buffers] * len(starts)
    )
    # Leaves that an average lacks start from the weights.
    models = [
        mapped.averaged(average.weights(), Model(*start))
        for average, *start in zip(averages, starts, start_buffers, strict=True)
    ]
    params, buffers = zip(*models, strict=True)
    if not several:
        return state._replace(ema=params[0], ema_buffers=buffers[0])
    return state._replace(ema=params, ema_buffers=buffers if has_buffers else None)


def _left_behind(run: SavedRun, state: TrainerState) -> list[str]:
    places = run.unused()
    if state.ema is None:
        places += [found.place for found in run.averages]
    return [", ".join(places)] if places else []
