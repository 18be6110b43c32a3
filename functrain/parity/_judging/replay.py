"""Feeding a trace's gradients to another optimizer."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from functrain._core.arithmetic import dtype_of, widen
from functrain._core.leaves import Leaves, flatten
from functrain._core.types import PyTree
from functrain._io.files import StrPath
from functrain._mapping.entries import NameMapping
from functrain.gradients import all_finite
from functrain.optim.stages import positions
from functrain.optim.stages.optimizer import as_optimizer, as_stage, trained_leaves
from functrain.optim.stages.stage import (
    KNOWN_NORM,
    Part,
    Stage,
    parts,
    refuse_if_it_needs_loss,
    replace_parts,
)
from functrain.optim.stages.states import MasterState
from functrain.parity._judging import scope
from functrain.parity._judging.findings import Findings
from functrain.parity._judging.names import Names, parameter_names, unchanged_names
from functrain.parity._judging.position import Positions
from functrain.parity._judging.stand_ins import OnStandIns, StandIns, norms_left_out
from functrain.parity._judging.updates import UpdateJudge
from functrain.parity._optimizer_state import (
    looks_at_whole_leaves,
    optax_fields_for,
    options_of,
    seeded,
    slots_of,
)
from functrain.parity._report import Report
from functrain.parity._sampling import needs_whole_leaves
from functrain.parity._shared_norm import clipping_leaves, recorded_norm
from functrain.parity._trace import Step, Trace, placeholders


def replay(
    path: StrPath,
    optimizer: optax.GradientTransformation,
    *,
    like: PyTree = None,
    mapping: NameMapping | None = None,
) -> Report:
    """Whether `optimizer`, ours or optax's, takes the recorded steps from the recorded gradients.

    Each step starts from the recorded weights, so rounding does not pile up, and is judged against
    its own size and its dtype's rounding. The gradients are already accumulated, so each window of
    `optim.accumulate` is closed at once.

    Args:
        path: The trace's folder.
        optimizer: The optimizer to check.
        like: Your own parameters, if the optimizer's selectors or masks need their names. Without
            them it sees a flat dict under the trace's names.
        mapping: As for `interop.import_weights`, from torch's names to those of `like`.

    >>> replay("trace", optax.adamw(1e-3, weight_decay=0.01)).assert_ok()  # doctest: +SKIP
    """
    reason = "it needs the loss, and a trace has only gradients. Compare the weights after a step"
    refuse_if_it_needs_loss(as_stage(optimizer, "optimizer"), "replay", reason)
    trace = Trace(path)
    if mapping is not None and like is None:
        raise ValueError("mapping needs like, the parameters whose names it leads to")
    if like is None or trace.framework == "jax":
        names = unchanged_names(trace.shapes)
        names.use_samples(trace.elements, trace.elements)
    else:
        names = parameter_names(like, mapping, trace.shapes)
        names.use_samples(names.leaf_elements(trace.elements), trace.elements)
    findings, judge = Findings(), UpdateJudge()
    like = placeholders(trace.shapes) if like is None else like
    port = _Port(optimizer, like, names, Positions(trace, findings.notes))
    compared: set[str] = set()
    unjudged: set[str] = set()
    for recorded in trace:
        has_float64 = any(weight.dtype == np.float64 for weight in recorded.weights.values())
        with jax.enable_x64(has_float64 or bool(jax.config.read("jax_enable_x64"))):
            found = port.take(recorded)
        compared |= recorded.weights.keys() & found.weights.keys()
        unjudged |= port.unjudged(recorded, trace.framework)
        findings.add(recorded.number, judge.judge(recorded, found, unjudged))
    if findings.ok and compared <= unjudged:
        raise ValueError(
            f"no update of {path} can be replayed: the rule needs whole leaves, and the trace has "
            "only samples of them. Record it again, and select some leaves with whole="
        )
    findings.not_compared.append("the model and its gradients, which compare judges")
    sample = trace.sample if trace.elements else None
    scope.note_leaves(findings, trace.shapes, compared, unjudged, sample)
    scope.note_absent(findings, "rate", "optimizer state", "hyperparameters")
    if sample and port.has_optax and not findings.ok:
        findings.notes.append("if optax's rule needs whole leaves, a sample cannot give its steps")
    return findings.report()


class _Port:
    """The optimizer under test, which takes each recorded step from the recorded weights."""

    def __init__(
        self, optimizer: optax.GradientTransformation, like: PyTree, names: Names, clock: Positions
    ) -> None:
        self._names, self._clock = names, clock
        self._template = flatten(like).floating()
        real = placeholders({name: np.shape(leaf) for name, leaf in self._template.items()})
        self._stand_ins = StandIns(real, names.kept)
        stage = as_stage(optimizer)
        self._members, self._has_high_norm = _outline(stage, self._template.holding(real))
        """Each part of the optimizer with all its leaves, even those that it is not given."""
        self.has_optax = any(part.rule is None for part in self._members)
        self._on_whole_leaves: set[str] = set()
        self._on_optax: set[str] = set()
        left_out: set[str] = set()
        for part in self._members:
            if looks_at_whole_leaves(part):
                self._on_whole_leaves.update(names.tensors_of(part.params))
                left_out.update(part.params.only(names.kept))
            elif part.rule is None:
                self._on_optax.update(names.tensors_of(part.params))
        self._optimizer = optimizer
        if names.kept:
            self._optimizer = as_optimizer(OnStandIns(stage, real, left_out))
            self._template = self._holding(placeholders(self._stand_ins.shapes))
        self._state: Any = None
        self._following: int | None = None

    def unjudged(self, recorded: Step, framework: str) -> set[str]:
        """The sampled tensors whose update may depend on elements that the trace lacks."""
        unjudged = set()
        for name in recorded.weights.keys() & self._names.sampled.keys():
            options = recorded.options.get(name, {})
            is_opaque = not options.get("rule") and framework == "torch" and name in self._on_optax
            if name in self._on_whole_leaves or is_opaque or needs_whole_leaves(options):
                unjudged.add(name)
        return unjudged

    def take(self, recorded: Step) -> Step:
        norms = {} if self._has_high_norm else norms_left_out(recorded)
        step = self._names.to_ours(replace(recorded, grad_norms=norms))
        step = self._stand_ins.for_samples(step)
        self._template = self._holding(step.weights_before)
        params = self._template.merge(self._template)
        trained = trained_leaves(as_stage(self._optimizer), params)
        if step.number != self._following or _has_coarse_moments(step):
            self._state = self._seeded(recorded, step, params, trained)
        self._following = step.number + 1
        if step.skipped and any(part.shares_step for part in self._members):
            self._following = None  # Lamb would count a step that it was only told to sit out
        extra = {}
        clipping = clipping_leaves(recorded)
        if clipping and (self._names.kept or len(step.weights_before) < len(trained)):
            extra[KNOWN_NORM] = recorded_norm(recorded, clipping[0])
        found = self._stand_ins.samples_of(self._update(step, params, trained, extra))
        return self._names.to_torch(found)

    def _holding(self, values: dict[str, Any]) -> Leaves:
        return self._template.holding({**self._template, **values})

    def _seeded(self, recorded: Step, step: Step, params: PyTree, trained: Leaves) -> Any:
        members = iter(self._members)

        def update_number(_: Part) -> int:
            part = next(members)
            tensors = self._names.tensors_of(part.params)
            length = getattr(part.rate, "steps_per_epoch", None)
            return self._clock.update_number(recorded, tensors, length)

        state = seeded(self._optimizer, params, step)
        stage, fields = as_stage(self._optimizer), optax_fields_for(step)
        return positions.moved_to(stage, state, trained, update_number, fields)

    def _update(self, step: Step, params: PyTree, trained: Leaves, extra: dict[str, float]) -> Step:
        optimizer, stage, before = self._optimizer, as_stage(self._optimizer), self._state
        grads = trained.build({name: step.grads.get(name) for name in trained})
        after, state = _step(optimizer, grads, before, params, True, extra)
        if step.skipped and not all_finite((after, state)):
            # It has no finite check of its own; a trainer's would skip, and advance the schedule.
            after, state = _step(optimizer, grads, before, params, False, extra)
        old_parts = []
        for part, member in zip(parts(stage, before, trained), self._members, strict=True):
            old_parts.append(part._replace(params=member.params))
        remaining = iter(old_parts)

        def unless_idle(part: Part) -> Any:
            """A group whose torch optimizer did not step keeps its schedule where it is."""
            old = next(remaining)
            return part.state if old.params.only(step.weights_before) else old.state

        self._state = replace_parts(stage, state, trained, unless_idle)
        weights = flatten(after)
        slots = slots_of(optimizer, self._state, params, step.weights_before, {})
        return Step(
            step.number,
            weights={name: np.asarray(weights[name]) for name in step.weights_before},
            state=jax.tree.map(np.asarray, slots),
            options=options_of(old_parts),
        )


def _outline(stage: Stage, leaves: Leaves) -> tuple[list[Part], bool]:
    """The parts, with no state to speak of, and whether a clip has a norm above the 2-norm."""
    trained = stage.trained(leaves)
    state = jax.eval_shape(lambda values: stage.init(trained.holding(values)), dict(trained))
    orders = [getattr(one, "norm_type", 2) for one in _stages(stage, state, trained)]
    members = []
    for part in parts(stage, state, trained):
        members.append(part._replace(params=trained.only(part.params)))
    return members, max(orders) > 2


def _stages(stage: Stage, state: Any, params: Leaves) -> Iterator[Stage]:
    yield stage
    for child in stage.children(state, params):
        yield from _stages(child.stage, child.state, child.params)


def _has_coarse_moments(step: Step) -> bool:
    """Moments in half precision drift from ours by more than a step's tolerance."""
    return any(slot.dtype.itemsize < 4 for slot in jax.tree.leaves(step.state_before))


@functools.partial(jax.jit, static_argnums=(0, 4))
def _step(
    optimizer: optax.GradientTransformation,
    grads: PyTree,
    state: Any,
    params: PyTree,
    active: bool,
    extra: dict[str, float],
) -> tuple[PyTree, Any]:
    stage = as_stage(optimizer)
    ours = as_optimizer(stage)
    state = _from_recorded_weights(stage, state, trained_leaves(stage, params))
    params, state = ours.step(grads, state, params, active=active, **extra)
    return ours.flush(state, params, **extra)


def _from_recorded_weights(stage: Stage, state: Any, params: Leaves) -> Any:
    children = [
        _from_recorded_weights(c.stage, c.state, params.only(c.params))
        for c in stage.children(state, params)
    ]
    state = stage.with_children(state, children)
    if not isinstance(state, MasterState):
        return state
    # A master that no longer rounds to its weight starts again from the weight.
    masters, kept = flatten(state.master), {}
    for name, master in masters.items():
        fits = master.astype(dtype_of(params[name])) == params[name]
        kept[name] = jnp.where(fits, master, widen(params[name]))
    return state._replace(master=masters.merge(kept))
