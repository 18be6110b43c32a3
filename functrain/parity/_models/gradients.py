"""Comparing gradients: both models pull the same random gradient back from their outputs."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from functrain._core.types import HostArray
from functrain.parity._models import jax_backward
from functrain.parity._models.inputs import equal_inputs
from functrain.parity._models.jax_program import Node
from functrain.parity._models.matching import Matching
from functrain.parity._models.outputs import Outputs
from functrain.parity._models.reference import as_numbers, root_mean_square
from functrain.parity._models.torch_backward import torch_gradients
from functrain.parity._models.torch_recording import Value
from functrain.parity._models.weights import Holder, Part

# A gradient that is zero on paper is all rounding, so errors count against at least this share of
# the largest gradient.
_LEAST_SCALE = 0.02


class NoGradients(Exception):
    """One of the models cannot be differentiated."""


@dataclass
class Gradients:
    """The error of each gradient that was compared.

    Attributes:
        pairs: torch's number and JAX's at the element that differs most.
        untied: The weights whose gradient JAX splits among several copies.
    """

    errors: dict[Value, float] = field(default_factory=dict)
    tolerances: dict[Value, float] = field(default_factory=dict)
    pairs: dict[Value, tuple[float, float]] = field(default_factory=dict)
    untied: list[Value] = field(default_factory=list)

    def failing(self) -> list[Value]:
        return [own for own, error in self.errors.items() if error > self.tolerances[own]]


def leaf_parts(matching: Matching, weights: dict[Value, list[Part]]) -> list[Part]:
    """The trained weights and the inputs whose gradients both models have."""
    candidates = list(weights.values())
    # A frozen part of the model may run without gradients in one framework and not in the other.
    if all(own.is_trained for own in matching.torch.weights.values() if own.is_parameter):
        for value in dict.fromkeys(matching.torch.inputs.values()):
            holders = [Holder(own.node, own.layout) for own in equal_inputs(matching, value)]
            if holders and _is_trained(value) and np.any(value.array % 1):
                candidates.append([Part(value, holders, False)])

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


def _is_trained(value: Value) -> bool:
    """An input counts too, since it stands for the layers that will come before the model."""
    return value.is_trained if value.place is None else value.is_float


def _places(part: Part) -> set[tuple[Node, str]]:
    return {(holder.node, str(holder.slices)) for holder in part.holders}


def compare_gradients(matching: Matching, outputs: Outputs, parts: list[Part]) -> Gradients:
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
        for node, gradient in jax_backward.gradients(matching.program, jax_seeds):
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
    matching: Matching, outputs: Outputs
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

    def __init__(self, parts: Iterable[Part], theirs: dict[Value, HostArray]) -> None:
        self._theirs = theirs
        self._best: dict[Part, tuple[float, tuple[float, float]]] = {}
        self._sums: dict[Part, HostArray] = {}
        self._waiting: dict[Node, list[tuple[Part, Holder]]] = defaultdict(list)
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

    def result(self, scales: dict[Value, float]) -> Gradients:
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

    def _offer(self, part: Part, ours: HostArray) -> None:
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
