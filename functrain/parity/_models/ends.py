"""Whether the two models are given the same, and return the same."""

import math
import re
from dataclasses import dataclass, field

import numpy as np

from functrain._core.types import HostArray
from functrain.parity._judging.averages import Statistic, statistics_cause
from functrain.parity._measure import as_numbers, dot, norm
from functrain.parity._models.causes import REORDERED, is_reordering, jax_dropout, mixer
from functrain.parity._models.jax_program import Line, Node
from functrain.parity._models.jax_recording import STATE
from functrain.parity._models.matching import Counterpart, MatchedPasses
from functrain.parity._models.reference import Arrangement, Reference, evident_layouts
from functrain.parity._models.torch_recording import ModuleCall, TorchValue
from functrain.parity._models.weights import Weights


@dataclass(frozen=True)
class Finding:
    """Where the models part.

    Attributes:
        quantity: As in `ModelReport`.
        call: The call at fault. None if the inputs are.
        value: The first value that shows the fault.
        before: The error of what comes before, in the direction in which the error spreads.
        after: The error of `value`. None if JAX has nothing of its size.
        pair: torch's number and JAX's at the element that differs most.
    """

    quantity: str
    call: ModuleCall | None
    value: TorchValue
    line: Line | None = None
    before: float | None = None
    after: float | None = None
    tolerance: float | None = None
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
        buffers: By a buffer's name, the JAX output that has its new values.
    """

    agreeing: dict[str, Counterpart] = field(default_factory=dict)
    failing: dict[str, Counterpart | None] = field(default_factory=dict)
    swapped: dict[str, str] = field(default_factory=dict)
    only_torch: list[str] = field(default_factory=list)
    only_jax: list[str] = field(default_factory=list)
    buffers: dict[str, Counterpart] = field(default_factory=dict)


def compare_outputs(matching: MatchedPasses) -> Outputs:
    """Outputs pair up by their name, or by their position if they have one size, or by value."""
    torch = matching.torch
    ours = {key: node for key, node in matching.program.outputs if node.is_real}
    arrays = dict(matching.program.evaluate(ours.values()))

    def matches_of(value: TorchValue) -> tuple[dict[str, Counterpart], list[str]]:
        matches = {}
        for name, node in ours.items():
            if node.size == value.array.size:
                matches[name] = evident_match(matching.references[value], node, arrays[node])
        return matches, [key for key in matches if matches[key].error <= matching.tolerances[value]]

    outputs, unused, unpaired = Outputs(), set(ours), {}
    for name, value in torch.new_buffers.items():
        matches, equal = matches_of(value)
        if equal:
            outputs.buffers[name] = matches[equal[0]]
            unused.difference_update(equal)
    ours = {key: node for key, node in ours.items() if not key.startswith(STATE)}
    unused -= {key for key in ours if key in torch.waived or _name_in(key) in torch.waived}

    for key, value in torch.outputs.items():
        matches, equal = matches_of(value)
        namesakes = [name for name in ours if _name_in(key) and _name_in(name) == _name_in(key)]
        if key in matches or key in namesakes:
            namesakes = [key]
        if namesakes and not set(namesakes).intersection(equal):
            outputs.failing[key] = matches.get(namesakes[0])
            unused.discard(namesakes[0])
            if equal:
                outputs.swapped[key] = equal[0]
        elif equal:
            outputs.agreeing[key] = matches[key if key in equal else equal[0]]
            unused.difference_update(equal)
        else:
            unpaired[key] = matches

    # What JAX returns as it got it is state that the call has left alone.
    unused &= {key for key, node in ours.items() if node.step is not None or not outputs.agreeing}
    for key, matches in unpaired.items():
        left = [name for name in matches if name in unused]
        name = min(left, key=lambda own: matches[own].error, default=key)
        if name in unused:
            outputs.failing[key] = matches.get(name)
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


def _name_in(key: str) -> str:
    """Without the positions in the tuples around it, as in `(outputs, buffers)`."""
    return re.sub(r"^(\d+(\.|$))+", "", key)


def wrong_buffer(matching: MatchedPasses, outputs: Outputs) -> Finding | None:
    """A buffer that torch's pass changes, and whose new values JAX does not return."""
    torch = matching.torch
    name = next((name for name in torch.new_buffers if name not in outputs.buffers), None)
    if name is None:
        return None
    value = torch.new_buffers[name]
    match = _moved_alike(matching, name)
    if match is None:
        cause = (
            f"JAX returns nothing like it. Return the new buffers too, or pass ignore=[{name!r}]"
        )
        return Finding("buffers", value.maker, value, cause=cause)
    pair = match.reference.worst_pair(matching.aligned(match))
    tolerance, why = matching.tolerances[value], _batch_norm_cause(matching, value)
    line = match.node.line
    return Finding("buffers", value.maker, value, line, None, match.error, tolerance, pair, why)


