"""Placing a difference of the forward passes at one call of torch's and one line of JAX's."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable

from functrain._core.types import HostArray
from functrain.parity._models.alterations import UNALTERED, subtle_alterations
from functrain.parity._models.causes import find_cause, following
from functrain.parity._models.ends import Finding, Outputs, wrong_buffer, wrong_input, wrong_return
from functrain.parity._models.jax_program import REARRANGING, Line, ancestors, reachable
from functrain.parity._models.matching import MatchedPasses
from functrain.parity._models.reference import Reference
from functrain.parity._models.torch_recording import ModuleCall, TorchValue, upstream
from functrain.parity._models.torch_reruns import recomputed
from functrain.parity._models.weights import Weights

_CLOSE = 0.1
_JUMP = 5
_ROUNDINGS = 16
_FLOAT64_NOISE = 1e-13
_IMPROVEMENT = 8


def forward_fault(matching: MatchedPasses, outputs: Outputs, weights: Weights) -> Finding | None:
    small = _first_small_fault(matching) if matching.given_tolerance is None else None
    if not outputs.failing:
        return small or wrong_buffer(matching, outputs)
    finding = wrong_input(matching, weights)
    if finding is not None:
        return finding
    failing = [matching.torch.outputs[key] for key in outputs.failing]
    suspect = _first_suspect(matching, failing)
    if small is not None and (suspect is None or small.value.index < suspect.index):
        return small
    if suspect is not None:
        return fault_at(matching, suspect, weights)
    key = next(iter(outputs.failing))
    if not matching.agrees(failing[0]) and failing[0].maker is not None:
        return fault_at(matching, failing[0], weights)
    return wrong_return(matching, outputs, key)


def fault_at(matching: MatchedPasses, value: TorchValue, weights: Weights) -> Finding:
    """The finding for a value that JAX lacks."""
    match, pair = matching.nearest.get(value), None
    if match is not None:
        pair = match.reference.worst_pair(matching.aligned(match))
    cause = find_cause(matching, value, weights)
    call, line = value.maker, _nearest_line(matching, value)
    if cause is not None:
        call, line = cause.call or call, cause.line or line
    errors = [matching.nearest[own].error for own in value.sources if matching.agrees(own)]
    before, after = max(errors, default=None), None if match is None else match.error
    tolerance, text = matching.tolerances[value], None if cause is None else cause.text
    return Finding("activations", call, value, line, before, after, tolerance, pair, text)


def _nearest_line(matching: MatchedPasses, value: TorchValue) -> Line | None:
    """If nothing resembles `value`, the line of what JAX computes in its place."""
    if matching.is_near(value) and matching.nearest[value].node.line is not None:
        return matching.nearest[value].node.line
    used = ancestors(node for _, node in matching.program.outputs)
    computed = []
    for node in following(matching, value):
        if node in used and node.step is not None and node.step.name not in REARRANGING:
            computed.append(node)
    alike = [node for node in computed if node.size == value.array.size]
    returned = [node for _, node in matching.program.outputs]
    return (alike + computed + returned)[0].line


def _first_suspect(matching: MatchedPasses, failing: Iterable[TorchValue]) -> TorchValue | None:
    """The first value behind the `failing` ones that JAX lacks, and from which nothing agrees."""
    behind, later_errors = upstream(failing), _least_later_errors(matching)
    blamable = _blamable(matching)
    level = matching.rounding.eps
    harmless = set()
    for value in matching.torch.values:
        if matching.agrees(value):
            level = max(level, matching.nearest[value].error)
        elif value in behind and value in blamable:
            # A residual stream can dilute a small fault below the tolerance. The error still jumps.
            is_close = value in matching.nearest and matching.nearest[value].error < _CLOSE
            later = later_errors.get(value, math.inf)
            if later < math.inf and not (is_close and later > _JUMP * level):
                harmless.add(_role(value))
            elif _role(value) not in harmless:
                return _start_of_stream(matching, value, blamable)
    return None


def _role(value: TorchValue) -> str:
    """The same in each layer of a stack. A port that folds a scale into q does so in each."""
    assert value.maker is not None
    name = f"{value.maker.name} {type(value.maker.module).__name__} {value.title}"
    return re.sub(r"\.\d+\.", ".#.", name)


def _start_of_stream(
    matching: MatchedPasses, value: TorchValue, blamable: set[TorchValue]
) -> TorchValue:
    """A norm hides a wrong factor from one branch, while the residual stream carries it on."""
    while True:
        lacking = [own for own in value.sources & blamable if not matching.agrees(own)]
        alike = [own for own in lacking if own.array.shape == value.array.shape]
        if not alike:
            return value
        value = min(alike, key=lambda own: own.index)


def first_in_chain(matching: MatchedPasses, values: list[TorchValue]) -> TorchValue | None:
    """The first value that JAX lacks and that leads to `values` with no agreement between."""
    lacking = set(matching.disagreeing())
    chain = reachable(lacking.intersection(values), lambda value: value.sources & lacking)
    return min(chain & _blamable(matching), key=lambda own: own.index, default=None)


def _least_later_errors(matching: MatchedPasses) -> dict[TorchValue, float]:
    """For each value, the least error of the agreeing values that follow from it."""
    least: dict[TorchValue, float] = {}
    for value in reversed(matching.torch.values):
        error = least.get(value, math.inf)
        if matching.agrees(value) and not matching.references[value].is_plain:
            error = min(error, matching.nearest[value].error)
        for source in value.sources:
            least[source] = min(least.get(source, math.inf), error)
    return least


def _blamable(matching: MatchedPasses) -> set[TorchValue]:
    """Masks, positions and rotary tables take many forms, so JAX need not have torch's."""
    carry_data = {own for own in matching.torch.weights.values() if own.is_parameter}
    blamable = set()
    for value in matching.torch.values:
        plain = matching.references[value].is_plain
        is_data_input = value.maker is None and value.is_float and not plain
        if is_data_input or value.sources & carry_data:
            carry_data.add(value)
        if value.maker is None:
            continue
        if value in carry_data:
            is_mask = plain and not value.is_float
            if not is_mask or value.is_output:
                blamable.add(value)
        elif matching.is_near(value) and not plain:
            blamable.add(value)
    return blamable


