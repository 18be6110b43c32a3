"""The plan's tensors as our leaves: which ones train, in which group, and from which state."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from functrain._core.leaves import flatten
from functrain._core.selectors import LeafNames
from functrain._core.types import PyTree, Selector
from functrain._mapping.translation import Translation
from functrain.interop._import_optimizer import imported_state, warn_of
from functrain.interop._lbfgs import unmoved_tensors
from functrain.interop._order import Candidate, module_candidates
from functrain.interop._saved_parameters import (
    SavedParameter,
    as_list,
    saved_parameters,
    ticks_of,
    updates_of,
)
from functrain.interop.classes.expression import Expression
from functrain.interop.runs.averages import SavedAverage
from functrain.interop.runs.options import optimizer_call, with_mapping
from functrain.interop.runs.plan import Plan
from functrain.interop.runs.torch_run import Fact, TorchRun
from functrain.interop.runs.weights import MappedRun, Trees
from functrain.optim.stages.optimizer import as_stage, trained_leaves
from functrain.train import Trainer, TrainerState


def saved_tensors(plan: Plan, order: list[str], ours: Translation) -> dict[str, SavedParameter]:
    """Each tensor's state. It goes on from where the plan has found its optimizer to be."""
    optimizers, _ = as_list([entry.value for entry in plan.optimizers], None)
    schedulers = [entry.scheduler_state for entry in plan.optimizers]
    positions = {
        id(one): clock.position for one, clock in zip(optimizers, plan.clocks, strict=True)
    }
    saved, understood = (
        saved_parameters(optimizers, schedulers, order, ours),
        plan.understood_keys(),
    )
    for name, one in saved.items():
        saved[name] = one._replace(
            position=positions[id(one.optimizer)] or 0,
            understood=understood,
            is_rule_told="rule" in plan.answers,
        )
    return saved


def optimizer_state(
    optimizer: Any,
    params: PyTree,
    ours: Translation,
    saved: Mapping[str, SavedParameter],
    fresh: Any = None,
) -> Any:
    state, notes = imported_state(optimizer, params, ours, saved, None, fresh)
    warn_of(notes)
    return state


def is_unstepped(run: TorchRun) -> bool:
    """Whether no scheduler has stepped, and no optimizer is known to have."""
    ticks = [ticks_of(entry.value) for entry in run.all("scheduler")]
    return not any(ticks) and not any(updates_of(one.value) for one in run.all("optimizer"))


def shapes_of(run: TorchRun) -> dict[str, jax.ShapeDtypeStruct]:
    """A tree with the run's names and layouts."""
    return {name: jax.ShapeDtypeStruct(one.shape, one.dtype) for name, one in run.weights().items()}


def without_gradient(saved: Mapping[str, SavedParameter]) -> list[str]:
    """The tensors that have no state, though their optimizer has stepped."""
    stepped = {id(one.group) for one in saved.values() if one.step or one.updates}
    return [name for name, one in saved.items() if not one.step and id(one.group) in stepped]


def ask_whether_frozen(plan: Plan, names: Sequence[str]) -> None:
    if names and "frozen" not in plan.answers and "frozen_tensors" not in plan.run.facts:
        plan.ask(
            "frozen",
            f"with a selector of the frozen leaves, or None. The optimizer holds "
            f"{LeafNames(names)}, but has had no gradient for them. They are frozen, or no batch "
            "has reached them yet; those that you do not select will train.",
        )


def frozen_and_unused(
    plan: Plan, saved: Mapping[str, SavedParameter], ours: Translation, params: PyTree
) -> tuple[list[str], list[str]]:
    """The leaves that torch does not train, and those that no gradient has reached yet."""
    proved = {ours.first_name(name) for name in plan.value("frozen_tensors") or ()}
    idle = {*without_gradient(saved), *unmoved_tensors(saved, ours)}
    leaves = flatten(params).floating()
    if "optimizer" in plan.answers:
        leaves = trained_leaves(as_stage(plan.answers["optimizer"], "optimizer"), params)
    frozen, unused = [], []
    for name in leaves.only(ours.links):
        tensors = ours.tensors_of(name)
        if all(tensor not in saved or tensor in proved for tensor in tensors):
            frozen.append(name)
        elif idle.issuperset(tensors):
            unused.append(name)
    if frozen:
        plan.facts["frozen"] = Fact(LeafNames(frozen), "the optimizer, which does not train them")
    ask_whether_frozen(plan, unused)
    statistics = [name for name in frozen if ours.tensors_of(name)[0].endswith("running_mean")]
    if statistics and "buffers" not in plan.answers:
        plan.ask(
            "buffers",
            f"with BatchNorm's statistics, such as {statistics[0]!r}, and take them out of like, "
            "so that the loss can update them. If the run keeps them fixed, pass None.",
        )
    return frozen, unused


def whole_call(
    plan: Plan,
    calls: Sequence[Expression],
    order: list[str],
    ours: Translation,
    mapping: Any,
    frozen: Sequence[str],
    as_selector: Callable[[list[str]], Selector] = LeafNames,
) -> Expression:
    """One optimizer for all leaves that train."""
    members, left_out = [], set(frozen)
    for tensors in plan.by_group(order):
        known = filter(None, map(ours.first_name, tensors))
        leaves = [leaf for tensor in known for leaf in ours.leaves_of(tensor)]
        members.append([leaf for leaf in leaves if leaf not in left_out])
    if mapping is not None:
        calls = [with_mapping(call, mapping) for call in calls]
    return optimizer_call(calls, members, as_selector)


def averages(plan: Plan, mapped: MappedRun, order: list[str], module: Any) -> list[SavedAverage]:
    def parameters() -> list[Candidate]:
        if module is not None:
            return module_candidates(module, ())
        if isinstance(plan.run.parameters, str) and len(plan.by_group(order)) == 1:
            weights = plan.run.weights()
            return [Candidate(name, weights[name].shape) for name in order if name in weights]
        return plan.parameters(mapped.is_buffer)

    return [SavedAverage(plan.run, entry, parameters) for entry in plan.run.all("average")]


def averages_in(state: TrainerState, trainer: Trainer) -> list[Trees]:
    decays = trainer.settings.ema_decay
    if not isinstance(decays, tuple):
        return [] if decays is None else [Trees(state.ema, state.ema_buffers)]
    return list(map(Trees, state.ema, state.ema_buffers or [None] * len(decays)))
