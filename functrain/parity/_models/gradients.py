"""Comparing gradients: both models pull the same random gradient back from their outputs."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import numpy as np

from functrain._core.types import HostArray
from functrain.parity._models.ends import Finding, Outputs, equal_inputs
from functrain.parity._models.jax_program import (
    REARRANGING,
    Node,
    Operation,
    ancestors,
    node_gradients,
)
from functrain.parity._models.matching import MatchedPasses
from functrain.parity._models.placing import Weights, fault_at, first_in_chain
from functrain.parity._models.reference import as_numbers, root_mean_square
from functrain.parity._models.torch_recording import TorchValue, common_caller
from functrain.parity._models.torch_reruns import torch_gradients
from functrain.parity._models.weights import Holder, WeightPart

# A gradient that is zero on paper is all rounding, so errors count against at least this share of
# the largest gradient.
_LEAST_SCALE = 0.02
# softmax and logsumexp stop the gradient of the maximum that they subtract.
_MAXIMA = {"max", "reduce_max", "select_n", *REARRANGING}
_MOST_SUSPECTS = 8


class NoGradients(Exception):
    """One of the models cannot be differentiated."""


@dataclass
class Gradients:
    """The error of each gradient that was compared.

    Attributes:
        pairs: torch's number and JAX's at the element that differs most.
        untied: The weights whose gradient JAX splits among several copies.
    """

    errors: dict[TorchValue, float] = field(default_factory=dict)
    tolerances: dict[TorchValue, float] = field(default_factory=dict)
    pairs: dict[TorchValue, tuple[float, float]] = field(default_factory=dict)
    untied: list[TorchValue] = field(default_factory=list)

    def failing(self) -> list[TorchValue]:
        return [own for own, error in self.errors.items() if error > self.tolerances[own]]


def leaf_parts(
    matching: MatchedPasses, weights: dict[TorchValue, list[WeightPart]]
) -> list[WeightPart]:
    """The trained weights and the inputs whose gradients both models have."""
    candidates = list(weights.values())
    # A frozen part of the model may run without gradients in one framework and not in the other.
    if all(own.is_trained for own in matching.torch.weights.values() if own.is_parameter):
        for value in dict.fromkeys(matching.torch.inputs.values()):
            holders = [Holder(own.node, own.layout) for own in equal_inputs(matching, value)]
            if holders and _is_trained(value) and np.any(value.array % 1):
                candidates.append([WeightPart(value, holders, False)])

    rivals: Counter[tuple[Node, str]] = Counter()
    for first, *_ in candidates:
        if first.is_plain or _is_trained(first.value):
            rivals.update(_places(first))
    found = []
    for parts in candidates:
        places = _places(parts[0])
        # If JAX has fewer arrays with these values than torch, it may share or omit this one.
        is_ambiguous = max(rivals[place] for place in places) > len(places)
        is_differentiable = any(node.is_differentiable for node, _ in places)
        if _is_trained(parts[0].value) and is_differentiable and not is_ambiguous:
            found += parts
    return found


def _is_trained(value: TorchValue) -> bool:
    """An input counts too, since it stands for the layers that will come before the model."""
    return value.is_trained if value.place is None else value.is_float


def _places(part: WeightPart) -> set[tuple[Node, str]]:
    return {(holder.node, str(holder.slices)) for holder in part.holders}


def compare_gradients(
    matching: MatchedPasses, outputs: Outputs, parts: list[WeightPart]
) -> Gradients:
    seeds, jax_seeds = _seeds(matching, outputs)
    if not seeds or not parts:
        return Gradients()
    try:
        theirs = torch_gradients(matching.torch, seeds, {part.value for part in parts})
    except RuntimeError as error:
        raise NoGradients(f"torch cannot take them ({_first_line(error)})") from error
    sizes = {value: _size(gradient) for value, gradient in theirs.items()}
    least = _LEAST_SCALE * max(sizes.values(), default=0.0)
    scales = {value: max(size, least) or 1.0 for value, size in sizes.items()}

    tally = _Tally([part for part in parts if part.value in theirs], theirs)
    try:
        for node, gradient in node_gradients(matching.program, jax_seeds):
            tally.add(node, gradient)
    except (NotImplementedError, ValueError) as error:
        raise NoGradients(f"JAX cannot take them ({_first_line(error)})") from error
    result = tally.result(scales)

    rounding = matching.own_rounding
    floor = max(2 * rounding.floor, 1e-4 if rounding.name == "float32" else 0.0)
    result.tolerances = dict.fromkeys(result.errors, matching.given_tolerance or floor)
    if result.failing() and matching.given_tolerance is None:
        # A ReLU whose input is within rounding of 0 falls the other way under one of the signs.
        for nudge in (rounding.nudge, -rounding.nudge):
            nudged = torch_gradients(matching.torch, seeds, theirs, nudge)
            for value in result.errors.keys() & nudged.keys():
                effect = _size(nudged.pop(value) - theirs[value]) / scales[value]
                result.tolerances[value] = max(result.tolerances[value], rounding.tolerance(effect))
    return result


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _size(array: HostArray) -> float:
    """Without the places at which torch's own gradient is not finite."""
    size = root_mean_square(array)
    return size if math.isfinite(size) else root_mean_square(np.nan_to_num(array, True, 0, 0, 0))


