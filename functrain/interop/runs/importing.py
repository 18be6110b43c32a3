"""`import_run`."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from types import EllipsisType
from typing import Any, NamedTuple, Self

import numpy as np
import optax

from functrain._core.leaves import flatten
from functrain._core.placement import copied_like, fills_postponed
from functrain._core.selectors import LeafNames
from functrain._core.types import PyTree, ScalarOrSchedule
from functrain._mapping.entries import NameMapping
from functrain.interop._loss_scale import import_loss_scale
from functrain.interop._optimizer_parts import Order
from functrain.interop.classes.expression import Expression
from functrain.interop.classes.live import is_torch_module
from functrain.interop.runs import members
from functrain.interop.runs.averages import SavedAverage
from functrain.interop.runs.options import TRAINER_DEFAULTS, counts_steps, trainer_options
from functrain.interop.runs.plan import Factory, Plan
from functrain.interop.runs.sources import RunPath, read_run
from functrain.interop.runs.torch_run import Fact
from functrain.interop.runs.weights import MappedRun, Ties, Trees
from functrain.optim.stages.optimizer import as_stage
from functrain.train import Trainer, TrainerSettings, TrainerState, make_trainer

_BUFFER_COLLECTIONS = ("buffers", "batch_stats")


class Origin(NamedTuple):
    """What `import_run` was told or found, so that `export_run` need not be told it again."""

    title: str
    mapping: NameMapping | None
    ties: Ties
    answers: dict[str, Any]
    module: Any


class ImportedTrainer(Trainer):
    """A trainer that knows where its run came from."""

    def __init__(self, settings: TrainerSettings, origin: Origin) -> None:
        super().__init__(settings)
        self.origin = origin


class ImportedRun(tuple[Trainer, TrainerState]):
    """The pair `(trainer, state)`. It prints as each fact about the run, with where it came from.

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


def import_run(
    path: RunPath,
    loss_fn: Callable[..., Any],
    like: PyTree,
    mapping: NameMapping | None = None,
    *,
    optimizer: optax.GradientTransformation | None = None,
    order: Order | None = None,
    rule: str | Factory | None = None,
    schedule: ScalarOrSchedule | Sequence[ScalarOrSchedule] | EllipsisType | None = ...,
    steps_per_epoch: int | None = None,
    scheduler_every: float | None = None,
    step: int | None = None,
    ignore: Sequence[str] = (),
    together: bool = False,
    ties: Mapping[str, str] | None = None,
    **keywords: Any,
) -> ImportedRun:
    """A trainer and its whole state, which go on where a PyTorch run stopped.

    Nothing is assumed. One `MissingFacts` error names each keyword whose value the file does not
    prove. Print the result to see where each fact came from.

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
        rule: The optimizer's factory or its name. It gets the saved options by name, so it may be
            a function of your own around `optim.from_rule`.
        schedule: The first group's rate: a number, or a function of the update's number. The other
            groups keep their ratio to it, unless this is a list with one for each. `None` says
            that the saved rates are constant.
        steps_per_epoch: How many updates make an epoch.
        scheduler_every: How many updates lie between two steps of the scheduler.
        step: How many updates the run has made, skipped ones included.
        ignore: The entries and arguments of the file that may be left aside.
        together: Whether several optimizers or sets of weights make one model, with one loss.
        ties: As for `import_weights`.
        **keywords: For `make_trainer` and `trainer.init`. They win over the file, and `None` is an
            answer. `buffers` is a template like `like`, which is filled from the file.

    >>> trainer, state = import_run("out/checkpoint-500", loss_fn, like)  # doctest: +SKIP
    """
    if optimizer is not None and (rule is not None or schedule not in (None, ...)):
        raise ValueError("optimizer has its own rule and schedule: pass either it or those")
    unknown = keywords.keys() - {*TRAINER_DEFAULTS, "key", "buffers"}
    if unknown:
        raise TypeError(f"neither import_run nor make_trainer takes {', '.join(sorted(unknown))}")
    answers = keywords | {
        "optimizer": optimizer,
        "order": order,
        "rule": rule,
        "schedule": schedule,
        "steps_per_epoch": steps_per_epoch,
        "scheduler_every": scheduler_every,
        "step": step,
        "ignore": ignore,
        "together": together,
    }
    module = order if is_torch_module(order) else None
    plan = Plan(read_run(path, module), answers)
    trainer, state = carry_out(plan, loss_fn, like, mapping, ties, module)
    return ImportedRun(trainer, state, plan.report())


