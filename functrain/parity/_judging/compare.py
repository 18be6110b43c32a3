"""Two traces, side by side: where they start, and then each step."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from functrain._io.files import StrPath
from functrain._mapping.entries import NameMapping
from functrain.parity import _measure as measure
from functrain.parity._judging.averages import judge_average, judge_buffers
from functrain.parity._judging.gradients import KINK, GradientJudge, forward_rounding, softmax_note
from functrain.parity._judging.rerun import ReferenceOptimizer
from functrain.parity._judging.tensor_pairs import buffer_names, parameter_names, unchanged_names
from functrain.parity._judging.updates import UpdateJudge
from functrain.parity._measure import Difference, Explanation, norm, ratio, wide
from functrain.parity._report import Findings, Report, named
from functrain.parity._sampling import elements_to_keep, needs_whole_leaves
from functrain.parity._trace import Array, State, Step, Trace, placeholders, updates_so_far

_SHIFT_GROWTH = 10  # how much the layers after a bias may widen its drift
_SAME, _DRIFTED = 1e-7, 1e-3
_SUM_OF_SQUARES = 1e-5  # how well a float32 norm of a large leaf is known


def compare(path_a: StrPath, path_b: StrPath, mapping: NameMapping | None = None) -> Report:
    """The first difference between two traces, in the order in which one thing causes the next.

    That is: the initial weights, buffers and optimizer state; then at each step the loss,
    gradients, buffers, rate, optimizer state, weights, hyperparameters and average. The reference
    is the PyTorch trace, or else the first. Its optimizer is run on the port's own gradients, so
    a wrong model and a wrong optimizer are told apart, and drift raises no alarm.

    Args:
        path_a: One trace's folder.
        path_b: The other's.
        mapping: As for `interop.import_weights`, where one trace is PyTorch's and one is JAX's.

    >>> print(compare("torch_trace", "jax_trace"))  # doctest: +SKIP
    """
    reference, port = Trace(path_a), Trace(path_b)
    if (reference.framework, port.framework) == ("jax", "torch"):
        reference, port = port, reference
    comparison = _RunComparison(reference, port, mapping)
    for a, b in comparison.common_steps():
        comparison.judge(a, b)
    if not comparison.findings.steps:
        raise ValueError(f"{path_a} and {path_b} have no step in common")
    report = comparison.report()
    for trace in (reference, port):
        trace.refuse_blame_after_a_loss(report.step)
    return report


class _TraceSide:
    """One trace, read under torch's names."""

    def __init__(self, trace: Trace, mapping: NameMapping | None, reference: Trace) -> None:
        self.trace = trace
        if trace.framework == "torch":
            self.names = unchanged_names(trace.shapes)
            self.buffers = unchanged_names(trace.buffer_shapes)
            return
        has_torch = reference.framework == "torch"
        shapes = reference.shapes if has_torch else None
        self.names = parameter_names(placeholders(trace.shapes), mapping, shapes)
        shapes = reference.buffer_shapes if has_torch else None
        self.buffers = buffer_names(trace, mapping, shapes)

    def __iter__(self) -> Iterator[Step]:
        for step in self.trace:
            yield replace(
                self.names.to_torch(step),
                buffers_before=self.buffers.arrays_to_torch(step.buffers_before),
                buffers=self.buffers.arrays_to_torch(step.buffers),
            )


