"""Feeding a trace's gradients to another optimizer."""

import collections
import functools
import itertools
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from functrain._core.arithmetic import dtype_of, widen
from functrain._core.leaves import Leaves, flatten
from functrain._core.selectors import select_names
from functrain._core.types import PyTree, Selector, Shape
from functrain._io.files import StrPath
from functrain._mapping.entries import NameMapping
from functrain.gradients import all_finite
from functrain.interop.clock import Counts, read_clock, tick_length_of
from functrain.optim.stages import positions
from functrain.optim.stages.optimizer import as_optimizer, as_stage, trained_leaves
from functrain.optim.stages.stage import (
    KNOWN_NORM,
    Part,
    Stage,
    Wrapper,
    parts,
    refuse_if_it_needs_loss,
    replace_parts,
)
from functrain.optim.stages.states import MasterState
from functrain.parity._judging.tensor_pairs import TensorPairs, parameter_names, unchanged_names
from functrain.parity._judging.updates import UpdateJudge
from functrain.parity._measure import norm
from functrain.parity._recording import jax_state
from functrain.parity._report import Findings, Report
from functrain.parity._sampling import clipping_leaves, needs_whole_leaves, recorded_norm
from functrain.parity._trace import Array, State, Step, Trace, placeholders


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
    port = _Replayer(optimizer, like, names, trace)
    for recorded in trace:
        has_float64 = any(weight.dtype == np.float64 for weight in recorded.weights.values())
        with jax.enable_x64(has_float64 or bool(jax.config.read("jax_enable_x64"))):
            found = port.take(recorded)
        findings.leaves |= recorded.weights.keys() & found.weights.keys()
        findings.unjudged |= port.unjudged(recorded, trace.framework)
        findings.add(recorded.number, judge.judge(recorded, found, findings.unjudged))
    if findings.ok and findings.leaves <= findings.unjudged:
        raise ValueError(
            f"no update of {path} can be replayed: the rule needs whole leaves, and the trace has "
            "only samples of them. Record it again, and select some leaves with whole="
        )
    findings.not_compared.append("the model and its gradients, which compare judges")
    sample = trace.sample if trace.elements else None
    findings.note_leaves(trace.shapes, sample)
    findings.note_absent("rate", "optimizer state", "hyperparameters")
    if sample and port.has_optax and not findings.ok:
        findings.notes.append("if optax's rule needs whole leaves, a sample cannot give its steps")
    report = findings.report()
    trace.refuse_blame_after_a_loss(report.step)
    return report


class _Replayer:
    """The optimizer under test, which takes each recorded step from the recorded weights."""

    def __init__(
        self,
        optimizer: optax.GradientTransformation,
        like: PyTree,
        names: TensorPairs,
        trace: Trace,
    ) -> None:
        self._names, self._numbers = names, _UpdateNumbers(trace)
        self._template = flatten(like).floating()
        real = placeholders({name: np.shape(leaf) for name, leaf in self._template.items()})
        self._stand_ins = _StandIns(real, names.kept)
        stage = as_stage(optimizer)
        self._members, self._has_high_norm = _outline(stage, self._template.holding(real))
        """Each part of the optimizer with all its leaves, even those that it is not given."""
        self.has_optax = any(part.rule is None for part in self._members)
        self._on_whole_leaves: set[str] = set()
        self._on_optax: set[str] = set()
        left_out: set[str] = set()
        for part in self._members:
            if jax_state.looks_at_whole_leaves(part):
                self._on_whole_leaves.update(names.tensors_of(part.params))
                left_out.update(part.params.only(names.kept))
            elif part.rule is None:
                self._on_optax.update(names.tensors_of(part.params))
        self._optimizer = optimizer
        if names.kept:
            self._optimizer = as_optimizer(_OnStandIns(stage, real, left_out))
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
        norms = {} if self._has_high_norm else _norms_left_out(recorded)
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
            return self._numbers.at(recorded, self._names.tensors_of(part.params), part.rate)

        state = jax_state.seeded(self._optimizer, params, step)
        stage, fields = as_stage(self._optimizer), jax_state.optax_fields_for(step)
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
        slots = jax_state.slots_of(optimizer, self._state, params, step.weights_before, {})
        return Step(
            step.number,
            weights={name: np.asarray(weights[name]) for name in step.weights_before},
            state=jax.tree.map(np.asarray, slots),
            options=jax_state.options_of(old_parts),
        )


