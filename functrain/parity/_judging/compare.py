"""Two traces, side by side."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from functrain._mapping.entries import NameMapping
from functrain._storage.files import StrPath
from functrain.parity._explaining.layouts import layout_cause
from functrain.parity._judging.average import judge_average
from functrain.parity._judging.findings import Findings
from functrain.parity._judging.gradients import GradientJudge
from functrain.parity._judging.names import Names, placeholders
from functrain.parity._judging.updates import UpdateJudge
from functrain.parity._measure import (
    Difference,
    beyond_rounding,
    difference,
    norm,
    ratio,
    wide,
)
from functrain.parity._report import Report
from functrain.parity._rerun import State, updated
from functrain.parity._trace import Step, Trace


def compare(path_a: StrPath, path_b: StrPath, mapping: NameMapping | None = None) -> Report:
    """The first difference between two traces, in the order in which one thing causes the next.

    That is: initial weights, loss, gradients, rate, optimizer state, weights, average. The
    reference is the PyTorch trace, or else the first. Its optimizer is run on the port's own
    gradients, so a wrong model and a wrong optimizer are told apart, and drift raises no alarm.

    Args:
        path_a: One trace's folder.
        path_b: The other's.
        mapping: As for `interop.import_weights`, where one trace is PyTorch's and one is JAX's.

    >>> print(compare("torch_trace", "jax_trace"))  # doctest: +SKIP
    """
    reference, port = sorted((Trace(path_a), Trace(path_b)), key=lambda t: t.framework != "torch")
    gradients, updates, findings = GradientJudge(), UpdateJudge(), Findings()
    original, started = _Reference(), False
    for a, b in _common_steps(reference, port, mapping, findings.notes):
        differences = [] if started else list(_initial_weights(a, b))
        was_comparable = not gradients.has_drifted_apart
        differences += gradients.judge(a, b)
        if (
            was_comparable
            and gradients.has_drifted_apart
            and max(d.excess for d in differences) <= 1
        ):
            findings.notes.append(
                f"after step {a.number} rounding has parted the gradients; only updates are judged"
            )
        expected = original.update(a, b, gradients.factor)
        findings.add(
            a.number,
            [*differences, *updates.judge(expected, b, gradients.slack), *judge_average(a, b)],
        )
        started = True
    if not started:
        raise ValueError(f"{path_a} and {path_b} have no step in common")
    if not original.is_known:
        findings.notes.append(
            "the reference's optimizer is not a known one, so updates are judged loosely"
        )
    return findings.report()


def _common_steps(
    reference: Trace, port: Trace, mapping: NameMapping | None, notes: list[str]
) -> Iterator[tuple[Step, Step]]:
    if reference.framework == port.framework and reference.shapes != port.shapes:
        odd = min(set(reference.shapes.items()) ^ set(port.shapes.items()))
        raise ValueError(
            f"the traces have different parameters, such as {odd[0]!r} of shape {odd[1]}"
        )
    torch_side = reference if reference.framework == "torch" else None
    streams = [
        map(
            Names(placeholders(t) if t.framework == "jax" else None, mapping, torch_side).to_torch,
            t,
        )
        for t in (reference, port)
    ]
    a, b = (next(stream, None) for stream in streams)
    alone = 0
    while a is not None and b is not None:
        if a.number == b.number:
            if not a.weights.keys() & b.weights.keys():
                raise ValueError(f"at step {a.number} the traces have no leaf in common")
            yield a, b
        alone += a.number != b.number
        first = min(a.number, b.number)
        a, b = (
            next(s, None) if x.number == first else x for s, x in zip(streams, (a, b), strict=True)
        )
    if alone or a is not None or b is not None:
        notes.append("steps that only one trace has were left out")


def _initial_weights(a: Step, b: Step) -> Iterator[Difference]:
    for name, expected in a.weights_before.items():
        if (found := b.weights_before.get(name)) is not None:
            # A comparison that starts in mid-run starts from weights that have drifted.
            excess = ratio(
                beyond_rounding(expected, found), (1e-3 if a.number else 1e-7) * norm(expected)
            )
            explain = functools.partial(layout_cause, expected, found) if excess > 1 else None
            yield difference("initial weights", name, excess, expected, found, explain=explain)


class _Reference:
    """What the reference's optimizer does with the port's weights and gradients."""

    def __init__(self) -> None:
        self._states: dict[str, State] = {}
        self._gradient_errors: dict[str, float] = {}
        self._following: int | None = None
        self.is_known = True

    def update(self, a: Step, b: Step, factor: float) -> Step:
        if a.number != self._following:
            self._states = {}
        self._following = a.number + 1
        step = replace(
            a, grads={}, weights_before=b.weights_before, weights={}, options=dict(a.options)
        )
        step.state_before, step.state = {}, {}
        step.clip_factor = a.clip_factor if factor != 1 else 1.0
        for name in (name for name in a.weights if name in b.weights):
            grad = b.grads[name]
            missing = a.grads[name] is None or grad is None
            step.grads[name] = None if missing else wide(grad) * np.float32(factor)
            known = a.options.get(name, {}).get("rule")
            (self._run_again if known else self._take_over)(step, name, a, b)
        return step

    def _run_again(self, step: Step, name: str, a: Step, b: Step) -> None:
        recorded = b.state_before.get(name) or a.state_before.get(name, {})
        before = step.state_before[name] = self._states.get(name, recorded)
        grad = None if a.skipped else step.grads[name]
        step.weights[name], after = updated(a.options[name], b.weights_before[name], grad, before)
        step.state[name] = self._states[name] = after

    def _take_over(self, step: Step, name: str, a: Step, b: Step) -> None:
        """An unknown optimizer cannot be run, so its step must do, as far as gradients agree."""
        self.is_known = False
        theirs, ours = a.grads[name], step.grads[name]
        error = self._gradient_errors.get(name, 0.0)
        if theirs is not None and ours is not None and not a.skipped:
            error = max(error, ratio(norm(ours - wide(theirs)), norm(theirs)))
        self._gradient_errors[name] = error
        # Under Adam, a share `error` of the elements may step the other way.
        step.options[name] = {**a.options.get(name, {}), "slack": 3 * math.sqrt(error)}
        moved = wide(b.weights_before[name]) + (
            wide(a.weights[name]) - wide(a.weights_before[name])
        )
        step.weights[name] = moved.astype(a.weights[name].dtype)