class _RunComparison:
    def __init__(self, reference: Trace, port: Trace, mapping: NameMapping | None) -> None:
        if reference.framework == port.framework and reference.shapes != port.shapes:
            name, shape = min(set(reference.shapes.items()) ^ set(port.shapes.items()))
            raise ValueError(
                f"the traces have different parameters, such as {name!r} of shape {shape}"
            )
        self.findings = Findings()
        self._there = _TraceSide(reference, mapping, reference)
        self._here = _TraceSide(port, mapping, reference)
        self._sample = min(filter(None, (reference.sample, port.sample)), default=None)
        if self._sample is not None:
            self._use_common_samples(self._sample)
        self._gradients, self._updates = GradientJudge(), UpdateJudge()
        self._original = ReferenceOptimizer()
        self._compared_buffers: set[str] = set()
        self._precision = "float64"
        self._has_average = False

    def _use_common_samples(self, count: int) -> None:
        there, here = self._there, self._here
        whole = there.names.whole_tensors(there.trace.elements)
        whole &= here.names.whole_tensors(here.trace.elements)
        sampled = elements_to_keep(here.names.shapes, count, whole)
        here.names.use_samples(here.trace.elements, sampled)
        # Tensors that the mapping leaves out are on this side alone.
        ignored = elements_to_keep(there.names.shapes, count, here.names.shapes)
        there.names.use_samples(there.trace.elements, ignored | sampled)

    def common_steps(self) -> Iterator[tuple[Step, Step]]:
        steps = self._there.trace.numbers, self._here.trace.numbers
        if steps[0] != steps[1]:
            self.findings.notes.append("steps that only one trace has were left out")
        theirs = (step for step in self._there if step.number in steps[1])
        return zip(theirs, (step for step in self._here if step.number in steps[0]), strict=False)

    def judge(self, a: Step, b: Step) -> None:
        if not a.weights.keys() & b.weights.keys():
            raise ValueError(f"at step {a.number} the traces have no leaf in common")
        if self._there.trace.framework == "torch":
            pooled = self._here.names.pooled
            a = replace(a, grad_norms=pooled(a.grad_norms), weight_norms=pooled(a.weight_norms))
        self._note_scope(a, b)
        differences = [] if self.findings.steps else _judge_start(a, b)
        differences += self._forward_and_backward(a, b)
        gradients, unjudged = self._gradients, self.findings.unjudged
        expected = self._original.update(a, b, gradients.factor, unjudged)
        differences += self._updates.judge(expected, b, unjudged, gradients.slack)
        differences += [*self._frozen(b), *judge_average(a, b)]
        self.findings.add(a.number, differences)

    def _forward_and_backward(self, a: Step, b: Step) -> list[Difference]:
        gradients = self._gradients
        allowed, was_comparable = gradients.allowed(a, b), not gradients.has_drifted_apart
        differences = gradients.judge(a, b)
        agrees = self.findings.ok and all(one.excess <= 1 for one in differences)
        if was_comparable and gradients.has_drifted_apart and agrees:
            self.findings.notes.append(
                f"after step {a.number} rounding has parted the gradients; only updates are judged"
            )
        failed = {one.quantity for one in differences if one.excess > 1}
        if self.findings.ok and failed == {"gradients"} and self._there.trace.framework == "torch":
            self.findings.notes += softmax_note(self._there.trace.shapes, gradients.worst)
        if a.buffers and not a.skipped:  # a trainer drops statistics that are not finite
            differences += judge_buffers(a, b, allowed, self._shift(a, b))
        return differences

    def _shift(self, a: Step, b: Step) -> float:
        """How far the weights' drift may have moved an activation's mean."""
        names = a.weights_before.keys() & b.weights_before.keys()
        trained = self._here.names.shapes.keys() - self._there.trace.frozen
        if not trained <= names and (self.findings.steps or a.number):
            return math.inf  # the leaf that drifted may be one that was not recorded
        drift = 0.0
        for name in names:
            gap = wide(a.weights_before[name]) - wide(b.weights_before[name])
            drift = max(drift, norm(gap) / math.sqrt(gap.size or 1))
        return _SHIFT_GROWTH * drift

    def _frozen(self, b: Step) -> Iterator[Difference]:
        cause = measure.because("it is frozen there, and moves here")
        for name in self._there.trace.frozen:
            if name in b.weights and not np.array_equal(b.weights_before[name], b.weights[name]):
                before, after = b.weights_before[name], b.weights[name]
                yield measure.difference("weights", name, math.inf, before, after, cause)

    def _note_scope(self, a: Step, b: Step) -> None:
        self.findings.leaves |= a.weights.keys() & b.weights.keys()
        sampled = a.options.keys() & self._here.names.sampled.keys()
        self.findings.unjudged |= {name for name in sampled if needs_whole_leaves(a.options[name])}
        if not a.skipped:
            self._compared_buffers |= a.buffers.keys() & b.buffers.keys()
        self._precision = max(self._precision, a.precision, b.precision, key=measure.epsilon)
        self._has_average = self._has_average or bool(a.ema or b.ema)

    def report(self) -> Report:
        findings, there, here = self.findings, self._there, self._here
        sample = self._sample if here.names.sampled else None
        findings.note_leaves(there.names.shapes, sample)
        averaged = ["ema"] if self._has_average else []
        findings.note_absent("loss", "rate", "optimizer state", "hyperparameters", *averaged)
        self._note_buffers()
        if findings.ok and measure.epsilon(self._precision) > measure.epsilon("float32"):
            findings.notes.append(
                f"the forward pass is in {self._precision}, whose rounding hides small faults such "
                "as a wrong eps. To see those, record both sides in float32"
            )
        if not self._original.is_known:
            findings.notes.append(
                "the reference's optimizer is not a known one, so updates are judged loosely"
            )
        return findings.report()

    def _note_buffers(self) -> None:
        left_out, not_compared = [], self.findings.not_compared
        for side in (self._there, self._here):
            paired = side.buffers.leaves_of(self._compared_buffers)
            left_out += [name for name in side.trace.buffer_shapes if name not in paired]
        if left_out:
            not_compared.append(f"the buffers {named(dict.fromkeys(left_out))}, not on both sides")
        not_compared += dict.fromkeys(self._there.trace.lacks + self._here.trace.lacks)