class _UpdateNumbers:
    """Gathers a trace's counts for the clock. torch's scheduler may have counted epochs."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace

    def at(self, step: Step, names: list[str], rate: object) -> int:
        """What to give `rate`, the schedule of the leaves `names`, at `step`."""
        names = [name for name in names if name in step.position]
        ticks = max((step.position[name] for name in names), default=0)
        if not names or self._trace.framework == "jax":
            return ticks
        moves, length = self._moves[max(names, key=step.position.__getitem__)], tick_length_of(rate)
        states = [step.state_before.get(name, {}) for name in names]
        applied = max((int(state["step"]) for state in states if "step" in state), default=None)
        is_behind = applied is not None and ticks < applied
        if any(before == after for before, after in moves.values()):
            counts_updates = length in (None, 1) and applied is not None and not is_behind
        elif length is None or length <= 1:
            counts_updates = length in (None, 1)
        else:
            is_level = applied is not None or ticks == step.number or len(moves) > 1
            counts_updates = is_level and not is_behind
        if counts_updates:
            return ticks

        # A GradScaler's skipped steps count for the epoch, but not for the optimizer.
        if applied is not None and (step.loss_scale is None or length is None):
            return applied
        earliest = read_clock(Counts(ticks, our_tick_length=length)).step
        told = read_clock(Counts(ticks, step_counter=step.number, our_tick_length=length)).step
        if step.number and told in (None, step.number):
            return step.number
        for later, (before, after) in moves.items():
            at_tick = read_clock(Counts(after, our_tick_length=length)).step
            if before != after and ticks in (before, after) and at_tick is not None:
                return max(earliest or 0, at_tick - (later - step.number))
        if ticks == 0 or isinstance(rate, int | float):
            return applied or 0
        raise ValueError(
            f"the trace does not prove which update its step {step.number} is: the scheduler has "
            f"stepped {ticks} times, and nothing counts every update. Record it again, with "
            "first_step= the number of updates before the recording"
        )

    @functools.cached_property
    def _moves(self) -> dict[str, dict[int, tuple[int, int]]]:
        """For each leaf, and each step that follows an update, its position at both."""
        moves: dict[str, dict[int, tuple[int, int]]] = collections.defaultdict(dict)
        for earlier, later in itertools.pairwise(self._trace):
            if later.number == earlier.number + 1 and not earlier.skipped:
                for name in earlier.position.keys() & later.position.keys():
                    moves[name][later.number] = earlier.position[name], later.position[name]
        return moves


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


class _StandIns:
    """Small arrays that stand for sampled leaves, so that any optimizer can be replayed on them.

    A stand-in has its leaf's number of axes, for masks that look at it. It holds the sample and one
    more element, whose gradient is the norm of all that was left out, for clips and finite checks.
    """

    def __init__(self, real: Mapping[str, Array], kept: Mapping[str, Array]) -> None:
        self._sizes = {name: indices.size for name, indices in kept.items()}
        self.shapes: dict[str, Shape] = {}
        for name, size in self._sizes.items():
            self.shapes[name] = (size + 1, *[1] * (np.ndim(real[name]) - 1))

    def for_samples(self, step: Step) -> Step:
        """`step.grad_norms` are those of the elements that are left out."""
        grads = {}
        for name, grad in step.grads.items():
            grads[name] = None if grad is None else self._padded(name, grad, step.grad_norms[name])
        states = {}
        for name, state in step.state_before.items():
            states[name] = {field: self._padded(name, slot) for field, slot in state.items()}
        weights = {name: self._padded(name, x) for name, x in step.weights_before.items()}
        return replace(step, grads=grads, weights_before=weights, state_before=states)

    def samples_of(self, step: Step) -> Step:
        states: dict[str, State] = {}
        for name, state in step.state.items():
            states[name] = {field: self._sample(name, slot) for field, slot in state.items()}
        weights = {name: self._sample(name, x) for name, x in step.weights.items()}
        return replace(step, weights=weights, state=states)

    def _padded(self, name: str, array: Array, last: float = 0.0) -> Array:
        if name not in self._sizes or array.shape != (self._sizes[name],):
            return array
        return np.append(array, np.array(last, array.dtype)).reshape(self.shapes[name])

    def _sample(self, name: str, array: Array) -> Array:
        return np.ravel(array)[:-1] if array.shape == self.shapes.get(name) else array


def _norms_left_out(step: Step) -> dict[str, float]:
    """For each gradient, the norm of the elements that its sample lacks."""
    norms = {}
    for name, whole in step.grad_norms.items():
        grad = step.grads.get(name)
        if grad is not None:
            rest = whole**2 - norm(grad) ** 2
            norms[name] = 0.0 if rest < 0 else math.sqrt(rest)  # a NaN stays
    return norms


class _OnStandIns(Wrapper):
    """Shows selectors the `real` leaves, and hides from the rules those that are `left_out`."""

    def __init__(self, inner: Stage, real: Mapping[str, Array], left_out: Collection[str]) -> None:
        super().__init__(inner)
        self._real, self._left_out = real, left_out

    def trained(self, params: Leaves) -> Leaves:
        leaves = _SelectedByRealShape(params.source, dict(params), self._real)
        return self.inner.trained(leaves.without(self._left_out))


@dataclass(frozen=True, eq=False)
class _SelectedByRealShape(Leaves):
    real: Mapping[str, Array]

    def select(self, selector: Selector, argument: str = "selector") -> Leaves:
        leaves = {name: self.real[name] for name in self}
        return self.only(select_names(selector, leaves, self.source.leaves, argument))
