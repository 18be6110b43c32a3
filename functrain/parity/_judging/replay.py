"""Feeding a trace's gradients to another optimizer."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from functrain._base.types import PyTree
from functrain._mapping.entries import NameMapping
from functrain._numerics.arithmetic import dtype_of, widen
from functrain._stages.optimizer import as_optimizer, as_stage, trained_leaves
from functrain._stages.stage import Stage, parts, replace_parts
from functrain._stages.states import MasterState
from functrain._storage.files import StrPath
from functrain._trees.leaves import Leaves, flatten
from functrain.gradients import all_finite
from functrain.parity._judging.findings import Findings
from functrain.parity._judging.names import Names, placeholders
from functrain.parity._judging.updates import UpdateJudge
from functrain.parity._optimizer_state import options_of, seeded, slots_of
from functrain.parity._report import Report
from functrain.parity._trace import Step, Trace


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
    trace, stage = Trace(path), as_stage(optimizer, "optimizer")
    if mapping is not None and like is None:
        raise ValueError("mapping needs like, the parameters whose names it leads to")
    names = Names(like if trace.framework == "torch" else None, mapping, trace)
    template = flatten(placeholders(trace) if like is None else like).floating()
    judge, findings = UpdateJudge(), Findings()
    state, following = None, None
    for recorded in trace:
        step = names.to_ours(recorded)
        has_float64 = any(weight.dtype == np.float64 for weight in step.weights.values())
        with jax.enable_x64(has_float64 or bool(jax.config.read("jax_enable_x64"))):
            template = template.holding({**template, **step.weights_before})
            params = template.merge(template)
            trained = trained_leaves(stage, params)
            # Moments in half precision drift from ours by more than a step's tolerance.
            coarse = any(
                x.dtype.itemsize < 4 for s in step.state_before.values() for x in s.values()
            )
            if step.number != following or coarse:
                state = seeded(optimizer, params, step)
            found, state = _replayed(optimizer, state, params, trained, step)
        following = step.number + 1
        findings.add(step.number, judge.judge(recorded, names.to_torch(found)))
    return findings.report()


def _replayed(
    optimizer: Any, state: Any, params: PyTree, trained: Leaves, step: Step
) -> tuple[Step, Any]:
    stage, grads = as_stage(optimizer), trained.build(step.grads)
    after, next_state = _step(optimizer, grads, state, params, True)
    if step.skipped and not all_finite((after, next_state)):
        # It has no finite check of its own; a trainer's would skip, and advance the schedule.
        after, next_state = _step(optimizer, grads, state, params, False)
    before = iter(list(parts(stage, state, trained)))

    def unless_idle(part: Any) -> Any:
        """A group whose torch optimizer did not step keeps its schedule where it is."""
        old = next(before)
        return part.state if any(name in step.weights for name in part.params) else old.state

    next_state = replace_parts(stage, next_state, trained, unless_idle)
    weights = flatten(after)
    return Step(
        step.number,
        weights={name: np.asarray(weights[name]) for name in step.weights},
        state=slots_of(optimizer, next_state, params, step.weights),
        options=options_of(optimizer, state, params),
    ), next_state


@functools.partial(jax.jit, static_argnums=(0, 4))
def _step(optimizer: Any, grads: PyTree, state: Any, params: PyTree, active: bool) -> Any:
    stage = as_stage(optimizer)
    ours, state = (
        as_optimizer(stage),
        _from_recorded_weights(stage, state, trained_leaves(stage, params)),
    )
    params, state = ours.step(grads, state, params, active=active)
    return ours.flush(state, params)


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
