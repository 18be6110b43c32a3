"""A wrong eps or GELU whose effect stays inside the tolerance, or is diluted by what follows.

Given JAX's own input, torch's module shows its fault free of the errors of all earlier layers.
"""

from collections import defaultdict

from functrain._core.types import HostArray
from functrain.parity._models.alterations import subtle_alterations
from functrain.parity._models.findings import Finding
from functrain.parity._models.matching import Matching
from functrain.parity._models.reference import Reference
from functrain.parity._models.replays import UNALTERED, replay
from functrain.parity._models.torch_recording import Call

_ROUNDINGS = 16
_FLOAT64_NOISE = 1e-13
_IMPROVEMENT = 8


def first_small_fault(matching: Matching) -> Finding | None:
    needing = defaultdict(list)
    for call in matching.torch.calls:
        if _is_worth_checking(matching, call):
            for value in (call.inputs[0], call.outputs[0]):
                needing[matching.nearest[value].node].append((call, value))

    arrays: dict[Call, HostArray] = {}
    for node, array in matching.program.evaluate(needing):
        for call, value in needing[node]:
            aligned = matching.nearest[value].aligned(array)
            if value is call.inputs[0]:
                arrays[call] = aligned
            elif call in arrays:
                finding = _proved(matching, call, arrays.pop(call), aligned)
                if finding is not None:
                    return finding
    return None


def _least_error(matching: Matching) -> float:
    return max(_ROUNDINGS * matching.rounding.eps, _FLOAT64_NOISE)


def _is_worth_checking(matching: Matching, call: Call) -> bool:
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


def _proved(matching: Matching, call: Call, given: HostArray, ours: HostArray) -> Finding | None:
    value = call.outputs[0]
    padding = matching.references[value].padding
    right = replay(matching.torch, value, UNALTERED, given)
    if right is None:
        return None
    reference = Reference(right, padding)
    error = reference.error(ours)
    # If the call hardly changes its input, JAX's value may be one from before the call.
    if error <= _least_error(matching) or reference.error(given) < 4 * error:
        return None

    cause, least = None, error / _IMPROVEMENT
    for alteration in subtle_alterations(call):
        altered = replay(matching.torch, value, alteration, given)
        if altered is not None and Reference(altered, padding).error(ours) < 0.9 * least:
            cause, least = alteration.cause, Reference(altered, padding).error(ours)
    if cause is None:
        return None
    match, before = matching.nearest[value], matching.nearest[call.inputs[0]].error
    pair, tolerance = reference.worst_pair(ours), _least_error(matching)
    line = match.node.line
    return Finding("activations", call, value, line, before, match.error, tolerance, pair, cause)