def _seeds(
    matching: MatchedPasses, outputs: Outputs
) -> tuple[dict[str, HostArray], dict[Node, HostArray]]:
    random = np.random.default_rng(0)
    seeds: dict[str, HostArray] = {}
    jax_seeds: dict[Node, HostArray] = {}
    for key, match in outputs.agreeing.items():
        if matching.torch.outputs[key].is_float and match.node.is_float:
            seed = np.asarray(random.standard_normal(match.reference.shape, np.float32))
            seeds[key] = match.reference.counted(seed)
            ours = match.layout.to_jax(seeds[key], match.node.shape)
            jax_seeds[match.node] = (
                ours + jax_seeds[match.node] if match.node in jax_seeds else ours
            )
    return seeds, jax_seeds


class _Tally:
    """Takes JAX's gradients one at a time, and keeps each part's least distance."""

    def __init__(self, parts: Iterable[WeightPart], theirs: dict[TorchValue, HostArray]) -> None:
        self._theirs = theirs
        self._best: dict[WeightPart, tuple[float, tuple[float, float]]] = {}
        self._sums: dict[WeightPart, HostArray] = {}
        self._waiting: dict[Node, list[tuple[WeightPart, Holder]]] = defaultdict(list)
        for part in parts:
            for holder in part.holders:
                self._waiting[holder.node].append((part, holder))

    def add(self, node: Node, gradient: HostArray) -> None:
        summed = set()
        for part, holder in self._waiting.pop(node, ()):
            shape = self._theirs[part.value][part.slices].shape
            ours = holder.layout.to_torch(as_numbers(np.asarray(gradient[holder.slices])), shape)
            self._offer(part, ours)
            copies = {own.node for own in part.holders if own.node.step is None}
            if len(copies) > 1 and not part.is_plain and part not in summed:
                self._sums[part] = self._sums.get(part, 0) + ours
                summed.add(part)

    def result(self, scales: dict[TorchValue, float]) -> Gradients:
        for node in list(self._waiting):
            self.add(node, np.zeros(node.shape, np.float32))
        result = Gradients()
        for part, total in self._sums.items():
            alone = self._best[part][0]
            self._offer(part, total)
            if self._best[part][0] < alone / 10 and part.value.is_parameter:
                result.untied.append(part.value)
        for part, (distance, pair) in self._best.items():
            error = distance / scales[part.value]
            if error >= result.errors.get(part.value, 0.0):
                result.errors[part.value], result.pairs[part.value] = error, pair
        return result

    def _offer(self, part: WeightPart, ours: HostArray) -> None:
        theirs = np.asarray(self._theirs[part.value][part.slices])
        if part.is_plain:  # its values do not tell its layout
            theirs, ours = np.sort(theirs, axis=None), np.sort(ours, axis=None)
        with np.errstate(invalid="ignore"):
            difference = np.asarray(ours - theirs)
        difference[~np.isfinite(theirs)] = 0
        distance = root_mean_square(difference)
        distance = distance if math.isfinite(distance) else math.inf
        if part not in self._best or distance < self._best[part][0]:
            worst = np.abs(difference, out=difference).argmax()
            self._best[part] = distance, (float(theirs.flat[worst]), float(ours.flat[worst]))