def _first_small_fault(matching: MatchedPasses) -> Finding | None:
    needing = defaultdict(list)
    for call in matching.torch.calls:
        if _is_worth_checking(matching, call):
            for value in (call.inputs[0], call.outputs[0]):
                needing[matching.nearest[value].node].append((call, value))

    arrays: dict[ModuleCall, HostArray] = {}
    for node, array in matching.program.evaluate(needing):
        for call, value in needing[node]:
            aligned = matching.nearest[value].aligned(array)
            if value is call.inputs[0]:
                arrays[call] = aligned
            elif call in arrays:
                finding = _proved_small_fault(matching, call, arrays.pop(call), aligned)
                if finding is not None:
                    return finding
    return None


def _least_error(matching: MatchedPasses) -> float:
    return max(_ROUNDINGS * matching.rounding.eps, _FLOAT64_NOISE)


def _is_worth_checking(matching: MatchedPasses, call: ModuleCall) -> bool:
    if not (call.is_leaf and call.takes_one_tensor and len(call.inputs) == len(call.outputs) == 1):
        return False
    given, result = call.inputs[0], call.outputs[0]
    if result.maker is not call or given.array.shape != result.array.shape:
        return False
    if not matching.agrees(given) or not matching.is_near(result):
        return False
    if any(matching.nearest[v].reference is not matching.references[v] for v in (given, result)):
        return False
    has_error = matching.nearest[result].error > _least_error(matching)
    return has_error and bool(subtle_alterations(call))


def _proved_small_fault(
    matching: MatchedPasses, call: ModuleCall, given: HostArray, ours: HostArray
) -> Finding | None:
    value = call.outputs[0]
    padding = matching.references[value].padding
    right = recomputed(matching.torch, value, UNALTERED, given)
    if right is None:
        return None
    reference = Reference(right, padding)
    error = reference.error(ours)
    # If the call hardly changes its input, JAX's value may be one from before the call.
    if error <= _least_error(matching) or reference.error(given) < 4 * error:
        return None

    cause, least = None, error / _IMPROVEMENT
    for alteration in subtle_alterations(call):
        altered = recomputed(matching.torch, value, alteration, given)
        if altered is not None and Reference(altered, padding).error(ours) < 0.9 * least:
            cause, least = alteration.cause, Reference(altered, padding).error(ours)
    if cause is None:
        return None
    match, before = matching.nearest[value], matching.nearest[call.inputs[0]].error
    pair, tolerance = reference.worst_pair(ours), _least_error(matching)
    line = match.node.line
    return Finding("activations", call, value, line, before, match.error, tolerance, pair, cause)
