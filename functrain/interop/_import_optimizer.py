"""A torch optimizer's state, as ours."""

import warnings
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import jax
import optax

from functrain import optim
from functrain._core import checks
from functrain._core.leaves import Leaves, quoted, refuse
from functrain._core.placement import fills_postponed, replicate_uncommitted, with_fills
from functrain._core.types import PyTree
from functrain._mapping.entries import NameMapping
from functrain._mapping.slots import States, states_from_torch
from functrain._mapping.translation import Translation
from functrain.interop import _plateau
from functrain.interop._disagreements import disagreements
from functrain.interop._lbfgs import imported_lbfgs
from functrain.interop._optimizer_parts import Order, StateDict, check_optax_fields, translated
from functrain.interop._order import find_order, state_dict_candidates
from functrain.interop._saved_parameters import SavedParameter, as_list, saved_parameters, ticks_of
from functrain.interop.classes.groups import refuse_other_rules
from functrain.interop.clock import Counts, read_clock, tick_length_of
from functrain.optim.stages import positions
from functrain.optim.stages.optimizer import as_stage, trained_leaves
from functrain.optim.stages.rule_mapping import check_rule_sees_tensors
from functrain.optim.stages.stage import OptaxFields, Part, Stage, parts, replace_parts
from functrain.optim.stages.states import PlateauState


def import_optimizer_state(
    saved: StateDict | Sequence[StateDict],
    optimizer: optax.GradientTransformation,
    params: PyTree,
    order: Order | None = None,
    scheduler: StateDict | Sequence[StateDict] | None = None,
    mapping: NameMapping | None = None,
    *,
    state_dict: StateDict | None = None,
    step: int | None = None,
    optax_fields: OptaxFields | None = None,
) -> Any:
    """The state in which `optimizer` goes on where a torch optimizer stopped.

    It warns where the saved hyperparameters differ from those of `optimizer`, which are the ones
    that count, and of each saved option that it does not know. A single flat parameter that holds
    all the weights is cut into the leaves of `order`.

    Args:
        saved: The torch optimizer's `state_dict()`, or a list of them.
        optimizer: Ours, with any wrappers. For a trainer, `trainer.optimizer`.
        params: The weights, already imported. Master weights are copied from them.
        order: torch's parameter names, in the order in which its optimizers hold them, or the
            torch module. It is not needed if `saved` has the names.
        scheduler: The scheduler's `state_dict()`, or one for each optimizer. Without it, schedules
            go on from the largest step count, which is too early if steps were skipped.
        mapping: As for `import_weights`.
        state_dict: The model's, in the order in which torch made it. It stands in for `order` if
            only one choice from it fits the saved shapes.
        step: How many updates the run has made, skipped ones included. SGD, Muon, Lion and
            Lars count none, and nor do timm's schedulers.
        optax_fields: For a plain optax transformation, as for `optim.read_state`. Its
            hyperparameters cannot be read, so they are not compared.

    >>> from functrain import optim
    >>> saved = {"state": {0: {"momentum_buffer": np.ones(2)}}, "param_groups": [{"params": [0]}]}
    >>> opt = optim.sgd(0.1, momentum=0.9)
    >>> import_optimizer_state(saved, opt, {"bias": jnp.zeros(2)}, ["bias"]).momentum_buffer
    {'bias': Array([1., 1.], dtype=float32)}
    """
    params, translation = translated(params, mapping)
    optimizers, schedulers = as_list(saved, scheduler)
    candidates = None if state_dict is None else lambda: state_dict_candidates(state_dict)
    names = find_order(optimizers, order, translation.first_name, candidates)[0]
    entries = saved_parameters(optimizers, schedulers, names, translation)
    step = None if step is None else checks.integer("step", step)
    entries = _with_positions(entries, optimizer, params, translation, step)
    state, notes = imported_state(optimizer, params, translation, entries, optax_fields)
    warn_of(notes)
    return state


def _with_positions(
    entries: Mapping[str, SavedParameter],
    optimizer: optax.GradientTransformation,
    params: PyTree,
    translation: Translation,
    step: int | None,
) -> dict[str, SavedParameter]:
    """Our schedules say what the schedulers count, where the saved counts do not."""
    stage = as_stage(optimizer, "optimizer")
    leaves = trained_leaves(stage, params)
    state = jax.eval_shape(lambda values: stage.init(leaves.holding(values)), dict(leaves))
    placed = dict(entries)
    for part in parts(stage, state, leaves):
        known = [name for name in part.params if name in translation.links]
        own = [tensor for name in known for tensor in translation.tensors_of(name)]
        own = [tensor for tensor in own if tensor in entries]
        one_of_each = {id(entries[tensor].optimizer): entries[tensor] for tensor in own}
        # Where nothing counts the updates, a leaf with a state has had at least one.
        at_least = max((entries[tensor].step for tensor in own), default=0)
        by_optimizer = {
            key: _position(entry, part.rate, step, at_least) for key, entry in one_of_each.items()
        }
        for tensor in own:
            position = by_optimizer[id(entries[tensor].optimizer)]
            placed[tensor] = entries[tensor]._replace(position=position)
    return placed