def _judge_start(a: Step, b: Step) -> list[Difference]:
    # A comparison that starts in mid-run may start from values that have drifted.
    allowed = _DRIFTED if a.number else _SAME
    weights = list(_same_values("initial weights", a.weights_before, b.weights_before, allowed))
    buffers = _same_values("initial buffers", a.buffers_before, b.buffers_before, allowed)
    # Equal weights were handed over, and then so were the moments.
    has_drifted = any(one.excess for one in weights)
    moments = _moments(a, b, KINK if has_drifted else 4 * forward_rounding(a, b))
    return [*weights, *_whole_weights(a, b, allowed), *buffers, *_counts(a, b), *moments]


def _same_values(
    quantity: str, theirs: Mapping[str, Array], ours: Mapping[str, Array], allowed: float
) -> Iterator[Difference]:
    for name, expected in theirs.items():
        if name in ours:
            found = ours[name]
            excess = ratio(measure.beyond_rounding(expected, found), allowed * norm(expected))
            explain = partial(_weight_cause, expected, found)
            yield measure.difference(quantity, name, excess, expected, found, explain)


def _whole_weights(a: Step, b: Step, allowed: float) -> Iterator[Difference]:
    cause = measure.because(
        "the sampled elements agree, but the whole leaf's norm, shown here, does not"
    )
    for name, expected in a.weight_norms.items():
        if name in b.weight_norms:
            found = b.weight_norms[name]
            rounding = (
                measure.epsilon(a.weights[name].dtype, b.weights[name].dtype) + _SUM_OF_SQUARES
            )
            excess = ratio(abs(found - expected), (allowed + rounding) * expected)
            yield measure.difference("initial weights", name, excess, expected, found, cause)


def _counts(a: Step, b: Step) -> Iterator[Difference]:
    for name, theirs in a.state_before.items():
        if name not in b.state_before:
            continue
        ours = b.state_before[name]
        expected, found = updates_so_far(theirs), updates_so_far(ours)
        if "step" in theirs and "step" in ours:
            differs = expected != found
            cause = f"it has had {found} updates here and {expected} there"
        else:
            differs = _is_under_way(theirs) != _is_under_way(ours) and 0 in (expected, found)
            fresh, going = ("here", "there") if expected else ("there", "here")
            cause = f"the optimizer's state starts afresh {fresh}, and is in mid-run {going}"
        excess = math.inf if differs else 0.0
        yield measure.difference(
            "initial optimizer state", name, excess, expected, found, measure.because(cause)
        )


def _is_under_way(state: State) -> bool:
    """A count alone, as our SGD has without momentum, changes no update."""
    return updates_so_far(state) > 0 and bool(state.keys() - {"step"})


def _moments(a: Step, b: Step, allowed: float) -> Iterator[Difference]:
    by_field: dict[str, dict[str, Array]] = {}
    for name, theirs in a.state_before.items():
        ours = b.state_before.get(name, {})
        for field, expected in theirs.items():
            if field != "step" and field in ours and ours[field].shape == expected.shape:
                by_field.setdefault(field, {})[name] = expected
    for field, arrays in by_field.items():
        sizes = measure.sizes_above_noise(arrays)
        for name, expected in arrays.items():
            found = b.state_before[name][field]
            excess = ratio(measure.beyond_rounding(expected, found), allowed * sizes[name])
            explain = partial(_moment_cause, field, name, a.state_before, found)
            yield measure.difference(
                "initial optimizer state", name, excess, expected, found, explain
            )


def _weight_cause(expected: Array, found: Array) -> Explanation:
    window = tuple(range(2, expected.ndim))
    if expected.ndim > 1 and _is_same(expected.swapaxes(0, 1), found):
        return Explanation("it is transposed")
    if window and _is_same(np.flip(expected, window), found):
        return Explanation("its window is flipped, as between a convolution and a transposed one")
    if _is_same(np.sort(wide(expected), None), np.sort(wide(found), None)):
        return Explanation(
            "it has the same values in another order, as when it is transposed on one side only, "
            "or reshaped in place of a transpose"
        )
    return Explanation()


def _moment_cause(field: str, name: str, states: Mapping[str, State], found: Array) -> Explanation:
    """`found` is the port's `field` of the leaf `name`, and `states` are the reference's."""
    if not found.any():
        return Explanation(f"its {field} is all zeros here")
    for other, state in states.items():
        for other_field, value in state.items():
            if _is_same(value, found):
                return Explanation(f"its {field} here is the {other_field} of {other!r} there")
    layout = _weight_cause(states[name][field], found).cause
    if layout:
        return Explanation(f"its {field} differs: {layout}")
    return Explanation(notes=(f"the values shown are of its {field}",))


def _is_same(expected: Array, found: Array) -> bool:
    if expected.shape != found.shape or expected.dtype.kind in "iub":
        return False
    return not measure.beyond_rounding(expected, found)