def carry_out(
    plan: Plan,
    loss_fn: Callable[..., Any],
    like: PyTree,
    mapping: NameMapping | None,
    ties: Ties,
    module: Any,
) -> tuple[ImportedTrainer, TrainerState]:
    """The plan's trainer and its state, unless a question is open."""
    templates = _templates(loss_fn, like, plan.answers)
    has_roles = plan.check_entries()
    calls = [] if "optimizer" in plan.answers else plan.group_calls()
    if not has_roles:  # without them, no tensor has its name
        trainer_options(plan, ())
        plan.questions.raise_if_any()
    mapped = MappedRun(plan.run, templates, mapping, ties)
    matching = mapped.matched()
    order = plan.order(mapped.params.first_name, mapped.is_buffer)
    options = trainer_options(plan, order or ())
    step = plan.step(is_needed=counts_steps(options) or _has_own_schedule(plan))
    if order is None:
        plan.questions.raise_if_any()
    assert order is not None
    saved = members.saved_tensors(plan, order, mapped.params)
    frozen, unused = members.frozen_and_unused(plan, saved, mapped.params, templates.params)
    plan.questions.raise_if_any()

    optimizer = plan.answers.get("optimizer")
    if optimizer is None:
        call = members.whole_call(plan, calls, order, mapped.params, mapped.mapping, frozen)
        plan.facts["optimizer"] = Fact(call, ", ".join(one.place for one in plan.optimizers))
        optimizer = call.build()
    else:
        plan.facts["optimizer"] = Fact(repr(optimizer), "optimizer=")
    options = Expression(dict, **options).build()
    for name, leaves in (("frozen", frozen), ("may_be_unused", unused)):
        if leaves:
            given = flatten(templates.params).select(options.get(name) or (), name)
            options[name] = LeafNames([*leaves, *given])
    key = plan.answers.get("key")
    options.setdefault("has_key", key is not None)
    options.setdefault("has_buffers", templates.buffers is not None)
    origin = Origin(
        plan.run.title, mapping, ties, _answers_to_keep(plan, order) | {"step": step}, module
    )
    trainer = ImportedTrainer(make_trainer(loss_fn, optimizer, **options).settings, origin)

    # No array is made twice: the weights become the masters, and the slots wait for their values.
    trees, new = mapped.imported(matching, frozen)
    with fills_postponed():
        state = trainer.init(trees.params, key=key, buffers=trees.buffers, donate=LeafNames(new))
    if state.ema is not None and plan.run.all("average"):
        averages = members.averages(plan, mapped, order, module)
        state = _with_averages(state, averages, mapped, trainer)
    opt_state = members.optimizer_state(
        trainer.optimizer, state.params, mapped.params, saved, state.opt_state
    )
    state = state._replace(
        opt_state=opt_state,
        step=copied_like(np.array(step), state.step),
        skipped_steps=copied_like(np.array(plan.skipped_steps(step)), state.skipped_steps),
    )
    if plan.run.all("scaler") and "loss_scale" not in plan.answers:
        scale = import_loss_scale(plan.run.all("scaler")[0].value, state.loss_scale)
        state = state._replace(loss_scale=scale)
    return trainer, state


def _templates(loss_fn: Callable[..., Any], like: PyTree, answers: Mapping[str, Any]) -> Trees:
    buffers = answers.get("buffers")
    takes_buffers = callable(loss_fn) and "buffers" in inspect.signature(loss_fn).parameters
    if buffers is None and answers.get("has_buffers", takes_buffers) and isinstance(like, Mapping):
        for name in _BUFFER_COLLECTIONS:  # such as linen's variables
            if set(like) == {"params", name}:
                return Trees(like["params"], like[name])
    return Trees(like, buffers)


def _has_own_schedule(plan: Plan) -> bool:
    """Whether the user's optimizer goes on from a position that only the file can tell."""
    if "optimizer" not in plan.answers:
        return False
    stage = as_stage(plan.answers["optimizer"], "optimizer")
    has_scheduler = any(entry.scheduler is not None for entry in plan.optimizers)
    return has_scheduler or any(
        float(one(0)) != float(one(10**6)) for one in stage.schedules().values()
    )


def _answers_to_keep(plan: Plan, order: list[str]) -> dict[str, Any]:
    kept = ("ignore", "together", "scheduler_every", "steps_per_epoch")
    answers = {name: plan.answers[name] for name in kept if name in plan.answers}
    for name in ("accumulate", "batches_per_epoch"):
        if name in plan.answers and name not in plan.run.facts:  # else it is for other batches
            answers[name] = plan.answers[name]
    answers.setdefault("steps_per_epoch", plan.steps_per_epoch())
    return answers | {"order": order}


def _with_averages(
    state: TrainerState, averages: list[SavedAverage], mapped: MappedRun, trainer: Trainer
) -> TrainerState:
    starts = members.averages_in(state, trainer)
    if len(starts) != len(averages):
        raise ValueError(
            f"the file holds {len(averages)} averages, but ema_decay gives {len(starts)} decays"
        )
    # Leaves that an average lacks start from the weights.
    trees = [
        mapped.averaged(one.weights(), start) for one, start in zip(averages, starts, strict=True)
    ]
    params, buffers = zip(*trees, strict=True)
    if not isinstance(trainer.settings.ema_decay, tuple):
        return state._replace(ema=params[0], ema_buffers=buffers[0])
    return state._replace(ema=params, ema_buffers=None if state.ema_buffers is None else buffers)
