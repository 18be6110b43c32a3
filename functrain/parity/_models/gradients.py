"""Comparing gradients: both models pull the same random gradient back from their outputs."""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import numpy as np

from functrain._core.types import HostArray
from functrain.parity._measure import as_numbers, root_mean_square
from functrain.parity._models import jax_program, torch_recording
from functrain.parity._models.alterations import NO_PADDING_ROW, UNALTERED, Alteration
from functrain.parity._models.ends import Finding, Outputs, equal_inputs
from functrain.parity._models.jax_program import REARRANGING, Node, Operation
from functrain.parity._models.matching import MatchedPasses
from functrain.parity._models.placing import fault_at, first_in_chain
from functrain.parity._models.torch_recording import TorchValue
from functrain.parity._models.torch_reruns import torch_gradients
from functrain.parity._models.weights import PASSING_ON, Holder, WeightPart, Weights

# A gradient that is zero on paper is all rounding, so errors count against at least this share of
# the largest gradient.
_LEAST_SCALE = 0.02
# softmax and logsumexp stop the gradient of the maximum that they subtract.
_MAXIMA = {"max", "reduce_max", "select_n", *REARRANGING}
_MOST_SUSPECTS = 8


@dataclass
class Gradients:
    """The error of each gradient that was compared.

    Attributes:
        pairs: torch's number and JAX's at the element that differs most.
        untied: The weights whose gradient JAX splits among several copies.
        failure: Why a model cannot be differentiated.
    """

    errors: dict[TorchValue, float] = field(default_factory=dict)
    tolerances: dict[TorchValue, float] = field(default_factory=dict)
    pairs: dict[TorchValue, tuple[float, float]] = field(default_factory=dict)
    untied: list[TorchValue] = field(default_factory=list)
    failure: str | None = None

    def failing(self) -> list[TorchValue]:
        return [own for own, error in self.errors.items() if error > self.tolerances[own]]


def trained_parts(matching: MatchedPasses, outputs: Outputs, weights: Weights) -> Weights:
    """The trained weights and the inputs whose gradients both models have."""
    torch = matching.torch
    returned = [torch.outputs[key] for key in outputs.agreeing]
    reached = torch_recording.upstream(value for value in returned if value.is_float)
    trained = {own for own in reached if own.is_trained and not own.is_waived}
    parts = {weight: own for weight, own in weights.items() if weight in trained}
    # A frozen part of the model may run without gradients in one framework and not in the other.
    if not all(own.is_trained for own in torch.weights.values() if own.is_parameter):
        return parts
    # An input counts too, since it stands for the layers that will come before the model.
    inputs = [own for own in dict.fromkeys(torch.inputs.values()) if own.is_float]
    for value in inputs:
        equal = equal_inputs(matching, value)
        twins = [own for own in inputs if np.array_equal(own.array, value.array)]
        if len(equal) >= len(twins) and np.any(value.array % 1):
            holders = [Holder(x.node, x.node).arranged(x.layout, value.array.shape) for x in equal]
            parts[value] = [WeightPart(value, holders)]
    return parts


def compare_gradients(
    matching: MatchedPasses, outputs: Outputs, parts: Weights, alteration: Alteration = UNALTERED
) -> Gradients:
    seeds, jax_seeds = output_seeds(matching, outputs)
    if not seeds or not parts:
        return Gradients()
    try:
        theirs = torch_gradients(matching.torch, seeds, parts, 0.0, alteration)
    except RuntimeError as error:
        return Gradients(failure=f"torch cannot take them ({_first_line(error)})")
    sizes = {value: _size(gradient) for value, gradient in theirs.items()}
    least = _LEAST_SCALE * max(sizes.values(), default=0.0)
    scales = {value: max(size, least) or 1.0 for value, size in sizes.items()}

    try:
        ours = jax_program.node_gradients(matching.program, jax_seeds, {})
        result = _distances([part for value in theirs for part in parts[value]], theirs, ours)
    except (NotImplementedError, ValueError) as error:
        return Gradients(failure=f"JAX cannot take them ({_first_line(error)})")

    rounding, given = matching.own_rounding, matching.given_tolerance
    floor = given or max(2 * rounding.floor, 1e-4 if rounding.name == "float32" else 0.0)
    noise = dict.fromkeys(theirs, 0.0)
    if any(
        error > floor * min(scales[own], 10 * sizes[own]) for own, error in result.errors.items()
    ):
        # A ReLU whose input is within rounding of 0 falls the other way under one of the signs.
        # The factor changes the roundings of the backward pass too.
        for nudge, factor in ((rounding.nudge, 0.7), (-rounding.nudge, 1.3)):
            scaled = {key: np.asarray(np.float32(factor) * seed) for key, seed in seeds.items()}
            for value, nudged in torch_gradients(matching.torch, scaled, theirs, nudge).items():
                noise[value] = max(noise[value], _size(nudged / factor - theirs[value]))
    for value in result.errors:
        # A small gradient that is more than noise is judged by its own size, if less closely.
        scale = sizes[value] if noise[value] < 0.01 * sizes[value] else scales[value]
        measured = 0.0 if given else rounding.tolerance(noise[value] / scale)
        result.errors[value] /= scale
        result.tolerances[value] = min(scales[value] / scale, 10) * max(floor, measured)
    return result


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _size(array: HostArray) -> float:
    """Without the places at which torch's own gradient is not finite."""
    size = root_mean_square(array)
    return size if math.isfinite(size) else root_mean_square(np.nan_to_num(array, True, 0, 0, 0))


