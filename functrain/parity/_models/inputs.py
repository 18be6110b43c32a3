"""Whether the two models were given the same inputs."""

import numpy as np

from functrain.parity._models.findings import Finding
from functrain.parity._models.jax_program import Node
from functrain.parity._models.matching import Match, Matching
from functrain.parity._models.orders import is_reordering
from functrain.parity._models.outputs import evident_match
from functrain.parity._models.torch_recording import Value
from functrain.parity._models.weights import Part


def differing_input(matching: Matching, weights: dict[Value, list[Part]]) -> Finding | None:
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
                return _finding(matching, value, match)
    return None


def equal_inputs(matching: Matching, value: Value) -> list[Match]:
    matches = _input_matches(matching, value)
    return [own for own in matches if own.error <= matching.tolerances[value]]


def _input_matches(matching: Matching, value: Value) -> list[Match]:
    matches = []
    for node in matching.program.inputs:
        if node.is_real and node.size == value.array.size:
            matches.append(evident_match(matching.references[value], node, np.asarray(node.array)))
    return matches


def _is_converted(matching: Matching, value: Value) -> bool:
    """Whether the JAX model turns its own form of the input into torch's."""
    if matching.agrees(value) and not matching.references[value].is_plain:
        step = matching.nearest[value].node.step
        if step is not None:
            return True
    products = [own for own in matching.torch.values if value in own.sources]
    telling = [own for own in products if not matching.references[own].is_plain]
    return any(matching.agrees(own) and own.array.size != value.array.size for own in telling)


def _is_same_mask(match: Match, matching: Matching) -> bool:
    """Libraries disagree on whether true or zero marks the places to keep."""
    theirs, ours = match.reference.array, matching.aligned(match)
    if len(np.unique(theirs)) > 2 or len(np.unique(ours)) > 2:
        return False
    same = (theirs == 0) == (ours == 0)
    return bool(same.all() or not same.any())


def _finding(matching: Matching, value: Value, match: Match) -> Finding:
    ours, tolerance = matching.aligned(match), matching.tolerances[value]
    name = matching.program.inputs[match.node]
    cause = f"the inputs differ: JAX's input {name} is not torch's {value.title}"
    if is_reordering(match.reference, ours, tolerance):
        cause += ". It has the same numbers in another order: transpose it, and do not reshape it"
    error, pair = match.reference.error(ours), match.reference.worst_pair(ours)
    return Finding("inputs", None, value, None, None, error, tolerance, pair, cause)