def _moved_alike(matching: MatchedPasses, name: str) -> Counterpart | None:
    """The JAX output that has left the buffer's old values in the most similar direction."""
    old, new = as_numbers(matching.torch.weights[name].array), matching.torch.new_buffers[name]
    nodes = [own for _, own in matching.program.outputs if own.is_float and own.size == old.size]
    theirs, best, likeness = as_numbers(new.array) - old, None, 0.5
    for node, array in matching.program.evaluate(nodes):
        match = evident_match(matching.references[new], node, array)
        ours = as_numbers(match.aligned(array)) - old
        cosine = dot(ours, theirs) / (norm(ours) * norm(theirs) or 1.0)
        if cosine > likeness:
            best, likeness = match, cosine
    return best


def _batch_norm_cause(matching: MatchedPasses, value: TorchValue) -> str | None:
    torch, call, statistics = matching.torch, value.maker, []
    assert call is not None
    momentum = getattr(call.module, "momentum", 0.0)
    for field_name in ("running_mean", "running_var"):
        name = f"{call.name}.{field_name}".lstrip(".")
        match = _moved_alike(matching, name) if name in torch.new_buffers else None
        if match is None or not momentum or call.repeat:
            return None
        old = as_numbers(torch.weights[name].array)
        batch = old + (match.reference.array - old) / momentum
        allowed = 10 * matching.tolerances[value] * norm(batch)
        statistics.append(Statistic(batch, old, matching.aligned(match), allowed))
    count = call.inputs[0].array.size // value.array.size
    return statistics_cause({"share": momentum, "passes": 1, "count": count}, *statistics).cause


def evident_match(reference: Reference, node: Node, array: HostArray) -> Counterpart:
    """The error in the best layout that the shapes announce, or infinity if there is none."""
    matches = []
    for layout in evident_layouts(reference.shape, node.shape):
        error = reference.error(layout.to_torch(array, reference.shape))
        matches.append(Counterpart(reference, node, layout, error))
    unlike = Counterpart(reference, node, Arrangement.flat(node.size), math.inf)
    return min(matches, key=lambda own: own.error, default=unlike)


def wrong_input(matching: MatchedPasses, weights: Weights) -> Finding | None:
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
    telling = [own for own in value.products if not matching.references[own].is_plain]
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


def wrong_return(matching: MatchedPasses, outputs: Outputs, key: str) -> Finding:
    """JAX computes torch's output, and returns something else."""
    value, returned = matching.torch.outputs[key], outputs.failing[key]
    call, tolerance = matching.torch.calls[0], matching.tolerances[value]
    inner = matching.nearest.get(value)
    before = None if inner is None else inner.error
    if returned is None:
        shapes = ", ".join(str(node.shape) for _, node in matching.program.outputs)
        text = f"torch returns the shape {value.array.shape}, and JAX {shapes}"
        line = matching.program.outputs[0][1].line
        return Finding("activations", call, value, line, before, None, tolerance, None, text)

    reference, ours = returned.reference, matching.aligned(returned)
    line, dropout = returned.node.line, jax_dropout(matching, value)
    if dropout is not None:
        text, call, line = dropout.text, dropout.call or call, dropout.line
    elif key in outputs.swapped:
        text = f"JAX returns torch's output {key!r} as its output {outputs.swapped[key]!r}"
    elif is_reordering(reference, ours, tolerance):
        text = f"{REORDERED}: it returns {returned.node.shape}, and torch {reference.shape}"
        call = mixer(matching, value, call)
    else:
        text = "JAX computes torch's output, but returns something else"
    error, pair = reference.error(ours), reference.worst_pair(ours)
    return Finding("activations", call, value, line, before, error, tolerance, pair, text)