def output_seeds(
    matching: MatchedPasses, outputs: Outputs
) -> tuple[dict[str, HostArray], dict[Node, HostArray]]:
    random = np.random.default_rng(0x5EED)  # one that has not made the user's inputs too
    seeds: dict[str, HostArray] = {}
    jax_seeds: dict[Node, HostArray] = {}
    for key, match in outputs.agreeing.items():
        if matching.torch.outputs[key].is_float and match.node.is_float:
            seed = np.asarray(random.standard_normal(match.reference.shape, np.float32))
            seeds[key] = match.reference.counted(seed)
            ours = match.layout.to_jax(seeds[key], match.node.shape)
            jax_seeds[match.node] = np.asarray(ours + jax_seeds.get(match.node, 0))
    return seeds, jax_seeds


def _distances(
    parts: list[WeightPart],
    theirs: dict[TorchValue, HostArray],
    ours: Iterable[tuple[Node, HostArray]],
) -> Gradients:
    """Takes JAX's gradients one at a time. A part is as near as its best holder, or their sum."""
    nearest: dict[WeightPart, tuple[float, tuple[float, float]]] = {}
    sums: dict[WeightPart, HostArray] = {}
    waiting = defaultdict(list)
    for part in parts:
        for holder in part.holders:
            waiting[holder.node].append((part, holder))
    unreached = [(node, np.broadcast_to(np.float32(0), node.shape)) for node in waiting]
    for node, gradient in itertools.chain(ours, unreached):
        offers = {}
        for part, holder in waiting.pop(node, ()):
            offers[part] = as_numbers(holder.read(gradient))
            distance = _distance(part, theirs[part.value], offers[part])
            nearest[part] = min(distance, nearest.get(part, distance))
        for part, offer in offers.items():
            if node.step is None and any(own.node is not node for own in part.holders):
                sums[part] = sums.get(part, 0) + offer

    result = Gradients()
    for part, distance in nearest.items():
        summed = _distance(part, theirs[part.value], sums[part]) if part in sums else distance
        if summed[0] < distance[0] / 10 and part.value.is_parameter:
            result.untied.append(part.value)
        error, pair = min(distance, summed)
        if error >= result.errors.get(part.value, 0.0):
            result.errors[part.value], result.pairs[part.value] = error, pair
    return result


def _distance(
    part: WeightPart, whole: HostArray, ours: HostArray
) -> tuple[float, tuple[float, float]]:
    theirs = np.asarray(whole[part.slices])
    if part.is_shuffled:
        values = as_numbers(part.value.array).ravel()
        theirs, ours = (x.ravel()[np.lexsort((x.ravel(), values))] for x in (theirs, ours))
    with np.errstate(invalid="ignore"):
        difference = np.where(np.isfinite(theirs), ours - theirs, 0)
    distance, worst = root_mean_square(difference), np.abs(difference).argmax()
    pair = float(theirs.flat[worst]), float(ours.flat[worst])
    return distance if math.isfinite(distance) else math.inf, pair


def gradient_fault(
    matching: MatchedPasses, outputs: Outputs, weights: Weights, leaves: Gradients
) -> tuple[Finding, Gradients]:
    """The last value whose gradient differs shows the fault. Also returns those gradients."""
    failing = leaves.failing()
    parts, inner_parts = trained_parts(matching, outputs, weights), _parts_after(matching, failing)
    inner = compare_gradients(matching, outputs, inner_parts)

    # A JAX value may have uses that torch's lacks, so a cut on one side only is the best evidence.
    wrong = [own for own in inner.failing() + failing if own.readers]
    wrong = sorted(wrong or failing, key=torch_recording.position_of, reverse=True)
    following = {}
    for value in wrong[:_MOST_SUSPECTS]:
        nodes = {own.view for part in (parts | inner_parts)[value] for own in part.holders}
        following[value] = _steps_after(matching, nodes, value)
    cut_once = [
        own for own, steps in following.items() if bool(own.cuts) != any(map(_is_own_stop, steps))
    ]
    culprit = (cut_once or wrong)[0]

    products, steps = culprit.products, following[culprit]
    stops = [step for step in steps if _is_own_stop(step)]
    rules = [step for step in steps if step.name.startswith("custom_vjp")]

    # Later layers can dilute a wrong value below the outputs' tolerance, but not hide it from here.
    hidden = first_in_chain(matching, [own for value in products for own in value.sources])
    if hidden is not None and not culprit.cuts and not stops:
        return fault_at(matching, hidden, weights), inner

    call = torch_recording.common_caller(culprit.readers or matching.torch.calls[:1])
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
    embeddings = [own for own in culprit.readers if "embedding" in own.functions]
    if embeddings and culprit in parts:
        altered = compare_gradients(matching, outputs, parts, NO_PADDING_ROW)
        if culprit in altered.errors and culprit not in altered.failing():
            call, cause = embeddings[0], NO_PADDING_ROW.cause

    own = leaves if culprit in failing else inner
    before = [inner.errors[value] for value in products if value in inner.errors]
    errors = max(before, default=None), own.errors[culprit], own.tolerances[culprit]
    line = None if step is None else step.line
    return Finding("gradients", call, culprit, line, *errors, own.pairs[culprit], cause), inner


def _parts_after(matching: MatchedPasses, leaves: Collection[TorchValue]) -> Weights:
    after, parts = set(leaves), {}
    for value in matching.torch.values:
        if not value.sources & after:
            continue
        after.add(value)
        reference = matching.references[value]
        if value.is_float and matching.agrees(value) and not reference.is_plain:
            holders = _first_holders(matching, value)
            if holders:
                parts[value] = [WeightPart(value, holders)]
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
        is_copy = step.name in PASSING_ON and step.inputs[0] in nodes
        if not is_copy:
            holders.append(Holder(node, node).arranged(layout, value.array.shape))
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
            before = jax_program.ancestors([matching.nearest[value].node])
            for step in steps:
                if before.intersection(step.outputs):
                    return step
    return None