def _position(entry: SavedParameter, rate: object, step: int | None, at_least: int) -> int:
    ticks, ours = ticks_of(entry.scheduler), tick_length_of(rate)
    if ours is None and not entry.updates and step is None:
        ours = Fraction(1)
    clock = read_clock(Counts(ticks, entry.updates, step, our_tick_length=ours))
    if ticks is not None and clock.tick_length is None and callable(rate) and step is None:
        raise ValueError(
            f"the scheduler has stepped {ticks} times in {entry.updates} updates. If it counts "
            "epochs, wrap your schedule in schedules.per_epoch. If your schedule counts updates as "
            "it is, pass their number as step=."
        )
    return at_least if clock.position is None else clock.position


def warn_of(notes: Sequence[str]) -> None:
    if notes:
        summary = "the saved optimizer and this one disagree:"
        warnings.warn("\n  ".join([summary, *notes]), stacklevel=3)


def imported_state(
    optimizer: optax.GradientTransformation,
    params: PyTree,
    translation: Translation,
    entries: Mapping[str, SavedParameter],
    fields: OptaxFields | None,
    state: Any = None,
) -> tuple[Any, list[str]]:
    """The state, and what the user must be told. `entries` go by torch's names.

    `state` is a fresh one, if the caller has made that already.
    """
    stage = as_stage(optimizer, "optimizer")
    leaves = trained_leaves(stage, params)
    if state is None:
        with fills_postponed():
            state = optimizer.init(params)
    translation.torch_order(entries, leaves)  # every trained leaf must have its entry
    fresh = optim.read_state(optimizer, state, params, optax_fields=fields)
    fresh_parts = list(parts(stage, state, leaves))
    check_optax_fields(fresh_parts, fields)
    _check_rules(fresh_parts, fresh, entries, translation)

    theirs = {name: {"step": entry.step, **entry.slots} for name, entry in entries.items()}
    by_name = states_from_torch(translation, theirs, fresh)
    for part in fresh_parts:
        check_rule_sees_tensors(part, translation)
    for name in by_name:
        if "step" not in fresh[name]:
            del by_name[name]["step"]
    for part in fresh_parts:
        if part.shares_step:
            for name in part.params:  # also those that have had no gradient yet
                entry = entries[translation.tensors_of(name)[0]]
                by_name[name]["step"] = int(entry.group.get("step", entry.step))
    state = optim.write_state(optimizer, state, params, by_name, optax_fields=fields)
    state = replicate_uncommitted(with_fills(state), leaves.values())
    notes = _frozen_here(leaves, entries, translation)
    state = replace_parts(
        stage, state, leaves, lambda part: imported_lbfgs(part, entries, translation, notes)
    )

    def entries_of(own: Leaves) -> list[SavedParameter]:
        return [entries[tensor] for name in own for tensor in translation.tensors_of(name)]

    def position(part: Part) -> int:
        found = sorted({entry.position for entry in entries_of(part.params)})
        if len(found) > 1:
            raise ValueError(f"schedulers at {found} would share one schedule here")
        return max(found, default=0)

    def with_plateaus(stage: Stage, state: Any, own: Leaves) -> Any:
        if isinstance(state, PlateauState) and own:
            return _with_plateau(state, entries_of(own)[0], notes)
        children = stage.children(state, own)
        if not children and any(_plateau.is_plateau(e.scheduler) for e in entries_of(own)):
            notes.append(
                "the counters of ReduceLROnPlateau are left out. Give the optimizer a "
                "schedules.reduce_lr_on_plateau as its lr, or call interop.import_plateau"
            )
        states = [with_plateaus(child.stage, child.state, child.params) for child in children]
        return stage.with_children(state, states)

    state = positions.moved_to(stage, state, leaves, position, fields or {})
    state = with_plateaus(stage, state, leaves)
    for window in positions.open_windows(stage, state, leaves):
        notes.append(f"a window was open, and torch saved none of its {window.calls} gradients")
    for part in parts(stage, state, leaves):
        notes += disagreements(part, entries, translation)
    return state, list(dict.fromkeys(notes))


def _with_plateau(state: PlateauState, entry: SavedParameter, notes: list[str]) -> PlateauState:
    if entry.scheduler is None or not _plateau.is_plateau(entry.scheduler):
        notes.append("no ReduceLROnPlateau was given as scheduler, so the plateau starts afresh")
        return state
    index = [group is entry.group for group in entry.optimizer["param_groups"]].index(True)
    notes += _plateau.differing_settings(state.plateau, entry.scheduler, index)
    plateau = _plateau.with_counters(state.plateau, entry.scheduler, float(entry.group["lr"]))
    return state._replace(plateau=plateau)


def _check_rules(
    found: Sequence[Part],
    fresh: States,
    entries: Mapping[str, SavedParameter],
    translation: Translation,
) -> None:
    problems = []
    for part in found:
        rule = part.rule
        for name in part.params:
            kept = sorted(fresh[name].keys() - {"step"})
            for tensor in translation.tensors_of(name):
                saved = sorted(entries[tensor].slots)
                if rule is not None and not entries[tensor].is_rule_told:
                    refuse_other_rules(rule.name, entries[tensor].group, rule.options)
                if saved and saved != kept:
                    keeper = rule.name if rule else "optax"
                    problems.append(f"{tensor!r}: {keeper} keeps {kept}, but saved has {saved}")
    refuse("the saved state does not fit this optimizer", problems)


def _frozen_here(
    trained: Leaves, entries: Mapping[str, SavedParameter], translation: Translation
) -> list[str]:
    notes = []
    for tensor, entry in entries.items():
        for name in translation.leaves_of(tensor):
            if entry.slots and name not in trained:
                notes.append(f"{quoted(name)} is frozen here, so its saved state is left out")
    return notes