def gradient_fault(
    matching: MatchedPasses,
    outputs: Outputs,
    weights: Weights,
    parts: list[WeightPart],
    leaves: Gradients,
) -> tuple[Finding, Gradients]:
    """The finding, and the gradients of the values that follow from the failing leaves."""
    failing = leaves.failing()
    inner_parts = _parts_after(matching, failing)
    inner = compare_gradients(matching, outputs, inner_parts)

    def position(value: TorchValue) -> float:
        if value.place is not None:
            return value.index
        products = _products(matching, value)
        return products[0].index - 0.5 if products else -1

    # A JAX value may have uses that torch's lacks, so a cut on one side only is the best evidence.
    wrong = [own for own in inner.failing() + failing if own.readers]
    wrong = sorted(wrong or failing, key=position, reverse=True)
    nodes: dict[TorchValue, set[Node]] = defaultdict(set)
    for part in parts + inner_parts:
        nodes[part.value].update(holder.node for holder in part.holders)
    following = {own: _steps_after(matching, nodes[own], own) for own in wrong[:_MOST_SUSPECTS]}
    cut_once = [
        own for own, steps in following.items() if bool(own.cuts) != any(map(_is_own_stop, steps))
    ]
    culprit = (cut_once or wrong)[0]

    products, steps = _products(matching, culprit), following[culprit]
    stops = [step for step in steps if _is_own_stop(step)]
    rules = [step for step in steps if step.name.startswith("custom_vjp")]

    if not culprit.cuts and not stops:
        # A zero-initialised layer hides a wrong input from the forward pass, but not from here.
        hidden = first_in_chain(matching, [own for value in products for own in value.sources])
        if hidden is not None:
            return fault_at(matching, hidden, weights), inner

    call = common_caller(culprit.readers or matching.torch.calls[:1])
    step, cause = next(iter(steps), None), None
    if stops and not culprit.cuts:
        step, cause = stops[0], "JAX has a stop_gradient here, and torch no detach"
    elif culprit.cuts and not stops:
        cut = culprit.cuts[0]
        later = [own for own in products if own.index >= cut.next_index]
        call, step = cut.call, _step_towards(matching, steps, later) or step
        cause = (
            "torch keeps this from autograd (by detach, no_grad or a Function of its own), "
            "and JAX has no stop_gradient"
        )
        if rules:
            cause = "the custom derivative differs from torch's"
    if rules and not stops:
        step = rules[0]

    own = leaves if culprit in failing else inner
    before = [inner.errors[value] for value in products if value in inner.errors]
    finding = Finding(
        quantity="gradients",
        call=call,
        value=culprit,
        line=None if step is None else step.line,
        before=max(before, default=None),
        after=own.errors[culprit],
        tolerance=own.tolerances[culprit],
        pair=own.pairs[culprit],
        cause=cause,
    )
    return finding, inner


def _products(matching: MatchedPasses, value: TorchValue) -> list[TorchValue]:
    return [own for own in matching.torch.values if value in own.sources]


def _parts_after(matching: MatchedPasses, leaves: Collection[TorchValue]) -> list[WeightPart]:
    after, parts = set(leaves), []
    for value in matching.torch.values:
        if not value.sources & after:
            continue
        after.add(value)
        reference = matching.references[value]
        if value.is_float and matching.agrees(value) and not reference.is_plain:
            holders = _first_holders(matching, value)
            if holders:
                parts.append(WeightPart(value, holders, False))
    return parts


def _first_holders(matching: MatchedPasses, value: TorchValue) -> list[Holder]:
    """A copy of a value gets only the gradient of its own readers, so copies are left out."""
    equal = matching.sketches.equal(matching.references[value], matching.tolerances[value])
    nodes = {candidate.node for candidate in equal}
    holders = []
    for node, layout, _ in equal:
        step = node.step
        if step is None or step.is_bypassed or not node.is_float:
            continue
        is_copy = step.name in {*REARRANGING, "stop_gradient"} and step.inputs[0] in nodes
        if not is_copy:
            holders.append(Holder(node, layout))
    return holders


def _steps_after(
    matching: MatchedPasses, nodes: Collection[Node], value: TorchValue
) -> list[Operation]:
    """The steps that lead from `nodes` to the next values that agree."""
    known = set()
    for other, match in matching.nearest.items():
        if other is not value and matching.agrees(other):
            known.add(match.node)
    reached, steps = set(nodes), []
    for step in matching.program.steps:
        if reached.intersection(step.inputs):
            reached.update(node for node in step.outputs if node.is_inexact and node not in known)
            if not step.is_bypassed:
                steps.append(step)
    return steps


def _is_own_stop(step: Operation) -> bool:
    if step.name != "stop_gradient":
        return False
    origin = step.inputs[0].step
    while origin is not None and origin.name in _MAXIMA:
        if origin.name == "reduce_max":
            return False
        origin = max(origin.inputs, key=lambda node: node.index if node.step else -1).step
    return True


def _step_towards(
    matching: MatchedPasses, steps: list[Operation], values: list[TorchValue]
) -> Operation | None:
    """The first of `steps` on the way to the first of `values` that is not a mere copy."""
    for value in values:
        if matching.agrees(value):
            before = ancestors([matching.nearest[value].node])
            for step in steps:
                if before.intersection(step.outputs):
                    return step
    return None
