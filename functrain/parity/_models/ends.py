"""Whether the two models are given the same, and return the same."""

import math
from dataclasses import dataclass, field

import numpy as np

from functrain._core.types import HostArray
from functrain.parity._models.causes import is_reordering
from functrain.parity._models.jax_program import Line, Node
from functrain.parity._models.matching import Counterpart, MatchedPasses
from functrain.parity._models.reference import Arrangement, Reference, evident_layouts
from functrain.parity._models.torch_recording import ModuleCall, TorchValue
from functrain.parity._models.weights import WeightPart


@dataclass(frozen=True)
class Finding:
    """Where the models part.

    Attributes:
        quantity: `"inputs"`, `"activations"` or `"gradients"`.
        call: The call at fault. None if the inputs are.
        value: The first value that shows the fault.
        before: The error of what comes before, in the direction in which the error spreads.
        after: The error of `value`. None if JAX has nothing of its size.
        pair: torch's number and JAX's at the element that differs most.
    """

    quantity: str
    call: ModuleCall | None
    value: TorchValue
    line: Line | None
    before: float | None
    after: float | None
    tolerance: float
    pair: tuple[float, float] | None = None
    cause: str | None = None


@dataclass
class Outputs:
    """By the keys of torch's outputs.

    Attributes:
        agreeing: The JAX output that has the same values.
        failing: The JAX output that should have them, or None if none has their size.
        swapped: The key under which JAX does return a failing output's values.
        only_torch: The outputs that JAX does not return.
        only_jax: The keys of JAX's outputs that torch does not return.
    """

    agreeing: dict[str, Counterpart] = field(default_factory=dict)
    failing: dict[str, Counterpart | None] = field(default_factory=dict)
    swapped: dict[str, str] = field(default_factory=dict)
    only_torch: list[str] = field(default_factory=list)
    only_jax: list[str] = field(default_factory=list)


def compare_outputs(matching: MatchedPasses) -> Outputs:
    """Outputs of one size pair up by their key or position. The others pair up by value."""
    ours = {key: node for key, node in matching.program.outputs if node.is_real}
    arrays = dict(matching.program.evaluate(ours.values()))
    outputs, unused, unpaired = Outputs(), set(ours), {}
    for key, value in matching.torch.outputs.items():
        reference, tolerance = matching.references[value], matching.tolerances[value]
        matches = {}
        for name, node in ours.items():
            if node.size == value.array.size:
                matches[name] = evident_match(reference, node, arrays[node])
        equal = [name for name, match in matches.items() if match.error <= tolerance]
        if key in matches and key not in equal:
            outputs.failing[key] = matches[key]
            unused.discard(key)
            if equal:
                outputs.swapped[key] = equal[0]
        elif equal:
            outputs.agreeing[key] = matches[key if key in equal else equal[0]]
            unused.difference_update(equal)
        else:
            unpaired[key] = matches

    for key, matches in unpaired.items():
        left = [name for name in matches if name in unused]
        if left:
            name = min(left, key=lambda own: matches[own].error)
            outputs.failing[key] = matches[name]
            unused.remove(name)
        else:
            outputs.only_torch.append(key)
    outputs.only_jax = [name for name in ours if name in unused]

    nothing_pairs = not outputs.agreeing and not outputs.failing
    shapes_differ = len(outputs.only_torch) == len(outputs.only_jax)
    if nothing_pairs or shapes_differ:
        outputs.failing.update(dict.fromkeys(outputs.only_torch))
        outputs.only_torch = []
    return outputs


def evident_match(reference: Reference, node: Node, array: HostArray) -> Counterpart:
    """The error in the best layout that the shapes announce, or infinity if there is none."""
    matches = []
    for layout in evident_layouts(reference.shape, node.shape):
        error = reference.error(layout.to_torch(array, reference.shape))
        matches.append(Counterpart(reference, node, layout, error))
    unlike = Counterpart(reference, node, Arrangement.flat(node.size), math.inf)
    return min(matches, key=lambda own: own.error, default=unlike)


def differing_input(
    matching: MatchedPasses, weights: dict[TorchValue, list[WeightPart]]
) -> Finding | None:
    """A torch input whose like among JAX's inputs has other values."""
    taken: set[Node] = set()
    for parts in weights.values():
        for part in parts:
            taken.update(own.node for own in part.holders)
    unpaired = []
    for value in matching.torch.inputs.values():
        equal = equal_inputs(matching, value)
        taken.update(match.node for match in equal)
        if not equal:
            unpaired.append(value)

    for value in unpaired:
        matches = [own for own in _input_matches(matching, value) if own.node not in taken]
        if matches and not _is_converted(matching, value):
            match = min(matches, key=lambda own: own.error)
            if not _is_same_mask(match, matching):
                return _input_finding(matching, value, match)
    return None


def equal_inputs(matching: MatchedPasses, value: TorchValue) -> list[Counterpart]:
    matches = _input_matches(matching, value)
    return [own for own in matches if own.error <= matching.tolerances[value]]


def _input_matches(matching: MatchedPasses, value: TorchValue) -> list[Counterpart]:
    matches = []
    for node in matching.program.inputs:
        if node.is_real and node.size == value.array.size:
            matches.append(evident_match(matching.references[value], node, np.asarray(node.array)))
    return matches


def _is_converted(matching: MatchedPasses, value: TorchValue) -> bool:
    """Whether the JAX model turns its own form of the input into torch's."""
    if matching.agrees(value) and not matching.references[value].is_plain:
        step = matching.nearest[value].node.step
        if step is not None:
            return True
    products = [own for own in matching.torch.values if value in own.sources]
    telling = [own for own in products if not matching.references[own].is_plain]
    return any(matching.agrees(own) and own.array.size != value.array.size for own in telling)


def _is_same_mask(match: Counterpart, matching: MatchedPasses) -> bool:
    """Libraries disagree on whether true or zero marks the places to keep."""
    theirs, ours = match.reference.array, matching.aligned(match)
    if len(np.unique(theirs)) > 2 or len(np.unique(ours)) > 2:
        return False
    same = (theirs == 0) == (ours == 0)
    return bool(same.all() or not same.any())


def _input_finding(matching: MatchedPasses, value: TorchValue, match: Counterpart) -> Finding:
    ours, tolerance = matching.aligned(match), matching.tolerances[value]
    name = matching.program.inputs[match.node]
    cause = f"the inputs differ: JAX's input {name} is not torch's {value.title}"
    if is_reordering(match.reference, ours, tolerance):
        cause += ". It has the same numbers in another order: transpose it, and do not reshape it"
    error, pair = match.reference.error(ours), match.reference.worst_pair(ours)
    return Finding("inputs", None, value, None, None, error, tolerance, pair, cause)
